// Pooling and its gradients.
import type * as Core from '@tensorflow/tfjs-core';
import type { Shape, Tensor } from '../../../sdk/index.js';
import * as ops from '../../../sdk/ops/index.js';
import { cropped } from './layout.js';
import { decline, type Mapping, type Mappings, type Surroundings } from './mapping.js';
import { amountsOf, fromFirstWindow, sized, stepsOf, volumePadding, type Amounts } from './window.js';

type Attrs = Core.MaxPoolAttrs;

function geometry(images: Shape, { filterSize, strides, pad, dimRoundingMode }: Attrs, { tf }: Surroundings) {
  const window = tf.backend_util.computePool2DInfo(images as never, filterSize, strides, 1, pad, dimRoundingMode);
  return { window, size: [window.filterHeight, window.filterWidth] as const, options: stepsOf(window) };
}

const onImages = (amounts: Amounts): (readonly number[])[] => [[0, 0], ...amounts, [0, 0]];

function pool3d(pool: typeof ops.maxPool3d): Mapping {
  return ({ x }, { filterSize, strides, pad, dimRoundingMode, dataFormat }: Core.MaxPool3DAttrs, { tf }) => {
    if (dataFormat === 'NCDHW' || typeof pad === 'number') decline('it has channels first, or a number as padding');
    const window = tf.backend_util.computePool3DInfo(x.shape as never, filterSize, strides, 1, pad, dimRoundingMode);
    return sized(
      pool(fromFirstWindow(x, window), filterSize, { strides, padding: volumePadding(pad) }),
      window.outShape,
    );
  };
}

export const POOLING: Mappings = {
  MaxPool({ x }, attrs: Attrs, surroundings) {
    const { window, size, options } = geometry(x.shape, attrs, surroundings);
    return sized(ops.maxPool(x, size, options), window.outShape);
  },
  MaxPoolGrad({ dy, input, output }, attrs: Attrs, surroundings) {
    const { size, options } = geometry(input.shape, attrs, surroundings);
    return ops.maxPoolGrad(input, output, dy, size, options);
  },
  AvgPool({ x }, attrs: Attrs, surroundings) {
    const { window, size, options } = geometry(x.shape, attrs, surroundings);
    const { strides, padding } = options;
    if (typeof padding === 'string') return sized(ops.avgPool(x, size, options), window.outShape);
    if (padding.some((amounts, axis) => Math.max(...amounts) >= size[axis])) decline('a window holds only padding');
    // Padding does not count, so each mean is divided by the share of its window that lies in the image.
    const pool = (images: Tensor): Tensor =>
      ops.avgPool(ops.pad(images, onImages(padding)), size, { strides, padding: 'VALID' });
    const inside = ops.ones(surroundings.ctx, [1, window.inHeight, window.inWidth, 1]);
    return sized(ops.div(pool(x), pool(inside)), window.outShape);
  },
  // Unlike its AvgPool, TF.js's gradient does count the padding.
  AvgPoolGrad({ dy, input }, attrs: Attrs, surroundings) {
    const { window, size, options } = geometry(input.shape, attrs, surroundings);
    const amounts = onImages(amountsOf(window));
    const padded = amounts.map(([before, after], axis) => before + input.shape[axis] + after);
    const gradient = ops.avgPoolGrad(padded, dy, size, { strides: options.strides, padding: 'VALID' });
    return options.padding === 'VALID' ? gradient : cropped(gradient, amounts);
  },
  MaxPool3D: pool3d(ops.maxPool3d),
  AvgPool3D: pool3d(ops.avgPool3d),
};
