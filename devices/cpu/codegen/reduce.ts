// The reduce template: folds the middle axis of [outer, length, inner], along rows (inner is 1) or down columns.
import {
  I32,
  Lanes,
  load,
  loadSplat,
  select,
  store,
  storeLow,
  storePart,
  storeRun,
  transpose,
  VECTOR_BYTES,
} from './lanes.js';
import { add, and, lt, min, mul, renderModule, sub, times, type Body, type Code, type Int } from './wat.js';

/** `dot` sums the elements times a vector of weights, one for each place along the folded axis. */
export type Fold = 'sum' | 'mean' | 'dot' | 'prod' | 'max' | 'min';

/** Pitches and widths are in bytes. Only `dot` reads `weights`, and only `mean` divides by `divisor`. */
export interface ReduceCode {
  /** Folds each of `rows` rows to one element. */
  rows(to: number, from: number, pitch: number, rows: number, width: number, weights: number, divisor: number): void;
  /** Folds each of `groups` groups of `rows` rows to one. `partial` is room for that row, in whole vectors. */
  columns(
    to: number,
    from: number,
    pitch: number,
    rows: number,
    width: number,
    weights: number,
    divisor: number,
    partial: number,
    groups: number,
  ): void;
}

/** Independent chains that hide the latency of an addition or a maximum. */
const CHAINS = 4;

export interface Monoid {
  readonly identity: Code;
  readonly combine: (a: Code, b: Code) => Code;
}

export function monoidOf(fold: Fold, lanes: Lanes): Monoid {
  if (fold === 'prod') return { identity: lanes.constant(1), combine: (a, b) => lanes.mul(a, b) };
  if (fold !== 'max' && fold !== 'min') return { identity: lanes.constant(0), combine: (a, b) => lanes.add(a, b) };
  const [least, most] = lanes.isFloat ? [-Infinity, Infinity] : lanes === I32 ? [-(2 ** 31), 2 ** 31 - 1] : [0, 255];
  return { identity: lanes.constant(fold === 'max' ? least : most), combine: (a, b) => lanes.ordered(fold, a, b) };
}

/** A maximum or minimum that passes over NaN, which takes one instruction where noticing it takes eight. */
export function lenientMonoidOf(fold: 'max' | 'min', lanes: Lanes): Monoid {
  const monoid = monoidOf(fold, lanes);
  return lanes.isFloat ? { ...monoid, combine: (a, b) => lanes.op(`p${fold}`, a, b) } : monoid;
}

function tree(terms: Code[], combine: Monoid['combine']): Code {
  const half = terms.length / 2;
  return half < 1 ? terms[0] : combine(tree(terms.slice(0, half), combine), tree(terms.slice(half), combine));
}

/**
 * Folds the vectors of a row of `width` bytes, and gives the result in every lane. `termAt` is asked for each vector
 * in order, at `offset + extra`; for a last, partial one it also gets the number of bytes that count.
 */
export function foldRow(
  body: Body,
  lanes: Lanes,
  { identity, combine }: Monoid,
  width: Code,
  termAt: (offset: Code, extra: number, partial?: Code) => Code,
  chains = CHAINS,
): Code {
  const totals = times(chains, () => body.vector(identity));
  const [total] = totals;
  const chained = body.int(and(width, -chains * VECTOR_BYTES));
  const whole = body.int(and(width, -VECTOR_BYTES));
  if (chains > 1) {
    body.for(0, chained, chains * VECTOR_BYTES, (offset) => {
      totals.forEach((sum, chain) => body.set(sum, combine(sum, termAt(offset, chain * VECTOR_BYTES))));
    });
    body.set(total, tree(totals, combine));
  }
  body.for(chains > 1 ? chained : 0, whole, VECTOR_BYTES, (offset) => {
    body.set(total, combine(total, termAt(offset, 0)));
  });
  const rest = body.int(sub(width, whole));
  body.if(rest, () => body.set(total, combine(total, select(Lanes.below(rest), termAt(whole, 0, rest), identity))));
  return lanes.fold(body, total, combine);
}

