// Comparisons, boolean logic, selection and assertion.
import { FLOAT_TYPES, NUMBER_TYPES, VALUE_TYPES } from '../../base/dtype.js';
import { broadcastShapes, formatShape, type HostTensor, type TensorSpec } from '../../base/shape.js';
import { invalid } from '../../base/status.js';
import { attr, type Attrs } from '../../contract/attrs.js';
import { expr } from '../../contract/expr.js';
import { defineOp, type DefinedOp } from '../../contract/op.js';
import { binaryOp, mapElements, sumTo, unaryOp, unlessString } from './shared/elementwise.js';
import { sample, tensorOf, values } from './shared/samples.js';
import { ELEMENTWISE } from './shared/sharding.js';
import { checkRank, input, type MainType } from './shared/signature.js';
import * as ops from '../index.js';

const ORDERING = { types: NUMBER_TYPES, result: 'bool' } as const;
const CLASSIFYING = { types: FLOAT_TYPES, result: 'bool' } as const;

/** Adds TensorFlow's option of answering with the scalar `verdict`, not an error, if the shapes do not broadcast. */
function tolerating<Name extends string>(strict: DefinedOp<Name, MainType>, verdict: boolean) {
  const mismatched = (inputs: readonly TensorSpec[], attrs: Attrs) =>
    !attrs.incompatible_shape_error &&
    inputs[0].shape
      .toReversed()
      .some((length, back) => length !== 1 && ![1, length].includes(inputs[1].shape.at(-1 - back) ?? 1));
  return defineOp({
    ...strict,
    attrs: { ...strict.attrs, incompatible_shape_error: attr.bool(true) },
    sharding: (op) => (mismatched(op.inputs, op.attrs) ? undefined : ELEMENTWISE),
    infer: (op) => (mismatched(op.inputs, op.attrs) ? [{ dtype: 'bool', shape: [] }] : strict.infer(op)),
    reference: (op) => (mismatched(op.inputs, op.attrs) ? [Uint8Array.of(Number(verdict))] : strict.reference!(op)),
    scalar: (inputs, attrs) => (attrs.incompatible_shape_error ? strict.scalar!(inputs, attrs) : undefined),
    decompose: strict.decompose && ((op) => (mismatched(op.inputs, op.attrs) ? undefined : strict.decompose!(op))),
  });
}

const select = defineOp({
  name: 'SelectV2',
  inputs: [input('condition', 'bool'), input('t'), input('e')],
  attrs: { T: attr.type() },
  sharding: ELEMENTWISE,
  infer: ({ inputs }) => [
    {
      dtype: inputs[1].dtype,
      shape: broadcastShapes(broadcastShapes(inputs[1].shape, inputs[2].shape), inputs[0].shape),
    },
  ],
  reference: ({ inputs, outputs }) => mapElements(inputs, outputs[0], (condition, a, b) => (condition ? a : b)),
  scalar: ([condition, a, b]) => unlessString(expr.select(condition, a, b)),
  gradient: ({ inputs: [condition, a, b] }, [dy]) => [
    null,
    () => sumTo(ops.where(condition, dy, 0), a.shape),
    () => sumTo(ops.where(condition, 0, dy), b.shape),
  ],
  samples: (dtype) => [
    sample([values('bool', [3, 7]), values(dtype, [3, 7]), values(dtype, [3, 7], 1)]),
    sample([values('bool', [2, 1, 3]), values(dtype, [4, 1]), values(dtype, [], 1)]),
  ],
});

function quote({ data }: HostTensor, limit: number): string {
  const shown = Array.from<unknown>(limit < 0 ? data : data.slice(0, limit));
  return `[${shown.join(' ')}${shown.length < data.length ? '...' : ''}]`;
}

const assert = defineOp({
  name: 'Assert',
  outputs: [],
  inputs: [input('condition', 'bool'), input('data')],
  attrs: { T: attr.types(), summarize: attr.int(3) },
  infer({ inputs: [condition] }) {
    if (formatShape(condition.shape) !== '[1]') checkRank(condition, 0, 'condition');
    return [];
  },
  reference({ inputs: [condition, ...data], attrs }) {
    if (condition.data[0]) return [];
    throw invalid(`assertion failed: ${data.map((x) => quote(x, attrs.summarize)).join(' ')}`);
  },
  samples: (dtype) => [sample([tensorOf('bool', [], [1]), values(dtype, [4])])],
});

export const LOGIC_OPS = [
  tolerating(
    binaryOp('Equal', { types: VALUE_TYPES, result: 'bool', compute: (x, y) => x === y, scalar: expr.eq }),
    false,
  ),
  tolerating(
    binaryOp('NotEqual', {
      types: VALUE_TYPES,
      result: 'bool',
      compute: (x, y) => x !== y,
      scalar: expr.ne,
      decompose: (x, y) => ops.logicalNot(ops.equal(x, y)),
    }),
    true,
  ),
  binaryOp('Less', { ...ORDERING, compute: (x, y) => x < y, scalar: expr.lt }),
  binaryOp('LessEqual', {
    ...ORDERING,
    compute: (x, y) => x <= y,
    scalar: expr.le,
    decompose: (x, y) => ops.logicalOr(ops.less(x, y), ops.equal(x, y)),
  }),
  binaryOp('Greater', {
    ...ORDERING,
    compute: (x, y) => x > y,
    scalar: (x, y) => expr.lt(y, x),
    decompose: (x, y) => ops.less(y, x),
  }),
  binaryOp('GreaterEqual', {
    ...ORDERING,
    compute: (x, y) => x >= y,
    scalar: (x, y) => expr.le(y, x),
    decompose: (x, y) => ops.lessEqual(y, x),
  }),
  binaryOp('LogicalAnd', {
    types: 'bool',
    compute: (x, y) => x && y,
    scalar: expr.and,
    decompose: (x, y) => ops.where(x, y, x),
  }),
  binaryOp('LogicalOr', {
    types: 'bool',
    compute: (x, y) => x || y,
    scalar: expr.or,
    decompose: (x, y) => ops.where(x, x, y),
  }),
  unaryOp('LogicalNot', { types: 'bool', compute: (x) => !x, scalar: expr.not, decompose: (x) => ops.equal(x, false) }),
  unaryOp('IsNan', {
    ...CLASSIFYING,
    compute: Number.isNaN,
    scalar: (x) => expr.ne(x, x),
    decompose: (x) => ops.notEqual(x, x),
  }),
  unaryOp('IsInf', {
    ...CLASSIFYING,
    compute: (x) => Math.abs(x) === Infinity,
    scalar: (x) => expr.eq(expr.abs(x), Infinity),
    decompose: (x) => ops.equal(ops.abs(x), Infinity),
  }),
  unaryOp('IsFinite', {
    ...CLASSIFYING,
    compute: Number.isFinite,
    scalar: (x) => expr.lt(expr.abs(x), Infinity),
    decompose: (x) => ops.less(ops.abs(x), Infinity),
  }),
  select,
  assert,
];
