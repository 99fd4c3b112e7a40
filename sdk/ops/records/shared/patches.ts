// The taps of a sliding window as a table of pixels, and the gathers and scatters that decompose window ops with it.
import type { Shape } from '../../../base/shape.js';
import type { Attrs } from '../../../contract/attrs.js';
import type { Tensor } from '../../../contract/tensor.js';
import type { WindowAxis, WindowGeometry } from '../../geometry/index.js';
import { indexTable } from './elements.js';
import * as ops from '../../index.js';

export interface Taps {
  readonly window: WindowGeometry;
  /** Pixels in one input image. */
  readonly area: number;
  /** Window positions on one image. */
  readonly positions: number;
  /** Taps in one window. */
  readonly size: number;
  /** `[positions, size]`: the pixel that each tap reads, or -1 in the padding. */
  readonly pixels: Int32Array;
}

function tapOf({ input, stride, dilation, before }: WindowAxis, position: number, tap: number): number {
  const at = position * stride + tap * dilation - before;
  return at >= 0 && at < input ? at : -1;
}

export function tapsOf(window: WindowGeometry): Taps {
  const { rows, columns } = window;
  const [positions, size] = [rows.output * columns.output, rows.size * columns.size];
  const pixels = indexTable(positions * size, (i) => {
    const [position, tap] = [Math.floor(i / size), i % size];
    const row = tapOf(rows, Math.floor(position / columns.output), Math.floor(tap / columns.size));
    const column = tapOf(columns, position % columns.output, tap % columns.size);
    return row < 0 || column < 0 ? -1 : row * columns.input + column;
  });
  return { window, area: rows.input * columns.input, positions, size, pixels };
}

/** Visits each tap inside the image, for each channel. `from` is an input element; `pixel` an output pixel, over the batch. */
export function forEachTap(
  { window, area, positions, size, pixels }: Taps,
  visit: (from: number, pixel: number, tap: number, channel: number) => void,
): void {
  for (let pixel = 0; pixel < window.batch * positions; pixel++) {
    for (let tap = 0; tap < size; tap++) {
      const source = pixels[(pixel % positions) * size + tap];
      if (source < 0) continue;
      const from = (Math.floor(pixel / positions) * area + source) * window.channels;
      for (let channel = 0; channel < window.channels; channel++) visit(from + channel, pixel, tap, channel);
    }
  }
}

export function outputShape({ batch, rows, columns }: WindowGeometry, channels: number): Shape {
  return [batch, rows.output, columns.output, channels];
}

/** What each window holds, as `[output pixels, taps, channels]`, with zeros for the padding. */
export function patchesOf(image: Tensor, { window: { batch, channels }, area, positions, size, pixels }: Taps): Tensor {
  const flat = ops.reshape(image, [batch, area, channels]);
  const source = pixels.includes(-1)
    ? ops.pad(
        flat,
        [0, 1, 0].map((after) => [0, after]),
      )
    : flat;
  const patches = ops.gather(
    source,
    pixels.map((pixel) => (pixel < 0 ? area : pixel)),
    1,
  );
  return ops.reshape(patches, [batch * positions, size, channels]);
}

/** The transpose of `patchesOf`: an image in which each pixel is the sum of the taps that read it. */
export function sumPatches(
  patches: Tensor,
  { window: { batch, rows, columns, channels }, area, pixels }: Taps,
): Tensor {
  const image = sumAlong(ops.reshape(patches, [batch, pixels.length, channels]), 1, pixels, area);
  return ops.reshape(image, [batch, rows.input, columns.input, channels]);
}

/** The transpose of a gather along `axis` of a tensor with `length` positions there. Negative positions are dropped. */
export function sumAlong(x: Tensor, axis: number, positions: Int32Array, length: number): Tensor {
  const swap = [...x.shape.keys()].with(0, axis).with(axis, 0);
  return ops.transpose(ops.unsortedSegmentSum(ops.transpose(x, swap), positions, length), swap);
}

/** Windows for samples: overlapping and padded, strided and not, and lopsided. */
export const SAMPLE_SLIDES: readonly Attrs[] = [
  { strides: [1, 1, 1, 1], padding: 'SAME' },
  { strides: [1, 2, 1, 1], padding: 'VALID' },
  { strides: [1, 2, 2, 1], padding: 'SAME' },
];
export const SAMPLE_EXPLICIT_SLIDE: Attrs = {
  strides: [1, 1, 2, 1],
  padding: 'EXPLICIT',
  explicit_paddings: [0, 0, 1, 0, 2, 1, 0, 0],
};
