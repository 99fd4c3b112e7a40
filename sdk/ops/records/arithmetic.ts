// Elementwise arithmetic on two or more inputs.
import { FLOAT_TYPES, isFloat, NUMBER_TYPES } from '../../base/dtype.js';
import { formatShape, sameShape, type Shape } from '../../base/shape.js';
import { invalid } from '../../base/status.js';
import { attr } from '../../contract/attrs.js';
import { expr } from '../../contract/expr.js';
import { defineOp } from '../../contract/op.js';
import type { Tensor } from '../../contract/tensor.js';
import { accumulate, elementsOf } from './shared/elements.js';
import { binaryOp, mapElements, sumTo } from './shared/elementwise.js';
import { divisor, floatPower, flooredRemainder, integerPower, larger, smaller } from './shared/numerics.js';
import { positives, sample, tensorOf, values } from './shared/samples.js';
import { labelsOf, LINEAR } from './shared/sharding.js';
import {
  checkHasAxes,
  checkSameShapes,
  checkShapeIs,
  input,
  likeFirstInput,
  SIGNED_TYPES,
} from './shared/signature.js';
import * as ops from '../index.js';

/** One rule for all three integer dtypes, written with operators that numbers and bigints share. */
function forIntegers(rule: (x: number, y: number) => number) {
  return { int32: rule, uint8: rule, int64: rule as unknown as (x: bigint, y: bigint) => bigint };
}

/** Maximum or Minimum. `prefersY` says where the second input wins; at a tie, the first gets the gradient. */
function extremeOp<Name extends string>(
  name: Name,
  compute: typeof larger,
  scalar: typeof expr.max,
  prefersY: (x: Tensor, y: Tensor) => Tensor,
) {
  return binaryOp(name, {
    types: NUMBER_TYPES,
    compute,
    scalar,
    // A NaN in y loses every comparison, so it is chosen separately.
    decompose: (x, y) => ops.where(prefersY(x, y), y, isFloat(x.dtype) ? ops.where(ops.equal(y, y), x, y) : x),
    gradients: [(dz, x, y) => ops.where(prefersY(x, y), 0, dz), (dz, x, y) => ops.where(prefersY(x, y), dz, 0)],
  });
}

