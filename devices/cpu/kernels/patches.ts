// A convolution seen as a product with its matrix of patches, and the moves between that matrix and the images.
import { resolveWindow, sizeOf, type OpSpec, type Shape, type WindowGeometry } from '../../../sdk/index.js';
import { LANES, type Lanes } from '../codegen/lanes.js';
import { PATCH_GEOMETRY, POINTER_BYTES, renderPatches, type PatchCode } from '../codegen/patches.js';
import type { Machine } from '../machine.js';
import { ceilDiv, template } from './steps.js';

const patchCode = template<PatchCode, [Lanes]>(renderPatches);

export interface Convolution {
  readonly lanes: Lanes;
  readonly window: WindowGeometry;
  /** The patch matrix is [pixels, patch], and the filter [patch, filters]. */
  readonly pixels: number;
  readonly patch: number;
  readonly filters: number;
  /** Whether the images are their own patch matrix. */
  readonly pointwise: boolean;
}

/** Undefined if an operand is empty, which leaves the zeros to the reference kernel. */
export function convolutionOf(
  { attrs, outputs: [{ dtype }] }: OpSpec,
  images: Shape,
  filter: Shape,
): Convolution | undefined {
  const window = resolveWindow(images, filter, attrs);
  const { batch, rows, columns } = window;
  const pixels = batch * rows.output * columns.output;
  if (!(dtype in LANES) || pixels * sizeOf(images) * sizeOf(filter) === 0) return undefined;
  const pointwise = [rows, columns].every((axis) => axis.size === 1 && axis.stride === 1 && axis.output === axis.input);
  return { lanes: LANES[dtype], window, pixels, patch: sizeOf(filter) / filter[3], filters: filter[3], pointwise };
}

/** The output pixels whose patches may touch lines `begin` to `end` of the images. */
export function pixelsTouching({ rows, columns }: WindowGeometry, begin: number, end: number): [number, number] {
  const firstPixel = (line: number, outputLineOf: (y: number) => number) => {
    const outputLine = Math.min(Math.max(outputLineOf((line % rows.input) + rows.before), 0), rows.output);
    return (Math.floor(line / rows.input) * rows.output + outputLine) * columns.output;
  };
  return [
    firstPixel(begin, (y) => ceilDiv(y - (rows.size - 1) * rows.dilation, rows.stride)),
    firstPixel(end - 1, (y) => Math.floor(y / rows.stride) + 1),
  ];
}

function patchGeometry({ lanes, window: { rows, columns, channels } }: Convolution, images: number): number[] {
  const pixelBytes = channels * lanes.size;
  const adjacent = columns.dilation === 1;
  const geometry: Record<(typeof PATCH_GEOMETRY)[number], number> = {
    images,
    height: rows.input,
    lineBytes: columns.input * pixelBytes,
    outHeight: rows.output,
    outWidth: columns.output,
    strideY: rows.stride,
    strideX: columns.stride * pixelBytes,
    dilationY: rows.dilation,
    dilationX: columns.dilation * pixelBytes,
    padY: rows.before,
    padX: columns.before * pixelBytes,
    runBytes: (adjacent ? columns.size : 1) * pixelBytes,
    runsPerLine: adjacent ? 1 : columns.size,
  };
  return PATCH_GEOMETRY.map((name) => geometry[name]);
}

/** Moves `pixels` rows of the patch matrix from `pixel` on, and `length` elements of each from `start` on. */
export interface PatchMover {
  /** Fills the block, with zeros for padding. It may write 16 bytes past the end of each row. */
  gather(pixel: number, pixels: number, start: number, length: number): void;
  /** Elements of a row that are adjacent in the images. */
  readonly runLength: number;
  /** Like `gather` within one run, but gives the address of the first row's pointer. Most rows stay in the images. */
  point(pixel: number, pixels: number, start: number, length: number): number;
  /** Adds the block to lines `begin` to `end` of the images, which are counted through the batch. */
  scatter(pixel: number, pixels: number, start: number, length: number, begin: number, end: number): void;
}

/** Between the images at `images` and a block at `block` whose rows are `pitch` bytes apart. */
export function patchMover(
  machine: Machine,
  convolution: Convolution,
  images: number,
  block: number,
  pitch: number,
): PatchMover {
  const { lanes, window } = convolution;
  const { gather, point, scatter } = patchCode(machine, lanes);
  const geometry = patchGeometry(convolution, images);
  const { size } = lanes;
  const lines = window.batch * window.rows.input;
  return {
    runLength: geometry[PATCH_GEOMETRY.indexOf('runBytes')] / size,
    point(pixel, pixels, start, length) {
      point(block, pitch, pixel, pixels, start * size, length * size, 0, lines, ...geometry);
      return block - POINTER_BYTES;
    },
    gather: (pixel, pixels, start, length) =>
      gather(block, pitch, pixel, pixels, start * size, length * size, 0, lines, ...geometry),
    scatter: (pixel, pixels, start, length, begin, end) =>
      scatter(block, pitch, pixel, pixels, start * size, length * size, begin, end, ...geometry),
  };
}
