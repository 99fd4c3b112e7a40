// Convolution, pooling and resizing of `[batch, height, width, channels]` tensors, and their backward ops.
import { invalid, show } from '../../base/status.js';
import type { Attrs } from '../../contract/attrs.js';
import type { Operand, Tensor } from '../../contract/tensor.js';
import { call, callComposite, known, lengthAt } from './call.js';

/** `[vertical, horizontal]`, or one number for both. */
export type Pair = number | readonly [number, number];

export interface ConvOptions {
  /** 1 by default. */
  readonly strides?: Pair;
  /** `VALID` (the default) pads nothing; `SAME` pads so that each stride has an output; or `[[top, bottom], [left, right]]`. */
  readonly padding?: 'SAME' | 'VALID' | readonly [readonly [number, number], readonly [number, number]];
  /** The spacing of the filter's taps; 1 by default. */
  readonly dilations?: Pair;
}

export interface PoolOptions extends Pick<ConvOptions, 'padding'> {
  /** The size of the window by default. */
  readonly strides?: Pair;
}

export interface ResizeOptions {
  /** Maps the corner pixels of the image onto those of the result. */
  readonly alignCorners?: boolean;
  /** Samples at the centres of pixels, as most image libraries do. */
  readonly halfPixelCenters?: boolean;
}

const isPair = (value: unknown): value is readonly unknown[] => Array.isArray(value) && value.length === 2;

function perAxis(name: string, pair: Pair): number[] {
  if (typeof pair === 'number') return [1, pair, pair, 1];
  if (isPair(pair)) return [1, ...pair, 1];
  throw invalid(`${name} is ${show(pair)}. Give [vertical, horizontal], or one number for both.`);
}

function slideAttrs(strides: Pair, padding: ConvOptions['padding'] = 'VALID'): Attrs {
  if (!Array.isArray(padding)) return { strides: perAxis('strides', strides), padding: padding as string };
  if (!isPair(padding) || !padding.every(isPair)) {
    throw invalid(`padding is ${show(padding)}. Give 'SAME', 'VALID' or [[top, bottom], [left, right]].`);
  }
  const amounts = (padding as number[][]).flat();
  return { strides: perAxis('strides', strides), padding: 'EXPLICIT', explicit_paddings: [0, 0, ...amounts, 0, 0] };
}

function convAttrs(options?: ConvOptions): Attrs {
  const { strides = 1, padding, dilations = 1 } = known('convolution', options, 'strides', 'padding', 'dilations');
  return { ...slideAttrs(strides, padding), dilations: perAxis('dilations', dilations) };
}

function poolAttrs(size: Pair, options?: PoolOptions): Attrs {
  const { strides = size, padding } = known('pooling', options, 'strides', 'padding');
  return { ksize: perAxis('the size of the window', size), ...slideAttrs(strides, padding) };
}

function resizeAttrs(options?: ResizeOptions): Attrs {
  const { alignCorners, halfPixelCenters } = known('resize', options, 'alignCorners', 'halfPixelCenters');
  return { align_corners: alignCorners, half_pixel_centers: halfPixelCenters };
}

/** Runs `op`, or its grouped form if the image has more channels than the filter takes. */
function convolve(op: string, operands: Operand[], channels: unknown, depth: unknown, options?: ConvOptions): Tensor {
  const isGrouped =
    typeof channels === 'number' && typeof depth === 'number' && channels > depth && channels % depth === 0;
  return (isGrouped ? callComposite : call)(isGrouped ? `Grouped${op}` : op, operands, convAttrs(options));
}

/** Slides a `[height, width, inChannels, outChannels]` filter over `x`. If `x` has a multiple of `inChannels`, each group of them gets its share of the filters. */
export function conv2d(x: Operand, filter: Operand, options?: ConvOptions): Tensor {
  return convolve('Conv2D', [x, filter], lengthAt(x, 3), lengthAt(filter, 2), options);
}

