// TF.js's description of a sliding window, in the terms of our ops.
import type { backend_util } from '@tensorflow/tfjs-core';
import { sameShape, type Shape, type Tensor } from '../../../sdk/index.js';
import type { ConvOptions } from '../../../sdk/ops/index.js';
import { cropped } from './layout.js';
import { decline } from './mapping.js';

export type Window = backend_util.Conv2DInfo;
export type Amounts = Exclude<ConvOptions['padding'], string | undefined>;

/** Rounding up lets the last window overhang TF.js's stated padding, so what follows the image is worked out anew. */
export function amountsOf(window: Window): Amounts {
  const { top, left } = window.padInfo;
  const bottom = (window.outHeight - 1) * window.strideHeight + window.effectiveFilterHeight - window.inHeight - top;
  const right = (window.outWidth - 1) * window.strideWidth + window.effectiveFilterWidth - window.inWidth - left;
  return [
    [top, Math.max(0, bottom)],
    [left, Math.max(0, right)],
  ];
}

export function stepsOf(window: Window): Required<Pick<ConvOptions, 'strides' | 'padding'>> {
  const amounts = amountsOf(window);
  const isPadded = amounts.flat().some((amount) => amount !== 0);
  return {
    strides: [window.strideHeight, window.strideWidth],
    padding: !isPadded ? 'VALID' : window.padInfo.type === 'SAME' ? 'SAME' : amounts,
  };
}

/** TF.js sizes the output of a window that is not square by its height alone, when the padding is a number. */
export function sized(result: Tensor, shape: Shape): Tensor {
  return sameShape(result.shape, shape) ? result : decline('TF.js gives the output another size');
}

/** In three dimensions, TF.js's 'same' padding is negative where the windows leave some of the volume over. */
export function fromFirstWindow(volumes: Tensor, { padInfo: { front, top, left } }: backend_util.Conv3DInfo): Tensor {
  const skipped = [0, front, top, left, 0].map((amount) => [Math.max(0, -amount), 0]);
  return skipped.some(([amount]) => amount > 0) ? cropped(volumes, skipped) : volumes;
}

export function volumePadding(pad: unknown): 'SAME' | 'VALID' {
  return pad === 'same' ? 'SAME' : pad === 'valid' || pad === 0 ? 'VALID' : decline('it has a number as padding');
}
