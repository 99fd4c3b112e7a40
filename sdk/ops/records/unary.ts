// Mathematical functions of one input.
import { FLOAT_TYPES, isFloat, NUMBER_TYPES } from '../../base/dtype.js';
import { expr } from '../../contract/expr.js';
import type { Tensor } from '../../contract/tensor.js';
import { polynomial, unaryOp } from './shared/elementwise.js';
import { divisor, erf, roundHalfToEven } from './shared/numerics.js';
import { positives } from './shared/samples.js';
import { SIGNED_TYPES } from './shared/signature.js';
import * as ops from '../index.js';

/** Within 3e-7: Taylor's series near zero, and formula 7.1.26 of Abramowitz and Stegun elsewhere. */
function approximateErf(x: Tensor): Tensor {
  const squared = ops.square(x);
  const terms = [1, -1 / 3, 1 / 10, -1 / 42, 1 / 216, -1 / 1320].map((term) => (2 * term) / Math.sqrt(Math.PI));
  const t = ops.div(1, ops.add(ops.mul(ops.abs(x), 0.3275911), 1));
  const tail = polynomial(t, [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]);
  const far = ops.mul(ops.sign(x), ops.sub(1, ops.mul(tail, ops.exp(ops.neg(squared)))));
  return ops.where(ops.less(squared, 0.25), ops.mul(x, polynomial(squared, terms)), far);
}

/** From 2 ** 23 on, a float32 is whole already. */
function floorByCasts(x: Tensor): Tensor {
  const whole = ops.cast(ops.cast(x, 'int32'), x.dtype);
  const hasFraction = ops.logicalAnd(ops.less(ops.abs(x), 2 ** 23), ops.notEqual(whole, x));
  return ops.where(hasFraction, ops.where(ops.less(x, 0), ops.sub(whole, 1), whole), x);
}