/** The gradient of `conv2d` for an input of `shape`, also known as a transposed convolution. */
export function conv2dBackpropInput(shape: Operand, filter: Operand, dy: Operand, options?: ConvOptions): Tensor {
  return convolve('Conv2DBackpropInput', [shape, filter, dy], (shape as number[])?.[3], lengthAt(filter, 2), options);
}

/** The gradient of `conv2d` for a filter of `shape`. */
export function conv2dBackpropFilter(x: Operand, shape: Operand, dy: Operand, options?: ConvOptions): Tensor {
  return convolve('Conv2DBackpropFilter', [x, shape, dy], lengthAt(x, 3), (shape as number[])?.[2], options);
}

/** Slides a `[height, width, channels, multiplier]` filter over each channel of `x` on its own. */
export function depthwiseConv2d(x: Operand, filter: Operand, options?: ConvOptions): Tensor {
  return call('DepthwiseConv2dNative', [x, filter], convAttrs(options));
}

/** The gradient of `depthwiseConv2d` for an input of `shape`. */
export function depthwiseConv2dBackpropInput(
  shape: Operand,
  filter: Operand,
  dy: Operand,
  options?: ConvOptions,
): Tensor {
  return call('DepthwiseConv2dNativeBackpropInput', [shape, filter, dy], convAttrs(options));
}

/** The gradient of `depthwiseConv2d` for a filter of `shape`. */
export function depthwiseConv2dBackpropFilter(x: Operand, shape: Operand, dy: Operand, options?: ConvOptions): Tensor {
  return call('DepthwiseConv2dNativeBackpropFilter', [x, shape, dy], convAttrs(options));
}

/** The largest element in each window of `size`. */
export function maxPool(x: Operand, size: Pair, options?: PoolOptions): Tensor {
  return call('MaxPool', [x], poolAttrs(size, options));
}

/** The gradient of `y = maxPool(x, size)`. At a tie, the first element of the window gets it. */
export function maxPoolGrad(x: Operand, y: Operand, dy: Operand, size: Pair, options?: PoolOptions): Tensor {
  return call('MaxPoolGrad', [x, y, dy], poolAttrs(size, options));
}

/** The elements of `dx` at the positions from which `y = maxPool(x, size)` took its own. */
export function maxPoolGradGrad(x: Operand, y: Operand, dx: Operand, size: Pair, options?: PoolOptions): Tensor {
  return call('MaxPoolGradGrad', [x, y, dx], poolAttrs(size, options));
}

/** The mean of each window of `size`. Padding is `SAME` or `VALID`, and does not count towards the mean. */
export function avgPool(x: Operand, size: Pair, options?: PoolOptions): Tensor {
  return call('AvgPool', [x], poolAttrs(size, options));
}

/** The gradient of `avgPool` for an input of `shape`. */
export function avgPoolGrad(shape: Operand, dy: Operand, size: Pair, options?: PoolOptions): Tensor {
  return call('AvgPoolGrad', [shape, dy], poolAttrs(size, options));
}

/** Resizes to `[height, width]` by linear interpolation. The result is float32. */
export function resizeBilinear(x: Operand, size: Operand, options?: ResizeOptions): Tensor {
  return call('ResizeBilinear', [x, size], resizeAttrs(options));
}

/** The gradient of `resizeBilinear`, with the shape and dtype of `x`. */
export function resizeBilinearGrad(dy: Operand, x: Operand, options?: ResizeOptions): Tensor {
  return call('ResizeBilinearGrad', [dy, x], resizeAttrs(options));
}

/** Resizes to `[height, width]` by copying the nearest pixel. */
export function resizeNearestNeighbor(x: Operand, size: Operand, options?: ResizeOptions): Tensor {
  return call('ResizeNearestNeighbor', [x, size], resizeAttrs(options));
}

/** The gradient of `resizeNearestNeighbor` for an input whose `[height, width]` is `size`. */
export function resizeNearestNeighborGrad(dy: Operand, size: Operand, options?: ResizeOptions): Tensor {
  return call('ResizeNearestNeighborGrad', [dy, size], resizeAttrs(options));
}
