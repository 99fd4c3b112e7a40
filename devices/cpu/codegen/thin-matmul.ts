// Products of a few rows of float32 with a matrix of any dtype, which is read once, where it lies, and widened in registers.
import { bytesPerElement, type DType } from '../../../sdk/index.js';
import {
  bitAnd,
  bitOr,
  F32,
  I32,
  Lanes,
  load,
  loadSplat,
  shuffle,
  store,
  storeLow,
  storeRun,
  VECTOR_BYTES,
} from './lanes.js';
import { add, and, lt, min, mul, op, renderModule, sub, times, type Body, type Code } from './wat.js';

/** With more rows, arithmetic takes longer than reading B, and the tiles of the matmul template are faster. */
export const THIN_ROWS = 8;
/** Lines of B that are read side by side. */
const LINES = 4;

/** An int8 is put in the top byte of its lane, which saves extending its sign. A must be divided by this beforehand. */
export const INT8_FACTOR = 2 ** 24;

export interface ThinMatmulCode {
  /** C = A B. Pitches are in bytes. `sums` is room for C, with its columns rounded up to a multiple of 16. */
  multiply(
    c: number,
    cPitch: number,
    a: number,
    aPitch: number,
    b: number,
    bPitch: number,
    depth: number,
    columns: number,
    sums: number,
  ): void;
}

const parametersOf = (body: Body) =>
  body.parameters('c', 'cPitch', 'a', 'aPitch', 'b', 'bPitch', 'depth', 'columns', 'sums');

/**
 * Makes both halves of each float32 in 16-bit lanes, with an exponent that is 112 too small unless it is the greatest.
 * That takes half the instructions of a map's conversion, though a subnormal weight is slow on some processors.
 */
function unpackFloat16(stored: Code, interleaved: readonly number[]): Code {
  const masked = (value: Code, mask: number) => bitAnd(value, I32.constant(mask * 0x10001));
  const isGreatest = op('i16x8.eq', masked(stored, 0x7c00), I32.constant(0x7c007c00));
  const upper = bitOr(masked(op('i16x8.shr_s', stored, 3), 0x8fff), masked(isGreatest, 0x7000));
  return F32.mul(shuffle(2, interleaved, op('i16x8.shl', stored, 13), upper), 2 ** 112);
}

/** Vector `part` of the float32 vectors that a stored one makes. */
function unpack(dtype: DType, stored: Code, part: number): Code {
  if (dtype === 'float32') return stored;
  const zeros = I32.constant(0);
  const interleaved = times(8, (lane) => 4 * part + (lane >> 1) + 8 * (lane % 2));
  if (dtype === 'bfloat16') return shuffle(2, interleaved, zeros, stored);
  if (dtype === 'float16') return unpackFloat16(stored, interleaved);
  // An index with its top bit set gives zero.
  const pick = (byte: number) => (dtype === 'int8' ? (byte << 24) | 0x808080 : byte | 0x80808000);
  const picks = I32.constants(times(4, (lane) => pick(4 * part + lane)));
  return F32.op('convert_i32x4_s', op('i8x16.swizzle', stored, picks));
}

function dot(left: readonly Code[], right: readonly Code[]): Code {
  return left.slice(1).reduce((sum, term, i) => F32.mulAdd(term, right[i + 1], sum), F32.mul(left[0], right[0]));
}