const BINARY_OPS = [
  binaryOp('AddV2', {
    linear: true,
    types: NUMBER_TYPES,
    compute: (x, y) => x + y,
    scalar: expr.add,
    gradients: [(dz) => dz, (dz) => dz],
  }),
  binaryOp('Sub', {
    linear: true,
    types: NUMBER_TYPES,
    compute: (x, y) => x - y,
    scalar: expr.sub,
    decompose: (x, y) => ops.add(x, y.dtype === 'uint8' ? ops.mul(y, 255) : ops.neg(y)),
    gradients: [(dz) => dz, (dz) => ops.neg(dz)],
  }),
  binaryOp('Mul', {
    linear: 'scaling',
    types: NUMBER_TYPES,
    compute: (x, y) => x * y,
    computeAs: { int32: Math.imul },
    scalar: expr.mul,
    gradients: [(dz, _x, y) => ops.mul(dz, y), (dz, x) => ops.mul(dz, x)],
  }),
  binaryOp('RealDiv', {
    types: NUMBER_TYPES,
    compute: (x, y) => x / y,
    computeAs: forIntegers((x, y) => x / divisor(y)),
    scalar: (x, y) => (isFloat(x.dtype) ? expr.div(x, y) : undefined),
    gradients: [(dz, _x, y) => ops.div(dz, y), (dz, _x, y, z) => ops.neg(ops.mul(dz, ops.div(z, y)))],
    domains: [values, positives],
  }),
  binaryOp('DivNoNan', {
    types: FLOAT_TYPES,
    compute: (x, y) => (y === 0 ? 0 : x / y),
    scalar: (x, y) => expr.select(expr.eq(y, 0), 0, expr.div(x, y)),
    decompose: (x, y) => ops.where(ops.equal(y, 0), 0, ops.div(x, y)),
    gradients: [(dz, _x, y) => ops.divNoNan(dz, y), (dz, _x, y, z) => ops.neg(ops.mul(dz, ops.divNoNan(z, y)))],
    domains: [values, positives],
  }),
  binaryOp('FloorDiv', {
    types: NUMBER_TYPES,
    compute: (x, y) => Math.floor(x / y),
    computeAs: {
      ...forIntegers((x, y) => (x - flooredRemainder(x, divisor(y))) / y),
      float32: (x, y) => Math.floor(Math.fround(x / y)),
    },
    scalar: (x, y) => (isFloat(x.dtype) ? expr.floor(expr.div(x, y)) : undefined),
    decompose: (x, y) => (isFloat(x.dtype) ? ops.floor(ops.div(x, y)) : undefined),
    domains: [values, positives],
  }),
  // No scalar form: x - floor(x / y) * y loses every digit once the quotient is large.
  binaryOp('FloorMod', {
    types: NUMBER_TYPES,
    compute: flooredRemainder,
    computeAs: forIntegers((x, y) => flooredRemainder(x, divisor(y))),
    gradients: [(dz) => dz, (dz, x, y) => ops.neg(ops.mul(dz, ops.floorDiv(x, y)))],
    domains: [values, positives],
  }),
  binaryOp('Pow', {
    types: SIGNED_TYPES,
    compute: floatPower,
    computeAs: { int64: integerPower, int32: (x, y) => Number(BigInt.asIntN(32, integerPower(BigInt(x), BigInt(y)))) },
    scalar: (x, y) => (isFloat(x.dtype) ? expr.pow(x, y) : undefined),
    gradients: [
      // x ** 0 is flat even at 0, where x ** -1 would make the product NaN.
      (dz, x, y) => ops.mul(ops.mul(dz, y), ops.pow(x, ops.where(ops.equal(y, 0), y, ops.sub(y, 1)))),
      (dz, x, _y, z) => ops.mul(ops.mul(dz, z), ops.log(ops.where(ops.greater(x, 0), x, 1))),
    ],
    domains: [positives, positives],
  }),
  extremeOp('Maximum', larger, expr.max, ops.less),
  extremeOp('Minimum', smaller, expr.min, (x, y) => ops.less(y, x)),
  binaryOp('SquaredDifference', {
    types: SIGNED_TYPES,
    compute: (x, y) => (x - y) * (x - y),
    computeAs: { int32: (x, y) => Math.imul(x - y, x - y) },
    scalar(x, y) {
      const difference = expr.sub(x, y);
      return expr.mul(difference, difference);
    },
    decompose: (x, y) => ops.square(ops.sub(x, y)),
    gradients: [
      (dz, x, y) => ops.mul(ops.add(dz, dz), ops.sub(x, y)),
      (dz, x, y) => ops.mul(ops.add(dz, dz), ops.sub(y, x)),
    ],
  }),
];

const addN = defineOp({
  name: 'AddN',
  inputs: [{ name: 'inputs', type: 'T', count: 'N' }],
  outputs: ['sum'],
  sharding: LINEAR,
  attrs: { T: attr.type(NUMBER_TYPES), N: attr.int(undefined, 1) },
  infer(op) {
    checkSameShapes(op.inputs);
    return likeFirstInput(op);
  },
  reference: ({ inputs, outputs }) => [
    accumulate(outputs[0], (sums, { add }) => {
      sums.set(elementsOf(inputs[0]));
      for (const term of inputs.slice(1)) elementsOf(term).forEach((x, i) => (sums[i] = add(sums[i], x)));
    }),
  ],
  // Devices walk expressions by recursion, and no generated kernel takes this many inputs.
  scalar: (terms) => (terms.length > 256 ? undefined : terms.reduce((sum, term) => expr.add(sum, term))),
  decompose: ({ inputs }) => [ops.identity(inputs.reduce((sum, term) => ops.add(sum, term)))],
  gradient: ({ inputs }, [dy]) => inputs.map(() => () => dy),
  samples: (dtype) => [
    sample([0, 1, 2].map((variant) => values(dtype, [3, 7], variant))),
    sample([values(dtype, [5])]),
  ],
});

