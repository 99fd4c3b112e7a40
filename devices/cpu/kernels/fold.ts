// Plans the folding of one axis, in passes over blocks of a fixed length.
import type { Lanes } from '../codegen/lanes.js';
import {
  renderReduce,
  renderShortRows,
  SHORT_ROW,
  type Fold,
  type ReduceCode,
  type ShortRowCode,
} from '../codegen/reduce.js';
import type { Head, KernelStep } from '../kernel.js';
import type { Machine } from '../machine.js';
import { aligned, CACHED_ELEMENTS, ceilDiv, ELEMENTS_PER_CALL, groupedStep, template } from './steps.js';

/** An array seen as [outer, length, inner], of which the middle axis is folded. */
export interface FoldedAxis {
  readonly outer: number;
  readonly length: number;
  readonly inner: number;
}

export interface FoldPlaces {
  /** An address, or a fused head that computes the elements as they are needed. */
  readonly from: number | Head;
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
/** The same for elements that a head makes. Shorter runs of its inputs are prefetched badly, and took 1.5 times as long. */
const HEAD_UNITS_AT_ONCE = 16;
/** Where a head's elements lie in the scratch space, after the partial results. */
const HEAD_SCRATCH = 64 << 10;

const reduceCode = template<ReduceCode, [Fold, Lanes]>(renderReduce);
const shortRowCode = template<ShortRowCode, [Fold, Lanes, number]>(renderShortRows);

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

export function foldSteps(
  machine: Machine,
  fold: Fold,
  lanes: Lanes,
  axis: FoldedAxis,
  places: FoldPlaces,
): KernelStep[] {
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
): KernelStep {
  const { outer, length, inner } = axis;
  const { size } = lanes;
  const pitch = inner * size;
  const isMade = typeof from !== 'number';
  const made = machine.scratch + HEAD_SCRATCH;
  /** The address of `lines` runs of `run` elements, from element `first` on. If they are made, they lie end to end. */
  const locate = (first: number, lines: number, run: number): number => {
    if (!isMade) return from + first * size;
    if (run === inner) from(made, first, first + lines * run);
    else for (let line = 0; line < lines; line++, first += inner) from(made + line * run * size, first, first + run);
    return made;
  };

  if (blocks === 1 && inner <= COLUMN_UNIT) {
    const isShort = inner === 1 && length > 0 && length <= SHORT_ROW && size > 1 && fold !== 'dot';
    const short = isShort ? shortRowCode(machine, fold, lanes, length) : undefined;
    const code = isShort ? undefined : reduceCode(machine, fold, lanes);
    const bytes = length * pitch;
    const foldWhole = (_: number, begin: number, end: number) => {
      const [target, source] = [to + begin * pitch, locate(begin * length * inner, (end - begin) * length, inner)];
      if (!code) short!.rows(target, source, end - begin, divisor);
      else if (inner === 1) code.rows(target, source, bytes, end - begin, bytes, weights, divisor);
      else code.columns(target, source, pitch, length, pitch, weights, divisor, machine.scratch, end - begin);
    };
    return groupedStep(1, outer, foldWhole, ceilDiv(isMade ? CACHED_ELEMENTS : ELEMENTS_PER_CALL, length * inner + 1));
  }

  const code = reduceCode(machine, fold, lanes);
  const block = blockOf(axis);
  const foldBlock = (group: number, begin: number, end: number) => {
    const first = (group % blocks) * block;
    const count = Math.min(block, length - first);
    const left = begin * COLUMN_UNIT;
    const columns = Math.min(end * COLUMN_UNIT, inner) - left;
    const source = locate((Math.floor(group / blocks) * length + first) * inner + left, count, columns);
    const [target, width, factors] = [to + group * pitch + left * size, columns * size, weights + first * size];
    if (inner === 1) code.rows(target, source, 0, 1, count * size, factors, divisor);
    else code.columns(target, source, isMade ? width : pitch, count, width, factors, divisor, machine.scratch, 1);
  };
  const atOnce = isMade ? HEAD_UNITS_AT_ONCE : COLUMN_UNITS_AT_ONCE;
  return groupedStep(outer * blocks, ceilDiv(inner, COLUMN_UNIT), foldBlock, atOnce);
}
