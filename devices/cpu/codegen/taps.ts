// The taps template: each float32 pixel is made, channel by channel, from the pixels that its taps name.
//
// A pixel's taps are every pair of a tap of its line and a tap of its column, which come from tables. So one loop
// serves strides, dilation and padding, pooling and resizing, and, with the tables inverted, their gradients.
import { bitAnd, bitOr, F32, I32, load, loadSplat, select, store, storePart, storeRun, VECTOR_BYTES } from './lanes.js';
import { add, and, loadInt, lt, mul, op, renderModule, sub, times, type Body, type Code, type Int } from './wat.js';

/**
 * - `filter`: the sum of the taps times vectors at `extra`, at the offsets that their weights add up to.
 * - `scaled`: the sum of the taps times the products of their weights, which are floats.
 * - `blend`: `scaled` with exactly two taps for each line and each column.
 * - `mean` and `max`: of the taps.
 * - `argmax`: the offset in its image of the first greatest tap, or of the last NaN.
 * - `route`: the sum of the taps whose `argmax`, in an image at `extra`, is this pixel.
 * - `correlate`: reads the pixel instead of writing it, and adds it times each tap to the filter at `extra`.
 */
export type TapKind = 'filter' | 'scaled' | 'blend' | 'mean' | 'max' | 'argmax' | 'route' | 'correlate';

/** A tap is two words: an offset into the source image, and a weight. */
export const TAP_BYTES = 8;

export interface TapCode {
  /**
   * Makes one line of `width` pixels.
   * @param place The offset of the line in its image.
   * @param yBounds Address of two words, the addresses at which the line's taps begin and end.
   * @param xBounds The same for the first column. Each column's taps end where those of the next begin.
   */
  line(
    to: number,
    place: number,
    image: number,
    extra: number,
    yBounds: number,
    xBounds: number,
    width: number,
    pixelBytes: number,
  ): void;
}

/** Vectors of channels that share one pass over the taps. */
const VECTORS_AT_ONCE = 4;

interface Pixel {
  readonly to: Code;
  readonly place: Code;
  readonly image: Code;
  readonly extra: Code;
  readonly y: readonly [begin: Code, end: Code];
  readonly x: readonly [begin: Code, end: Code];
}

/** `partial` is the number of bytes that count, when that is less than one vector. */
function writeChannels(body: Body, kind: TapKind, pixel: Pixel, channel: Code, vectors: number, partial?: Code): void {
  const { x, y } = pixel;
  const [to, image, extra] = [pixel.to, pixel.image, pixel.extra].map((start) => body.int(add(start, channel)));
  const put = (address: Code, value: Code, offset: number) =>
    partial ? storePart(body, 4, address, value, partial) : body.emit(store(address, value, offset));
  const start = F32.constant(kind === 'max' || kind === 'argmax' ? -Infinity : 0);
  const totals = times(vectors, (vector) =>
    body.vector(kind === 'correlate' ? load(to, vector * VECTOR_BYTES) : start),
  );
  const firstTap = I32.op('splat', add(loadInt(y[0]), loadInt(x[0])));
  const winners = kind === 'argmax' ? times(vectors, () => body.vector(firstTap)) : [];

  body.for(...y, TAP_BYTES, (yTap) => {
    const [yOffset, yWeight] = [body.int(loadInt(yTap)), body.int(loadInt(yTap, 4))];
    body.for(...x, TAP_BYTES, (xTap) => {
      const offset = body.int(add(yOffset, loadInt(xTap)));
      const source = body.int(add(image, offset));
      const weights = body.int(add(extra, kind === 'route' ? offset : add(yWeight, loadInt(xTap, 4))));
      const scale = kind === 'scaled' ? body.vector(F32.mul(I32.op('splat', yWeight), loadSplat(4, xTap, 4))) : '';
      totals.forEach((total, vector) => {
        const at = vector * VECTOR_BYTES;
        const [value, weight] = [body.vector(load(source, at)), load(weights, at)];
        switch (kind) {
          case 'filter':
            return body.set(total, F32.mulAdd(value, weight, total));
          case 'scaled':
            return body.set(total, F32.mulAdd(value, scale, total));
          case 'mean':
            return body.set(total, F32.add(total, value));
          case 'max':
            return body.set(total, F32.op('max', total, value));
          case 'argmax': {
            const wins = body.vector(bitOr(F32.op('gt', value, total), F32.op('ne', value, value)));
            body.set(winners[vector], select(wins, I32.op('splat', offset), winners[vector]));
            return body.set(total, select(wins, value, total));
          }
          case 'route':
            return body.set(total, F32.add(total, bitAnd(value, I32.op('eq', weight, I32.op('splat', pixel.place)))));
          case 'correlate':
            return put(weights, F32.mulAdd(value, total, weight), at);
        }
      });
    });
  });

  if (kind === 'correlate') return;
  const [yTaps, xTaps] = [y, x].map(([begin, end]) => op('i32.div_u', sub(end, begin), TAP_BYTES));
  const count = F32.op('splat', op('f32.convert_i32_s', mul(yTaps, xTaps)));
  totals.forEach((total, vector) => {
    const result = kind === 'argmax' ? winners[vector] : kind === 'mean' ? F32.op('div', total, count) : total;
    put(to, result, vector * VECTOR_BYTES);
  });
}

