// Trigonometric and hyperbolic functions and Erfc, each with a small relative error over its whole range.
import type { Tensor } from '../../../sdk/index.js';
import * as ops from '../../../sdk/ops/index.js';
import { count, type Rewrites } from './rewrite.js';

/**
 * For a >= 0 and t = 3 / (3 + a), erfc(a) = exp(-a * a) * t * P(2t - 1). These interpolate P at Chebyshev points, to
 * 2e-8 and 8e-16.
 */
const ERFC_SINGLE = [
  2.34684184e-5, 7.02600374e-5, -0.000171437873, -0.000991010881, -0.000408896223, 0.00893382216, 0.0398434194,
  0.103490595, 0.196742744, 0.294464743, 0.358002302,
];
const ERFC_DOUBLE = [
  1.410965418710444e-9, -1.1800589059448242e-9, -1.3529981324591117e-8, 1.6639550520380793e-8, 7.321488451829213e-8,
  -1.3722452858870137e-7, -3.2899595979407735e-7, 9.225926033647226e-7, 1.5809024846152639e-6, -5.823870436897067e-6,
  -1.0131961854203563e-5, 3.5853931230290156e-5, 9.225911748086809e-5, -0.00018276991665351326, -0.001011353979653304,
  -0.0004041388735281984, 0.008942411540157038, 0.03984258709563093, 0.10348908730022251, 0.19674278570137047,
  0.2944648177232944, 0.3580023023627799,
];

/** Beyond this, 1 is nothing beside a square, and the square may overflow. */
const HUGE = 1e9;

/** The highest power comes first. */
function polynomial(x: Tensor, [highest, ...others]: readonly number[]): Tensor {
  return others.reduce<Tensor | number>((sum, term) => ops.add(ops.mul(x, sum), term), highest) as Tensor;
}

/** Unlike `abs`, this has a gradient at zero. */
const negateWhere = (condition: Tensor, x: Tensor): Tensor => ops.where(condition, ops.neg(x), x);
/** True of -0 too. */
const hasMinus = (x: Tensor): Tensor => ops.less(ops.where(ops.equal(x, 0), ops.reciprocal(x), x), 0);
/** `x / (1 + sqrt(1 + x * x))`, the tangent of half the angle whose tangent is `x`. */
const halfTangent = (x: Tensor): Tensor => ops.div(x, ops.add(ops.sqrt(ops.add(ops.square(x), 1)), 1));
const cosineFromSine = (x: Tensor): Tensor => ops.sqrt(ops.mul(ops.sub(1, x), ops.add(x, 1)));

function erfc(x: Tensor): Tensor {
  const isNegative = ops.less(x, 0);
  const t = ops.div(3, ops.add(negateWhere(isNegative, x), 3));
  const factor = polynomial(ops.sub(ops.add(t, t), 1), x.dtype === 'float64' ? ERFC_DOUBLE : ERFC_SINGLE);
  const tail = ops.mul(ops.mul(t, factor), ops.exp(ops.neg(ops.square(x))));
  return ops.where(isNegative, ops.sub(2, tail), tail);
}

/** For a ratio from 0 to 1, by Taylor's series for half the angle. */
function smallAngle(ratio: Tensor): Tensor {
  const half = halfTangent(ratio);
  const series = count(ratio.dtype === 'float64' ? 20 : 9).map((k) => (2 * (-1) ** k) / (2 * k + 1));
  return ops.mul(half, polynomial(ops.square(half), series.reverse()));
}

function atan2(y: Tensor, x: Tensor): Tensor {
  const [isBelow, isLeft] = [hasMinus(y), hasMinus(x)];
  const [height, width] = [negateWhere(isBelow, y), negateWhere(isLeft, x)];
  const isSteep = ops.greater(height, width);
  const [short, long] = [ops.where(isSteep, width, height), ops.where(isSteep, height, width)];
  const ratio = ops.div(short, ops.where(ops.equal(long, 0), 1, long));
  const flat = smallAngle(ops.where(ops.logicalAnd(ops.isInf(short), ops.isInf(long)), 1, ratio));
  const acute = ops.where(isSteep, ops.sub(Math.PI / 2, flat), flat);
  return negateWhere(isBelow, ops.where(isLeft, ops.sub(Math.PI, acute), acute));
}

function asinh(x: Tensor): Tensor {
  const isNegative = ops.less(x, 0);
  const size = negateWhere(isNegative, x);
  const modest = ops.log1p(ops.add(size, ops.mul(size, halfTangent(size))));
  const huge = ops.add(ops.log(ops.maximum(size, 1)), Math.LN2);
  return negateWhere(isNegative, ops.where(ops.greater(size, HUGE), huge, modest));
}

function acosh(x: Tensor): Tensor {
  const excess = ops.sub(x, 1);
  const modest = ops.log1p(ops.add(excess, ops.mul(ops.sqrt(excess), ops.sqrt(ops.add(x, 1)))));
  return ops.where(ops.greater(x, HUGE), ops.add(ops.log(x), Math.LN2), modest);
}

export const SPECIAL: Rewrites = {
  Erfc: ([x]) => erfc(x),
  Tan: ([x]) => ops.div(ops.sin(x), ops.cos(x)),
  Atan: ([x], _, { ctx }) => atan2(x, ops.ones(ctx, [], x.dtype)),
  Atan2: ([y, x]) => atan2(y, x),
  Asin: ([x]) => atan2(x, cosineFromSine(x)),
  Acos: ([x]) => atan2(cosineFromSine(x), x),
  Sinh: ([x]) => ops.mul(ops.sub(ops.expm1(x), ops.expm1(ops.neg(x))), 0.5),
  Cosh: ([x]) => ops.mul(ops.add(ops.exp(x), ops.exp(ops.neg(x))), 0.5),
  Atanh: ([x]) => ops.mul(ops.sub(ops.log1p(x), ops.log1p(ops.neg(x))), 0.5),
  Asinh: ([x]) => asinh(x),
  Acosh: ([x]) => acosh(x),
};
