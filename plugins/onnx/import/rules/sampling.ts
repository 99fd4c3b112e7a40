// Ops that sample an image at positions that another tensor gives.
import {
  checkShape,
  formatShape,
  invalid,
  sizeOf,
  stridesOf,
  type Shape,
  type Tensor,
  type ValueType,
} from '../../../../sdk/index.js';
import * as ops from '../../../../sdk/ops/index.js';
import { type Call, type Result, type Rules } from '../call.js';
import { channelsLast, count, reshapeTo, Value } from '../value.js';
import { alongAxis, castTo, sliceAxis, widened } from './shared.js';

/** A whole position along one axis, as a float, and its share of the result. */
interface Tap {
  readonly position: Tensor;
  readonly weight: Tensor;
}

function tapsAround(position: Tensor, mode: string): Tap[] {
  if (mode === 'nearest') return [{ position: ops.round(position), weight: ops.onesLike(position) }];
  const first = ops.floor(position);
  const fraction = ops.sub(position, first);
  const polynomial = (x: Tensor, ...terms: number[]): Tensor =>
    terms.slice(2).reduce((sum, term) => ops.add(ops.mul(sum, x), term), ops.add(ops.mul(x, terms[0]), terms[1]));
  return (mode.endsWith('cubic') ? [-1, 0, 1, 2] : [0, 1]).map((offset) => {
    const distance = offset > 0 ? ops.sub(offset, fraction) : ops.sub(fraction, offset);
    // The cubic's parameter is -0.75.
    const terms = !mode.endsWith('cubic')
      ? [-1, 1]
      : offset === 0 || offset === 1
        ? [1.25, -2.25, 0, 1]
        : [-0.75, 3.75, -6, 3];
    return { position: ops.add(first, offset), weight: polynomial(distance, ...terms) };
  });
}

function reflected(position: Tensor, length: number, alignsCorners: boolean): Tensor {
  const period = alignsCorners ? Math.max(1, 2 * length - 2) : 2 * length;
  const phase = ops.mod(position, period);
  return ops.where(ops.less(phase, length), phase, ops.sub(period - +!alignsCorners, phase));
}

/**
 * The sum, over each choice of one tap for each axis, of the pixel there times the taps' weights.
 * @param pixels `[batch, pixels, channels]`. The taps' positions lie inside `lengths`.
 */
function weightedPixels(pixels: Tensor, lengths: Shape, taps: readonly (readonly Tap[])[], combine = ops.add): Tensor {
  const strides = stridesOf(lengths);
  const whole = taps.map((axis, i) =>
    axis.map(({ position, weight }) => ({ position: ops.mul(ops.cast(position, 'int32'), strides[i]), weight })),
  );
  const corners = whole.reduce((earlier, axis) =>
    earlier.flatMap((a) =>
      axis.map((b) => ({ position: ops.add(a.position, b.position), weight: ops.mul(a.weight, b.weight) })),
    ),
  );
  return corners
    .map(({ position, weight }) =>
      ops.mul(ops.gather(pixels, position, 1, { batchDims: 1 }), ops.expandDims(weight, -1)),
    )
    .reduce((a, b) => combine(a, b));
}

function gridSample(node: Call): Result {
  const [{ shape, rank, dtype }, grid] = [node.value(0), node.tensor(1)];
  const lengths = shape.slice(2);
  if (rank < 3 || rank > 5 || grid.shape.length !== rank || grid.shape.at(-1) !== lengths.length)
    throw invalid(`the grid ${formatShape(grid.shape)} does not suit the input ${formatShape(shape)}.`);
  const mode = node.choice('mode', 'linear', 'bilinear', 'nearest', 'cubic', 'bicubic');
  const [padding, alignsCorners] = [
    node.choice('padding_mode', 'zeros', 'border', 'reflection'),
    node.flag('align_corners'),
  ];
  const taps = ops
    .unstack(castTo(grid, dtype), -1)
    .reverse()
    .map((coordinate, axis) => {
      const length = lengths[axis];
      const exact = ops.add(ops.mul(coordinate, (length - +alignsCorners) / 2), (length - 1) / 2);
      return tapsAround(exact, mode).map(({ position, weight }) => {
        const inside =
          padding === 'reflection'
            ? reflected(position, length, alignsCorners)
            : ops.clipByValue(position, 0, length - 1);
        return {
          position: inside,
          weight: padding === 'zeros' ? ops.where(ops.equal(inside, position), weight, 0) : weight,
        };
      });
    });
  const order = channelsLast(rank);
  return new Value(
    weightedPixels(reshapeTo(node.tensor(0, order), [shape[0], sizeOf(lengths), shape[1]]), lengths, taps),
    order,
  );
}

