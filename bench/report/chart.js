// A run as an SVG: a panel of bars for each row that has a JavaScript peer, each panel on its own linear scale.
import { formatFigure } from '../format.js';

const PANELS = ['train', 'matmul', 'conv', 'gelu', 'softmax', 'dispatch'];
const OURS = { native: 'tensoryard, native', portable: 'tensoryard, portable', tensoryard: 'tensoryard' };
const COLORS = { ours: '#0b62d6', javascript: '#e08a1e', other: '#9aa4af' };
const [COLUMNS, PANEL_WIDTH, PANEL_HEIGHT, MARGIN] = [2, 440, 180, 20];
const [LABEL_WIDTH, BAR_WIDTH, BAR_HEIGHT, LINE] = [130, 220, 14, 21];

const escaped = (text) => text.replaceAll('&', '&amp;').replaceAll('<', '&lt;');
const label = (x, y, text, style = '') => `<text x="${x}" y="${y}"${style && ` ${style}`}>${escaped(text)}</text>`;
const bar = (x, y, width, color) =>
  `<rect x="${x}" y="${y - BAR_HEIGHT + 3}" width="${width.toFixed(1)}" height="${BAR_HEIGHT}" fill="${color}"/>`;

function colorOf(side) {
  if (side in OURS) return COLORS.ours;
  return /^(tfjs|jax-js)/.test(side) ? COLORS.javascript : COLORS.other;
}

function panel({ row, work, figures }, left, top) {
  const sides = Object.entries(figures).sort(([, a], [, b]) => a.median - b.median);
  const slowest = sides.at(-1)[1].median;
  const bars = sides.flatMap(([side, figure], i) => {
    const [x, y] = [left + LABEL_WIDTH, top + 40 + i * LINE];
    const width = Math.max(1, (BAR_WIDTH * figure.median) / slowest);
    return [
      label(x - 8, y, OURS[side] ?? side, 'text-anchor="end"'),
      bar(x, y, width, colorOf(side)),
      label(Math.round(x + width + 6), y, formatFigure(figure).value),
    ];
  });
  return [
    label(left, top, row, 'font-size="15" font-weight="bold"'),
    label(left, top + 17, work, 'fill="#57606a"'),
    ...bars,
  ];
}

export function renderChart({ results }) {
  const panels = PANELS.flatMap((name, i) => {
    const [left, top] = [MARGIN + (i % COLUMNS) * PANEL_WIDTH, 3 * MARGIN + Math.floor(i / COLUMNS) * PANEL_HEIGHT];
    return panel(
      results.find(({ row }) => row === name),
      left,
      top,
    );
  });
  const [width, height] = [
    MARGIN + COLUMNS * PANEL_WIDTH,
    2 * MARGIN + Math.ceil(PANELS.length / COLUMNS) * PANEL_HEIGHT,
  ];
  return [
    `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 ${width} ${height}" width="${width}" font-family="sans-serif" font-size="12" fill="#1f2328">`,
    `<rect width="${width}" height="${height}" fill="#fff"/>`,
    label(
      MARGIN,
      MARGIN + 6,
      'Median time: shorter is faster. Orange bars are other JavaScript libraries, and grey ones are not JavaScript.',
    ),
    ...panels,
    '</svg>\n',
  ].join('\n');
}
