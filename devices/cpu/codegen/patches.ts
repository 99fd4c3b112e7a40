// Moves a block of a convolution's patch matrix to and from NHWC images.
//
// The matrix has a row for each output pixel and a column for each [filterY, filterX, channel]. A row is made of
// runs that are adjacent in the image: a whole line of the filter, or one tap if it is dilated.
import { bitAnd, I32, load, store, storeLow, storeRun, VECTOR_BYTES, type Lanes } from './lanes.js';
import { add, and, div, eq, lt, min, mul, op, rem, renderModule, sub, type Body, type Code } from './wat.js';

/** Everything along x is in bytes. */
export const PATCH_GEOMETRY = [
  'images',
  'height',
  'lineBytes',
  'outHeight',
  'outWidth',
  'strideY',
  'strideX',
  'dilationY',
  'dilationX',
  'padY',
  'padX',
  'runBytes',
  'runsPerLine',
] as const;

/**
 * The block has rows `pixel` to `pixel + pixels`, and `bytes` bytes of each from `start` on. Lines of the images,
 * counted through the batch, are touched only from `lineBegin` to `lineEnd`. `PATCH_GEOMETRY` follows.
 */
type MovePatches = (
  block: number,
  pitch: number,
  pixel: number,
  pixels: number,
  start: number,
  bytes: number,
  lineBegin: number,
  lineEnd: number,
  ...geometry: number[]
) => void;

export const POINTER_BYTES = 8;

export interface PatchCode {
  /** Fills the block, with zeros for padding. It may write a vector past the end of each row. */
  readonly gather: MovePatches;
  /**
   * For bytes that lie within one run: writes each row's address before the row, in `POINTER_BYTES`. Only a row that reaches
   * into the padding is filled. Any other is left in the images.
   */
  readonly point: MovePatches;
  /** Adds the block to the images, pixel by pixel. */
  readonly scatter: MovePatches;
}

interface Run {
  /** Its place in the block, and its length. */
  readonly at: Code;
  readonly bytes: Code;
  /** The address of its line, whether that line may be touched, and where in the line it starts, which is signed. */
  readonly line: Code;
  readonly present: Code;
  readonly x: Code;
  readonly lineBytes: Code;
}

function forEachRun(body: Body, visit: (run: Run) => void): void {
  const { block, pitch, pixel, pixels } = body.parameters('block', 'pitch', 'pixel', 'pixels');
  const { start, bytes, lineBegin, lineEnd } = body.parameters('start', 'bytes', 'lineBegin', 'lineEnd');
  const geometry = body.parameters(...PATCH_GEOMETRY);
  const { height, lineBytes, outHeight, outWidth, runBytes, runsPerLine } = geometry;

  // Runs are the outer loop, so that the inner one has the same length of copy every time.
  body.while(bytes, () => {
    const index = body.int(div(start, runBytes));
    const skipped = body.int(rem(start, runBytes));
    const length = body.int(min(sub(runBytes, skipped), bytes));
    const top = body.int(sub(mul(div(index, runsPerLine), geometry.dilationY), geometry.padY));
    const left = body.int(sub(add(mul(rem(index, runsPerLine), geometry.dilationX), skipped), geometry.padX));

    const [at, remaining] = [body.int(block), body.int(pixels)];
    const [outLine, outX] = [body.int(div(pixel, outWidth)), body.int(rem(pixel, outWidth))];
    body.while(remaining, () => {
      const y = body.int(add(mul(rem(outLine, outHeight), geometry.strideY), top));
      const lineIndex = body.int(add(mul(div(outLine, outHeight), height), y));
      const present = body.int(and(lt(y, height), lt(sub(lineIndex, lineBegin), sub(lineEnd, lineBegin))));
      const line = body.int(add(geometry.images, mul(lineIndex, lineBytes)));
      const x = body.int(add(mul(outX, geometry.strideX), left));
      const count = body.int(min(sub(outWidth, outX), remaining));
      body.for(0, count, 1, () => {
        visit({ at, bytes: length, line, present, x, lineBytes });
        body.advance(at, pitch);
        body.advance(x, geometry.strideX);
      });
      body.set(remaining, sub(remaining, count));
      body.set(outX, 0);
      body.advance(outLine, 1);
    });
    body.advance(block, length);
    body.advance(start, length);
    body.set(bytes, sub(bytes, length));
  });
}

const less = (a: Code | number, b: Code | number) => op('i32.lt_s', a, b);

/** Visits the part of a run that lies in the image, if there is any. */
function clip(body: Body, run: Run, visit: (inBlock: Code, inImage: Code, bytes: Code) => void): void {
  const { x, lineBytes } = run;
  const begin = body.int(op('select', 0, x, less(x, 0)));
  const end = body.int(op('select', lineBytes, add(x, run.bytes), less(lineBytes, add(x, run.bytes))));
  body.if(and(run.present, less(begin, end)), () => {
    visit(body.int(add(run.at, sub(begin, x))), body.int(add(run.line, begin)), body.int(sub(end, begin)));
  });
}

function writeGather(body: Body, lanes: Lanes, points: boolean): void {
  forEachRun(body, (run) => {
    const fill = (valueAt: (offset: Code) => Code) =>
      body.for(0, run.bytes, VECTOR_BYTES, (offset) => body.emit(store(add(run.at, offset), valueAt(offset))));
    const pointTo = (address: Code) =>
      body.emit(
        storeLow(
          POINTER_BYTES,
          sub(run.at, POINTER_BYTES),
          bitAnd(op('i32x4.splat', address), I32.constants([-1, 0, 0, 0])),
        ),
      );
    const outside = op('i32.or', less(run.x, 0), less(run.lineBytes, add(run.x, run.bytes)));
    const takeWhole = () => {
      const from = body.int(add(run.line, run.x));
      if (points) pointTo(from);
      else fill((offset) => load(add(from, offset)));
    };
    body.if(and(run.present, eq(outside, 0)), takeWhole, () => {
      if (points) pointTo(run.at);
      fill(() => lanes.constant(0));
      clip(body, run, (to, from, bytes) => storeRun(body, lanes.size, to, bytes, (at) => load(add(from, at))));
    });
  });
}

export function renderPatches(lanes: Lanes): Uint8Array {
  return renderModule({
    gather: (body) => writeGather(body, lanes, false),
    point: (body) => writeGather(body, lanes, true),
    scatter: (body) =>
      forEachRun(body, (run) =>
        clip(body, run, (from, to, bytes) => {
          storeRun(body, lanes.size, to, bytes, (at) => lanes.add(load(add(to, at)), load(add(from, at))));
        }),
      ),
  });
}
