// Which input positions each output position of a resize reads. Rounded to float32 at each step, as in TensorFlow.
import type { Attrs } from '../../contract/attrs.js';

const { fround } = Math;

/** Output position `o` is `input[lower[o]] + (input[upper[o]] - input[lower[o]]) * weight[o]`. */
export interface Interpolation {
  readonly lower: Int32Array;
  readonly upper: Int32Array;
  readonly weight: Float32Array;
}

function scaleOf(input: number, output: number, attrs: Attrs): number {
  return fround(attrs.align_corners && output > 1 ? (input - 1) / (output - 1) : input / output);
}

/** One axis of ResizeBilinear. `attrs` are the op's. */
export function bilinearPositions(input: number, output: number, attrs: Attrs): Interpolation {
  const scale = scaleOf(input, output, attrs);
  const shift = attrs.half_pixel_centers ? 0.5 : 0;
  const sources = new Float32Array(output).map((_, o) => fround((o + shift) * scale) - shift);
  const inside = (position: number) => Math.min(Math.max(position, 0), input - 1);
  return {
    lower: new Int32Array(output).map((_, o) => inside(Math.floor(sources[o]))),
    upper: new Int32Array(output).map((_, o) => inside(Math.ceil(sources[o]))),
    weight: sources.map((source) => source - Math.floor(source)),
  };
}

/** One axis of ResizeNearestNeighbor. `attrs` are the op's. */
export function nearestPositions(input: number, output: number, attrs: Attrs): Int32Array {
  const scale = scaleOf(input, output, attrs);
  const shift = attrs.half_pixel_centers ? 0.5 : 0;
  const snap = attrs.align_corners ? Math.round : Math.floor;
  return new Int32Array(output).map((_, o) => Math.min(snap(fround((o + shift) * scale)), input - 1));
}
