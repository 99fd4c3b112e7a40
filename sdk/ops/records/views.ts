// Ops that share their input's storage, and ops that only measure it.
import { copyOf, type DType } from '../../base/dtype.js';
import { checkShape, formatShape, normalizeAxis, sizeOf, type Shape } from '../../base/shape.js';
import { invalid } from '../../base/status.js';
import { attr, type AttrDefs } from '../../contract/attrs.js';
import { defineOp, intsOf, type OpInputs, type ReferenceOp, type TensorOp } from '../../contract/op.js';
import type { Tensor } from '../../contract/tensor.js';
import { int, ints, sample, tensorOf, values } from './shared/samples.js';
import { reshapeRule } from './shared/sharding.js';
import { checkRank, hostInput, indexType, input, likeFirstInput, stopsGradients } from './shared/signature.js';
import * as ops from '../index.js';

const T = attr.type();

const VIEW = {
  role: 'view',
  reference: ({ inputs, outputs }: ReferenceOp) => outputs.map(({ dtype }, i) => copyOf(dtype, inputs[i].data)),
} as const;

const RESHAPING = {
  ...VIEW,
  sharding: reshapeRule,
  gradient: ({ inputs: [x] }: TensorOp, [dy]: readonly Tensor[]) => [() => ops.reshape(dy, x.shape)],
};

const oneMatrix = (dtype: DType) => [sample([values(dtype, [2, 3])])];
const UNCHANGED = { ...VIEW, inputs: [input('input')], attrs: { T }, infer: likeFirstInput, samples: oneMatrix };

/** Fills in the one length that may be -1. */
function resolveLengths(from: Shape, lengths: number[]): Shape {
  const free = lengths.indexOf(-1);
  let shape = lengths;
  if (free >= 0) {
    const others = lengths.with(free, 1);
    // As in TensorFlow, when both sides are empty the length comes from the axes that are not.
    const counted = (axes: Shape) => sizeOf(others.includes(0) ? axes.filter((length) => length !== 0) : axes);
    shape = lengths.with(free, counted(from) / counted(others));
  }
  const valid = lengths.every((length, axis) => length >= 0 || axis === free) && shape.every(Number.isInteger);
  if (valid && sizeOf(shape) === sizeOf(from)) return checkShape(shape);
  throw invalid(
    `cannot reshape ${formatShape(from)} to ${formatShape(lengths)}. Give lengths that multiply to ${sizeOf(from)}; one of them may be -1.`,
  );
}

/** An op whose integer output follows from its input's shape. */
function measuringOp<Name extends string, Defs extends AttrDefs>(
  name: Name,
  measure: (shape: Shape) => number | Shape,
  attrs: Defs,
) {
  return defineOp({
    name,
    role: 'static',
    inputs: [input('input')],
    attrs,
    infer({ inputs: [{ shape }], attrs }: OpInputs) {
      const [dtype, measured] = [(attrs.out_type ?? 'int32') as DType, measure(shape)];
      if (dtype === 'int32' && [measured].flat().some((value) => value >= 2 ** 31)) {
        throw invalid(`shape ${formatShape(shape)} is too large to measure in int32. Set out_type to int64.`);
      }
      return [{ dtype, shape: typeof measured === 'number' ? [] : [measured.length] }];
    },
    reference: ({ inputs: [x], outputs: [{ dtype, shape }] }) => [
      tensorOf(dtype, shape, [measure(x.shape)].flat()).data,
    ],
    samples: oneMatrix,
  });
}

export const VIEW_OPS = [
  defineOp({ ...UNCHANGED, name: 'Identity', gradient: (_, [dy]) => [() => dy] }),
  defineOp({ ...UNCHANGED, name: 'StopGradient', gradient: stopsGradients }),
  defineOp({
    ...VIEW,
    name: 'IdentityN',
    inputs: [input('input')],
    attrs: { T: attr.types() },
    infer: ({ inputs }) => inputs.map(({ dtype, shape }) => ({ dtype, shape })),
    gradient: (_, upstream) => upstream.map((dy) => () => dy),
    samples: (dtype) => [sample([values(dtype, [2, 3]), ints(1, 2)])],
  }),
  defineOp({
    ...RESHAPING,
    name: 'Reshape',
    inputs: [input('tensor'), hostInput('shape', 'Tshape')],
    attrs: { T, Tshape: indexType },
    infer({ inputs: [x, shape] }) {
      if (shape.shape.length > 1) checkRank(shape, 1, 'shape');
      return [{ dtype: x.dtype, shape: resolveLengths(x.shape, intsOf(shape)) }];
    },
    samples: (dtype) => [sample([values(dtype, [2, 6]), ints(3, -1, 2)])],
  }),
  defineOp({
    ...RESHAPING,
    name: 'ExpandDims',
    inputs: [input('input'), hostInput('dim', 'Tdim')],
    attrs: { T, Tdim: indexType },
    infer({ inputs: [{ dtype, shape }, dim] }) {
      if (sizeOf(dim.shape) !== 1) checkRank(dim, 0, 'the axis');
      return [{ dtype, shape: checkShape(shape.toSpliced(normalizeAxis(intsOf(dim)[0], shape.length + 1), 0, 1)) }];
    },
    samples: (dtype) => [sample([values(dtype, [2, 3]), int(-2)])],
  }),
  defineOp({
    ...RESHAPING,
    name: 'Squeeze',
    inputs: [input('input')],
    attrs: { T, squeeze_dims: attr.ints([]) },
    infer({ inputs: [{ dtype, shape }], attrs }) {
      const axes = attrs.squeeze_dims.map((axis) => normalizeAxis(axis, shape.length));
      const long = axes.find((axis) => shape[axis] !== 1);
      if (long !== undefined)
        throw invalid(`cannot squeeze axis ${long} of ${formatShape(shape)}. Name axes of length 1.`);
      return [
        { dtype, shape: shape.filter((length, axis) => (axes.length > 0 ? !axes.includes(axis) : length !== 1)) },
      ];
    },
    samples: (dtype) => [
      sample([values(dtype, [1, 3, 1])]),
      sample([values(dtype, [1, 3, 1])], { squeeze_dims: [-1] }),
    ],
  }),
  measuringOp('Shape', (shape) => shape, { T, out_type: indexType }),
  measuringOp('Size', sizeOf, { T, out_type: indexType }),
  measuringOp('Rank', (shape) => shape.length, { T }),
];
