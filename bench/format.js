// Figures as text.
export const rounded = (value) => Number(value.toPrecision(3)).toLocaleString('en', { maximumSignificantDigits: 3 });

/** The median with its unit, and the spread in the same unit if there is any. */
export function formatFigure({ median, min, max, unit }) {
  const [scale, shown] = unit === 'ms' && median < 0.1 ? [1000, 'us'] : [1, unit];
  const [middle, least, most] = [median, min, max].map((value) => rounded(value * scale));
  return { value: `${middle} ${shown}`, spread: min === max ? '' : `${least} to ${most}` };
}

export const formatRate = (flops, { median }) => (flops ? `${rounded(flops / median / 1e6)} GFLOP/s` : '');

/** As the command line takes it. */
export const nameOf = ({ row, line }) => (line === undefined ? row : `${row}:${line}`);
