// Kernels that make tensors, or move their elements.
import type * as Core from '@tensorflow/tfjs-core';
import { sizeOf, type Tensor } from '../../../sdk/index.js';
import * as ops from '../../../sdk/ops/index.js';
import { isPlaceable } from '../backend/contents.js';
import { valuesAs, type Info } from '../library.js';
import { CHANNELS_FIRST, CHANNELS_LAST, decline, type Mappings } from './mapping.js';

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
  MirrorPad: ({ x }, { paddings, mode }: Core.MirrorPadAttrs) =>
    ops.mirrorPad(x, paddings, mode === 'symmetric' ? 'SYMMETRIC' : 'REFLECT'),
  Diag({ x }) {
    const size = sizeOf(x.shape);
    const rows = ops.pad(ops.reshape(x, [size, 1]), [
      [0, 0],
      [0, size],
    ]);
    return ops.reshape(ops.slice(ops.reshape(rows, [-1]), [0], [size * size]), [...x.shape, ...x.shape]);
  },

  DepthToSpace: ({ x }, { blockSize, dataFormat }: Core.DepthToSpaceAttrs) =>
    dataFormat === 'NHWC'
      ? ops.depthToSpace(x, blockSize)
      : ops.transpose(ops.depthToSpace(ops.transpose(x, CHANNELS_LAST), blockSize), CHANNELS_FIRST),
  SpaceToBatchND: ({ x }, { blockShape, paddings }: Core.SpaceToBatchNDAttrs) =>
    ops.spaceToBatch(x, blockShape, paddings),
  BatchToSpaceND: ({ x }, { blockShape, crops }: Core.BatchToSpaceNDAttrs) => ops.batchToSpace(x, blockShape, crops),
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