/** With no loop over taps. A narrow pixel is stored as a whole vector if later pixels will overwrite the excess. */
function writeBlend(body: Body, to: Code, image: Code, yTaps: Code, xTaps: Code, width: Code, pixelBytes: Code): void {
  const tapsAt = (address: Code, base: Int) =>
    times(2, (tap) => ({
      start: body.int(add(base, loadInt(address, tap * TAP_BYTES))),
      weight: body.vector(loadSplat(4, address, tap * TAP_BYTES + 4)),
    }));
  const blend = ([first, second]: ReturnType<typeof tapsAt>, valueAt: (start: Code) => Code) =>
    F32.mulAdd(valueAt(second.start), second.weight, F32.mul(valueAt(first.start), first.weight));
  const lines = tapsAt(yTaps, image);
  const end = body.int(add(to, mul(width, pixelBytes)));
  const eachPixel = (limit: Code, write: (valueAt: (channel: Int) => Code) => void) =>
    body.while(lt(to, limit), () => {
      const columns = tapsAt(xTaps, 0);
      write((channel) => blend(lines, (line) => blend(columns, (column) => load(add(line, column, channel)))));
      body.advance(to, pixelBytes);
      body.advance(xTaps, 2 * TAP_BYTES);
    });
  const lastWhole = body.int(sub(end, VECTOR_BYTES - 1));
  body.if(lt(pixelBytes, VECTOR_BYTES + 1), () => eachPixel(lastWhole, (valueAt) => body.emit(store(to, valueAt(0)))));
  eachPixel(end, (valueAt) => storeRun(body, 4, to, pixelBytes, valueAt));
}

export function renderTaps(kind: TapKind): Uint8Array {
  return renderModule({
    line(body) {
      const { to, place, image, extra } = body.parameters('to', 'place', 'image', 'extra');
      const { yBounds, xBounds, width, pixelBytes } = body.parameters('yBounds', 'xBounds', 'width', 'pixelBytes');
      const boundsAt = (address: Code) => [body.int(loadInt(address)), body.int(loadInt(address, 4))] as const;
      const y = boundsAt(yBounds);
      if (kind === 'blend') return writeBlend(body, to, image, y[0], boundsAt(xBounds)[0], width, pixelBytes);
      const grouped = body.int(and(pixelBytes, -VECTORS_AT_ONCE * VECTOR_BYTES));
      const whole = body.int(and(pixelBytes, -VECTOR_BYTES));
      body.for(0, width, 1, () => {
        const pixel = { to, place, image, extra, y, x: boundsAt(xBounds) };
        const channels = (vectors: number) => (channel: Code) => writeChannels(body, kind, pixel, channel, vectors);
        body.for(0, grouped, VECTORS_AT_ONCE * VECTOR_BYTES, channels(VECTORS_AT_ONCE));
        body.for(grouped, whole, VECTOR_BYTES, channels(1));
        body.if(lt(whole, pixelBytes), () => writeChannels(body, kind, pixel, whole, 1, sub(pixelBytes, whole)));
        body.advance(to, pixelBytes);
        body.advance(place, pixelBytes);
        body.advance(xBounds, 4);
      });
    },
  });
}
