// ResizeBicubic, as a weighted sum of four rows and then of four columns.
import { invalid, type Attrs, type Tensor } from '../../../sdk/index.js';
import * as ops from '../../../sdk/ops/index.js';
import { checkArray } from '../../importer/index.js';
import { count, type Rewrite } from './rewrite.js';

/** TensorFlow reads its weights from a table with this many steps to a pixel. */
const STEPS = 1024;
/** Heap bytes for the four taps of one pixel. */
const TAPS_BYTES = 600;

function roundToEven(x: number): number {
  return x % 1 === 0.5 ? 2 * Math.round(x / 2) : Math.round(x);
}

/** Keys's cubic convolution kernel. */
function cubic(distance: number, a: number): number {
  const d = Math.abs(distance);
  return d <= 1 ? ((a + 2) * d - (a + 3)) * d * d + 1 : ((a * d - 5 * a) * d + 8 * a) * d - 4 * a;
}

function resizeAxis(x: Tensor, axis: number, output: number, attrs: Attrs): Tensor {
  const [input, isCentred] = [x.shape[axis], attrs.half_pixel_centers];
  if (!(input > 0 && output > 0)) throw invalid(`it resizes a length of ${input} to ${output}. Give positive lengths.`);
  const scale = Math.fround(attrs.align_corners && output > 1 ? (input - 1) / (output - 1) : input / output);
  const clamp = (place: number): number => Math.min(Math.max(place, 0), input - 1);
  checkArray('the taps along an axis', output, TAPS_BYTES);
  const taps = count(output).map((i) => {
    const centre = isCentred ? Math.fround(Math.fround((i + 0.5) * scale) - 0.5) : Math.fround(i * scale);
    const base = Math.floor(centre);
    const fraction = roundToEven((centre - base) * STEPS) / STEPS;
    const places = count(4, base - 1);
    // With centred pixels, what lies outside the image is left out. Otherwise the edge stands in for it.
    const weights = places.map((place) =>
      isCentred && place !== clamp(place) ? 0 : cubic(place - base - fraction, isCentred ? -0.5 : -0.75),
    );
    const total = weights.reduce((sum, weight) => sum + weight);
    return places.map((place, k) => ({ place: clamp(place), weight: weights[k] / total }));
  });
  const shape = x.shape.map((_, i) => (i === axis ? output : 1));
  const weighted = (k: number): Tensor =>
    ops.mul(
      ops.gather(
        x,
        Int32Array.from(taps, (tap) => tap[k].place),
        axis,
      ),
      x.context.tensor(
        Float32Array.from(taps, (tap) => tap[k].weight),
        { shape },
      ),
    );
  return ops.addN(count(4).map(weighted));
}

export const resizeBicubic: Rewrite = ([x], attrs, { ints }) =>
  ints(1).reduce((y, length, i) => resizeAxis(y, i + 1, length, attrs), ops.cast(x, 'float32'));
