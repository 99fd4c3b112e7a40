// Finds the elements under a sliding window. A pixel and a tap are each a vector of (offset, y, x, phase), and their
// sum is an element, if it lies inside the image and has no phase.
import type { WindowAxis, WindowGeometry } from '../../../sdk/index.js';
import type { Value } from '../plan.js';
import type { Shader } from '../shader.js';

/** Names of functions. */
export interface WindowReader {
  /** Of a pixel's index in the batch. */
  readonly pixel: string;
  /** Of a tap's index in the window, and a channel. */
  readonly tap: string;
  readonly inside: string;
  /** The element, or zero for padding. */
  readonly at: string;
}

/** Statements that make `y`, `x` and `phase` of a `row` and a `column`. */
type Place = string;

/** `x` has `[height, width, channels]`. Pixels are counted in rows and columns of `counts`, and taps in rows of `across`. */
function reader(
  shader: Shader,
  x: Value,
  [height, width, channels]: readonly number[],
  pixels: { readonly counts: readonly number[]; readonly place: Place },
  taps: { readonly across: number; readonly place: Place },
): WindowReader {
  const [h, w, c] = [height, width, channels].map((size) => shader.u32(size));
  const [down, across, tapsAcross] = [...pixels.counts, taps.across].map((count) => shader.u32(count));
  const inside = shader.define(`(p: vec4<i32>) -> bool { return (u32(p.y) < ${h}) & (u32(p.z) < ${w}) & (p.w == 0); }`);
  const type = shader.typeOf(x.dtype);
  return {
    pixel: shader.define(`(index: u32) -> vec4<i32> {
      let line = index / ${across};
      let image = line / ${down};
      let row = i32(line - image * ${down});
      let column = i32(index - line * ${across});
      ${pixels.place}
      return vec4<i32>(i32(((image * ${h} + u32(y)) * ${w} + u32(x)) * ${c}), y, x, phase);
    }`),
    tap: shader.define(`(index: u32, channel: u32) -> vec4<i32> {
      let row = i32(index / ${tapsAcross});
      let column = i32(index % ${tapsAcross});
      ${taps.place}
      return vec4<i32>(i32((u32(y) * ${w} + u32(x)) * ${c} + channel), y, x, phase);
    }`),
    inside,
    at: shader.define(`(p: vec4<i32>) -> ${type} {
      let isInside = ${inside}(p);
      return select(${type}(), ${shader.read(x)}[select(0u, u32(p.x), isInside)], isInside);
    }`),
  };
}

type AxisUniforms = Readonly<Record<keyof WindowAxis, string>>;

/** The window's rows and columns, as uniforms of type i32. */
export function axesOf(shader: Shader, { rows, columns }: WindowGeometry): AxisUniforms[] {
  const uniformsOf = (axis: WindowAxis) =>
    Object.entries<number>({ ...axis }).map(([name, value]) => [name, shader.i32(value)]);
  return [rows, columns].map((axis) => Object.fromEntries(uniformsOf(axis)) as AxisUniforms);
}

/** From an output pixel to the image's elements that it reads. */
export function forwards(shader: Shader, window: WindowGeometry, image: Value): WindowReader {
  const { rows, columns, channels } = window;
  const [down, across] = axesOf(shader, window);
  const place = (of: (at: string, axis: AxisUniforms) => string): Place =>
    `let y = ${of('row', down)}; let x = ${of('column', across)}; let phase = 0;`;
  const pixels = {
    counts: [rows.output, columns.output],
    place: place((at, { stride, before }) => `${at} * ${stride} - ${before}`),
  };
  const taps = { across: columns.size, place: place((at, { dilation }) => `${at} * ${dilation}`) };
  return reader(shader, image, [rows.input, columns.input, channels], pixels, taps);
}

/** From a pixel of the image to the elements of the result that read it. A tap links them if both leave the same remainder by the stride. */
export function backwards(shader: Shader, window: WindowGeometry, result: Value): WindowReader {
  const { rows, columns } = window;
  const [down, across] = axesOf(shader, window);
  const place = (sign: string, of: (at: string, axis: AxisUniforms) => string): Place =>
    `let top = ${of('row', down)};
    let left = ${of('column', across)};
    let y = ${sign}(top / ${down.stride});
    let x = ${sign}(left / ${across.stride});
    let phase = ${sign}(top % ${down.stride} * ${across.stride} + left % ${across.stride});`;
  const pixels = { counts: [rows.input, columns.input], place: place('', (at, { before }) => `${at} + ${before}`) };
  const taps = { across: columns.size, place: place('-', (at, { dilation }) => `${at} * ${dilation}`) };
  return reader(shader, result, [rows.output, columns.output, result.shape[3]], pixels, taps);
}
