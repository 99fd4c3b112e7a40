// Plans the folding of one axis, in passes over blocks of a fixed length.
import type { Lanes } from '../codegen/lanes.js';
import { renderReduce, type Fold, type ReduceCode } from '../codegen/reduce.js';
import type { Step } from '../kernel.js';
import type { Machine } from '../machine.js';
import { aligned, ceilDiv, ELEMENTS_PER_CALL, groupedStep, template } from './steps.js';

/** An array seen as [outer, length, inner], of which the middle axis is folded. */
export interface FoldedAxis {
  readonly outer: number;
  readonly length: number;
  readonly inner: number;
}

export interface FoldPlaces {
  readonly from: number;
  readonly to: number;
  /** Room for `foldWorkspace` bytes. */
  readonly workspace: number;
  readonly weights?: number;
  readonly divisor?: number;
}

// No chain of additions is longer than 128, so rounding grows with the logarithm of the length. Blocks are also
// what threads share out, which is why their length depends on nothing but the shape.
const ROW_BLOCK = 2048;
const COLUMN_BLOCK = 256;
/** Columns in a unit of work, and the most units whose partial results are kept together in the first-level cache. */
const COLUMN_UNIT = 64;
const COLUMN_UNITS_AT_ONCE = 32;

const reduceCode = template<ReduceCode, [Fold, Lanes]>(renderReduce);

function blockOf({ inner }: FoldedAxis): number {
  return inner === 1 ? ROW_BLOCK : COLUMN_BLOCK;
}

/** What is left to fold once each block is folded. */
function afterPass(axis: FoldedAxis): FoldedAxis {
  return { ...axis, length: Math.max(1, ceilDiv(axis.length, blockOf(axis))) };
}

export function bytesOfAxis({ outer, length, inner }: FoldedAxis, lanes: Lanes): number {
  return aligned(outer * length * inner * lanes.size);
}

export function foldWorkspace(axis: FoldedAxis, lanes: Lanes): number {
  const rest = afterPass(axis);
  return rest.length === 1 ? 0 : bytesOfAxis(rest, lanes) + foldWorkspace(rest, lanes);
}

export function foldSteps(machine: Machine, fold: Fold, lanes: Lanes, axis: FoldedAxis, places: FoldPlaces): Step[] {
  const rest = afterPass(axis);
  if (rest.length === 1) return [passStep(machine, fold, lanes, axis, 1, places)];
  const { workspace } = places;
  const later = { ...places, from: workspace, workspace: workspace + bytesOfAxis(rest, lanes) };
  return [
    passStep(machine, fold === 'mean' ? 'sum' : fold, lanes, axis, rest.length, { ...places, to: workspace }),
    ...foldSteps(machine, fold === 'dot' ? 'sum' : fold, lanes, rest, later),
  ];
}

/** Folds [outer, length, inner] to [outer, blocks, inner]. */
function passStep(
  machine: Machine,
  fold: Fold,
  lanes: Lanes,
  axis: FoldedAxis,
  blocks: number,
  { from, to, weights = 0, divisor = 1 }: FoldPlaces,
): Step {
  const code = reduceCode(machine, fold, lanes);
  const { outer, length, inner } = axis;
  const { size } = lanes;
  const pitch = inner * size;

  if (blocks === 1 && inner <= COLUMN_UNIT) {
    const bytes = length * pitch;
    const foldWhole = (_: number, begin: number, end: number) => {
      const [target, source] = [to + begin * pitch, from + begin * bytes];
      if (inner === 1) code.rows(target, source, bytes, end - begin, bytes, weights, divisor);
      else code.columns(target, source, pitch, length, pitch, weights, divisor, machine.scratch, end - begin);
    };
    return groupedStep(1, outer, foldWhole, ceilDiv(ELEMENTS_PER_CALL, length * inner + 1));
  }

  const block = blockOf(axis);
  const foldBlock = (group: number, begin: number, end: number) => {
    const first = (group % blocks) * block;
    const count = Math.min(block, length - first);
    const left = begin * COLUMN_UNIT * size;
    const source = from + (Math.floor(group / blocks) * length + first) * pitch + left;
    const target = to + group * pitch + left;
    const width = Math.min(end * COLUMN_UNIT * size, pitch) - left;
    if (inner === 1) code.rows(target, source, 0, 1, count * size, weights + first * size, divisor);
    else code.columns(target, source, pitch, count, width, weights + first * size, divisor, machine.scratch, 1);
  };
  return groupedStep(outer * blocks, ceilDiv(inner, COLUMN_UNIT), foldBlock, COLUMN_UNITS_AT_ONCE);
}
