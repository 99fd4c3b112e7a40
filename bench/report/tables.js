// A run as Markdown.
import { formatFigure, formatRate, nameOf, rounded } from '../format.js';

const table = (header, rows) =>
  [header, header.map(() => '---'), ...rows].map((cells) => `| ${cells.join(' | ')} |`).join('\n');

/** The cells that only a row's first line has. */
const lead = (index, ...cells) => cells.map((cell) => (index === 0 ? cell : ''));

const verdict = ({ ratio, limit, met }) => [rounded(ratio), rounded(limit), met ? 'yes' : '**no**'];

export function renderTables({ setting, results }) {
  const targets = results.flatMap((result) =>
    result.targets.map((target, i) => [
      ...lead(i, nameOf(result)),
      `${target.ours} / ${target.peer}`,
      ...verdict(target),
    ]),
  );
  const figures = results.flatMap(({ row, line, work, figures, flops }) =>
    Object.entries(figures).map(([side, figure], i) => {
      const { value, spread } = formatFigure(figure);
      return [...lead(i, nameOf({ row, line }), work), side, value, spread, formatRate(flops, figure)];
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

/** One row of many lines, with a column for each side. */
export function renderLines({ setting, results }) {
  const sides = [...new Set(results.flatMap(({ figures }) => Object.keys(figures)))];
  const lines = results.map(({ line, work, figures, targets: [target], error }) => [
    line,
    error ? '**Failed**' : work,
    ...sides.map((side) => (figures[side] ? formatFigure(figures[side]).value : '')),
    ...(target ? [target.peer, ...verdict(target)] : ['', '', '', '']),
  ]);
  return [
    [results[0].hardware, setting].filter(Boolean).join('; '),
    table(['Line', 'Work', ...sides, 'Against', 'Ratio', 'At most', 'Met'], lines),
  ].join('\n\n');
}