/** The shape in which the bias broadcasts along the channels of `x`. */
function biasShape(x: Shape, format: string): Shape {
  return format === 'NHWC' ? x.slice(-1) : x.slice(1).map((length, axis) => (axis === 0 ? length : 1));
}

const biasAdd = defineOp({
  name: 'BiasAdd',
  inputs: [input('value'), input('bias')],
  attrs: { T: attr.type(NUMBER_TYPES), data_format: attr.oneOf(['NHWC', 'NCHW'], 'NHWC') },
  sharding: ({ inputs: [{ shape }], attrs }) => ({
    axes: {
      inputs: [labelsOf(shape), [attrs.data_format === 'NHWC' ? shape.length - 1 : 1]],
      outputs: [labelsOf(shape)],
    },
  }),
  infer(op) {
    checkHasAxes(op.inputs[0], 2, 'value');
    checkShapeIs(op.inputs[1], [biasShape(op.inputs[0].shape, op.attrs.data_format)[0]], 'bias');
    return likeFirstInput(op);
  },
  reference: ({ inputs: [x, bias], attrs, outputs }) =>
    mapElements([x, { ...bias, shape: biasShape(x.shape, attrs.data_format) }], outputs[0], (a, b) => a + b),
  scalar: ([x, bias], attrs) => (attrs.data_format === 'NHWC' ? expr.add(x, bias) : undefined),
  decompose: ({ inputs: [x, bias], attrs }) => [ops.add(x, ops.reshape(bias, biasShape(x.shape, attrs.data_format)))],
  gradient({ inputs: [x], attrs }, [dy]) {
    const channels = attrs.data_format === 'NHWC' ? x.shape.length - 1 : 1;
    return [
      () => dy,
      () =>
        ops.sum(
          dy,
          [...x.shape.keys()].filter((axis) => axis !== channels),
        ),
    ];
  },
  samples: (dtype) => [
    sample([values(dtype, [3, 7]), values(dtype, [7], 1)]),
    sample([values(dtype, [2, 3, 2, 2]), values(dtype, [3], 1)], { data_format: 'NCHW' }),
  ],
});

const clipByValue = defineOp({
  name: 'ClipByValue',
  inputs: [input('t'), input('clip_value_min'), input('clip_value_max')],
  attrs: { T: attr.type(NUMBER_TYPES) },
  infer(op) {
    const { shape } = op.inputs[0];
    const misfit = op.inputs.find((bound) => bound.shape.length > 0 && !sameShape(bound.shape, shape));
    if (misfit)
      throw invalid(
        `a bound has shape ${formatShape(misfit.shape)}. Give a scalar, or the input's shape, ${formatShape(shape)}.`,
      );
    return likeFirstInput(op);
  },
  reference: ({ inputs, outputs }) => mapElements(inputs, outputs[0], (x, low, high) => larger(smaller(x, high), low)),
  scalar: ([x, low, high]) => expr.max(expr.min(x, high), low),
  decompose: ({ inputs: [x, low, high] }) => [ops.maximum(ops.minimum(x, high), low)],
  gradient({ inputs: [x, low, high] }, [dy]) {
    const [raised, lowered] = [ops.less(ops.minimum(x, high), low), ops.greater(x, high)];
    const unraised = ops.where(raised, 0, dy);
    return [
      () => ops.where(lowered, 0, unraised),
      () => sumTo(ops.where(raised, dy, 0), low.shape),
      () => sumTo(ops.where(lowered, unraised, 0), high.shape),
    ];
  },
  samples: (dtype) => [sample([values(dtype, [3, 7]), tensorOf(dtype, [], [0]), positives(dtype, [3, 7], 1)])],
});

export const ARITHMETIC_OPS = [...BINARY_OPS, addN, biasAdd, clipByValue];
