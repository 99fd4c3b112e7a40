// Elementwise activation functions, and the fused ops of their gradients.
import { FLOAT_TYPES, NUMBER_TYPES } from '../../base/dtype.js';
import { attr } from '../../contract/attrs.js';
import { expr, type Expr } from '../../contract/expr.js';
import { defineOp } from '../../contract/op.js';
import type { Tensor } from '../../contract/tensor.js';
import { binaryOp, mapElements, unaryOp } from './shared/elementwise.js';
import { between, sample, values } from './shared/samples.js';
import { input, likeFirstInput } from './shared/signature.js';
import * as ops from '../index.js';

const [SELU_SCALE, SELU_DEPTH] = [1.0507009873554805, 1.7580993408473768];

const leak = (x: Tensor, passed: Tensor, alpha: number) => ops.where(ops.greater(x, 0), passed, ops.mul(passed, alpha));

/** The tanh form of GELU is `x * sigmoid(x * (LINEAR + CUBIC * x * x))`. */
const LINEAR = Math.sqrt(8 / Math.PI);
const CUBIC = 0.044715 * LINEAR;

/** What GELU multiplies `x` by, in ops or in expressions. */
function geluGate<T>({ add, mul, erf, sigmoid }: GateMath<T>, x: T, approximate: boolean): T {
  if (approximate) return sigmoid(mul(x, add(mul(mul(x, x), CUBIC), LINEAR)));
  return add(mul(erf(mul(x, Math.SQRT1_2)), 0.5), 0.5);
}

type GateMath<T> = Record<'add' | 'mul', (a: T, b: T | number) => T> & Record<'erf' | 'sigmoid', (x: T) => T>;

const sigmoidExpr = (x: Expr) => expr.div(1, expr.add(1, expr.exp(expr.neg(x))));
const IN_OPS: GateMath<Tensor> = { add: ops.add, mul: ops.mul, erf: ops.erf, sigmoid: ops.sigmoid };
const IN_EXPRESSIONS: GateMath<Expr> = { ...expr, sigmoid: sigmoidExpr };
const sigmoidSlope = (y: Tensor) => ops.mul(y, ops.sub(1, y));

const gelu = defineOp({
  name: 'Gelu',
  inputs: [input('features')],
  outputs: ['activations'],
  attrs: { T: attr.type(FLOAT_TYPES), approximate: attr.bool(false) },
  composite: true,
  infer: likeFirstInput,
  scalar: ([x], { approximate }) => expr.mul(x, geluGate(IN_EXPRESSIONS, x, approximate)),
  decompose: ({ inputs: [x], attrs }) => [ops.mul(x, geluGate(IN_OPS, x, attrs.approximate))],
  gradient({ inputs: [x], attrs: { approximate } }, [dy]) {
    const [gate, squared] = [geluGate(IN_OPS, x, approximate), ops.square(x)];
    const slope = approximate
      ? ops.mul(sigmoidSlope(gate), ops.add(ops.mul(squared, 3 * CUBIC), LINEAR))
      : ops.mul(ops.exp(ops.mul(squared, -0.5)), 1 / Math.sqrt(2 * Math.PI));
    return [() => ops.mul(dy, ops.add(gate, ops.mul(x, slope)))];
  },
  samples: (dtype) => [false, true].map((approximate) => sample([values(dtype, [3, 7])], { approximate })),
});