export const UNARY_OPS = [
  unaryOp('Neg', {
    linear: true,
    types: SIGNED_TYPES,
    compute: (x) => -x,
    scalar: expr.neg,
    decompose: (x) => ops.mul(x, -1),
    gradients: [(dy) => ops.neg(dy)],
  }),
  unaryOp('Abs', {
    types: SIGNED_TYPES,
    compute: Math.abs,
    computeAs: { int64: (x) => (x < 0n ? -x : x) },
    scalar: expr.abs,
    // Adding zero turns -0 into 0.
    decompose: (x) => ops.where(ops.less(x, 0), ops.neg(x), ops.add(x, 0)),
    gradients: [(dy, x) => ops.mul(dy, ops.sign(x))],
  }),
  unaryOp('Sign', {
    types: SIGNED_TYPES,
    compute: Math.sign,
    computeAs: { int64: (x) => BigInt(Math.sign(Number(x))) },
    scalar: (x) => expr.select(expr.lt(0, x), expr.constant(1, x.dtype), expr.select(expr.lt(x, 0), -1, x)),
    decompose: (x) => ops.where(ops.greater(x, 0), 1, ops.where(ops.less(x, 0), -1, x)),
    gradients: [(dy) => ops.zerosLike(dy)],
  }),
  unaryOp('Square', {
    types: NUMBER_TYPES,
    compute: (x) => x * x,
    computeAs: { int32: (x) => Math.imul(x, x) },
    scalar: (x) => expr.mul(x, x),
    decompose: (x) => ops.mul(x, x),
    gradients: [(dy, x) => ops.mul(dy, ops.add(x, x))],
  }),
  unaryOp('Sqrt', {
    types: FLOAT_TYPES,
    compute: Math.sqrt,
    scalar: expr.sqrt,
    gradients: [(dy, _x, y) => ops.div(dy, ops.add(y, y))],
    domains: [positives],
  }),
  unaryOp('Rsqrt', {
    types: FLOAT_TYPES,
    compute: (x) => 1 / Math.sqrt(x),
    scalar: (x) => expr.div(1, expr.sqrt(x)),
    decompose: (x) => ops.div(1, ops.sqrt(x)),
    gradients: [(dy, _x, y) => ops.mul(ops.mul(ops.mul(dy, -0.5), y), ops.square(y))],
    domains: [positives],
  }),
  unaryOp('Reciprocal', {
    types: SIGNED_TYPES,
    compute: (x) => 1 / x,
    computeAs: { int32: (x) => 1 / divisor(x), int64: (x) => 1n / divisor(x) },
    scalar: (x) => (isFloat(x.dtype) ? expr.div(1, x) : undefined),
    decompose: (x) => ops.div(1, x),
    gradients: [(dy, _x, y) => ops.neg(ops.mul(dy, ops.square(y)))],
    domains: [positives],
  }),
  unaryOp('Exp', {
    types: FLOAT_TYPES,
    compute: Math.exp,
    scalar: expr.exp,
    gradients: [(dy, _x, y) => ops.mul(dy, y)],
  }),
  unaryOp('Expm1', {
    types: FLOAT_TYPES,
    compute: Math.expm1,
    scalar: expr.expm1,
    // Near zero, exp(x) - 1 cancels; 2 sinh(x / 2) exp(x / 2), with sinh as a series, does not.
    decompose(x) {
      const half = ops.mul(x, 0.5);
      const squared = ops.square(half);
      const series = [110, 72, 42, 20, 6].reduce(
        (tail, step) => ops.add(1, ops.mul(tail, ops.div(squared, step))),
        ops.onesLike(x),
      );
      return ops.where(ops.less(squared, 1 / 16), ops.mul(ops.mul(x, series), ops.exp(half)), ops.sub(ops.exp(x), 1));
    },
    gradients: [(dy, x) => ops.mul(dy, ops.exp(x))],
  }),
  unaryOp('Log', {
    types: FLOAT_TYPES,
    compute: Math.log,
    scalar: expr.log,
    gradients: [(dy, x) => ops.div(dy, x)],
    domains: [positives],
  }),
  unaryOp('Log1p', {
    types: FLOAT_TYPES,
    compute: Math.log1p,
    scalar: expr.log1p,
    // The ratio of x to what survived of it in 1 + x corrects the rounding of that sum.
    decompose(x) {
      const sum = ops.add(x, 1);
      const corrected = ops.mul(ops.log(sum), ops.div(x, ops.sub(sum, 1)));
      return ops.where(ops.equal(sum, 1), x, ops.where(ops.equal(x, Infinity), x, corrected));
    },
    gradients: [(dy, x) => ops.div(dy, ops.add(x, 1))],
    domains: [positives],
  }),
  unaryOp('Sin', {
    types: FLOAT_TYPES,
    compute: Math.sin,
    scalar: expr.sin,
    gradients: [(dy, x) => ops.mul(dy, ops.cos(x))],
  }),
  unaryOp('Cos', {
    types: FLOAT_TYPES,
    compute: Math.cos,
    scalar: expr.cos,
    gradients: [(dy, x) => ops.neg(ops.mul(dy, ops.sin(x)))],
  }),
  unaryOp('Erf', {
    types: FLOAT_TYPES,
    compute: erf,
    scalar: expr.erf,
    decompose: (x) => (x.dtype === 'float32' ? approximateErf(x) : undefined),
    prefersFallback: true,
    gradients: [(dy, x) => ops.mul(ops.mul(dy, 2 / Math.sqrt(Math.PI)), ops.exp(ops.neg(ops.square(x))))],
  }),
  unaryOp('Floor', {
    types: FLOAT_TYPES,
    compute: Math.floor,
    scalar: expr.floor,
    decompose: (x) => (x.dtype === 'float32' ? floorByCasts(x) : undefined),
    prefersFallback: true,
  }),
  unaryOp('Ceil', {
    types: FLOAT_TYPES,
    compute: Math.ceil,
    scalar: expr.ceil,
    decompose: (x) => ops.neg(ops.floor(ops.neg(x))),
  }),
  unaryOp('Round', {
    types: SIGNED_TYPES,
    compute: roundHalfToEven,
    computeAs: { int64: (x) => x },
    scalar: (x) => (isFloat(x.dtype) ? expr.round(x) : x),
  }),
];
