// What detectors do with their boxes. The boxes are read, and the choices are made here in TensorFlow's float32 steps.
import { formatShape, invalid, sameShape, type Attrs, type Tensor } from '../../../sdk/index.js';
import * as ops from '../../../sdk/ops/index.js';
import { checkArray, suppressOverlaps, type Box } from '../../importer/index.js';
import { count, type Rewrite, type Rewrites, type RewriteTools } from './rewrite.js';

const { fround, max, min } = Math;
/** Heap bytes for a box while it is weighed. */
const BOX_BYTES = 300;

function checkBoxes(boxes: Tensor, beside: Tensor): void {
  if (beside.shape.length === 1 && sameShape(boxes.shape, [beside.shape[0], 4]))
    return checkArray('the boxes', boxes.shape[0], BOX_BYTES);
  throw invalid(`its boxes are ${formatShape(boxes.shape)}, beside ${formatShape(beside.shape)}. Give [n,4] and [n].`);
}

function suppress(inputs: readonly Tensor[], attrs: Attrs, { ints }: RewriteTools): Box[] {
  checkBoxes(inputs[0], inputs[1]);
  const defaults = [attrs.iou_threshold ?? 0.5, -Infinity, 0] as number[];
  const [threshold, lowest, sigma] = defaults.map((value, i) => (inputs[3 + i] ? ints(3 + i)[0] : value));
  const [corners, [most]] = [ints(0), ints(2)];
  if (!(threshold >= 0 && threshold <= 1 && sigma >= 0 && most >= 0))
    throw invalid('it needs an iou_threshold from 0 to 1, and no negative max_output_size or soft_nms_sigma.');
  return suppressOverlaps(corners, ints(1), { most, threshold, lowest, sigma });
}

/** The versions differ in how many inputs they have, and in which of these outputs. */
function suppression(...outputs: ('indices' | 'scores' | 'count')[]): Rewrite {
  return (inputs, attrs, tools) => {
    const { ctx, ints } = tools;
    const chosen = suppress(inputs, attrs, tools);
    const places = count(attrs.pad_to_max_output_size ? ints(2)[0] : chosen.length);
    const values = {
      indices: places.map((i) => chosen[i]?.index ?? 0),
      scores: places.map((i) => chosen[i]?.score ?? 0),
      count: chosen.length,
    };
    return outputs.map((name) =>
      ctx.tensor(values[name], { dtype: name === 'scores' ? (inputs[1].dtype as 'float32') : 'int32' }),
    );
  };
}

/** For each box, where each of its `size` rows or columns lies on an axis of `length`. */
function cropPositions(corners: readonly number[], axis: number, length: number, size: number): number[] {
  return count((corners.length / 4) * size).map((i) => {
    const [from, to] = [0, 2].map((side) => corners[4 * Math.floor(i / size) + axis + side]);
    if (size === 1) return fround(0.5 * fround(from + to) * (length - 1));
    const step = fround(fround(fround(to - from) * (length - 1)) / (size - 1));
    return fround(fround(from * (length - 1)) + fround((i % size) * step));
  });
}

/** The last bit of a position decides whether an edge pixel is inside, so no device computes those. */
const cropAndResize: Rewrite = ([images, boxes, owners], { method, extrapolation_value = 0 }, { ctx, ints }) => {
  checkBoxes(boxes, owners);
  const [[batch, height, width, channels], corners, sizes] = [images.shape, ints(1), ints(3)];
  if (!(images.shape.length === 4 && sizes.length === 2 && min(height, width, ...sizes) > 0))
    throw invalid(
      `it crops ${formatShape(images.shape)} to ${formatShape(sizes)}. Give images and two positive lengths.`,
    );
  if (!corners.every(Number.isFinite) || !ints(2).every((owner) => owner >= 0 && owner < batch))
    throw invalid(`a box is not finite, or is in none of the ${batch} images.`);
  const [rows, columns] = [height, width].map((length, axis) => {
    const positions = cropPositions(corners, axis, length, sizes[axis]);
    const shape = [boxes.shape[0], 1, 1].with(axis + 1, sizes[axis]);
    const each = (dtype: 'int32' | 'float32' | 'bool', f: (at: number) => number | boolean): Tensor =>
      ctx.tensor(positions.map(f), { dtype, shape });
    return {
      snapped: (snap: (at: number) => number) => each('int32', (at) => min(length - 1, max(0, snap(at)))),
      fractions: ops.expandDims(
        each('float32', (at) => at - Math.floor(at)),
        -1,
      ),
      isOutside: each('bool', (at) => at < 0 || at > length - 1),
    };
  });
  const sample = (axis: typeof rows, at: (indices: Tensor) => Tensor): Tensor => {
    if (method === 'nearest') return at(axis.snapped(Math.round));
    const before = at(axis.snapped(Math.floor));
    return ops.add(before, ops.mul(ops.sub(at(axis.snapped(Math.ceil)), before), axis.fractions));
  };
  const pixels = ops.reshape(ops.cast(images, 'float32'), [batch * height * width, channels]);
  const firstRows = ops.mul(ops.reshape(owners, [boxes.shape[0], 1, 1]), height);
  const crops = sample(rows, (ys) =>
    sample(columns, (xs) => ops.gather(pixels, ops.add(ops.mul(ops.add(firstRows, ys), width), xs))),
  );
  const isOutside = ops.expandDims(ops.logicalOr(rows.isOutside, columns.isOutside), -1);
  return ops.where(isOutside, extrapolation_value as number, crops);
};

export const DETECTION: Rewrites = {
  NonMaxSuppression: suppression('indices'),
  NonMaxSuppressionV2: suppression('indices'),
  NonMaxSuppressionV3: suppression('indices'),
  NonMaxSuppressionV4: suppression('indices', 'count'),
  NonMaxSuppressionV5: suppression('indices', 'scores', 'count'),
  CropAndResize: cropAndResize,
};
