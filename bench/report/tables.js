// A run as Markdown.
import { formatFigure, formatRate, rounded } from '../format.js';

const table = (header, rows) =>
  [header, header.map(() => '---'), ...rows].map((cells) => `| ${cells.join(' | ')} |`).join('\n');

/** The cells that only a row's first line has. */
const lead = (index, ...cells) => cells.map((cell) => (index === 0 ? cell : ''));

export function renderTables({ setting, results }) {
  const targets = results.flatMap(({ row, targets }) =>
    targets.map(({ ours, peer, ratio, limit, met }, i) => [
      ...lead(i, row),
      `${ours} / ${peer}`,
      rounded(ratio),
      rounded(limit),
      met ? 'yes' : '**no**',
    ]),
  );
  const figures = results.flatMap(({ row, work, figures, flops }) =>
    Object.entries(figures).map(([side, figure], i) => {
      const { value, spread } = formatFigure(figure);
      return [...lead(i, row, work), side, value, spread, formatRate(flops, figure)];
    }),
  );
  return [
    setting,
    '![The time of each library, for each row that has a JavaScript peer](performance.svg)',
    table(['Row', 'Work', 'Side', 'Median', 'Least to greatest', 'Rate'], figures),
    '## Targets',
    'Each is a ratio of two medians from the table above, so lower is better.',
    table(['Row', 'Ratio', 'Measured', 'At most', 'Met'], targets),
  ].join('\n\n');
}
