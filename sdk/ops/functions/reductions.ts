// Reductions, and other ops that run along an axis.
import type { Operand, Tensor } from '../../contract/tensor.js';
import { axesOf, call, callAll, callComposite, known } from './call.js';

export interface ReduceOptions {
  /** Keeps each reduced axis, with length 1. */
  readonly keepDims?: boolean;
}

/** Reduces `x` over one axis or a list of them; over all if `axes` is left out. Negative axes count from the end. */
export type Reduction = (x: Operand, axes?: Operand | null, options?: ReduceOptions) => Tensor;

function reduction(op: string): Reduction {
  return (x, axes, options) => call(op, [x, axes ?? axesOf(x)], { keep_dims: known(op, options, 'keepDims').keepDims });
}

export interface IndexOptions {
  /** The dtype of the indices. The default is int32, which more devices store. */
  readonly dtype?: 'int32' | 'int64';
}

/** The sum over `axes`, or of everything. */
export const sum = reduction('Sum');
/** The mean over `axes`, or of everything. Integers truncate towards zero. */
export const mean = reduction('Mean');
/** The product over `axes`, or of everything. */
export const prod = reduction('Prod');
/** The largest element over `axes`, or of everything; NaN if any is NaN. */
export const max = reduction('Max');
/** The smallest element over `axes`, or of everything; NaN if any is NaN. */
export const min = reduction('Min');
/** Whether every element is true, over `axes` or everything. */
export const all = reduction('All');
/** Whether some element is true, over `axes` or everything. */
export const any = reduction('Any');

/** The index of the largest element along `axis`; the lowest index at a tie. */
export function argMax(x: Operand, axis: Operand = 0, options?: IndexOptions): Tensor {
  return call('ArgMax', [x, axis], { output_type: known('argMax', options, 'dtype').dtype ?? 'int32' });
}

/** The index of the smallest element along `axis`; the lowest index at a tie. */
export function argMin(x: Operand, axis: Operand = 0, options?: IndexOptions): Tensor {
  return call('ArgMin', [x, axis], { output_type: known('argMin', options, 'dtype').dtype ?? 'int32' });
}

export interface CumsumOptions {
  /** Leaves each element out of its own sum or product. */
  readonly exclusive?: boolean;
  /** Runs from the end of the axis. */
  readonly reverse?: boolean;
}

/** Running sums along `axis`. */
export function cumsum(x: Operand, axis: Operand = 0, options?: CumsumOptions): Tensor {
  return call('Cumsum', [x, axis], known('cumsum', options, 'exclusive', 'reverse'));
}

/** Running products along `axis`. */
export function cumprod(x: Operand, axis: Operand = 0, options?: CumsumOptions): Tensor {
  return callComposite('Cumprod', [x, axis], known('cumprod', options, 'exclusive', 'reverse'));
}

/** The `k` largest elements along the last axis, largest first, and where they are. */
export function topK(x: Operand, k: Operand = 1, options?: IndexOptions): { values: Tensor; indices: Tensor } {
  const [values, indices] = callAll('TopKV2', [x, k], { index_type: known('topK', options, 'dtype').dtype });
  return { values, indices };
}