/** Adds multiples of B's rows to `sums`, where all that one vector of B adds to lies together. */
function writeAlongRows(body: Body, dtype: DType, rows: number): void {
  const { c, cPitch, a, aPitch, b, bPitch, depth, columns, sums } = parametersOf(body);
  const size = bytesPerElement(dtype);
  const parts = 4 / size;
  const group = parts * VECTOR_BYTES;
  const width = body.int(mul(columns, size));
  const eachGroup = (write: (offset: Code, at: Code) => void) => {
    const at = body.int(sums);
    body.for(0, width, VECTOR_BYTES, (offset) => {
      write(offset, at);
      body.advance(at, rows * group);
    });
  };
  const addLines = (count: number) => {
    const starts = times(count, (line) => body.int(add(b, mul(bPitch, line))));
    const factors = times(rows, (row) =>
      times(count, (line) => body.vector(loadSplat(4, add(a, mul(aPitch, row)), line * 4))),
    );
    eachGroup((offset, at) => {
      const stored = starts.map((start) => body.vector(load(add(start, offset))));
      for (let part = 0; part < parts; part++) {
        const weights = stored.map((vector) => body.vector(unpack(dtype, vector, part)));
        factors.forEach((own, row) => {
          const place = row * group + part * VECTOR_BYTES;
          body.emit(store(at, F32.add(load(at, place), dot(weights, own)), place));
        });
      }
    });
    body.advance(a, count * 4);
    body.advance(b, mul(bPitch, count));
    body.advance(depth, -count);
  };

  eachGroup((_, at) => times(rows * parts, (vector) => body.emit(store(at, F32.constant(0), vector * VECTOR_BYTES))));
  body.while(lt(LINES - 1, depth), () => addLines(LINES));
  body.while(depth, () => addLines(1));
  const bytes = body.int(mul(columns, 4));
  body.for(0, rows, 1, (row) => {
    storeRun(body, 4, c, bytes, (offset) =>
      load(add(sums, mul(and(offset, -group), rows), mul(row, group), and(offset, group - 1))),
    );
    body.advance(c, cPitch);
  });
}

/** For a transposed B: dot products of its lines with the rows. Lines past the last repeat it. */
function writeDots(body: Body, dtype: DType, rows: number): void {
  const { c, cPitch, a, aPitch, b, bPitch, depth, columns } = parametersOf(body);
  const size = bytesPerElement(dtype);
  const parts = 4 / size;
  const count = Math.ceil(LINES / rows);
  const whole = body.int(and(mul(depth, size), -VECTOR_BYTES));
  const rest = body.int(sub(mul(depth, 4), mul(whole, parts)));
  const rowStarts = times(rows, (row) => body.int(add(a, mul(aPitch, row))));

  body.for(0, columns, count, (first) => {
    const lines = times(count, (line) => body.int(min(add(first, line), sub(columns, 1))));
    const starts = lines.map((line) => body.int(add(b, mul(line, bPitch))));
    const sums = times(count, () => times(rows, () => body.vector(F32.constant(0))));
    const addProducts = (offset: Code, kept: (vector: Code, part: number) => Code) => {
      const factors = rowStarts.map((start) => {
        const at = body.int(add(start, mul(offset, parts)));
        return times(parts, (part) => body.vector(kept(load(at, part * VECTOR_BYTES), part)));
      });
      starts.forEach((start, line) => {
        const stored = body.vector(load(add(start, offset)));
        const weights = times(parts, (part) => body.vector(kept(unpack(dtype, stored, part), part)));
        sums[line].forEach((sum, row) => body.set(sum, F32.add(sum, dot(weights, factors[row]))));
      });
    };
    body.for(0, whole, VECTOR_BYTES, (offset) => addProducts(offset, (vector) => vector));
    body.if(rest, () =>
      addProducts(whole, (vector, part) => bitAnd(vector, Lanes.below(sub(rest, part * VECTOR_BYTES)))),
    );
    lines.forEach((line, index) =>
      sums[index].forEach((sum, row) => {
        const total = F32.fold(body, sum, (x, y) => F32.add(x, y));
        body.emit(storeLow(4, add(c, mul(cPitch, row), mul(line, 4)), total));
      }),
    );
  });
}

export function renderThinMatmul(dtype: DType, rows: number, transposed: boolean): Uint8Array {
  return renderModule({ multiply: (body) => (transposed ? writeDots : writeAlongRows)(body, dtype, rows) });
}
