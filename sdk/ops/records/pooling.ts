// Max and average pooling, with their backward ops.
import { decodeData, FLOAT_TYPES, NUMBER_TYPES, type DType } from '../../base/dtype.js';
import { sizeOf, type HostTensor, type Shape, type TensorSpec } from '../../base/shape.js';
import { attr, type Attrs } from '../../contract/attrs.js';
import { defineOp, type InputGradients, type OpInputs, type OpSample } from '../../contract/op.js';
import type { Tensor } from '../../contract/tensor.js';
import { call } from '../functions/call.js';
import { resolvePoolWindow } from '../geometry/index.js';
import { accumulate, elementsOf, takeElements } from './shared/elements.js';
import {
  forEachTap,
  outputShape,
  patchesOf,
  SAMPLE_EXPLICIT_SLIDE,
  SAMPLE_SLIDES,
  sumPatches,
  tapsOf,
  type Taps,
} from './shared/patches.js';
import { ints, sample, values } from './shared/samples.js';
import { BY_IMAGE_AND_CHANNEL } from './shared/sharding.js';
import { checkShapeIs, hostInput, input, shapeFrom } from './shared/signature.js';
import * as ops from '../index.js';

const WINDOW_ATTRS = { ksize: attr.ints(), strides: attr.ints() };
const MAX_ATTRS = {
  T: attr.type(NUMBER_TYPES, 'float32'),
  ...WINDOW_ATTRS,
  padding: attr.oneOf(['SAME', 'VALID', 'EXPLICIT']),
  explicit_paddings: attr.ints([]),
  data_format: attr.oneOf(['NHWC'], 'NHWC', ['NCHW', 'NCHW_VECT_C']),
};
const AVERAGE_ATTRS = {
  T: attr.type(FLOAT_TYPES),
  ...WINDOW_ATTRS,
  padding: attr.oneOf(['SAME', 'VALID']),
  data_format: attr.oneOf(['NHWC'], 'NHWC', ['NCHW']),
};

const poolTaps = (image: Shape, attrs: Attrs) => tapsOf(resolvePoolWindow(image, attrs));
const pooledShape = (image: Shape, attrs: Attrs) => outputShape(resolvePoolWindow(image, attrs), image[3]);
const inferPool = ({ inputs: [x], attrs }: OpInputs): TensorSpec[] => [
  { dtype: x.dtype, shape: pooledShape(x.shape, attrs) },
];

/** For each window, the pixels of the image that it covers. */
function coveredPixels({ positions, size, pixels }: Taps): Int32Array[] {
  return Array.from({ length: positions }, (_, i) =>
    pixels.subarray(i * size, (i + 1) * size).filter((pixel) => pixel >= 0),
  );
}

/** The offset of each window's first largest element. A NaN is the largest. */
function winnersOf(x: HostTensor, attrs: Attrs): Uint32Array {
  const [elements, winners] = [elementsOf(x), new Int32Array(sizeOf(pooledShape(x.shape, attrs))).fill(-1)];
  forEachTap(poolTaps(x.shape, attrs), (from, pixel, _tap, channel) => {
    const at = pixel * x.shape[3] + channel;
    if (winners[at] < 0 || elements[from] > elements[winners[at]] || Number.isNaN(elements[from])) winners[at] = from;
  });
  return new Uint32Array(winners.buffer);
}

/** Taps in which the padding repeats the window's first pixel, which changes neither the maximum nor who wins it. */
function maxTaps(image: Shape, attrs: Attrs): Taps {
  const taps = poolTaps(image, attrs);
  const covered = coveredPixels(taps);
  return {
    ...taps,
    pixels: taps.pixels.map((pixel, i) => (pixel < 0 ? covered[Math.floor(i / taps.size)][0] : pixel)),
  };
}

