// Finds where the first maximum or minimum lies, along rows or down columns of 32-bit elements.
// As in the reference kernel, a NaN wins only by coming first.
import { I32, load, loadSplat, select, store, VECTOR_BYTES, type Lanes } from './lanes.js';
import { foldRow, lenientMonoidOf } from './reduce.js';
import { add, and, eq, loadInt, lt, op, renderModule, type Code } from './wat.js';

/** Pitches and widths are in bytes. */
export interface ArgmaxCode {
  rows(to: number, from: number, rows: number, width: number): void;
  /** `partial` is room for twice the width, in whole vectors. */
  columns(to: number, from: number, pitch: number, rows: number, width: number, partial: number): void;
}

export function renderArgmax(fold: 'max' | 'min', lanes: Lanes, indexBytes: number): Uint8Array {
  const monoid = lenientMonoidOf(fold, lanes);
  const storeIndex = (to: Code, index: Code) =>
    indexBytes === 4 ? op('i32.store', to, index) : op('i64.store', to, op('i64.extend_i32_u', index));

  return renderModule({
    rows(body) {
      const { to, from, rows, width } = body.parameters('to', 'from', 'rows', 'width');
      body.for(0, rows, 1, () => {
        const fromFirst = { ...monoid, identity: body.vector(loadSplat(4, from)) };
        const best = foldRow(body, lanes, fromFirst, width, (offset, extra) => load(add(from, offset), extra));
        const [offset, hits] = [body.int(-VECTOR_BYTES), body.int(0)];
        const search = () => {
          body.advance(offset, VECTOR_BYTES);
          body.set(hits, op('i8x16.bitmask', lanes.op('eq', load(add(from, offset)), best)));
        };
        body.doWhile(search, and(eq(hits, 0), lt(add(offset, VECTOR_BYTES), width)));
        body.advance(offset, op('i32.ctz', hits));
        body.emit(storeIndex(to, op('select', op('i32.shr_u', offset, 2), 0, lt(offset, width))));
        body.advance(to, indexBytes);
        body.advance(from, width);
      });
    },

    columns(body) {
      const { to, from, pitch, rows, width, best } = body.parameters('to', 'from', 'pitch', 'rows', 'width', 'best');
      const places = body.int(add(best, and(add(width, VECTOR_BYTES - 1), -VECTOR_BYTES)));
      body.for(0, width, VECTOR_BYTES, (offset) => {
        body.emit(store(add(best, offset), load(add(from, offset))));
        body.emit(store(add(places, offset), I32.constant(0)));
      });
      body.for(1, rows, 1, (row) => {
        body.advance(from, pitch);
        const here = body.vector(I32.op('splat', row));
        body.for(0, width, VECTOR_BYTES, (offset) => {
          const [old, value] = [best, from].map((start) => body.vector(load(add(start, offset))));
          const wins = lanes.ordered(fold === 'max' ? 'gt' : 'lt', value, old);
          body.emit(store(add(places, offset), select(wins, here, load(add(places, offset)))));
          body.emit(store(add(best, offset), monoid.combine(old, value)));
        });
      });
      body.for(0, width, 4, (offset) => {
        body.emit(storeIndex(to, loadInt(add(places, offset))));
        body.advance(to, indexBytes);
      });
    },
  });
}
