// Bilinear and nearest-neighbour resizing of NHWC images, with their backward ops.
import { FLOAT_TYPES, isFloat, NUMBER_TYPES, type DType } from '../../base/dtype.js';
import { LIMITS } from '../../base/limits.js';
import { formatShape, type HostTensor, type Shape } from '../../base/shape.js';
import { invalid } from '../../base/status.js';
import { attr, type Attrs } from '../../contract/attrs.js';
import { defineOp, type InputSpec, type OpSample } from '../../contract/op.js';
import type { Tensor } from '../../contract/tensor.js';
import { bilinearPositions, nearestPositions } from '../geometry/index.js';
import { accumulate, elementsOf } from './shared/elements.js';
import { sumAlong } from './shared/patches.js';
import { pickedOffsets, pickingRules, type Picks } from './shared/picks.js';
import { ints, sample, values } from './shared/samples.js';
import { BY_IMAGE_AND_CHANNEL } from './shared/sharding.js';
import { checkShapeIs, hostInput, input, vectorOf } from './shared/signature.js';
import * as ops from '../index.js';

const SPATIAL_AXES = [1, 2];
const MODES = { align_corners: attr.bool(false), half_pixel_centers: attr.bool(false) };
const SIZE = hostInput('size', 'int32');

const optionsOf = (attrs: Attrs) => ({
  alignCorners: attrs.align_corners === true,
  halfPixelCenters: attrs.half_pixel_centers === true,
});

/** The shape of an image of `shape` at another height and width. */
function resized(shape: Shape, size: readonly number[], attrs: Attrs): Shape {
  if (attrs.align_corners && attrs.half_pixel_centers)
    throw invalid('align_corners and half_pixel_centers are both set. Choose one.');
  if (shape.length !== 4 || shape[1] * shape[2] === 0) {
    throw invalid(
      `the images have shape ${formatShape(shape)}. Give [batch, height, width, channels], with at least one pixel.`,
    );
  }
  if (size.length !== 2 || size.some((length) => length < 1))
    throw invalid(`size is ${formatShape(size)}. Give a positive height and width.`);
  if (Math.max(shape[1], shape[2], ...size) > LIMITS.spatialLength) {
    throw invalid(
      `cannot resize ${formatShape(shape)} to ${formatShape(size)}. Keep heights and widths within ${LIMITS.spatialLength}.`,
    );
  }
  return [shape[0], ...size, shape[3]];
}

const resizedBy = ([images, size]: readonly InputSpec[], attrs: Attrs) =>
  resized(images.shape, vectorOf(size, 'size'), attrs);

function resizeSamples(inputs: readonly HostTensor[]): OpSample[] {
  return [{}, { align_corners: true }, { half_pixel_centers: true }].map((attrs) => sample(inputs, attrs));
}
const [SAMPLE_FROM, SAMPLE_TO] = [
  [2, 3, 5, 2],
  [2, 7, 3, 2],
];
const forwardSamples = (dtype: DType) => resizeSamples([values(dtype, SAMPLE_FROM), ints(SAMPLE_TO[1], SAMPLE_TO[2])]);

/** Visits each element of the resized image with each of the four elements that it blends, and their weights. */
function forEachBlend(
  from: Shape,
  to: Shape,
  attrs: Attrs,
  visit: (source: number, target: number, weight: number) => void,
): void {
  const [rows, columns] = SPATIAL_AXES.map((axis) => {
    const { lower, upper, weight } = bilinearPositions(from[axis], to[axis], attrs);
    return (i: number) => [
      [lower[i], 1 - weight[i]],
      [upper[i], weight[i]],
    ];
  });
  const channels = from[3];
  for (let pixel = 0; pixel < to[0] * to[1] * to[2]; pixel++) {
    const line = Math.floor(pixel / to[2]);
    for (const [row, rowWeight] of rows(line % to[1])) {
      for (const [column, columnWeight] of columns(pixel % to[2])) {
        const source = ((Math.floor(line / to[1]) * from[1] + row) * from[2] + column) * channels;
        for (let c = 0; c < channels; c++) visit(source + c, pixel * channels + c, rowWeight * columnWeight);
      }
    }
  }
}

/** `x` times one weight for each position on `axis`. */
function weighted(x: Tensor, weight: Float32Array, axis: number): Tensor {
  const data = x.dtype === 'float32' ? weight : Float64Array.from(weight);
  return ops.mul(x, ops.constant(x.context, { dtype: x.dtype, shape: [1, 1, 1, 1].with(axis, weight.length), data }));
}

const asDtype = (x: Tensor, dtype: DType) => (x.dtype === dtype ? x : ops.cast(x, dtype));

