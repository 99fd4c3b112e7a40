// Blocks whose position is a tensor on the device, so that one graph serves every position. Also triangles.
import { formatShape, type HostTensor, type Shape, type TensorSpec } from '../../base/shape.js';
import { invalid } from '../../base/status.js';
import { attr } from '../../contract/attrs.js';
import { defineOp } from '../../contract/op.js';
import type { Tensor } from '../../contract/tensor.js';
import { callComposite } from '../functions/call.js';
import * as ops from '../index.js';
import { elementsOf, putElements } from './shared/elements.js';
import { blockOf, lowerTriangle, pickedOffsets, pickElements, positionsAlong, type Picks } from './shared/picks.js';
import { ints, sample, values } from './shared/samples.js';
import { labelsOf } from './shared/sharding.js';
import { checkHasAxes, checkShapeIs, hostInput, input, likeFirstInput, shapeFrom } from './shared/signature.js';

const T = attr.type();
const STARTS = input('starts', 'int32');

function checkBlock({ shape }: TensorSpec, starts: TensorSpec, sizes: Shape): void {
  checkShapeIs(starts, [shape.length], 'starts');
  if (sizes.length !== shape.length || sizes.some((size, axis) => size > shape[axis]))
    throw invalid(
      `a block of ${formatShape(sizes)} does not fit in ${formatShape(shape)}. Give the same rank, and no longer axis.`,
    );
}

/** As in XLA, a block that would stick out is moved inside. */
function clampedBlock({ shape }: TensorSpec, starts: HostTensor, sizes: Shape): Picks {
  const begin = shape.map((length, axis) => Math.min(Math.max(elementsOf(starts)[axis], 0), length - sizes[axis]));
  return blockOf(shape, begin, sizes);
}

/** Each axis that the block does not fill, with the clamped start on it. */
function cutAxes({ shape }: TensorSpec, starts: Tensor, sizes: Shape): [axis: number, start: Tensor][] {
  return [...shape.keys()]
    .filter((axis) => sizes[axis] < shape[axis])
    .map((axis) => [axis, ops.clipByValue(ops.gather(starts, axis), 0, shape[axis] - sizes[axis])]);
}

/** The axes that the block fills may be split. `count` inputs come before the starts. */
function blockAxes({ shape }: TensorSpec, block: TensorSpec, count: number) {
  const labels = labelsOf(shape, (axis) => block.shape[axis] < shape[axis]);
  return { inputs: [...new Array<typeof labels>(count).fill(labels), [null]], outputs: [labels] };
}

const dynamicSlice = defineOp({
  name: 'DynamicSlice',
  sharding: ({ inputs: [x], outputs: [block] }) => ({ axes: blockAxes(x, block, 1), shapeInput: 2 }),
  inputs: [input('x'), STARTS, hostInput('sizes', 'int32')],
  attrs: { T },
  composite: true,
  infer({ inputs: [x, starts, sizes] }) {
    const shape = shapeFrom(sizes, 'sizes');
    checkBlock(x, starts, shape);
    return [{ dtype: x.dtype, shape }];
  },
  reference: ({ inputs: [x, starts], outputs }) => [pickElements(x, clampedBlock(x, starts, outputs[0].shape))],
  decompose: ({ inputs: [x, starts], outputs: [{ shape }] }) => [
    cutAxes(x, starts, shape).reduce(
      (y, [axis, start]) => ops.gather(y, ops.add(positionsAlong(x.context, [shape[axis]], 0), start), axis),
      x,
    ),
  ],
  gradient: ({ inputs: [x, starts] }, [dy]) => [() => ops.dynamicUpdateSlice(ops.zerosLike(x), dy, starts)],
  samples: (dtype) =>
    [ints(1, 0, 2), ints(-1, 7, 4)].map((starts) => sample([values(dtype, [3, 4, 5]), starts, ints(2, 4, 2)])),
});

const dynamicUpdateSlice = defineOp({
  name: 'DynamicUpdateSlice',
  sharding: ({ inputs: [x, block] }) => ({ axes: blockAxes(x, block, 2) }),
  inputs: [input('x'), input('update'), STARTS],
  attrs: { T },
  composite: true,
  infer(op) {
    checkBlock(op.inputs[0], op.inputs[2], op.inputs[1].shape);
    return likeFirstInput(op);
  },
  reference: ({ inputs: [x, update, starts] }) => [
    putElements(elementsOf(x).slice(), pickedOffsets(clampedBlock(x, starts, update.shape)), update),
  ],
  // The update is stretched over all of x by repeating its edges, and chosen where it belongs.
  decompose({ inputs: [x, update, starts] }) {
    if (update.shape.includes(0)) return [x];
    let spread = update;
    let inside: Tensor | undefined;
    for (const [axis, start] of cutAxes(x, starts, update.shape)) {
      const offsets = ops.sub(positionsAlong(x.context, x.shape, axis), start);
      const nearest = ops.clipByValue(offsets, 0, update.shape[axis] - 1);
      if (update.shape[axis] > 1) spread = ops.gather(spread, ops.reshape(nearest, [x.shape[axis]]), axis);
      inside = inside ? ops.logicalAnd(inside, ops.equal(offsets, nearest)) : ops.equal(offsets, nearest);
    }
    return [inside ? ops.where(inside, spread, x) : update];
  },
  gradient: ({ inputs: [, update, starts] }, [dy]) => [
    () => ops.dynamicUpdateSlice(dy, ops.zerosLike(update), starts),
    () => ops.dynamicSlice(dy, starts, update.shape),
  ],
  samples: (dtype) => [
    sample([values(dtype, [3, 4, 5]), values(dtype, [3, 1, 5], 1), ints(0, 2, 0)]),
    sample([values(dtype, [3, 4, 5]), values(dtype, [2, 4, 2], 1), ints(-1, 7, 4)]),
  ],
});

const triangle = defineOp({
  name: 'Trilu',
  sharding: '...__->...__',
  inputs: [input('x')],
  attrs: { T, upper: attr.bool(false), diagonal: attr.int(0) },
  composite: true,
  infer(op) {
    checkHasAxes(op.inputs[0], 2, 'x');
    return likeFirstInput(op);
  },
  decompose({ inputs: [x], attrs: { upper, diagonal } }) {
    const [isLower, zero] = [
      lowerTriangle(x.context, x.shape, diagonal - Number(upper)),
      ops.zeros(x.context, [], x.dtype),
    ];
    return [upper ? ops.where(isLower, zero, x) : ops.where(isLower, x, zero)];
  },
  gradient: ({ attrs }, [dy]) => [() => callComposite('Trilu', [dy], attrs)],
  samples: (dtype) => [
    sample([values(dtype, [3, 7])]),
    sample([values(dtype, [2, 4, 3])], { upper: true, diagonal: -1 }),
  ],
});

export const DYNAMIC_SLICING_OPS = [dynamicSlice, dynamicUpdateSlice, triangle];
