// Ops that take or give indices.
import { isNarrow, type DType } from '../../base/dtype.js';
import { isTensor, isVariable, type Operand, type Tensor } from '../../contract/tensor.js';
import { call, callComposite, known } from './call.js';

/**
 * The slices of `x` at `indices` along `axis`. The first `batchDims` axes of `x` and `indices` are matched up.
 * An index out of range fails the result.
 */
export function gather(x: Operand, indices: Operand, axis: Operand = 0, options?: { batchDims?: number }): Tensor {
  return call('GatherV2', [x, indices, axis], { batch_dims: known('gather', options, 'batchDims').batchDims });
}

/** Adds each slice of `x` to the row that its id names, among `count` rows. Negative ids are dropped. */
export const unsortedSegmentSum = (x: Operand, ids: Operand, count: Operand): Tensor =>
  call('UnsortedSegmentSum', [x, ids, count]);

export interface CoordinateOptions {
  /** An index out of range fails the result by default. With `IGNORE` it reads zeros and writes nothing. */
  readonly badIndices?: 'ERROR' | 'IGNORE';
}

function policy(where: string, options: CoordinateOptions | undefined): { bad_indices_policy: string | undefined } {
  return { bad_indices_policy: known(where, options, 'badIndices').badIndices };
}

/** The slices of `x` that `indices` name. Their last axis holds coordinates on the leading axes of `x`. */
export function gatherNd(x: Operand, indices: Operand, options?: CoordinateOptions): Tensor {
  return callComposite('GatherNd', [x, indices], policy('gatherNd', options));
}

/** Zeros of `shape`, with each of `updates` added where `gatherNd` would read it. */
export function scatterNd(indices: Operand, updates: Operand, shape: Operand, options?: CoordinateOptions): Tensor {
  return callComposite('ScatterNd', [indices, updates, shape], policy('scatterNd', options));
}

/** `x` with the slices that `gatherNd` would read replaced by `updates`. Of several for one slice, the last counts. */
export function scatterUpdate(x: Operand, indices: Operand, updates: Operand, options?: CoordinateOptions): Tensor {
  return callComposite('TensorScatterUpdate', [x, indices, updates], policy('scatterUpdate', options));
}

export interface BincountOptions {
  /** What each element counts for, in place of an int32 1. */
  readonly weights?: Operand;
  /** Gives 1 for any count above 0. */
  readonly binary?: boolean;
}

/** How often each of 0 to `size - 1` occurs in a vector, or in each row of a matrix. A negative value fails the result. */
export function bincount(x: Operand, size: Operand, options?: BincountOptions): Tensor {
  const { weights = new Int32Array(0), binary } = known('bincount', options, 'weights', 'binary');
  return callComposite('DenseBincount', [x, size, weights], { binary_output: binary });
}

export interface OneHotOptions {
  /** The value at each index; 1 by default. */
  readonly on?: Operand;
  /** The value elsewhere; 0 by default. */
  readonly off?: Operand;
  /** Where the new axis goes; last by default. */
  readonly axis?: number;
  /** The default is that of `on` and `off`, and float32 for numbers. */
  readonly dtype?: DType;
}

/** Marks each index on a new axis of length `depth`. An index out of range marks nothing. */
export function oneHot(indices: Operand, depth: Operand, options?: OneHotOptions): Tensor {
  const { on, off, axis, dtype } = known('oneHot', options, 'on', 'off', 'axis', 'dtype');
  const [one, zero] = dtype === 'bool' ? [true, false] : [1, 0];
  return call('OneHot', [indices, depth, on ?? one, off ?? zero], { axis, T: dtype });
}

/** The coordinates of the elements that are not zero, one int64 row each. It waits for the values of `x`. */
export function argWhere(x: Operand): Tensor {
  using marks = (isTensor(x) || isVariable(x)) && isNarrow(x.dtype) ? call('NotEqual', [x, 0]) : undefined;
  return call('Where', [marks ?? x]);
}