function affineGrid(node: Call): Result {
  const [theta, [batch, , ...lengths]] = [node.tensor(0), checkShape(node.numbers(1), 'the size')];
  const coordinates = lengths.map((length, axis) => {
    const steps = count(length).map((i) =>
      !node.flag('align_corners') ? (2 * i + 1) / length - 1 : length > 1 ? (2 * i) / (length - 1) - 1 : -1,
    );
    return ops.broadcastTo(
      alongAxis(node.ctx.tensor(steps, { dtype: theta.dtype as ValueType }), axis, lengths.length),
      lengths,
    );
  });
  const points = ops.stack([...coordinates.reverse(), ops.onesLike(coordinates[0])], -1);
  const moved = ops.matMul(reshapeTo(points, [1, sizeOf(lengths), lengths.length + 1]), theta, { transposeB: true });
  return reshapeTo(moved, [batch, ...lengths, lengths.length]);
}

/** The regions decide how many samples each bin has, so they are read. */
function roiAlign(node: Call): Result {
  const [images, channels, ...lengths] = node.value(0).shape;
  const [corners, owners, order] = [node.numbers(1), node.numbers(2), channelsLast(4)];
  const bins = checkShape([node.attr('output_height', 1), node.attr('output_width', 1)], 'the bins');
  const isHalfPixel =
    node.opset >= 16 &&
    node.choice('coordinate_transformation_mode', 'half_pixel', 'output_half_pixel') === 'half_pixel';
  const isMax = node.choice('mode', 'avg', 'max') === 'max';
  const x = node.tensor(0, order);
  const regions = owners.map((owner, region) => {
    if (!(owner >= 0 && owner < images))
      throw invalid(`region ${region} is in image ${owner}, but there are ${images}.`);
    const taps = lengths.map((length, axis) => {
      const [start, end] = [1, 3].map(
        (corner) => corners[4 * region + corner - axis] * node.attr('spatial_scale', 1) - (isHalfPixel ? 0.5 : 0),
      );
      const bin = (isHalfPixel ? end - start : Math.max(end - start, 1)) / bins[axis];
      const samples = Math.max(1, node.attr('sampling_ratio', 0) || Math.ceil(bin));
      const positions = count(bins[axis] * samples).map((i) => start + ((i + 0.5) * bin) / samples);
      const table = (values: number[]): Tensor =>
        node.ctx.tensor(values, {
          dtype: x.dtype as ValueType,
          shape: axis === 0 ? [1, bins[0], samples, 1, 1] : [bins[1], samples],
        });
      const isInside = table(positions.map((position) => +(position >= -1 && position <= length)));
      return tapsAround(table(positions.map((position) => Math.min(Math.max(position, 0), length - 1))), 'linear').map(
        ({ position, weight }) => ({
          position: ops.minimum(position, length - 1),
          weight: ops.mul(weight, isInside),
        }),
      );
    });
    const pixels = reshapeTo(sliceAxis(x, 0, owner, 1), [1, sizeOf(lengths), channels]);
    return (isMax ? ops.max : ops.mean)(weightedPixels(pixels, lengths, taps, isMax ? ops.maximum : ops.add), [2, 4]);
  });
  return new Value(
    regions.length > 0 ? ops.concat(regions, 0) : ops.zeros(node.ctx, [0, ...bins, channels], x.dtype),
    order,
  );
}

export const SAMPLING: Rules = {
  GridSample: widened(gridSample),
  AffineGrid: widened(affineGrid),
  RoiAlign: widened(roiAlign),
};