const bilinear = defineOp({
  name: 'ResizeBilinear',
  sharding: BY_IMAGE_AND_CHANNEL,
  inputs: [input('images'), SIZE],
  outputs: ['resized_images'],
  attrs: { T: attr.type(NUMBER_TYPES), ...MODES },
  infer: ({ inputs, attrs }) => [{ dtype: 'float32', shape: resizedBy(inputs, attrs) }],
  reference: ({ inputs: [x], attrs, outputs: [output] }) => [
    accumulate(output, (y) =>
      forEachBlend(
        x.shape,
        output.shape,
        attrs,
        (source, target, weight) => (y[target] += Number(x.data[source]) * weight),
      ),
    ),
  ],
  decompose({ inputs: [images], attrs, outputs: [{ shape }] }) {
    const blendAlong = (x: Tensor, axis: number) => {
      const { lower, upper, weight } = bilinearPositions(x.shape[axis], shape[axis], attrs);
      const low = ops.gather(x, lower, axis);
      return ops.add(low, weighted(ops.sub(ops.gather(x, upper, axis), low), weight, axis));
    };
    return [SPATIAL_AXES.reduce(blendAlong, asDtype(images, 'float32'))];
  },
  gradient: ({ inputs: [x], attrs }, [dy]) =>
    isFloat(x.dtype) ? [() => ops.resizeBilinearGrad(dy, x, optionsOf(attrs))] : [],
  samples: forwardSamples,
});

const bilinearGrad = defineOp({
  name: 'ResizeBilinearGrad',
  sharding: BY_IMAGE_AND_CHANNEL,
  inputs: [input('grads', 'float32'), input('original_image')],
  attrs: { T: attr.type(FLOAT_TYPES), ...MODES },
  infer({ inputs: [dy, x], attrs }) {
    checkShapeIs(dy, resized(x.shape, dy.shape.slice(1, 3), attrs), 'grads');
    return [{ dtype: x.dtype, shape: x.shape }];
  },
  reference: ({ inputs: [dy, x], attrs }) => [
    accumulate(x, (dx) =>
      forEachBlend(
        x.shape,
        dy.shape,
        attrs,
        (source, target, weight) => (dx[source] += elementsOf(dy)[target] * weight),
      ),
    ),
  ],
  decompose({ inputs: [grads, { dtype, shape }], attrs }) {
    const spreadAlong = (dy: Tensor, axis: number) => {
      const { lower, upper, weight } = bilinearPositions(shape[axis], dy.shape[axis], attrs);
      const high = weighted(dy, weight, axis);
      return ops.add(sumAlong(ops.sub(dy, high), axis, lower, shape[axis]), sumAlong(high, axis, upper, shape[axis]));
    };
    return [SPATIAL_AXES.reduce(spreadAlong, asDtype(grads, dtype))];
  },
  gradient: ({ inputs: [dy], attrs }, [dx]) => [() => ops.resizeBilinear(dx, dy.shape.slice(1, 3), optionsOf(attrs))],
  samples: (dtype) => resizeSamples([values('float32', SAMPLE_TO), values(dtype, SAMPLE_FROM)]),
});

function nearestPicks(from: Shape, lengths: Shape, attrs: Attrs): Picks {
  const positions = from.map((length, axis) =>
    SPATIAL_AXES.includes(axis) ? nearestPositions(length, lengths[axis], attrs) : undefined,
  );
  return { from, lengths, position: (axis, i) => positions[axis]?.[i] ?? i };
}

const nearest = defineOp({
  name: 'ResizeNearestNeighbor',
  sharding: BY_IMAGE_AND_CHANNEL,
  inputs: [input('images'), SIZE],
  outputs: ['resized_images'],
  attrs: { T: attr.type(NUMBER_TYPES), ...MODES },
  ...pickingRules((inputs, attrs) => nearestPicks(inputs[0].shape, resizedBy(inputs, attrs), attrs)),
  // The result's shape needs none of the positions.
  infer: ({ inputs, attrs }) => [{ dtype: attrs.T, shape: resizedBy(inputs, attrs) }],
  gradient: ({ inputs: [x], attrs }, [dy]) => [
    () => ops.resizeNearestNeighborGrad(dy, x.shape.slice(1, 3), optionsOf(attrs)),
  ],
  samples: forwardSamples,
});

const nearestGrad = defineOp({
  name: 'ResizeNearestNeighborGrad',
  sharding: BY_IMAGE_AND_CHANNEL,
  inputs: [input('grads'), SIZE],
  attrs: { T: attr.type([...FLOAT_TYPES, 'int32', 'uint8']), ...MODES },
  infer: ({ inputs, attrs }) => [{ dtype: attrs.T, shape: resizedBy(inputs, attrs) }],
  reference({ inputs: [dy], attrs, outputs: [output] }) {
    const sources = pickedOffsets(nearestPicks(output.shape, dy.shape, attrs));
    return [accumulate(output, (dx, { add }) => sources.forEach((at, i) => (dx[at] = add(dx[at], elementsOf(dy)[i]))))];
  },
  decompose: ({ inputs: [grads], attrs, outputs: [{ shape }] }) => [
    SPATIAL_AXES.reduce(
      (dy, axis) => sumAlong(dy, axis, nearestPositions(shape[axis], dy.shape[axis], attrs), shape[axis]),
      grads,
    ),
  ],
  gradient: ({ inputs: [dy], attrs }, [dx]) => [
    () => ops.resizeNearestNeighbor(dx, dy.shape.slice(1, 3), optionsOf(attrs)),
  ],
  samples: (dtype) => resizeSamples([values(dtype, SAMPLE_TO), ints(SAMPLE_FROM[1], SAMPLE_FROM[2])]),
});

export const RESIZE_OPS = [bilinear, bilinearGrad, nearest, nearestGrad];
