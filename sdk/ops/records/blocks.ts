// Ops that move blocks of an image to and from its channels or its batch.
import { formatShape, sizeOf, type Shape } from '../../base/shape.js';
import { invalid } from '../../base/status.js';
import { attr } from '../../contract/attrs.js';
import { defineOp, intsOf, type InputSpec } from '../../contract/op.js';
import type { Tensor } from '../../contract/tensor.js';
import * as ops from '../index.js';
import { ints, sample, tensorOf, values } from './shared/samples.js';
import { checkHasAxes, checkRank, checkShapeIs, hostInput, indexType, input, vectorOf } from './shared/signature.js';

function divided(length: number, block: number, what: string): number {
  if (length % block === 0) return length / block;
  throw invalid(`${what} is ${length}. Give a multiple of ${block}.`);
}

/** Splits `x` into axes, puts the leading ones in `order`, and joins them again. */
function rearranged(x: Tensor, split: Shape, order: readonly number[], joined: Shape): Tensor {
  const perm = split.map((_, axis) => order[axis] ?? axis);
  return ops.reshape(ops.transpose(ops.reshape(x, split), perm), joined);
}

function depthOp<Name extends string>(name: Name, toSpace: boolean) {
  return defineOp({
    name,
    inputs: [input('input')],
    attrs: {
      T: attr.type(),
      block_size: attr.int(undefined, 2),
      data_format: attr.oneOf(['NHWC'], 'NHWC', ['NCHW', 'NCHW_VECT_C']),
    },
    composite: true,
    infer({ inputs: [x], attrs: { block_size: side } }) {
      checkRank(x, 4, 'input');
      const [batch, height, width, channels] = x.shape;
      const shape = toSpace
        ? [batch, height * side, width * side, divided(channels, side * side, 'the number of channels')]
        : [batch, divided(height, side, 'the height'), divided(width, side, 'the width'), channels * side * side];
      return [{ dtype: x.dtype, shape }];
    },
    decompose({ inputs: [x], attrs: { block_size: side }, outputs: [{ shape }] }) {
      const [batch, height, width, channels] = toSpace ? x.shape : shape;
      const split = [batch, height, ...(toSpace ? [width, side] : [side, width]), side, channels / side / side];
      return [rearranged(x, split, [0, 1, 3, 2], shape)];
    },
    samples: (dtype) => [sample([values(dtype, toSpace ? [2, 1, 3, 8] : [2, 4, 6, 3])], { block_size: 2 })],
  });
}

/** The block's lengths, the `[before, after]` margins of each axis of `x`, and the lengths that no block covers. */
function blocksOf([x, blockShape, amounts]: readonly InputSpec[], name: string) {
  const [block, flat] = [vectorOf(blockShape, 'block_shape'), intsOf(amounts)];
  checkHasAxes(x, block.length + 1, 'input');
  checkShapeIs(amounts, [block.length, 2], name);
  if (block.some((side) => side < 1) || flat.some((amount) => amount < 0))
    throw invalid(
      `block_shape is ${formatShape(block)} and ${name} ${formatShape(flat)}. Give positive lengths, and no negative amount.`,
    );
  const margins = x.shape.map((_, axis) => [flat[2 * axis - 2] ?? 0, flat[2 * axis - 1] ?? 0]);
  return { block, margins, rest: x.shape.slice(block.length + 1) };
}

const sampleBlocks = () => [ints(2, 3), tensorOf('int32', [2, 2], [1, 0, 0, 2])];

const spaceToBatch = defineOp({
  name: 'SpaceToBatchND',
  inputs: [input('input'), hostInput('block_shape', 'Tblock_shape'), hostInput('paddings', 'Tpaddings')],
  attrs: { T: attr.type(), Tblock_shape: indexType, Tpaddings: indexType },
  composite: true,
  infer({ inputs }) {
    const [{ dtype, shape }, { block, margins }] = [inputs[0], blocksOf(inputs, 'paddings')];
    const lengths = margins.map(([before, after], axis) =>
      divided(before + shape[axis] + after, block[axis - 1] ?? 1, `the padded length of axis ${axis}`),
    );
    return [{ dtype, shape: lengths.with(0, shape[0] * sizeOf(block)) }];
  },
  decompose({ inputs: [x], specs, outputs: [{ shape }] }) {
    const { block, margins, rest } = blocksOf(specs, 'paddings');
    const split = [x.shape[0], ...block.flatMap((side, i) => [shape[i + 1], side]), ...rest];
    const order = [...block.map((_, i) => 2 * i + 2), 0, ...block.map((_, i) => 2 * i + 1)];
    return [rearranged(ops.pad(x, margins), split, order, shape)];
  },
  samples: (dtype) => [sample([values(dtype, [2, 3, 4, 2]), ...sampleBlocks()])],
});

const batchToSpace = defineOp({
  name: 'BatchToSpaceND',
  inputs: [input('input'), hostInput('block_shape', 'Tblock_shape'), hostInput('crops', 'Tcrops')],
  attrs: { T: attr.type(), Tblock_shape: indexType, Tcrops: indexType },
  composite: true,
  infer({ inputs }) {
    const [{ dtype, shape }, { block, margins }] = [inputs[0], blocksOf(inputs, 'crops')];
    const lengths = margins.map(([before, after], axis) => shape[axis] * (block[axis - 1] ?? 1) - before - after);
    if (lengths.some((length) => length < 0))
      throw invalid(`crops leave ${formatShape(lengths)}. Crop no more than there is.`);
    return [{ dtype, shape: lengths.with(0, divided(shape[0], sizeOf(block), 'the batch')) }];
  },
  decompose({ inputs: [x], specs, outputs: [{ shape }] }) {
    const { block, margins } = blocksOf(specs, 'crops');
    const order = [block.length, ...block.flatMap((_, i) => [block.length + 1 + i, i])];
    const whole = margins.map(([before, after], axis) => before + shape[axis] + after);
    const images = rearranged(x, [...block, ...x.shape.with(0, shape[0])], order, whole);
    return [
      ops.slice(
        images,
        margins.map(([before]) => before),
        shape,
      ),
    ];
  },
  samples: (dtype) => [sample([values(dtype, [12, 2, 3, 2]), ...sampleBlocks()])],
});

export const BLOCK_OPS = [depthOp('DepthToSpace', true), depthOp('SpaceToDepth', false), spaceToBatch, batchToSpace];