function finishFold(fold: Fold, lanes: Lanes, total: Code, divisor: Code): Code {
  if (fold !== 'mean') return total;
  const convert = lanes.size === 4 ? 'convert_i32x4_u' : 'convert_low_i32x4_u';
  return lanes.op('div', total, lanes.op(convert, I32.op('splat', divisor)));
}

/** Up to this many elements, folding the lanes of each row takes longer than transposing rows to one in each lane. */
export const SHORT_ROW = 16;

export interface ShortRowCode {
  /** Folds each of `rows` adjacent rows to one element. */
  rows(to: number, from: number, rows: number, divisor: number): void;
}

export function renderShortRows(fold: Fold, lanes: Lanes, length: number): Uint8Array {
  const { identity, combine } = monoidOf(fold, lanes);
  const { count, size } = lanes;
  return renderModule({
    rows(body) {
      const { to, from, rows, divisor } = body.parameters('to', 'from', 'rows', 'divisor');
      const foldRows = (rowOf: (lane: number) => Int) => {
        const starts = times(count, (lane) => body.int(add(from, mul(rowOf(lane), length * size))));
        const columns = times(Math.ceil(length / count), (square) => {
          const lines = starts.map((start) => body.vector(load(start, square * VECTOR_BYTES)));
          return transpose(body, lanes, lines);
        });
        // The identity makes a sum of negative zeros positive, as it is in a longer row.
        const terms = [identity, ...columns.flat().slice(0, length)];
        const total = terms.reduce((sum, term) => body.vector(combine(sum, term)));
        return finishFold(fold, lanes, total, divisor);
      };
      body.while(lt(count - 1, rows), () => {
        body.emit(
          store(
            to,
            foldRows((lane) => lane),
          ),
        );
        body.advance(to, VECTOR_BYTES);
        body.advance(from, count * length * size);
        body.advance(rows, -count);
      });
      const lastRows = () => foldRows((lane) => min(lane, sub(rows, 1)));
      body.if(rows, () => storePart(body, size, to, lastRows(), mul(rows, size)));
    },
  });
}

export function renderReduce(fold: Fold, lanes: Lanes): Uint8Array {
  const monoid = monoidOf(fold, lanes);
  const { size } = lanes;
  const parameters = (body: Body) => body.parameters('to', 'from', 'pitch', 'rows', 'width', 'weights', 'divisor');
  const finish = (total: Code, divisor: Code) => finishFold(fold, lanes, total, divisor);

  return renderModule({
    rows(body) {
      const { to, from, pitch, rows, width, weights, divisor } = parameters(body);
      body.for(0, rows, 1, () => {
        const total = foldRow(body, lanes, monoid, width, (offset, extra) => {
          const term = load(add(from, offset), extra);
          return fold === 'dot' ? lanes.mul(term, load(add(weights, offset), extra)) : term;
        });
        body.emit(storeLow(size, to, finish(total, divisor)));
        body.advance(to, size);
        body.advance(from, pitch);
      });
    },

    columns(body) {
      const { to, from, pitch, rows, width, weights, divisor } = parameters(body);
      const { partial, groups } = body.parameters('partial', 'groups');
      const foldIn = (count: number, left: Code) => {
        const starts = times(count, (row) => body.int(add(from, mul(pitch, row))));
        const factors = fold === 'dot' && times(count, (row) => body.vector(loadSplat(size, weights, row * size)));
        body.for(0, width, VECTOR_BYTES, (offset) => {
          let terms = starts.map((start) => load(add(start, offset)));
          if (factors) terms = terms.map((term, row) => lanes.mul(term, factors[row]));
          const at = body.int(add(partial, offset));
          body.emit(store(at, monoid.combine(load(at), tree(terms, monoid.combine))));
        });
        body.advance(from, mul(pitch, count));
        body.advance(weights, count * size);
        body.advance(left, -count);
      };
      body.for(0, groups, 1, () => {
        const left = body.int(rows);
        body.for(0, width, VECTOR_BYTES, (offset) => body.emit(store(add(partial, offset), monoid.identity)));
        body.while(lt(CHAINS - 1, left), () => foldIn(CHAINS, left));
        body.while(left, () => foldIn(1, left));
        storeRun(body, size, to, width, (offset) => finish(load(add(partial, offset)), divisor));
        body.advance(to, width);
      });
    },
  });
}
