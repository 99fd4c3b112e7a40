// Cutting tensors apart, and joining or padding them.
import { checkListLength, LIMITS } from '../../base/limits.js';
import { normalizeAxis } from '../../base/shape.js';
import type { Attrs } from '../../contract/attrs.js';
import { isTensor, isVariable, type Operand, type Tensor } from '../../contract/tensor.js';
import { call, callAll, callComposite, known, listOf, rankOf } from './call.js';

/** The length of an axis, where it is known. The op itself reports an axis that is not there. */
function lengthOf(x: Operand, axis: number): number | undefined {
  if (isTensor(x) || isVariable(x)) return typeof axis === 'number' ? x.shape.at(axis) : undefined;
  return Array.isArray(x) || ArrayBuffer.isView(x) ? (x as ArrayLike<unknown>).length : undefined;
}

/** Joins tensors along an axis that they have. */
export function concat(xs: readonly Operand[], axis: Operand = 0): Tensor {
  if (listOf('ConcatV2', xs).length !== 1) return call('ConcatV2', [...xs, axis]);
  if (typeof axis === 'number') normalizeAxis(axis, rankOf(xs[0]), 'concat: axis');
  return call('Identity', xs);
}

/** Joins tensors of one shape along a new axis. */
export const stack = (xs: readonly Operand[], axis = 0): Tensor => call('Pack', listOf('Pack', xs), { axis });
/** The slices of `x` along `axis`, each without that axis. */
export const unstack = (x: Operand, axis = 0): Tensor[] =>
  callAll('Unpack', [x], { axis, num: lengthOf(x, axis) ?? 0 });

/** Cuts `x` along `axis` into a number of equal parts, or into parts of the given lengths, one of which may be -1. */
export function split(x: Operand, parts: number | readonly number[] | Tensor, axis: Operand = 0): Tensor[] {
  if (typeof parts === 'number') return callAll('Split', [axis, x], { num_split: parts });
  return callAll('SplitV', [x, parts, axis], { num_split: lengthOf(parts, 0) });
}

/** The block that starts at `begin` and has lengths `size`, with one entry per axis. A size of -1 runs to the end. */
export const slice = (x: Operand, begin: Operand, size: Operand): Tensor => call('Slice', [x, begin, size]);

/** Bit `i` of each mask is about entry `i` of `begin`, `end` and `strides`. */
export interface SliceMasks {
  /** Starts at the edge, whatever `begin` says. */
  readonly beginMask?: number;
  /** Runs to the edge, whatever `end` says. */
  readonly endMask?: number;
  /** Stands for all the axes that no other entry covers. */
  readonly ellipsisMask?: number;
  /** Inserts an axis of length 1. */
  readonly newAxisMask?: number;
  /** Takes the one position `begin`, and drops the axis. */
  readonly shrinkAxisMask?: number;
}

function maskAttrs(given?: SliceMasks): Attrs {
  const masks = known('stridedSlice', given, 'beginMask', 'endMask', 'ellipsisMask', 'newAxisMask', 'shrinkAxisMask');
  return {
    begin_mask: masks.beginMask,
    end_mask: masks.endMask,
    ellipsis_mask: masks.ellipsisMask,
    new_axis_mask: masks.newAxisMask,
    shrink_axis_mask: masks.shrinkAxisMask,
  };
}

/** NumPy's `x[begin:end:stride, ...]`. Negative positions count from the end, and strides default to 1. */
export function stridedSlice(x: Operand, begin: Operand, end: Operand, strides?: Operand, masks?: SliceMasks): Tensor {
  const length = Math.max(lengthOf(begin, 0) ?? 0, 0);
  checkListLength('stridedSlice: begin', length);
  strides ??= new Array<number>(length).fill(1);
  return call('StridedSlice', [x, begin, end, strides], maskAttrs(masks));
}

/** Zeros of `shape`, with `dy` in the positions that `stridedSlice` would take. */
export function stridedSliceGrad(
  shape: Operand,
  begin: Operand,
  end: Operand,
  strides: Operand,
  dy: Operand,
  masks?: SliceMasks,
): Tensor {
  return call('StridedSliceGrad', [shape, begin, end, strides, dy], maskAttrs(masks));
}

/** Surrounds `x` with `value`, or zeros. `paddings` has a `[before, after]` pair for each axis. */
export function pad(x: Operand, paddings: Operand, value?: Operand): Tensor {
  return value === undefined ? call('Pad', [x, paddings]) : call('PadV2', [x, paddings, value]);
}

/** Surrounds `x` with its mirror images. `SYMMETRIC` repeats the edge, and `REFLECT` does not. */
export function mirrorPad(x: Operand, paddings: Operand, mode: 'REFLECT' | 'SYMMETRIC' = 'REFLECT'): Tensor {
  return callComposite('MirrorPad', [x, paddings], { mode });
}

/** An int32 vector, or an array of numbers and int32 scalar tensors, with one entry for each axis. */
export type Starts = Operand | readonly Operand[];

function joined(starts: Starts): Tensor | undefined {
  // The op refuses a longer list.
  return Array.isArray(starts) && starts.length <= LIMITS.rank && starts.some((x) => isTensor(x) || isVariable(x))
    ? stack(starts)
    : undefined;
}

/** The block of `sizes` at `starts`, which stay on the device. A block that would stick out is moved inside. */
export function dynamicSlice(x: Operand, starts: Starts, sizes: Operand): Tensor {
  using vector = joined(starts);
  return callComposite('DynamicSlice', [x, vector ?? (starts as Operand), sizes]);
}

/** `x` with `update` in place of the block that `dynamicSlice` would take. */
export function dynamicUpdateSlice(x: Operand, update: Operand, starts: Starts): Tensor {
  using vector = joined(starts);
  return callComposite('DynamicUpdateSlice', [x, update, vector ?? (starts as Operand)]);
}

/** Each matrix of `x` with zeros above a diagonal: 0 is the main one, and 1 the one above it. */
export const tril = (x: Operand, diagonal = 0): Tensor => callComposite('Trilu', [x], { diagonal });
/** Each matrix of `x` with zeros below a diagonal: 0 is the main one, and 1 the one above it. */
export const triu = (x: Operand, diagonal = 0): Tensor => callComposite('Trilu', [x], { upper: true, diagonal });
