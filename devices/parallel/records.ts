// Records of the ops that work across a parallel device's components. Their gradients are their transposes.
import {
  attr,
  defineOp,
  normalizeAxis,
  NUMBER_TYPES,
  type Attrs,
  type OpRecord,
  type Tensor,
  type TensorSpec,
} from '../../sdk/index.js';
import { add, cast, div, equal, mul, sub, where } from '../../sdk/ops/index.js';

export const REDUCTIONS = ['sum', 'mean', 'product', 'min', 'max'] as const;
export type Reduction = (typeof REDUCTIONS)[number];

const VALUE = { name: 'value', type: 'T' };

function run(op: string, inputs: readonly Tensor[], attrs?: Attrs): Tensor {
  return inputs[0].context.execute(op, inputs, attrs)[0];
}

/** The length along `axis` depends on the number of components, which only the device knows. */
function resizedAlong({ dtype, shape }: TensorSpec, axis: number): TensorSpec[] {
  return [{ dtype, shape: shape.with(normalizeAxis(axis, shape.length), -1) }];
}

/** The gradient for each component's `x`, given their reduction `y` and the sum `total` of their upstream gradients. */
function reductionGradient(reduction: Reduction, x: Tensor, y: Tensor, total: Tensor): Tensor {
  const across = (value: Tensor, how: Reduction): Tensor => run('AllReduce', [value], { reduction: how });
  if (reduction === 'sum' || reduction === 'mean') return total;
  if (reduction !== 'product') {
    const chosen = cast(equal(x, y), x.dtype);
    return mul(total, div(chosen, across(chosen, 'sum')));
  }
  // The product of the other parts, without dividing by a zero.
  const isZero = cast(equal(x, 0), x.dtype);
  const nonZero = add(x, isZero);
  const otherZeros = sub(across(isZero, 'sum'), isZero);
  return where(equal(otherZeros, 0), mul(total, div(across(nonZero, 'product'), nonZero)), 0);
}

export const PARALLEL_OPS: readonly OpRecord[] = [
  defineOp({
    name: 'Replicate',
    role: 'group',
    inputs: [VALUE],
    attrs: { T: attr.type() },
    infer: ({ inputs: [{ dtype, shape }] }) => [{ dtype, shape }],
    // The tape sums the parts when it brings a gradient off a group.
    gradient: (_op, [upstream]) => [() => upstream],
  }),
  defineOp({
    name: 'Shard',
    role: 'group',
    inputs: [VALUE],
    attrs: { T: attr.type(), axis: attr.int(0) },
    infer: ({ inputs, attrs }) => resizedAlong(inputs[0], attrs.axis),
    gradient: ({ attrs: { axis } }, upstream) => [() => run('GatherParts', upstream, { axis })],
  }),
  defineOp({
    name: 'ShardLike',
    role: 'group',
    inputs: [VALUE, { name: 'like', type: 'T' }],
    attrs: { T: attr.type(), axis: attr.int(0) },
    infer: ({ inputs: [, { dtype, shape }] }) => [{ dtype, shape }],
    gradient: ({ attrs: { axis } }, upstream) => [() => run('GatherParts', upstream, { axis })],
  }),
  defineOp({
    name: 'GatherParts',
    role: 'group',
    inputs: [VALUE],
    attrs: { T: attr.type(), axis: attr.int(0) },
    infer: ({ inputs, attrs }) => resizedAlong(inputs[0], attrs.axis),
    gradient: ({ inputs: [value], attrs: { axis } }, [upstream]) => [
      () => run('ShardLike', [upstream, value], { axis }),
    ],
  }),
  defineOp({
    name: 'ReplicaIds',
    role: 'group',
    inputs: [],
    attrs: {},
    infer: () => [{ dtype: 'int32', shape: [] }],
  }),
  defineOp({
    name: 'AllReduce',
    role: 'group',
    inputs: [{ name: 'values', type: 'T' }],
    attrs: { T: attr.types(NUMBER_TYPES), reduction: attr.oneOf(REDUCTIONS, 'sum') },
    infer: ({ inputs }) => inputs.map(({ dtype, shape }) => ({ dtype, shape })),
    gradient: ({ inputs, outputs, attrs: { reduction } }, upstream) =>
      inputs.map((x, i) => () => {
        const total = run('AllReduce', [upstream[i]], { reduction: reduction === 'mean' ? 'mean' : 'sum' });
        return reductionGradient(reduction, x, outputs[i], total);
      }),
  }),
];
