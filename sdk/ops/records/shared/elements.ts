// How reference kernels address elements and add them up, whatever their dtype.
import { allocate, isInteger, type DType, type TensorData } from '../../../base/dtype.js';
import { LIMITS } from '../../../base/limits.js';
import { sizeOf, stridesOf, type HostTensor, type Shape, type TensorSpec } from '../../../base/shape.js';
import { StatusError } from '../../../base/status.js';

/**
 * Any tensor's data, typed as numbers. An int64 or string element is really a bigint or a string, so code that is
 * not about one dtype only moves elements, compares them, or combines them through an `Arithmetic`.
 */
export type Elements = Float64Array;

export const elementsOf = ({ data }: HostTensor): Elements => data as Elements;

/** Zeros, or empty strings, for an output. */
export const blank = ({ dtype, shape }: TensorSpec): Elements => allocate(dtype, sizeOf(shape)) as Elements;

/** A table of `length` positions. */
export function indexTable(length: number, positionOf: (i: number) => number): Int32Array {
  if (length > LIMITS.indexTable) {
    throw new StatusError(
      'RESOURCE_EXHAUSTED',
      `without a kernel of the device's own it needs a table of ${length} positions, over the limit of ${LIMITS.indexTable}. Work in pieces.`,
    );
  }
  const table = new Int32Array(length);
  for (let i = 0; i < length; i++) table[i] = positionOf(i);
  return table;
}

/** For each position of `shape`, in row-major order, the sum of what its coordinates each contribute. */
export function offsetsOf(shape: Shape, contribution: (axis: number, coordinate: number) => number): Uint32Array {
  const offsets = new Uint32Array(sizeOf(shape));
  if (offsets.length === 0) return offsets;
  for (let axis = shape.length - 1, filled = 1; axis >= 0; filled *= shape[axis--]) {
    // Backwards, so that the first block is overwritten last.
    for (let coordinate = shape[axis] - 1; coordinate >= 0; coordinate--) {
      const offset = contribution(axis, coordinate);
      for (let i = 0; i < filled; i++) offsets[coordinate * filled + i] = offsets[i] + offset;
    }
  }
  return offsets;
}

/** For each position of `target`, the offset of the element of `source` that broadcasts to it. */
export function broadcastOffsets(source: Shape, target: Shape): Uint32Array {
  const [strides, added] = [stridesOf(source), target.length - source.length];
  return offsetsOf(target, (axis, i) => (axis < added || source[axis - added] === 1 ? 0 : i * strides[axis - added]));
}

export function takeElements(x: HostTensor, offsets: Uint32Array): TensorData {
  const [source, taken] = [elementsOf(x), blank({ dtype: x.dtype, shape: [offsets.length] })];
  for (let i = 0; i < offsets.length; i++) taken[i] = source[offsets[i]];
  return taken;
}

export function putElements(target: Elements, offsets: Uint32Array, x: HostTensor): TensorData {
  const source = elementsOf(x);
  for (let i = 0; i < offsets.length; i++) target[offsets[i]] = source[i];
  return target;
}

/** The elements of `x` broadcast to `shape`; its own data if nothing stretches. */
export function stretched(x: HostTensor, shape: Shape): Elements {
  if (x.data.length === sizeOf(shape)) return elementsOf(x);
  return takeElements(x, broadcastOffsets(x.shape, shape)) as Elements;
}

/** Sums and products of elements. Floats are exact to double precision, and integers wrap. */
export interface Arithmetic {
  readonly zero: number;
  readonly one: number;
  readonly add: (a: number, b: number) => number;
  readonly mul: (a: number, b: number) => number;
}

const FLOATS: Arithmetic = { zero: 0, one: 1, add: (a, b) => a + b, mul: (a, b) => a * b };
const SMALL_INTEGERS: Arithmetic = { zero: 0, one: 1, add: (a, b) => (a + b) | 0, mul: Math.imul };
const BIG_INTEGERS = {
  zero: 0n,
  one: 1n,
  add: (a: bigint, b: bigint) => a + b,
  mul: (a: bigint, b: bigint) => BigInt.asIntN(64, a * b),
} as unknown as Arithmetic;

export function arithmeticOf(dtype: DType): Arithmetic {
  return dtype === 'int64' ? BIG_INTEGERS : isInteger(dtype) ? SMALL_INTEGERS : FLOATS;
}

/** Lets `work` add into zeros that are wide enough to round only once, at the end. */
export function accumulate(output: TensorSpec, work: (sums: Elements, arithmetic: Arithmetic) => void): TensorData {
  const sums = blank({ dtype: output.dtype === 'int64' ? 'int64' : 'float64', shape: output.shape });
  work(sums, arithmeticOf(output.dtype));
  const result = blank(output);
  result.set(sums);
  return result;
}
