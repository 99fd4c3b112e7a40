// Finds the elements under a sliding window. A pixel and a tap are each a vec4i of (offset, y, x, phase), and their
// sum is an element, if it lies inside the image and has no phase.
import type { WindowAxis, WindowGeometry } from '../../../sdk/index.js';
import type { Value } from '../plan.js';
import { storedType, type Shader } from '../wgsl/shader.js';

/** Names of WGSL functions. */
export interface WindowReader {
  /** Of a pixel's index in the batch. */
  readonly pixel: string;
  /** Of a tap's index in the window, and a channel. */
  readonly tap: string;
  readonly inside: string;
  /** The element, or zero for padding. */
  readonly at: string;
}

/** `x` has `[height, width, channels]`, and `place` gives (y, x, phase) for a row and a column among `counts`. */
function reader(
  shader: Shader,
  x: Value,
  [height, width, channels]: readonly number[],
  pixels: { readonly counts: readonly number[]; readonly place: string },
  taps: { readonly across: number; readonly place: string },
): WindowReader {
  const [h, w, c] = [height, width, channels].map((size) => shader.i32(size));
  const [down, across, tapsAcross] = [...pixels.counts, taps.across].map((count) => shader.u32(count));
  const inside = shader.define(
    `(p: vec4i) -> bool { return (u32(p.y) < u32(${h})) & (u32(p.z) < u32(${w})) & (p.w == 0); }`,
  );
  const type = storedType(x.dtype);
  return {
    pixel: shader.define(`(index: u32) -> vec4i {
      let line = index / ${across};
      let image = line / ${down};
      let at = vec2i(vec2u(line - image * ${down}, index - line * ${across}));
      let p = ${pixels.place};
      return vec4i(((i32(image) * ${h} + p.x) * ${w} + p.y) * ${c}, p);
    }`),
    tap: shader.define(`(index: u32, channel: u32) -> vec4i {
      let line = index / ${tapsAcross};
      let at = vec2i(vec2u(line, index - line * ${tapsAcross}));
      let p = ${taps.place};
      return vec4i((p.x * ${w} + p.y) * ${c} + i32(channel), p);
    }`),
    inside,
    at: shader.define(`(p: vec4i) -> ${type} { return select(${type}(), ${shader.read(x)}[u32(p.x)], ${inside}(p)); }`),
  };
}

/** A uniform vec2i of (rows, columns). */
export const pairOf = (shader: Shader, { rows, columns }: WindowGeometry, member: keyof WindowAxis): string =>
  `vec2i(${shader.i32(rows[member])}, ${shader.i32(columns[member])})`;

/** From an output pixel to the image's elements that it reads. */
export function forwards(shader: Shader, window: WindowGeometry, image: Value): WindowReader {
  const { rows, columns, channels } = window;
  const [stride, before, dilation] = (['stride', 'before', 'dilation'] as const).map((member) =>
    pairOf(shader, window, member),
  );
  const pixels = { counts: [rows.output, columns.output], place: `vec3i(at * ${stride} - ${before}, 0)` };
  const taps = { across: columns.size, place: `vec3i(at * ${dilation}, 0)` };
  return reader(shader, image, [rows.input, columns.input, channels], pixels, taps);
}

/** From a pixel of the image to the elements of the result that read it. A tap links them if both leave the same remainder by the stride. */
export function backwards(shader: Shader, window: WindowGeometry, result: Value): WindowReader {
  const { rows, columns } = window;
  const [stride, before, dilation] = (['stride', 'before', 'dilation'] as const).map((member) =>
    pairOf(shader, window, member),
  );
  const split = shader.define(`(at: vec2i) -> vec3i {
    let stride = ${stride};
    let rest = at % stride;
    return vec3i(at / stride, rest.x * stride.y + rest.y);
  }`);
  const pixels = { counts: [rows.input, columns.input], place: `${split}(at + ${before})` };
  const taps = { across: columns.size, place: `-${split}(at * ${dilation})` };
  return reader(shader, result, [rows.output, columns.output, result.shape[3]], pixels, taps);
}
