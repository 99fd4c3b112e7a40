// Convolution and pooling of `[batch, depth, height, width, channels]` tensors.
import { invalid, show } from '../../base/status.js';
import type { Attrs } from '../../contract/attrs.js';
import type { Operand, Tensor } from '../../contract/tensor.js';
import { callComposite, known } from './call.js';

/** `[depth, height, width]`, or one number for all three. */
export type Triple = number | readonly [number, number, number];

export interface Pool3dOptions {
  /** By default the size of the window in pooling, and 1 in a convolution. */
  readonly strides?: Triple;
  /** `VALID` (the default) pads nothing; `SAME` pads so that each stride has an output. */
  readonly padding?: 'SAME' | 'VALID';
}

export interface Conv3dOptions extends Pool3dOptions {
  /** The spacing of the filter's taps; 1 by default. */
  readonly dilations?: Triple;
}

function perVolumeAxis(name: string, triple: Triple): number[] {
  if (typeof triple === 'number') return [1, triple, triple, triple, 1];
  if (triple?.length === 3) return [1, ...triple, 1];
  throw invalid(`${name} is ${show(triple)}. Give [depth, height, width], or one number for all three.`);
}

function pool3dAttrs(size: Triple, options?: Pool3dOptions): Attrs {
  const { strides = size, padding = 'VALID' } = known('pooling', options, 'strides', 'padding');
  return { ksize: perVolumeAxis('the size of the window', size), strides: perVolumeAxis('strides', strides), padding };
}

/** Slides a `[depth, height, width, inChannels, outChannels]` filter over `x`. */
export function conv3d(x: Operand, filter: Operand, options?: Conv3dOptions): Tensor {
  const { strides = 1, padding = 'VALID', dilations = 1 } = known('conv3d', options, 'strides', 'padding', 'dilations');
  const steps = { strides: perVolumeAxis('strides', strides), dilations: perVolumeAxis('dilations', dilations) };
  return callComposite('Conv3D', [x, filter], { ...steps, padding });
}

/** The largest element in each box of `size`. */
export function maxPool3d(x: Operand, size: Triple, options?: Pool3dOptions): Tensor {
  return callComposite('MaxPool3D', [x], pool3dAttrs(size, options));
}

/** The mean of each box of `size`. Padding does not count towards it. */
export function avgPool3d(x: Operand, size: Triple, options?: Pool3dOptions): Tensor {
  return callComposite('AvgPool3D', [x], pool3dAttrs(size, options));
}