/** Patches that are true at each window's winner. */
function winnerMask(x: Tensor, taps: Taps): Tensor {
  return ops.oneHot(ops.argMax(patchesOf(x, taps), 1), taps.size, { axis: 1, dtype: 'bool' });
}

/** A pooled tensor in the form that broadcasts against patches. */
const perWindow = (y: Tensor) => ops.reshape(y, [sizeOf(y.shape.slice(0, 3)), 1, y.shape[3]]);

function poolSamples(
  slides: readonly Attrs[],
  inputsFor: (image: Shape, pooled: Shape, attrs: Attrs) => HostTensor[],
): OpSample[] {
  return slides.map((slide) => {
    const [image, attrs] = [[2, 4, 5, 2], { ...slide, ksize: [1, 2, 3, 1] }];
    return sample(inputsFor(image, pooledShape(image, attrs), attrs), attrs);
  });
}

const MAX_SLIDES = [...SAMPLE_SLIDES, SAMPLE_EXPLICIT_SLIDE];

const maxPool = defineOp({
  name: 'MaxPool',
  sharding: BY_IMAGE_AND_CHANNEL,
  inputs: [input('input')],
  attrs: MAX_ATTRS,
  infer: inferPool,
  reference: ({ inputs: [x], attrs }) => [takeElements(x, winnersOf(x, attrs))],
  decompose: ({ inputs: [x], attrs, outputs }) => [
    ops.reshape(ops.max(patchesOf(x, maxTaps(x.shape, attrs)), 1), outputs[0].shape),
  ],
  gradient: ({ inputs: [x], attrs, outputs: [y] }, [dy]) => [() => call('MaxPoolGrad', [x, y, dy], attrs)],
  samples: (dtype) => poolSamples(MAX_SLIDES, (image) => [values(dtype, image)]),
});

/** What MaxPoolGrad and its transpose share. Their third input has one of the two shapes, and their output the other. */
function maxPoolBackward(takesPooled: boolean, transpose: string) {
  return {
    inputs: [input('orig_input'), input('orig_output'), input('grad')],
    sharding: BY_IMAGE_AND_CHANNEL,
    attrs: MAX_ATTRS,
    infer({ inputs: [x, y, grad], attrs }: OpInputs): TensorSpec[] {
      checkShapeIs(y, pooledShape(x.shape, attrs), 'orig_output');
      checkShapeIs(grad, (takesPooled ? y : x).shape, 'grad');
      return [{ dtype: x.dtype, shape: (takesPooled ? x : y).shape }];
    },
    gradient: (
      { inputs: [x, y], attrs }: { inputs: readonly Tensor[]; attrs: Attrs },
      [upstream]: readonly Tensor[],
    ): InputGradients => [
      () => ops.zerosLike(x),
      () => ops.zerosLike(y),
      () => call(transpose, [x, y, upstream], attrs),
    ],
    samples: (dtype: DType) =>
      poolSamples(MAX_SLIDES, (image, pooled, attrs) => {
        const x = values(dtype, image);
        return [
          x,
          { dtype, shape: pooled, data: takeElements(x, winnersOf({ ...x, data: decodeData(dtype, x.data) }, attrs)) },
          values(dtype, takesPooled ? pooled : image, 1),
        ];
      }),
  };
}

const maxPoolGrad = defineOp({
  name: 'MaxPoolGrad',
  ...maxPoolBackward(true, 'MaxPoolGradGrad'),
  reference: ({ inputs: [x, , dy], attrs }) => [
    accumulate(x, (dx, { add }) => winnersOf(x, attrs).forEach((at, i) => (dx[at] = add(dx[at], elementsOf(dy)[i])))),
  ],
  decompose({ inputs: [x, , dy], attrs }) {
    const taps = maxTaps(x.shape, attrs);
    return [sumPatches(ops.where(winnerMask(x, taps), perWindow(dy), 0), taps)];
  },
});

