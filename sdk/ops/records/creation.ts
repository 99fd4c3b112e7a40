// Ops that make tensors from a shape and a few values.
import { ALL_TYPES, copyOf, isFloat, VALUE_TYPES, type DType, type TensorData } from '../../base/dtype.js';
import type { TensorSpec } from '../../base/shape.js';
import { invalid } from '../../base/status.js';
import { attr } from '../../contract/attrs.js';
import { expr } from '../../contract/expr.js';
import { defineOp, type InputSpec } from '../../contract/op.js';
import { arithmeticOf, blank, elementsOf } from './shared/elements.js';
import { unlessString } from './shared/elementwise.js';
import { ints, sample, tensorOf, values } from './shared/samples.js';
import { ELEMENTWISE } from './shared/sharding.js';
import {
  checkRank,
  hostInput,
  indexType,
  input,
  likeFirstInput,
  NUMBER_AND_BOOL_TYPES,
  shapeFrom,
  SIGNED_TYPES,
  stopsGradients,
} from './shared/signature.js';
import * as ops from '../index.js';

function uniformLikeOp<Name extends string>(name: Name, types: readonly DType[], value: 0 | 1) {
  return defineOp({
    name,
    inputs: [input('x')],
    outputs: ['y'],
    attrs: { T: attr.type(types) },
    sharding: { axes: ELEMENTWISE, shapeOnly: true },
    infer: likeFirstInput,
    reference: ({ inputs: [x] }) => [value ? blank(x).fill(arithmeticOf(x.dtype).one) : blank(x)],
    scalar: ([x]) => unlessString(expr.constant(value, x.dtype)),
    decompose: ({ inputs: [x] }) => [(value ? ops.ones : ops.zeros)(x.context, x.shape, x.dtype)],
    gradient: stopsGradients,
    samples: (dtype) => [sample([values(dtype, [3, 7])])],
  });
}

const fill = defineOp({
  name: 'Fill',
  inputs: [hostInput('dims', 'index_type'), input('value')],
  attrs: { T: attr.type(), index_type: indexType },
  sharding: { axes: ELEMENTWISE, shapeInput: 0 },
  infer({ inputs: [dims, value] }) {
    checkRank(value, 0, 'value');
    return [{ dtype: value.dtype, shape: shapeFrom(dims, 'the shape') }];
  },
  reference: ({ inputs, outputs }) => [blank(outputs[0]).fill(elementsOf(inputs[1])[0])],
  scalar: ([, value]) => unlessString(value),
  decompose: ({ inputs, outputs }) => [ops.broadcastTo(inputs[1], outputs[0].shape)],
  gradient: (_, [dy]) => [null, () => ops.sum(dy)],
  samples: (dtype) => [sample([ints(3, 7), values(dtype, [])])],
});

/** How many steps fit. Float32 bounds are rounded at each step, as in TensorFlow; integers are exact. */
function rangeLength(inputs: readonly InputSpec[]): number {
  inputs.forEach((bound, i) => checkRank(bound, 0, ['start', 'limit', 'delta'][i]));
  const [start, limit, delta] = inputs.map(({ value }) => value![0] as number);
  let length = NaN;
  if (delta > 0 ? start <= limit : delta < 0 && start >= limit) {
    const round = inputs[0].dtype === 'float32' ? Math.fround : Number;
    if (isFloat(inputs[0].dtype)) length = Math.ceil(Math.abs(round(round(limit - start) / delta)));
    else length = Number((BigInt(limit) - BigInt(start) + BigInt(delta) - (delta > 0 ? 1n : -1n)) / BigInt(delta));
  }
  if (Number.isSafeInteger(length)) return length;
  throw invalid(
    `cannot count from ${start} to ${limit} in steps of ${delta}. Give finite numbers, and a step towards the limit.`,
  );
}

function rangeElements(bounds: readonly InputSpec[], output: TensorSpec): TensorData {
  const [start, , delta] = bounds.map(({ value }) => value![0] as number);
  const steps = (output.dtype === 'int64' ? BigInt : Number) as (i: number) => number;
  return blank(output).map((_, i) => start + steps(i) * delta);
}

const range = defineOp({
  name: 'Range',
  inputs: ['start', 'limit', 'delta'].map((name) => hostInput(name, 'Tidx')),
  attrs: { Tidx: attr.type(SIGNED_TYPES, 'int32') },
  infer: ({ inputs, attrs }) => [{ dtype: attrs.Tidx, shape: [rangeLength(inputs)] }],
  reference: ({ inputs, outputs }) => [rangeElements(inputs, outputs[0])],
  decompose: ({ inputs, specs, outputs: [output] }) => [
    ops.constant(inputs[0].context, { ...output, data: rangeElements(specs, output) }),
  ],
  prefersFallback: true,
  gradient: stopsGradients,
  samples: (dtype) =>
    [
      [2, 19, 3],
      [5, -5, -2],
    ].map((bounds) => sample(bounds.map((bound) => tensorOf(dtype, [], [bound])))),
});

const constant = defineOp({
  name: 'Const',
  role: 'static',
  inputs: [],
  attrs: { dtype: attr.type(), value: attr.tensor(ALL_TYPES) },
  infer({ attrs: { dtype, value } }) {
    if (dtype !== value.dtype)
      throw invalid(`attribute dtype is ${dtype}, but the value is ${value.dtype}. Make them equal.`);
    return [{ dtype, shape: value.shape }];
  },
  reference: ({ attrs }) => [copyOf(attrs.dtype, attrs.value.data)],
  samples: (dtype) => [sample([], { dtype, value: values(dtype, [2, 3]) })],
});

const noOp = defineOp({
  name: 'NoOp',
  outputs: [],
  role: 'static',
  inputs: [],
  attrs: {},
  infer: () => [],
  reference: () => [],
  samples: () => [sample([])],
});

export const CREATION_OPS = [
  uniformLikeOp('ZerosLike', VALUE_TYPES, 0),
  uniformLikeOp('OnesLike', NUMBER_AND_BOOL_TYPES, 1),
  fill,
  range,
  constant,
  noOp,
];
