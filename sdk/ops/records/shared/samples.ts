// Small, fixed tensors for the records' samples.
import { allocate, infoOf, isFloat, type DType } from '../../../base/dtype.js';
import { sizeOf, type HostTensor, type Shape } from '../../../base/shape.js';
import type { Attrs } from '../../../contract/attrs.js';
import type { OpSample } from '../../../contract/op.js';

export const sample = (inputs: readonly HostTensor[], attrs?: Attrs): OpSample => ({ inputs, attrs });

/** A tensor of these numbers, as `dtype` holds them. */
export function tensorOf(dtype: DType, shape: Shape, numbers: readonly number[]): HostTensor {
  const convert = dtype === 'int64' ? BigInt : dtype === 'string' ? String : (infoOf(dtype)?.encode ?? Number);
  const data = allocate(dtype, numbers.length);
  numbers.forEach((number, i) => (data[i] = convert(number)));
  return { dtype, shape, data };
}

export const int = (value: number): HostTensor => tensorOf('int32', [], [value]);
export const ints = (...numbers: number[]): HostTensor => tensorOf('int32', [numbers.length], numbers);

/** The numbers 0 to 100 out of order, over and over. */
function scrambled(shape: Shape, variant: number): number[] {
  return Array.from({ length: sizeOf(shape) }, (_, i) => (i * 37 + variant * 59 + 7) % 101);
}

/**
 * Values of both signs. Floats lie within about 2 of zero. The first 101 of them are 0.04 apart, and 0.01 or more
 * from whole numbers and from those of the other variants (0 to 2), which keeps them off ties and kinks.
 */
export function values(dtype: DType, shape: Shape, variant = 0): HostTensor {
  const spread = (k: number) => {
    if (isFloat(dtype)) return (k - 50) / 25 + (variant + 1) / 100;
    return dtype === 'bool' ? k % 2 : dtype === 'uint8' ? (k % 19) * 14 : (k % 19) - 9;
  };
  return tensorOf(dtype, shape, scrambled(shape, variant).map(spread));
}

/** Values from 0.5 to 4, for divisors, roots and logarithms. */
export function positives(dtype: DType, shape: Shape, variant = 0): HostTensor {
  return tensorOf(
    dtype,
    shape,
    scrambled(shape, variant).map((k) => (isFloat(dtype) ? 0.5 + k / 32 : 1 + (k % 4))),
  );
}

/** Floats from `low` to `high`, for a function with a narrow domain. */
export function between(low: number, high: number): typeof values {
  return (dtype, shape, variant = 0) =>
    tensorOf(
      dtype,
      shape,
      scrambled(shape, variant).map((k) => low + (k * (high - low)) / 100),
    );
}