const maxPoolGradGrad = defineOp({
  name: 'MaxPoolGradGrad',
  ...maxPoolBackward(false, 'MaxPoolGrad'),
  reference: ({ inputs: [x, , dx], attrs }) => [takeElements(dx, winnersOf(x, attrs))],
  decompose({ inputs: [x, y, dx], attrs }) {
    const taps = maxTaps(x.shape, attrs);
    return [ops.reshape(ops.sum(ops.where(winnerMask(x, taps), patchesOf(dx, taps), 0), 1), y.shape)];
  },
});

/** Visits each pair of an image element and a pooled one, with the number of pixels in that window. */
function forEachShare(image: Shape, attrs: Attrs, visit: (from: number, to: number, count: number) => void): void {
  const taps = poolTaps(image, attrs);
  const covered = coveredPixels(taps);
  forEachTap(taps, (from, pixel, _tap, channel) =>
    visit(from, pixel * image[3] + channel, covered[pixel % taps.positions].length),
  );
}

/** A pooled tensor divided by the number of pixels in each window. */
function averaged(sums: Tensor, taps: Taps): Tensor {
  const counts = coveredPixels(taps).map((pixels) => pixels.length);
  const data = sums.dtype === 'float32' ? Float32Array.from(counts) : Float64Array.from(counts);
  return ops.div(
    sums,
    ops.constant(sums.context, { dtype: sums.dtype, shape: [sums.shape[1], sums.shape[2], 1], data }),
  );
}

const avgPool = defineOp({
  name: 'AvgPool',
  sharding: BY_IMAGE_AND_CHANNEL,
  inputs: [input('value')],
  attrs: AVERAGE_ATTRS,
  infer: inferPool,
  reference: ({ inputs: [x], attrs, outputs }) => [
    accumulate(outputs[0], (y) =>
      forEachShare(x.shape, attrs, (from, to, count) => (y[to] += elementsOf(x)[from] / count)),
    ),
  ],
  decompose({ inputs: [x], attrs, outputs }) {
    const taps = poolTaps(x.shape, attrs);
    return [averaged(ops.reshape(ops.sum(patchesOf(x, taps), 1), outputs[0].shape), taps)];
  },
  gradient: ({ inputs: [x], attrs }, [dy]) => [() => call('AvgPoolGrad', [x.shape, dy], attrs)],
  samples: (dtype) => poolSamples(SAMPLE_SLIDES, (image) => [values(dtype, image)]),
});

const avgPoolGrad = defineOp({
  name: 'AvgPoolGrad',
  sharding: { axes: BY_IMAGE_AND_CHANNEL, shapeInput: 0 },
  inputs: [hostInput('orig_input_shape', 'int32'), input('grad')],
  attrs: AVERAGE_ATTRS,
  infer({ inputs, attrs }) {
    const shape = shapeFrom(inputs[0], 'orig_input_shape');
    checkShapeIs(inputs[1], pooledShape(shape, attrs), 'grad');
    return [{ dtype: attrs.T, shape }];
  },
  reference: ({ inputs: [, dy], attrs, outputs: [output] }) => [
    accumulate(output, (dx) =>
      forEachShare(output.shape, attrs, (from, to, count) => (dx[from] += elementsOf(dy)[to] / count)),
    ),
  ],
  decompose({ inputs: [, dy], attrs, outputs }) {
    const taps = poolTaps(outputs[0].shape, attrs);
    const shares = perWindow(averaged(dy, taps));
    return [sumPatches(ops.broadcastTo(shares, shares.shape.with(1, taps.size)), taps)];
  },
  gradient: ({ attrs }, [dx]) => [null, () => call('AvgPool', [dx], attrs)],
  samples: (dtype) => poolSamples(SAMPLE_SLIDES, (image, pooled) => [ints(...image), values(dtype, pooled)]),
});

export const POOLING_OPS = [maxPool, maxPoolGrad, maxPoolGradGrad, avgPool, avgPoolGrad];
