// A layout as a program sees it, and as a small picture of which device holds what.
import { inspect } from 'node:util';
import { formatShape, shortName } from '../../sdk/index.js';
import type { Layout } from './layout.js';

/** Printing it, or `String`, draws which device holds what. */
export interface TensorLayout {
  /** For each axis of the tensor: the mesh axis that splits it, a list of them, or null. */
  readonly axes: readonly (string | readonly string[] | null)[];
  /** The mesh axes along which the devices hold terms of a sum. */
  readonly partial: readonly string[];
}

const MAX_CELLS = 8;
const MAX_NAMES = 4;

export function describeLayout(layout: Layout, devices: readonly string[]): TensorLayout {
  const { names } = layout.grid;
  const axes = layout.splits.map((split) =>
    split.axes.length > 1 ? split.axes.map((axis) => names[axis]) : (names[split.axes[0]] ?? null),
  );
  const picture = { value: () => draw(layout, devices) };
  return Object.defineProperties(
    { axes, partial: layout.partial.map((axis) => names[axis]) },
    { toString: picture, [inspect.custom]: picture },
  );
}

/** Columns are the pieces of the last axis, and rows those of all the others. */
function draw({ grid, splits, partial, blocks, shape, text }: Layout, devices: readonly string[]): string {
  const across = splits.length > 1 ? splits.at(-1)!.axes : [];
  const down = splits.flatMap(({ axes }) => axes).filter((axis) => !across.includes(axis));
  const cell = (row: number, column: number): string[] => {
    const holders = [...devices.keys()].filter(
      (k) => grid.indexOf(k, down) === row && grid.indexOf(k, across) === column,
    );
    const { begin, shape: lengths } = blocks[holders[0]];
    const listed = holders.slice(0, MAX_NAMES).map((k) => shortName(devices[k]));
    const names = [...listed, ...(holders.length > MAX_NAMES ? ['...'] : [])].join(partial.length > 0 ? ' + ' : ', ');
    return [`[${begin.map((start, axis) => `${start}:${start + lengths[axis]}`).join(', ')}]`, names];
  };
  const shown = (axes: readonly number[]): number[] => [
    ...new Array<number>(Math.min(grid.sizeOf(axes), MAX_CELLS)).keys(),
  ];
  const rows = shown(down).map((row) => shown(across).map((column) => cell(row, column)));
  const width = Math.max(...rows.flat(2).map(({ length }) => length));
  const border = `+${rows[0].map(() => '-'.repeat(width + 2)).join('+')}+`;
  const lines = rows.flatMap((cells) => [
    ...[0, 1].map((line) => `| ${cells.map((each) => each[line].padEnd(width)).join(' | ')} |`),
    border,
  ]);
  const isCut = Math.max(grid.sizeOf(down), grid.sizeOf(across)) > MAX_CELLS;
  return [`${formatShape(shape)} as ${text}`, border, ...lines, ...(isCut ? ['...'] : [])].join('\n');
}
