// Kernels that make tensors, or move their elements.
import type * as Core from '@tensorflow/tfjs-core';
import { sizeOf, type Tensor } from '../../../sdk/index.js';
import * as ops from '../../../sdk/ops/index.js';
import { isPlaceable } from '../backend/contents.js';
import { valuesAs, type Info } from '../library.js';
import { countTo, decline, type Mappings } from './mapping.js';

/** A number as a typed array of `dtype` would hold it. */
export function scalarOf(dtype: string, value: number): number | boolean {
  return dtype === 'bool' ? Boolean(value) : dtype === 'int32' ? value | 0 : Number(value);
}

/** TF.js adds the step again and again, rounding each time. */
function sequence(dtype: 'float32' | 'int32', length: number, start: number, step: number): Float32Array {
  const values = valuesAs(dtype, new Float32Array(length)) as Float32Array;
  for (let i = 0; i < length; i++) values[i] = i === 0 ? start : values[i - 1] + step;
  return values;
}

function rearranged(x: Tensor, split: readonly number[], order: readonly number[], joined: readonly number[]): Tensor {
  return ops.reshape(ops.transpose(ops.reshape(x, split), order), joined);
}

/** Amounts for all axes, from those of the axes after the batch. */
const spatial = (x: Tensor, amounts: number[][]): number[][] => x.shape.map((_, axis) => amounts[axis - 1] ?? [0, 0]);

export const LAYOUT: Mappings = {
  Fill(_, { shape, value, dtype: given }: Core.FillAttrs, { ctx, tf }) {
    const dtype = given || tf.util.inferDtype(value);
    if (!isPlaceable(dtype)) decline(`${dtype} tensors stay on the host`);
    return ops.fill(ctx, shape, scalarOf(dtype, value as number), dtype);
  },
  Range(_, { start, stop, step, dtype }: Core.RangeAttrs, { ctx }) {
    const stride = stop < start && step === 1 ? -1 : step;
    const length = Math.abs(Math.ceil((stop - start) / step));
    if ((stop - start) * stride < 0) decline('the step leads away from the end');
    return ctx.tensor(sequence(dtype, length, start, stride));
  },
  LinSpace: (_, { start, stop, num }: Core.LinSpaceAttrs, { ctx }) =>
    ctx.tensor(sequence('float32', num, start, (stop - start) / (num - 1))),
  BroadcastArgs: (_, __, { ctx, tf, read }) =>
    ctx.tensor(Int32Array.from(tf.backend_util.assertAndGetBroadcastShape([...read('s0')], [...read('s1')]))),

  Transpose: ({ x }, { perm }: Core.TransposeAttrs) => ops.transpose(x, perm),
  Tile: ({ x }, { reps }: Core.TileAttrs) => ops.tile(x, reps),
  Reverse: ({ x }, { dims }: Core.ReverseAttrs, { tf }) =>
    ops.reverse(x, tf.util.parseAxisParam(dims, x.shape as number[])),
  FlipLeftRight: ({ image }) => ops.reverse(image, [2]),
  Concat: (pieces, { axis }: Core.ConcatAttrs) => ops.concat(Object.values(pieces), axis),
  Pack: (pieces, { axis }: Core.PackAttrs) => ops.stack(Object.values(pieces), axis),
  Unpack: ({ value }, { axis }: Core.UnpackAttrs) => ops.unstack(value, axis),
  SplitV: ({ x }, { numOrSizeSplits, axis }: Core.SplitVAttrs) => ops.split(x, numOrSizeSplits, axis),
  Slice: ({ x }, { begin, size }: Core.SliceAttrs, { tf }) =>
    ops.slice(x, ...(tf.slice_util.parseSliceParams(x as unknown as Info, begin, size) as [number[], number[]])),
  StridedSlice({ x }, { begin, end, strides, ...masks }: Core.StridedSliceAttrs) {
    return ops.stridedSlice(x, begin, end, strides ?? begin.map(() => 1), masks);
  },
  PadV2: ({ x }, { paddings, constantValue }: Core.PadV2Attrs) =>
    ops.pad(x, paddings, scalarOf(x.dtype, constantValue)),
  MirrorPad({ x }, { paddings, mode }: Core.MirrorPadAttrs) {
    const repeat = mode === 'symmetric' ? 1 : 0;
    return paddings.reduce((padded, [before, after], axis) => {
      const last = x.shape[axis] - 1;
      const mirrored = (at: number): number => (at < 0 ? -at - repeat : at > last ? 2 * last - at + repeat : at);
      const sources = countTo(before + last + 1 + after).map((at) => mirrored(at - before));
      return before + after === 0 ? padded : ops.gather(padded, Int32Array.from(sources), axis);
    }, x);
  },
  Diag({ x }) {
    const size = sizeOf(x.shape);
    const rows = ops.pad(ops.reshape(x, [size, 1]), [
      [0, 0],
      [0, size],
    ]);
    return ops.reshape(ops.slice(ops.reshape(rows, [-1]), [0], [size * size]), [...x.shape, ...x.shape]);
  },

  DepthToSpace({ x }, { blockSize: side, dataFormat }: Core.DepthToSpaceAttrs) {
    const [batch, a, b, c] = x.shape;
    return dataFormat === 'NHWC'
      ? rearranged(x, [batch, a, b, side, side, -1], [0, 1, 3, 2, 4, 5], [batch, a * side, b * side, -1])
      : rearranged(x, [batch, side, side, -1, b, c], [0, 3, 4, 1, 5, 2], [batch, -1, b * side, c * side]);
  },
  SpaceToBatchND({ x }, { blockShape, paddings }: Core.SpaceToBatchNDAttrs, { tf: { backend_util: util } }) {
    const padded = ops.pad(x, spatial(x, paddings));
    const blocks = [padded.shape as number[], blockShape, sizeOf(blockShape), false] as const;
    const split = util.getReshaped(...blocks);
    const order = util.getPermuted(split.length, blockShape.length, false);
    return rearranged(padded, split, order, util.getReshapedPermuted(...blocks));
  },
  BatchToSpaceND({ x }, { blockShape, crops }: Core.BatchToSpaceNDAttrs, { tf: { backend_util: util } }) {
    const blocks = [x.shape as number[], blockShape, sizeOf(blockShape)] as const;
    const split = util.getReshaped(...blocks);
    const order = util.getPermuted(split.length, blockShape.length);
    return cropped(rearranged(x, split, order, util.getReshapedPermuted(...blocks)), spatial(x, crops));
  },
};

/** The inverse of padding by `amounts`. */
export function cropped(x: Tensor, amounts: readonly (readonly number[])[]): Tensor {
  const sizes = amounts.map(([before, after], axis) => x.shape[axis] - before - after);
  return ops.slice(
    x,
    amounts.map(([before]) => before),
    sizes,
  );
}
