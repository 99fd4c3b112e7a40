// The copy template: strided copies, and movement by index. Only the size of an element matters.
import { I32, load, loadSplat, store, storeLow, storeRun, transpose, VECTOR_BYTES, type Lanes } from './lanes.js';
import { writeWalk, type WalkFunction } from './walk.js';
import { add, div, eq, loadInt, lt, mul, op, rem, renderModule, sub, times, type Code } from './wat.js';

/** How a row is copied: as adjacent elements, from one element, as zeros, or element by element at any strides. */
export type RowKind = 'run' | 'fill' | 'zero' | 'strided';

/** The operands of the walk are the target and the source. */
export interface CopyCode {
  readonly copy: WalkFunction;
}

export function renderCopy(size: number, rank: number, kind: RowKind): Uint8Array {
  return renderModule({
    copy: (body) =>
      writeWalk(body, rank, 2, undefined, ([to, from], count, [toStride, fromStride]) => {
        const element = kind === 'zero' ? I32.constant(0) : loadSplat(size, from);
        const oneByOne = () =>
          body.doWhile(() => {
            body.emit(storeLow(size, to, element));
            body.advance(to, toStride);
            body.advance(from, fromStride);
            body.advance(count, -1);
          }, count);
        if (kind === 'strided') return oneByOne();
        const bytes = body.int(mul(count, size));
        // `memory.copy` is a call into the engine, which copies shared memory a word at a time.
        if (kind === 'run') return storeRun(body, size, to, bytes, (offset) => load(add(from, offset)));
        const value = body.vector(element);
        body.if(eq(toStride, size), () => storeRun(body, size, to, bytes, () => value), oneByOne);
      }),
  });
}

/**
 * Transposes squares with as many elements on a side as a vector has lanes. The walk counts squares. Along its last
 * axis the source moves by that many lines, and along the one before it the target does.
 */
export function renderSquareCopy(lanes: Lanes, rank: number): Uint8Array {
  return renderModule({
    copy: (body) =>
      writeWalk(body, rank, 2, undefined, ([to, from], count, [, fromStride], [toStride]) => {
        const [toPitch, fromPitch] = [toStride, fromStride].map((stride) =>
          body.int(op('i32.div_s', stride, lanes.count)),
        );
        body.for(0, count, 1, () => {
          const square = times(lanes.count, (line) => body.vector(load(add(from, mul(fromPitch, line)))));
          transpose(body, lanes, square).forEach((row, line) => body.emit(store(add(to, mul(toPitch, line)), row)));
          body.advance(to, VECTOR_BYTES);
          body.advance(from, fromStride);
        });
      }),
  });
}

/** An index as an unsigned i32. One that does not fit comes out too large for any axis. */
function loadIndex(indexBytes: number, indices: Code, position: Code): Code {
  const address = add(indices, mul(position, indexBytes));
  if (indexBytes === 1) return op('i32.load8_u', address);
  return indexBytes === 4 ? loadInt(address) : op('select', -1, loadInt(address), loadInt(address, 4));
}

export interface IndexedCode {
  /**
   * Copies the first `bytes` of the slices of `from` that indices `begin` to `end` choose, to those places in `to`. The
   * indices must be in range. Slices are `pitch` bytes apart.
   */
  gather(to: number, from: number, indices: number, begin: number, end: number, pitch: number, bytes: number): void;
  /** Puts the element at `on` in [outer, depth, inner] for indices `begin` to `end` of [outer, inner] that are in range. */
  mark(to: number, on: number, indices: number, begin: number, end: number, depth: number, inner: number): void;
}

export function renderIndexed(size: number, indexBytes: number): Uint8Array {
  return renderModule({
    gather(body) {
      const { to, from, indices, begin, end } = body.parameters('to', 'from', 'indices', 'begin', 'end');
      const { pitch, bytes } = body.parameters('pitch', 'bytes');
      body.for(begin, end, 1, (position) => {
        const source = body.int(add(from, mul(loadIndex(indexBytes, indices, position), pitch)));
        storeRun(body, size, body.int(add(to, mul(position, pitch))), bytes, (offset) => load(add(source, offset)));
      });
    },

    mark(body) {
      const { to, on, indices, begin, end } = body.parameters('to', 'on', 'indices', 'begin', 'end');
      const { depth, inner } = body.parameters('depth', 'inner');
      body.for(begin, end, 1, (position) => {
        const index = body.int(loadIndex(indexBytes, indices, position));
        const place = add(mul(add(mul(div(position, inner), depth), index), inner), rem(position, inner));
        body.if(lt(index, depth), () => body.emit(storeLow(size, add(to, mul(place, size)), loadSplat(size, on))));
      });
    },
  });
}

export interface SegmentSumCode {
  /** Adds to segments `begin` to `end` of `to`, in order, those of `count` slices that belong to them. */
  addSlices(to: number, from: number, ids: number, count: number, begin: number, end: number, bytes: number): void;
}

export function renderSegmentSum(lanes: Lanes, indexBytes: number): Uint8Array {
  return renderModule({
    addSlices(body) {
      const { to, from, ids, count } = body.parameters('to', 'from', 'ids', 'count');
      const { begin, end, bytes } = body.parameters('begin', 'end', 'bytes');
      body.for(0, count, 1, (position) => {
        const id = body.int(loadIndex(indexBytes, ids, position));
        body.if(lt(sub(id, begin), sub(end, begin)), () => {
          const target = body.int(add(to, mul(id, bytes)));
          const sum = (offset: Code) => lanes.add(load(add(target, offset)), load(add(from, offset)));
          storeRun(body, lanes.size, target, bytes, sum);
        });
        body.advance(from, bytes);
      });
    },
  });
}
