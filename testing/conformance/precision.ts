// What a device really keeps of each float dtype, and the error that follows from it.
import { DTYPES, isFloat, type DType, type Precision, type Scalar, type ValueType } from '../../sdk/index.js';

const epsilonOf = (dtype: DType): number => DTYPES[dtype as ValueType].epsilon!;

/** The dtype that holds the elements of `dtype`. A device that keeps more than a dtype has still rounds to that dtype. */
export function storedAs(dtype: DType, precision: Precision): DType {
  const stored = precision[dtype as ValueType];
  return stored && epsilonOf(stored) > epsilonOf(dtype) ? stored : dtype;
}

/** The nearest value that `dtype` has. Only floats are rounded. */
export function roundTo<T extends Scalar>(dtype: DType, value: T): T {
  if (dtype === 'float32') return Math.fround(value as number) as T;
  const { encode, decode } = DTYPES[dtype as ValueType];
  return encode ? (decode!(encode(value as number)) as T) : value;
}

/** The least precise dtype that any float among `dtypes` is kept in. */
export function coarsestOf(dtypes: readonly DType[], precision: Precision): DType {
  const stored = dtypes.filter(isFloat).map((dtype) => storedAs(dtype, precision));
  return stored.reduce((a, b) => (epsilonOf(b) > epsilonOf(a) ? b : a), 'float64');
}

/** A 16-bit kernel computes in float32 and rounds once, perhaps by truncating. Several kernels round several times. */
export function defaultTolerance(stored: DType, kernels: 'one' | 'several'): number {
  if (stored === 'float64') return 1e-11;
  return stored === 'float32' ? 1e-5 : epsilonOf(stored) * (kernels === 'one' ? 1.5 : 8);
}
