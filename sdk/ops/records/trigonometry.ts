// The tangent, and the inverse trigonometric and hyperbolic functions, each with a small relative error over its range.
import { FLOAT_TYPES } from '../../base/dtype.js';
import type { Tensor } from '../../contract/tensor.js';
import * as ops from '../index.js';
import { binaryOp, hasMinus, unaryOp } from './shared/elementwise.js';
import { between } from './shared/samples.js';

/** Beyond this, 1 is nothing beside a square, and the square may overflow. */
const HUGE = 1e9;
const types = FLOAT_TYPES;
const fractions = between(-0.9, 0.9);

const negateWhere = (condition: Tensor, x: Tensor) => ops.where(condition, ops.neg(x), x);
/** `x / (1 + sqrt(1 + x * x))`, the tangent of half the angle whose tangent is `x`. */
const halfTangent = (x: Tensor) => ops.div(x, ops.add(ops.sqrt(ops.add(ops.square(x), 1)), 1));
const oneMinusSquare = (x: Tensor) => ops.mul(ops.sub(1, x), ops.add(x, 1));
const cosineFromSine = (x: Tensor) => ops.sqrt(oneMinusSquare(x));
const sinhFromCosh = (x: Tensor) => ops.mul(ops.sqrt(ops.sub(x, 1)), ops.sqrt(ops.add(x, 1)));
/** `modest`, or `log(2 * x)` for a huge `x`. */
const logOfTwice = (x: Tensor, modest: Tensor) =>
  ops.where(ops.greater(x, HUGE), ops.add(ops.log(x), Math.LN2), modest);
const overSquares = (dz: Tensor, y: Tensor, x: Tensor) => ops.div(dz, ops.add(ops.square(x), ops.square(y)));

/** For a ratio from 0 to 1, by Taylor's series for half the angle. */
function smallAngle(ratio: Tensor): Tensor {
  const half = halfTangent(ratio);
  const square = ops.square(half);
  const term = (k: number) => (2 * (-1) ** k) / (2 * k + 1);
  let k = ratio.dtype === 'float64' ? 19 : 8;
  let sum: Tensor | number = term(k);
  while (k-- > 0) sum = ops.add(ops.mul(square, sum), term(k));
  return ops.mul(half, sum);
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

/** Half of `twice`. Where that is about to overflow, `exp(|x|) / 2` is made from two factors, the last with `sign`. */
function halved(twice: Tensor, x: Tensor, sign: Tensor | number): Tensor {
  const size = ops.abs(x);
  const root = ops.exp(ops.mul(size, 0.5));
  return ops.where(ops.greater(size, 80), ops.mul(ops.mul(root, 0.5), ops.mul(root, sign)), ops.mul(twice, 0.5));
}

export const TRIGONOMETRY_OPS = [
  unaryOp('Tan', {
    types,
    decompose: (x) => ops.div(ops.sin(x), ops.cos(x)),
    gradients: [(dy, _x, y) => ops.mul(dy, ops.add(ops.square(y), 1))],
    domains: [fractions],
  }),
  unaryOp('Asin', {
    types,
    decompose: (x) => atan2(x, cosineFromSine(x)),
    gradients: [(dy, x) => ops.div(dy, cosineFromSine(x))],
    domains: [fractions],
  }),
  unaryOp('Acos', {
    types,
    decompose: (x) => atan2(cosineFromSine(x), x),
    gradients: [(dy, x) => ops.neg(ops.div(dy, cosineFromSine(x)))],
    domains: [fractions],
  }),
  unaryOp('Atan', {
    types,
    decompose: (x) => atan2(x, ops.ones(x.context, [], x.dtype)),
    gradients: [(dy, x) => ops.div(dy, ops.add(ops.square(x), 1))],
  }),
  binaryOp('Atan2', {
    types,
    names: ['y', 'x'],
    decompose: atan2,
    gradients: [
      (dz, y, x) => ops.mul(overSquares(dz, y, x), x),
      (dz, y, x) => ops.mul(overSquares(dz, y, x), ops.neg(y)),
    ],
  }),
  unaryOp('Sinh', {
    types,
    decompose: (x) => halved(ops.sub(ops.expm1(x), ops.expm1(ops.neg(x))), x, ops.sign(x)),
    gradients: [(dy, x) => ops.mul(dy, ops.cosh(x))],
  }),
  unaryOp('Cosh', {
    types,
    decompose: (x) => halved(ops.add(ops.exp(x), ops.exp(ops.neg(x))), x, 1),
    gradients: [(dy, x) => ops.mul(dy, ops.sinh(x))],
  }),
  unaryOp('Asinh', {
    types,
    decompose(x) {
      const size = ops.abs(x);
      return ops.mul(ops.sign(x), logOfTwice(size, ops.log1p(ops.add(size, ops.mul(size, halfTangent(size))))));
    },
    gradients: [
      (dy, x) => ops.div(dy, ops.where(ops.greater(ops.abs(x), HUGE), ops.abs(x), ops.sqrt(ops.add(ops.square(x), 1)))),
    ],
  }),
  unaryOp('Acosh', {
    types,
    decompose: (x) => logOfTwice(x, ops.log1p(ops.add(ops.sub(x, 1), sinhFromCosh(x)))),
    gradients: [(dy, x) => ops.div(dy, sinhFromCosh(x))],
    domains: [between(1.2, 5)],
  }),
  unaryOp('Atanh', {
    types,
    decompose: (x) => ops.mul(ops.sub(ops.log1p(x), ops.log1p(ops.neg(x))), 0.5),
    gradients: [(dy, x) => ops.div(dy, oneMinusSquare(x))],
    domains: [fractions],
  }),
];
