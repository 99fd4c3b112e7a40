// Elementwise arithmetic. Operands broadcast as in NumPy, and integers wrap.
import type { Operand, Tensor } from '../../contract/tensor.js';
import { call, callComposite, listOf } from './call.js';

/** `a + b`. */
export const add = (a: Operand, b: Operand): Tensor => call('AddV2', [a, b]);
/** `a - b`. */
export const sub = (a: Operand, b: Operand): Tensor => call('Sub', [a, b]);
/** `a * b`. */
export const mul = (a: Operand, b: Operand): Tensor => call('Mul', [a, b]);
/** `a / b`. Integers truncate towards zero, and fail on a zero divisor. */
export const div = (a: Operand, b: Operand): Tensor => call('RealDiv', [a, b]);
/** `a / b`, and 0 where `b` is 0. */
export const divNoNan = (a: Operand, b: Operand): Tensor => call('DivNoNan', [a, b]);
/** `a / b` rounded down. Integers fail on a zero divisor. */
export const floorDiv = (a: Operand, b: Operand): Tensor => call('FloorDiv', [a, b]);
/** The remainder of `floorDiv`, which has the sign of `b`. */
export const mod = (a: Operand, b: Operand): Tensor => call('FloorMod', [a, b]);
/** `a` to the power `b`. Integers fail on a negative exponent. */
export const pow = (a: Operand, b: Operand): Tensor => call('Pow', [a, b]);
/** The larger of `a` and `b`; NaN if either is NaN. */
export const maximum = (a: Operand, b: Operand): Tensor => call('Maximum', [a, b]);
/** The smaller of `a` and `b`; NaN if either is NaN. */
export const minimum = (a: Operand, b: Operand): Tensor => call('Minimum', [a, b]);
/** `(a - b) ** 2`. */
export const squaredDifference = (a: Operand, b: Operand): Tensor => call('SquaredDifference', [a, b]);
/** The sum of tensors that have one shape. */
export const addN = (terms: readonly Operand[]): Tensor => call('AddN', listOf('AddN', terms));
/** `x` held between `low` and `high`, each a scalar or of the shape of `x`. */
export const clipByValue = (x: Operand, low: Operand, high: Operand): Tensor => call('ClipByValue', [x, low, high]);

/** `-x`. */
export const neg = (x: Operand): Tensor => call('Neg', [x]);
/** The absolute value. */
export const abs = (x: Operand): Tensor => call('Abs', [x]);
/** -1, 0 or 1; NaN stays NaN. */
export const sign = (x: Operand): Tensor => call('Sign', [x]);
/** `x * x`. */
export const square = (x: Operand): Tensor => call('Square', [x]);
/** The square root. */
export const sqrt = (x: Operand): Tensor => call('Sqrt', [x]);
/** `1 / sqrt(x)`. */
export const rsqrt = (x: Operand): Tensor => call('Rsqrt', [x]);
/** `1 / x`. */
export const reciprocal = (x: Operand): Tensor => call('Reciprocal', [x]);
/** `e ** x`. */
export const exp = (x: Operand): Tensor => call('Exp', [x]);
/** `exp(x) - 1`, accurate near zero. */
export const expm1 = (x: Operand): Tensor => call('Expm1', [x]);
/** The natural logarithm. */
export const log = (x: Operand): Tensor => call('Log', [x]);
/** `log(1 + x)`, accurate near zero. */
export const log1p = (x: Operand): Tensor => call('Log1p', [x]);
/** The sine of radians. */
export const sin = (x: Operand): Tensor => call('Sin', [x]);
/** The cosine of radians. */
export const cos = (x: Operand): Tensor => call('Cos', [x]);
/** The tangent of radians. */
export const tan = (x: Operand): Tensor => callComposite('Tan', [x]);
/** The inverse sine, from -π/2 to π/2. */
export const asin = (x: Operand): Tensor => callComposite('Asin', [x]);
/** The inverse cosine, from 0 to π. */
export const acos = (x: Operand): Tensor => callComposite('Acos', [x]);
/** The inverse tangent, from -π/2 to π/2. */
export const atan = (x: Operand): Tensor => callComposite('Atan', [x]);
/** The angle of the point `(x, y)`, from -π to π. */
export const atan2 = (y: Operand, x: Operand): Tensor => callComposite('Atan2', [y, x]);
/** The hyperbolic sine. */
export const sinh = (x: Operand): Tensor => callComposite('Sinh', [x]);
/** The hyperbolic cosine. */
export const cosh = (x: Operand): Tensor => callComposite('Cosh', [x]);
/** The inverse hyperbolic sine. */
export const asinh = (x: Operand): Tensor => callComposite('Asinh', [x]);
/** The inverse hyperbolic cosine. */
export const acosh = (x: Operand): Tensor => callComposite('Acosh', [x]);
/** The inverse hyperbolic tangent. */
export const atanh = (x: Operand): Tensor => callComposite('Atanh', [x]);
/** Gauss's error function. */
export const erf = (x: Operand): Tensor => call('Erf', [x]);
/** Rounds down. */
export const floor = (x: Operand): Tensor => call('Floor', [x]);
/** Rounds up. */
export const ceil = (x: Operand): Tensor => call('Ceil', [x]);
/** Rounds to the nearest whole number, ties to even. */
export const round = (x: Operand): Tensor => call('Round', [x]);
