// Convolutions, pooling, resizing and normalisations. ONNX has channels first, so each op on images stands between
// two transposes, which ONNX Runtime cancels against those of its neighbours.
import {
  nearestPositions,
  resolvePoolWindow,
  resolveWindow,
  sizeOf,
  type Attrs,
  type Shape,
  type WindowAxis,
  type WindowGeometry,
} from '../../../sdk/index.js';
import type { Rule, Rules } from './rule.js';
import { Declined, type Shaped, type Value, type Writer } from './writer.js';

const channelsFirst = (w: Writer, x: Value): Value => w.transpose(x, [0, 3, 1, 2]);
const channelsLast = (w: Writer, x: Value): Value => w.transpose(x, [0, 2, 3, 1]);

/** How far the last window reaches past the image. It is negative if that stops short. */
const overhangOf = ({ input, output, size, stride, dilation, before }: WindowAxis): number =>
  (output - 1) * stride + (size - 1) * dilation + 1 - before - input;

/** The padding is spelled out, since the engine's `auto_pad` takes no dilations. */
function windowAttrs({ rows, columns }: WindowGeometry) {
  const each = (figure: (axis: WindowAxis) => number): number[] => [figure(rows), figure(columns)];
  return {
    kernel_shape: each(({ size }) => size),
    strides: each(({ stride }) => stride),
    dilations: each(({ dilation }) => dilation),
    pads: [...each(({ before }) => before), ...each((axis) => Math.max(0, overhangOf(axis)))],
  };
}

/** A depthwise filter is that of a convolution with a group for each channel. */
function convolve(w: Writer, op: string, x: Value, filter: Shaped, image: Shape, result: Shape, attrs: Attrs): Value {
  const [height, width] = filter.shape;
  const depth = sizeOf(filter.shape.slice(2)) / result[3];
  const weights = w.transpose(w.reshape(filter, [height, width, depth, result[3]]), [3, 2, 0, 1]);
  const window = resolveWindow(image, filter.shape, attrs);
  const output_padding = [window.rows, window.columns].map((axis) => Math.max(0, -overhangOf(axis)));
  const settings = { ...windowAttrs(window), group: image[3] / depth, ...(op !== 'Conv' && { output_padding }) };
  return channelsLast(w, w.add(op, [channelsFirst(w, x), weights], settings));
}

const convolution: Rule = (w, [x, filter], { attrs, outputs }) =>
  convolve(w, 'Conv', x, filter, x.shape, outputs[0].shape, attrs);

const transposedConvolution: Rule = (w, [, filter, dy], { attrs, outputs }) =>
  convolve(w, 'ConvTranspose', dy, filter, outputs[0].shape, dy.shape, attrs);

const pool = (w: Writer, op: string, x: Value, image: Shape, attrs: Attrs): Value =>
  channelsLast(w, w.add(op, [channelsFirst(w, x)], windowAttrs(resolvePoolWindow(image, attrs))));

function resize(w: Writer, x: Value, [batch, height, width, channels]: Shape, modes: Record<string, string>): Value {
  const sizes = w.ints([batch, channels, height, width]);
  return channelsLast(w, w.add('Resize', [channelsFirst(w, x), undefined, undefined, sizes], modes));
}

function checkFloat32({ dtype }: Value): void {
  if (dtype !== 'float32') throw new Declined();
}

export const LAYER_RULES: Rules = {
  Conv2D: convolution,
  DepthwiseConv2dNative: convolution,
  GroupedConv2D: convolution,
  Conv2DBackpropInput: transposedConvolution,
  DepthwiseConv2dNativeBackpropInput: transposedConvolution,
  GroupedConv2DBackpropInput: transposedConvolution,
  // The gradient slides over the image as a filter would, with the batch for channels, and strides and dilations swapped.
  Conv2DBackpropFilter(w, [x, , dy], { attrs, outputs: [{ shape }] }) {
    const { strides, dilations, pads } = windowAttrs(resolveWindow(x.shape, shape, attrs));
    const operands = [x, dy].map((each) => w.transpose(each, [3, 0, 1, 2]));
    const sums = w.add('Conv', operands, { strides: dilations, dilations: strides, pads });
    return w.slice(w.transpose(sums, [2, 3, 0, 1]), [0, 0], shape.slice(0, 2));
  },
  AvgPool: (w, [x], { attrs }) => pool(w, 'AveragePool', x, x.shape, attrs),
  // The engine starts from the least finite float, which a window of -Infinity would give. Doubled, that overflows.
  MaxPool(w, [x], { attrs }) {
    if (x.dtype !== 'float32' && x.dtype !== 'float64') throw new Declined();
    if (x.op === 'Relu' || x.op === 'Clip') return pool(w, 'MaxPool', x, x.shape, attrs);
    const halves = w.add('Mul', [x, w.scalar(0.5, x.dtype)]);
    return w.add('Mul', [pool(w, 'MaxPool', halves, x.shape, attrs), w.scalar(2, x.dtype)]);
  },
  ResizeBilinear(w, [x], { attrs, outputs }) {
    const corners = attrs.align_corners ? 'align_corners' : attrs.half_pixel_centers ? 'half_pixel' : 'asymmetric';
    return resize(w, w.cast(x, 'float32'), outputs[0].shape, {
      mode: 'linear',
      coordinate_transformation_mode: corners,
    });
  },
  // Except where each pixel is repeated, the engine may round a position to the other side.
  ResizeNearestNeighbor(w, [x], { attrs, outputs: [{ shape }] }) {
    const repeats = (from: number, to: number): boolean =>
      to % from === 0 && nearestPositions(from, to, attrs).every((at, i) => at === Math.floor(i / (to / from)));
    if (!repeats(x.shape[1], shape[1]) || !repeats(x.shape[2], shape[2])) throw new Declined();
    return resize(w, x, shape, {
      mode: 'nearest',
      coordinate_transformation_mode: 'asymmetric',
      nearest_mode: 'floor',
    });
  },
  FusedBatchNormV3(w, [x, ...vectors], { attrs }) {
    if (attrs.is_training) throw new Declined();
    const y = w.add('BatchNormalization', [channelsFirst(w, x), ...vectors], { epsilon: attrs.epsilon as number });
    return [channelsLast(w, y), ...vectors.slice(2), ...vectors.slice(2), w.scalar(0, x.dtype)];
  },
  // An epsilon is a float32 in ONNX.
  LayerNorm(w, inputs, { attrs }) {
    checkFloat32(inputs[0]);
    return w.add('LayerNormalization', inputs, { epsilon: attrs.epsilon as number });
  },
  // The engine knows this sequence, and runs it as one kernel.
  RmsNorm(w, [x, scale], { attrs }) {
    checkFloat32(x);
    const mean = w.add('ReduceMean', [w.add('Pow', [x, w.scalar(2, x.dtype)]), w.ints([-1])]);
    const root = w.add('Sqrt', [w.add('Add', [mean, w.scalar(attrs.epsilon as number, x.dtype)])]);
    return w.add('Mul', [w.add('Div', [x, root]), scale]);
  },
  Softmax: (w, [x]) => w.add('Softmax', [x]),
  // The engine's float64 kernel turns a NaN into a number.
  LogSoftmax(w, [x]) {
    checkFloat32(x);
    return w.add('LogSoftmax', [x]);
  },
};