export const ACTIVATION_OPS = [
  gelu,
  unaryOp('Silu', {
    types: FLOAT_TYPES,
    names: ['features'],
    output: 'activations',
    scalar: (x) => expr.mul(x, sigmoidExpr(x)),
    decompose: (x) => ops.mul(x, ops.sigmoid(x)),
    gradients: [
      (dy, x) => {
        const gate = ops.sigmoid(x);
        return ops.mul(dy, ops.add(gate, ops.mul(x, sigmoidSlope(gate))));
      },
    ],
  }),
  unaryOp('HardSwish', {
    types: FLOAT_TYPES,
    names: ['features'],
    output: 'activations',
    domains: [between(-4.01, 4.01)],
    scalar: (x) => expr.mul(x, expr.mul(expr.min(expr.max(expr.add(x, 3), 0), 6), 1 / 6)),
    decompose: (x) => ops.mul(x, ops.mul(ops.relu6(ops.add(x, 3)), 1 / 6)),
    gradients: [
      (dy, x) => ops.where(ops.less(x, 3), ops.reluGrad(ops.mul(dy, ops.add(ops.div(x, 3), 0.5)), ops.add(x, 3)), dy),
    ],
  }),
  unaryOp('Relu', {
    types: NUMBER_TYPES,
    names: ['features'],
    output: 'activations',
    compute: (x) => Math.max(x, 0),
    computeAs: { int64: (x) => (x < 0n ? 0n : x) },
    scalar: (x) => expr.max(x, 0),
    decompose: (x) => ops.maximum(x, 0),
    gradients: [(dy, _x, y) => ops.reluGrad(dy, y)],
  }),
  binaryOp('ReluGrad', {
    types: FLOAT_TYPES,
    names: ['gradients', 'features'],
    output: 'backprops',
    sameShapes: true,
    compute: (dy, x) => (x > 0 ? dy : 0),
    scalar: (dy, x) => expr.select(expr.lt(0, x), dy, 0),
    decompose: (dy, x) => ops.where(ops.greater(x, 0), dy, 0),
    gradients: [(dz, _dy, x) => ops.reluGrad(dz, x), (dz) => ops.zerosLike(dz)],
  }),
  unaryOp('Relu6', {
    types: NUMBER_TYPES,
    names: ['features'],
    output: 'activations',
    compute: (x) => Math.min(Math.max(x, 0), 6),
    computeAs: { int64: (x) => (x < 0n ? 0n : x > 6n ? 6n : x) },
    scalar: (x) => expr.min(expr.max(x, 0), 6),
    decompose: (x) => ops.minimum(ops.relu(x), 6),
    gradients: [(dy, _x, y) => ops.where(ops.less(y, 6), ops.reluGrad(dy, y), 0)],
  }),
  defineOp({
    name: 'LeakyRelu',
    inputs: [input('features')],
    outputs: ['activations'],
    attrs: { T: attr.type(FLOAT_TYPES, 'float32'), alpha: attr.float(0.2) },
    infer: likeFirstInput,
    reference: ({ inputs, attrs, outputs }) => mapElements(inputs, outputs[0], (x) => (x > 0 ? x : x * attrs.alpha)),
    scalar: ([x], { alpha }) => expr.select(expr.lt(0, x), x, expr.mul(x, alpha)),
    decompose: ({ inputs: [x], attrs }) => [leak(x, x, attrs.alpha)],
    gradient: ({ inputs: [x], attrs }, [dy]) => [() => leak(x, dy, attrs.alpha)],
    samples: (dtype) => [sample([values(dtype, [3, 7])]), sample([values(dtype, [9])], { alpha: 1.5 })],
  }),
  unaryOp('Elu', {
    types: FLOAT_TYPES,
    names: ['features'],
    output: 'activations',
    compute: (x) => (x < 0 ? Math.expm1(x) : x),
    scalar: (x) => expr.select(expr.lt(x, 0), expr.expm1(x), x),
    decompose: (x) => ops.where(ops.less(x, 0), ops.expm1(x), x),
    gradients: [(dy, x, y) => ops.where(ops.less(x, 0), ops.mul(dy, ops.add(y, 1)), dy)],
  }),
  unaryOp('Selu', {
    types: FLOAT_TYPES,
    names: ['features'],
    output: 'activations',
    decompose: (x) => ops.where(ops.less(x, 0), ops.mul(ops.expm1(x), SELU_DEPTH), ops.mul(x, SELU_SCALE)),
    gradients: [(dy, x, y) => ops.mul(dy, ops.where(ops.less(x, 0), ops.add(y, SELU_DEPTH), SELU_SCALE))],
  }),
  unaryOp('Softplus', {
    types: FLOAT_TYPES,
    names: ['features'],
    output: 'activations',
    compute: (x) => Math.max(x, 0) + Math.log1p(Math.exp(-Math.abs(x))),
    scalar: (x) => expr.add(expr.max(x, 0), expr.log1p(expr.exp(expr.neg(expr.abs(x))))),
    decompose: (x) => ops.add(ops.relu(x), ops.log1p(ops.exp(ops.neg(ops.abs(x))))),
    gradients: [(dy, x) => ops.mul(dy, ops.sigmoid(x))],
  }),
  unaryOp('Sigmoid', {
    types: FLOAT_TYPES,
    compute: (x) => 1 / (1 + Math.exp(-x)),
    scalar: sigmoidExpr,
    decompose: (x) => ops.div(1, ops.add(1, ops.exp(ops.neg(x)))),
    gradients: [(dy, _x, y) => ops.sigmoidGrad(y, dy)],
  }),
  binaryOp('SigmoidGrad', {
    types: FLOAT_TYPES,
    names: ['y', 'dy'],
    sameShapes: true,
    compute: (y, dy) => dy * y * (1 - y),
    scalar: (y, dy) => expr.mul(expr.mul(dy, y), expr.sub(1, y)),
    decompose: (y, dy) => ops.mul(ops.mul(dy, y), ops.sub(1, y)),
    gradients: [(dz, y, dy) => ops.mul(ops.mul(dz, dy), ops.sub(1, ops.add(y, y))), (dz, y) => ops.sigmoidGrad(y, dz)],
  }),
  unaryOp('Tanh', {
    types: FLOAT_TYPES,
    compute: Math.tanh,
    scalar: expr.tanh,
    // From 20 on, tanh rounds to 1; the cap keeps the quotient from being infinity over infinity.
    decompose(x) {
      const grown = ops.expm1(ops.mul(ops.minimum(x, 20), 2));
      return ops.div(grown, ops.add(grown, 2));
    },
    gradients: [(dy, _x, y) => ops.tanhGrad(y, dy)],
  }),
  binaryOp('TanhGrad', {
    types: FLOAT_TYPES,
    names: ['y', 'dy'],
    sameShapes: true,
    compute: (y, dy) => dy * (1 - y * y),
    scalar: (y, dy) => expr.mul(dy, expr.sub(1, expr.mul(y, y))),
    decompose: (y, dy) => ops.mul(dy, ops.sub(1, ops.square(y))),
    gradients: [(dz, y, dy) => ops.mul(ops.mul(dz, dy), ops.mul(y, -2)), (dz, y) => ops.tanhGrad(y, dz)],
  }),
];
