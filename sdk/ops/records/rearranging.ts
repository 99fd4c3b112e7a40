// Ops that reorder or repeat elements.
import { LIMITS } from '../../base/limits.js';
import { formatShape, stridesOf, type Shape } from '../../base/shape.js';
import { invalid } from '../../base/status.js';
import { attr } from '../../contract/attrs.js';
import { defineOp, intsOf, type InputSpec } from '../../contract/op.js';
import type { Tensor } from '../../contract/tensor.js';
import { aroundAxis, markAxes } from '../geometry/index.js';
import { offsetsOf, takeElements } from './shared/elements.js';
import { sumTo, unlessString } from './shared/elementwise.js';
import { pickingRules } from './shared/picks.js';
import { ints, sample, values } from './shared/samples.js';
import { along, ELEMENTWISE, labelsOf } from './shared/sharding.js';
import { checkShapeIs, hostInput, indexType, input, shapeFrom, vectorOf } from './shared/signature.js';
import * as ops from '../index.js';

const T = attr.type();

function permutationOf([{ shape }, perm]: readonly InputSpec[]): number[] {
  const order = vectorOf(perm, 'perm', shape.length);
  markAxes(order, shape.length);
  return order.map((axis) => (axis < 0 ? axis + shape.length : axis));
}

const transpose = defineOp({
  name: 'Transpose',
  inputs: [input('x'), hostInput('perm', 'Tperm')],
  outputs: ['y'],
  attrs: { T, Tperm: indexType },
  sharding: ({ inputs }) => ({
    axes: { inputs: [labelsOf(inputs[0].shape)], outputs: [permutationOf(inputs)] },
    linear: true,
  }),
  infer: ({ inputs }) => [
    { dtype: inputs[0].dtype, shape: permutationOf(inputs).map((axis) => inputs[0].shape[axis]) },
  ],
  reference({ inputs, outputs }) {
    const [order, strides] = [permutationOf(inputs), stridesOf(inputs[0].shape)];
    return [
      takeElements(
        inputs[0],
        offsetsOf(outputs[0].shape, (axis, i) => i * strides[order[axis]]),
      ),
    ];
  },
  gradient({ specs }, [dy]) {
    const order = permutationOf(specs);
    return [
      () =>
        ops.transpose(
          dy,
          order.map((_, axis) => order.indexOf(axis)),
        ),
    ];
  },
  samples: (dtype) => [sample([values(dtype, [5, 7]), ints(1, 0)]), sample([values(dtype, [2, 3, 4]), ints(1, 2, 0)])],
});

const broadcastTo = defineOp({
  name: 'BroadcastTo',
  inputs: [input('input'), hostInput('shape', 'Tidx')],
  attrs: { T, Tidx: indexType },
  ...pickingRules(([{ shape }, target]) => {
    const lengths = shapeFrom(target, 'the shape');
    const from = lengths.map((_, axis) => shape[axis - lengths.length + shape.length] ?? 1);
    if (shape.length > lengths.length || from.some((length, axis) => length !== 1 && length !== lengths[axis])) {
      throw invalid(
        `cannot broadcast ${formatShape(shape)} to ${formatShape(lengths)}. From the last axis on, each length must be the target's or 1.`,
      );
    }
    return { from, lengths, position: (axis, i) => i % from[axis] };
  }),
  scalar: ([x]) => unlessString(x),
  sharding: { axes: ELEMENTWISE, shapeInput: 1 },
  gradient: ({ inputs: [x] }, [dy]) => [() => sumTo(dy, x.shape)],
  samples: (dtype) => [sample([values(dtype, [3, 1]), ints(2, 3, 5)]), sample([values(dtype, []), ints(7)])],
});

/** The gradient of Tile, for a rank at which a second axis for each would be too many. */
function sumCopiesByAxis(dy: Tensor, shape: Shape, multiples: readonly number[]): Tensor {
  return multiples.reduce((sum, times, axis) => {
    const { outer, inner } = aroundAxis(sum.shape, axis);
    const copies = ops.reshape(sum, [outer, times, shape[axis] * inner]);
    return ops.reshape(ops.sum(copies, 1), sum.shape.with(axis, shape[axis]));
  }, dy);
}

const tile = defineOp({
  name: 'Tile',
  inputs: [input('input'), hostInput('multiples', 'Tmultiples')],
  attrs: { T, Tmultiples: indexType },
  sharding: ({ inputs: [{ shape }, multiples] }) => along(shape, (axis) => Number(multiples.value![axis]) !== 1),
  ...pickingRules(([{ shape: from }, multiples]) => {
    checkShapeIs(multiples, [from.length], 'multiples');
    const lengths = shapeFrom(multiples, 'multiples').map((times, axis) => times * from[axis]);
    return { from, lengths, position: (axis, i) => i % from[axis] };
  }),
  gradient: ({ inputs: [x], specs }, [dy]) => [
    () => {
      const multiples = intsOf(specs[1]);
      if (2 * multiples.length > LIMITS.rank) return sumCopiesByAxis(dy, x.shape, multiples);
      const copies = ops.reshape(
        dy,
        multiples.flatMap((times, axis) => [times, x.shape[axis]]),
      );
      return ops.sum(
        copies,
        x.shape.map((_, axis) => 2 * axis),
      );
    },
  ],
  samples: (dtype) => [sample([values(dtype, [2, 1, 3]), ints(2, 3, 1)])],
});

const reverse = defineOp({
  name: 'ReverseV2',
  sharding: ({ inputs: [{ shape }, axes] }) =>
    along(shape, (axis) => markAxes(intsOf(axes), shape.length)[axis], { linear: true }),
  inputs: [input('tensor'), hostInput('axis', 'Tidx')],
  attrs: { T, Tidx: indexType },
  ...pickingRules(([{ shape }, axes]) => {
    const reversed = markAxes(vectorOf(axes, 'axis'), shape.length);
    return { from: shape, lengths: shape, position: (axis, i) => (reversed[axis] ? shape[axis] - 1 - i : i) };
  }),
  gradient: ({ specs }, [dy]) => [() => ops.reverse(dy, intsOf(specs[1]))],
  samples: (dtype) => [sample([values(dtype, [2, 3, 5]), ints(-1, 0)])],
});

export const REARRANGING_OPS = [transpose, broadcastTo, tile, reverse];
