// Arithmetic, logic and activations.
import type * as Core from '@tensorflow/tfjs-core';
import { sameShape, type Tensor } from '../../../sdk/index.js';
import * as ops from '../../../sdk/ops/index.js';
import { isPlaceable } from '../backend/contents.js';
import { castTo, decline, float, fused, longChain, numeric, type Mapping, type Mappings } from './mapping.js';

type Unary = (x: Tensor) => Tensor;
type Binary = (a: Tensor, b: Tensor) => Tensor;

function each<F>(table: Record<string, F>, map: (f: F) => Mapping): Mappings {
  return Object.fromEntries(Object.entries(table).map(([kernel, f]) => [kernel, map(f)]));
}

const whole =
  (round: Unary): Unary =>
  (x) =>
    x.dtype === 'float32' ? round(x) : x;

// prettier-ignore
const UNARY: Record<string, Unary> = {
  Abs: ops.abs, Neg: ops.neg, Square: ops.square, Sqrt: ops.sqrt, Rsqrt: ops.rsqrt,
  Expm1: ops.expm1, Log: ops.log, Log1p: ops.log1p, Sin: ops.sin, Cos: ops.cos, Erf: ops.erf,
  Relu: ops.relu, Relu6: ops.relu6, Elu: ops.elu, Softplus: ops.softplus, Sigmoid: ops.sigmoid, Tanh: ops.tanh,
  Floor: whole(ops.floor), Ceil: whole(ops.ceil), Round: whole(ops.round),
  LogicalNot: ops.logicalNot, ZerosLike: ops.zerosLike, OnesLike: ops.onesLike,
  Exp: (x) => ops.exp(float(x)),
  Reciprocal: (x) => (x.dtype === 'float32' ? ops.reciprocal(x) : decline('an integer may be zero')),
  IsNan: (x) => ops.isNaN(float(x)), IsInf: (x) => ops.isInf(float(x)), IsFinite: (x) => ops.isFinite(float(x)),
};

/** Each comes to a chain of ops on most devices. */
// prettier-ignore
const COMPOSED: Record<string, Unary> = {
  // TF.js's sign of NaN is 0.
  Sign: (x) => ops.sub(ops.cast(ops.greater(x, 0), x.dtype), ops.cast(ops.less(x, 0), x.dtype)),
  Selu: ops.selu, Tan: ops.tan,
  Sinh: ops.sinh, Cosh: ops.cosh, Asinh: ops.asinh, Acosh: ops.acosh, Atanh: ops.atanh,
};

/** TF.js gives 0 for an integer divided by zero, where our ops fail. */
function dividing(divide: Binary): Binary {
  return (a, b) => {
    if (a.dtype !== 'int32') return divide(a, b);
    const isZero = ops.equal(b, 0);
    return ops.where(isZero, 0, divide(a, ops.where(isZero, 1, b)));
  };
}

// prettier-ignore
const BINARY: Record<string, Binary> = {
  Add: ops.add, Sub: ops.sub, Multiply: ops.mul, RealDiv: dividing(ops.div), Mod: dividing(ops.mod),
  Maximum: ops.maximum, Minimum: ops.minimum, SquaredDifference: ops.squaredDifference,
  Equal: ops.equal, NotEqual: ops.notEqual, LogicalAnd: ops.logicalAnd, LogicalOr: ops.logicalOr,
  BitwiseAnd: ops.bitwiseAnd,
  FloorDiv: (a, b) => castTo(dividing(ops.floorDiv)(a, b), 'int32'),
};

const ORDER = { Less: ops.less, LessEqual: ops.lessEqual, Greater: ops.greater, GreaterEqual: ops.greaterEqual };

export const prelu: Binary = (x, alpha) => ops.where(ops.less(x, 0), ops.mul(x, alpha), x);

const toInt32 = (bound: number): number => Math.trunc(Math.min(2 ** 31 - 1, Math.max(-(2 ** 31), bound))) + 0;

export const ELEMENTWISE: Mappings = {
  ...each(
    UNARY,
    (f) =>
      ({ x }) =>
        f(x),
  ),
  ...each(COMPOSED, (f) => fused(({ x }) => f(x))),
  ...each({ Asin: ops.asin, Acos: ops.acos, Atan: ops.atan }, (f) => longChain(({ x }) => f(x))),
  Atan2: longChain(({ a, b }) => ops.atan2(a, b)),
  ...each(
    BINARY,
    (f) =>
      ({ a, b }) =>
        f(a, b),
  ),
  ...each<Binary>(
    ORDER,
    (f) =>
      ({ a, b }) =>
        f(numeric(a), numeric(b)),
  ),
  AddN: (terms) => ops.addN(Object.values(terms)),
  Pow({ a, b }, _, { known }) {
    if (b.dtype === 'int32' && !known('b')?.every((power) => power >= 0)) decline('an integer power may be negative');
    return ops.pow(a, b);
  },
  Cast: ({ x }, { dtype }: Core.CastAttrs) =>
    isPlaceable(dtype) ? ops.cast(x, dtype) : decline(`${dtype} tensors stay on the host`),
  ClipByValue: ({ x }, { clipValueMin: low, clipValueMax: high }: Core.ClipByValueAttrs) =>
    x.dtype === 'int32' ? ops.clipByValue(x, toInt32(low), toInt32(high)) : ops.clipByValue(x, low, high),
  Select({ condition, t, e }, _, { tf }) {
    if (!sameShape(condition.shape, t.shape)) decline('the condition picks whole rows');
    const dtype = tf.upcastType(t.dtype as 'int32', e.dtype as 'int32') as Tensor['dtype'];
    return ops.where(condition, castTo(t, dtype), castTo(e, dtype));
  },
  LeakyRelu: ({ x }, { alpha }: Core.LeakyReluAttrs) => ops.leakyRelu(float(x), alpha),
  Prelu: fused(({ x, alpha }) => prelu(float(x), float(alpha))),
  EluGrad: fused(({ dy, y }) => ops.where(ops.greaterEqual(y, 0), dy, ops.mul(dy, ops.add(y, 1)))),
  Step: fused(({ x }, { alpha }: Core.StepAttrs) => {
    const real = float(x);
    const rest = ops.where(ops.isNaN(real), real, alpha);
    return castTo(ops.where(ops.greater(real, 0), 1, rest), x.dtype);
  }),
  FusedBatchNorm: fused(({ x, mean, variance, scale, offset }, { varianceEpsilon }: Core.FusedBatchNormAttrs) => {
    const inverse = ops.rsqrt(ops.add(variance, varianceEpsilon ?? 0.001));
    const scaled = ops.mul(ops.sub(x, mean), scale ? ops.mul(inverse, scale) : inverse);
    if (!sameShape(scaled.shape, x.shape)) decline('the statistics have more axes than the input');
    return offset ? ops.add(scaled, offset) : scaled;
  }),
};
