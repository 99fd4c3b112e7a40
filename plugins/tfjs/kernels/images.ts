// Resizing and cropping.
import type * as Core from '@tensorflow/tfjs-core';
import { nearestPositions, type Tensor } from '../../../sdk/index.js';
import * as ops from '../../../sdk/ops/index.js';
import { countTo, decline, float, type Mappings } from './mapping.js';

type Attrs = Core.ResizeBilinearAttrs;

const flagsOf = ({ alignCorners, halfPixelCenters }: Partial<Attrs>): Required<ops.ResizeOptions> => ({
  alignCorners: Boolean(alignCorners),
  halfPixelCenters: Boolean(halfPixelCenters),
});

/**
 * The rows and the columns that TF.js picks. It works in float64 and our op in float32, so for some sizes they pick
 * different neighbours. Undefined if they agree.
 */
function differentPicks(
  from: Tensor['shape'],
  to: readonly number[],
  flags: ops.ResizeOptions,
): Int32Array[] | undefined {
  const { alignCorners, halfPixelCenters } = flags;
  const picks = to.map((length, axis) => {
    const source = from[axis + 1];
    const scale = alignCorners && length > 1 ? (source - 1) / (length - 1) : source / length;
    const snap = alignCorners ? Math.round : Math.floor;
    return new Int32Array(length).map((_, at) =>
      Math.min(source - 1, snap(scale * (halfPixelCenters ? at + 0.5 : at))),
    );
  });
  const attrs = { align_corners: alignCorners, half_pixel_centers: halfPixelCenters };
  const agrees = (theirs: Int32Array, axis: number): boolean =>
    nearestPositions(from[axis + 1], theirs.length, attrs).every((ours, at) => ours === theirs[at]);
  return picks.every(agrees) ? undefined : picks;
}

/** For each box, where each of its `count` rows or columns lies on an axis of `length`. */
function cropPositions(boxes: ArrayLike<number>, axis: number, length: number, count: number): number[][] {
  return countTo(boxes.length / 4).map((box) => {
    const [from, to] = [boxes[4 * box + axis], boxes[4 * box + axis + 2]];
    const step = ((to - from) * (length - 1)) / (count - 1);
    return countTo(count).map((at) => (count > 1 ? from * (length - 1) + at * step : 0.5 * (from + to) * (length - 1)));
  });
}

export const IMAGES: Mappings = {
  ResizeBilinear: ({ images }, attrs: Attrs) => ops.resizeBilinear(images, attrs.size, flagsOf(attrs)),
  // TF.js's gradients of both resizes take no notice of halfPixelCenters.
  ResizeBilinearGrad: ({ images, dy }, { alignCorners }: Attrs) =>
    ops.resizeBilinearGrad(dy, images, flagsOf({ alignCorners })),
  ResizeNearestNeighbor({ images }, attrs: Attrs) {
    if (attrs.size.some((length) => length < 0)) decline('a size is negative');
    const picks = differentPicks(images.shape, attrs.size, flagsOf(attrs));
    if (!picks) return ops.resizeNearestNeighbor(images, attrs.size, flagsOf(attrs));
    return ops.gather(ops.gather(images, picks[0], 1), picks[1], 2);
  },
  ResizeNearestNeighborGrad({ images, dy }, { alignCorners }: Attrs) {
    const [, height, width] = images.shape;
    const picks = differentPicks(images.shape, dy.shape.slice(1, 3), flagsOf({ alignCorners }));
    if (!picks) return ops.resizeNearestNeighborGrad(dy, [height, width], flagsOf({ alignCorners }));
    const rows = ops.unsortedSegmentSum(ops.transpose(dy, [1, 2, 0, 3]), picks[0], height);
    return ops.transpose(ops.unsortedSegmentSum(ops.transpose(rows, [1, 0, 2, 3]), picks[1], width), [2, 1, 0, 3]);
  },

  // The boxes are read, since the last bit of a position decides whether an edge pixel is inside.
  CropAndResize({ image }, { cropSize, method, extrapolationValue }: Core.CropAndResizeAttrs, { ctx, read }) {
    const [batch, height, width, channels] = image.shape;
    const [boxes, owners] = [read('boxes'), read('boxInd')];
    const isUsable = owners.every((owner) => owner >= 0 && owner < batch) && boxes.every(Number.isFinite);
    if (owners.length === 0 || !isUsable) decline('a box is missing, not finite or in no image');

    const sample = (axis: number, length: number, pick: (indices: number[][]) => Tensor): Tensor => {
      const positions = cropPositions(boxes, axis, length, cropSize[axis]);
      const each = <T>(f: (at: number) => T): T[][] => positions.map((row) => row.map(f));
      const snapped = (snap: (at: number) => number): Tensor =>
        pick(each((at) => Math.min(length - 1, Math.max(0, snap(at)))));
      const shape = [owners.length, 1, 1, 1].with(axis + 1, cropSize[axis]);
      let result = snapped(method === 'nearest' ? Math.round : Math.floor);
      if (method !== 'nearest') {
        const weights = ctx.tensor(
          each((at) => at - Math.floor(at)),
          { shape },
        );
        result = ops.add(result, ops.mul(ops.sub(snapped(Math.ceil), result), weights));
      }
      return ops.where(
        ctx.tensor(
          each((at) => at < 0 || at > length - 1),
          { shape },
        ),
        extrapolationValue,
        result,
      );
    };
    const lines = ops.reshape(float(image), [batch * height, width, channels]);
    const rows = sample(0, height, (ys) =>
      ops.gather(
        lines,
        ys.map((row, box) => row.map((y) => owners[box] * height + y)),
      ),
    );
    return sample(1, width, (xs) => ops.gather(rows, xs, 2, { batchDims: 1 }));
  },
};
