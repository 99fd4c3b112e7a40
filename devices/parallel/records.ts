// Records of the ops that work across a parallel device's components. Their gradients are their transposes.
import {
  ALL_TYPES,
  attr,
  defineOp,
  normalizeAxis,
  NUMBER_TYPES,
  withNarrow,
  type AttrDef,
  type Attrs,
  type OpRecord,
  type Reduction,
  type Tensor,
  type TensorSpec,
  type ValueType,
} from '../../sdk/index.js';
import { cast, div, equal, mul, sub, where } from '../../sdk/ops/index.js';

const VALUE = { name: 'value', type: 'T' };
const AXIS = attr.int(0);
const REDUCTION = attr.oneOf<Reduction>(['sum', 'mean', 'product', 'min', 'max'], 'sum');

/** For a collective among some components: the number of each one's group, and a name for that grouping. */
const GROUPS = { groups: attr.ints([]), group_name: attr.string('') };

const groupsOf = ({ groups, group_name }: Attrs): Attrs => ({ groups, group_name });

function run(op: string, inputs: readonly Tensor[], attrs?: Attrs): Tensor {
  return inputs[0].context.execute(op, inputs, attrs)[0];
}

/** The lengths along `axes` depend on the number of components, which only the device knows. */
function resizedAlong({ dtype, shape }: TensorSpec, axes: Readonly<Record<string, number>>): TensorSpec[] {
  const resized = Object.entries(axes).map(([name, axis]) => normalizeAxis(axis, shape.length, name));
  return [{ dtype, shape: shape.map((length, axis) => (resized.includes(axis) ? -1 : length)) }];
}

/** The gradient for each component's `x`, given their reduction `y` and the sum `total` of the gradients of `y`. */
function reductionGradient(attrs: Attrs, x: Tensor, y: () => Tensor, total: Tensor): Tensor {
  const { reduction } = attrs;
  const across = (value: Tensor, by: Reduction): Tensor =>
    run('AllReduce', [value], { ...groupsOf(attrs), reduction: by });
  if (reduction === 'sum') return total;
  if (reduction === 'mean') return div(total, across(x.context.tensor(1, { dtype: x.dtype as ValueType }), 'sum'));
  if (reduction !== 'product') {
    const chosen = cast(equal(x, y()), x.dtype);
    return mul(total, div(chosen, across(chosen, 'sum')));
  }
  // The product of the other parts, without dividing by a zero.
  const ofOthers = (terms: Tensor): Tensor => sub(across(terms, 'sum'), terms);
  const isZero = equal(x, 0);
  const nonZero = where(isZero, 1, x);
  const otherZeros = ofOthers(cast(isZero, x.dtype));
  // A lone zero stays in as a factor, since the second derivative along it is not zero.
  const loneZero = where(equal(otherZeros, 1), ofOthers(where(isZero, x, 0)), 0);
  const zeroFactor = where(equal(otherZeros, 0), 1, loneZero);
  return mul(mul(total, zeroFactor), div(across(nonZero, 'product'), nonZero));
}

/**
 * A linear op and its transpose, each the gradient of the other. The transpose also takes the op's input, for the
 * lengths of its parts.
 * @param axes The attributes that name an axis whose length changes.
 */
function transposes(
  name: string,
  transpose: string,
  axes: Readonly<Record<string, AttrDef<number>>>,
  others: Readonly<Record<string, AttrDef>> = {},
): OpRecord[] {
  const attrs = { T: attr.type(ALL_TYPES), ...axes, ...others, ...GROUPS };
  const axesOf = (given: Attrs): Record<string, number> =>
    Object.fromEntries(Object.keys(axes).map((key) => [key, given[key] as number]));
  return [
    defineOp({
      name,
      role: 'group',
      inputs: [VALUE],
      attrs,
      infer: (op) => resizedAlong(op.inputs[0], axesOf(op.attrs)),
      gradient: (op, [upstream]) => [() => run(transpose, [upstream, op.inputs[0]], op.attrs)],
    }),
    defineOp({
      name: transpose,
      role: 'group',
      inputs: [VALUE, { name: 'like', type: 'T' }],
      attrs,
      infer: ({ inputs: [, { dtype, shape }] }) => [{ dtype, shape }],
      gradient: (op, upstream) => [() => run(name, upstream, op.attrs)],
    }),
  ];
}

export const PARALLEL_OPS: readonly OpRecord[] = [
  ...transposes('GatherParts', 'ShardLike', { axis: AXIS }),
  ...transposes('AllGather', 'ReduceScatterLike', { axis: AXIS }),
  ...transposes('AllToAll', 'AllToAllBack', { split_axis: AXIS, concat_axis: AXIS }),
  ...transposes('BroadcastPart', 'ReduceToRoot', {}, { root: attr.int(0, 0) }),
  defineOp({
    name: 'Replicate',
    role: 'group',
    inputs: [VALUE],
    attrs: { T: attr.type(ALL_TYPES) },
    infer: ({ inputs: [{ dtype, shape }] }) => [{ dtype, shape }],
    // The tape itself sums the parts, when it moves a gradient from a group to an ordinary device.
    gradient: (_op, [upstream]) => [() => upstream],
  }),
  defineOp({
    name: 'Shard',
    role: 'group',
    inputs: [VALUE],
    attrs: { T: attr.type(ALL_TYPES), axis: AXIS },
    infer: ({ inputs, attrs: { axis } }) => resizedAlong(inputs[0], { axis }),
    gradient: ({ attrs: { axis } }, upstream) => [() => run('GatherParts', upstream, { axis })],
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
    attrs: { T: attr.types(withNarrow(NUMBER_TYPES)), reduction: REDUCTION, ...GROUPS },
    infer: ({ inputs }) => inputs.map(({ dtype, shape }) => ({ dtype, shape })),
    gradient({ inputs, outputs, attrs }, upstream, arrived) {
      const used = [...inputs.keys()].filter((i) => arrived[i]);
      const totals = inputs[0].context.execute(
        'AllReduce',
        used.map((i) => upstream[i]),
        groupsOf(attrs),
      );
      const totalOf = new Map(used.map((i, k) => [i, totals[k]]));
      return inputs.map((x, i) =>
        arrived[i] ? () => reductionGradient(attrs, x, () => outputs[i], totalOf.get(i)!) : null,
      );
    },
  }),
  defineOp({
    name: 'ReduceScatter',
    role: 'group',
    inputs: [VALUE],
    attrs: { T: attr.type(withNarrow(NUMBER_TYPES)), reduction: REDUCTION, axis: AXIS, ...GROUPS },
    infer: ({ inputs, attrs: { axis } }) => resizedAlong(inputs[0], { axis }),
    gradient({ inputs: [x], outputs: [y], attrs }, [upstream]) {
      const whole = (slices: Tensor): Tensor => run('AllGather', [slices], { ...groupsOf(attrs), axis: attrs.axis });
      return [() => reductionGradient(attrs, x, () => whole(y), whole(upstream))];
    },
  }),
];
