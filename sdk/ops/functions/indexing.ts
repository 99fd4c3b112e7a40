// Ops that take or give indices.
import type { DType } from '../../base/dtype.js';
import type { Operand, Tensor } from '../../contract/tensor.js';
import { call, known } from './call.js';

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
export const argWhere = (x: Operand): Tensor => call('Where', [x]);
