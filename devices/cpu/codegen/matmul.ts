// The matmul template: a register tile, and the packing of the panels that it reads.
import { load, loadSplat, store, storePart, transpose, VECTOR_BYTES, type Lanes } from './lanes.js';
import { add, and, call, eq, lt, min, mul, renderModule, sub, times, type Body, type Code } from './wat.js';

// V8 has 15 vector registers on x64 and does all the loads between two branches first. Eight sums, two vectors of B,
// four splats of A and a product just fit; larger tiles spill, and packing or splatting A ahead gains nothing.
export const TILE_ROWS = 4;
const TILE_VECTORS = 2;
/** Turns of the depth loop in each pass through it, which gains 5 to 10%. Eight gain little more. */
const UNROLLED = 4;
/** Bytes in one row of a tile, and so of a panel of B. */
export const TILE_BYTES = TILE_VECTORS * VECTOR_BYTES;

/**
 * - `b`: `depth` lines of `width` bytes, as panels of B.
 * - `transposedB`: the same from the transpose, `width` lines of `depth` elements.
 * - `transposedA`: `depth` lines of `width` bytes, as panels of `TILE_ROWS` rows of A.
 */
export type PackKind = 'b' | 'transposedB' | 'transposedA';

export interface PackCode {
  pack(to: number, panelStep: number, from: number, pitch: number, depth: number, width: number): void;
}

/** Pitches and the width are in bytes. */
export interface MatmulCode {
  /** C = A B, or C += A B, for panels of B. A's elements are `aRow` and `aDepth` apart, and its tiles `aTile`. `gap` bytes lie between panels. */
  multiply(
    a: number,
    aRow: number,
    aDepth: number,
    aTile: number,
    b: number,
    gap: number,
    c: number,
    cPitch: number,
    rows: number,
    width: number,
    depth: number,
    accumulate: number,
  ): void;
}

export function renderMatmul(lanes: Lanes): Uint8Array {
  return renderModule({ strip: (body) => writeStrip(body, lanes), multiply: writeMultiply });
}

export function renderPack(lanes: Lanes, kind: PackKind): Uint8Array {
  if (kind === 'transposedB') return renderModule({ pack: (body) => writeTransposingPack(body, lanes) });
  return renderModule({ pack: (body) => writePack(body, kind === 'b' ? TILE_BYTES : TILE_ROWS * lanes.size) });
}

/** The last panel is filled out with whatever follows in memory. Those lanes are computed and never stored. */
function writePack(body: Body, panelBytes: number): void {
  const { to, panelStep, from, pitch } = body.parameters('to', 'panelStep', 'from', 'pitch');
  const { depth, width } = body.parameters('depth', 'width');
  // Four lines at a time fill whole cache lines of each panel, and are few enough streams to be prefetched.
  const copyLines = (count: number) => {
    const target = body.int(to);
    const lines = times(count, (line) => body.int(add(from, mul(pitch, line))));
    body.for(0, width, panelBytes, (column) => {
      lines.forEach((start, line) => {
        for (let offset = 0; offset < panelBytes; offset += VECTOR_BYTES) {
          body.emit(store(target, load(add(start, column), offset), line * panelBytes + offset));
        }
      });
      body.advance(target, panelStep);
    });
    body.advance(from, mul(pitch, count));
    body.advance(to, count * panelBytes);
    body.advance(depth, -count);
  };
  body.while(lt(3, depth), () => copyLines(4));
  body.while(depth, () => copyLines(1));
}

/** A panel's last square may reach past `depth`. */
function writeTransposingPack(body: Body, lanes: Lanes): void {
  const { to, panelStep, from, pitch } = body.parameters('to', 'panelStep', 'from', 'pitch');
  const { depth, lines } = body.parameters('depth', 'lines');
  body.for(0, lines, lanes.count * TILE_VECTORS, (first) => {
    for (let vector = 0; vector < TILE_VECTORS; vector++) {
      const starts = times(lanes.count, (lane) => {
        const line = min(add(first, vector * lanes.count + lane), sub(lines, 1));
        return body.int(add(from, mul(line, pitch)));
      });
      const target = body.int(to);
      body.for(0, mul(depth, lanes.size), VECTOR_BYTES, (offset) => {
        const square = starts.map((start) => body.vector(load(add(start, offset))));
        transpose(body, lanes, square).forEach((row, index) => {
          body.emit(store(target, row, index * TILE_BYTES + vector * VECTOR_BYTES));
        });
        body.advance(target, lanes.count * TILE_BYTES);
      });
    }
    body.advance(to, panelStep);
  });
}

/** One row of tiles. Rows past the last repeat it, and so store the same values to the same place. */
function writeStrip(body: Body, lanes: Lanes): void {
  const { a, aRow, aDepth, b, gap, c, cPitch } = body.parameters('a', 'aRow', 'aDepth', 'b', 'gap', 'c', 'cPitch');
  const { lastRow, width, depth, accumulate } = body.parameters('lastRow', 'width', 'depth', 'accumulate');
  const rowOffsets = (pitch: Code) => times(TILE_ROWS, (row) => (row ? body.int(mul(min(row, lastRow), pitch)) : 0));
  const aOffsets = rowOffsets(aRow);
  const cOffsets = rowOffsets(cPitch);

  body.for(0, width, TILE_BYTES, (column) => {
    const sums = times(TILE_ROWS, () => times(TILE_VECTORS, () => body.vector(lanes.constant(0))));
    const aAt = body.int(a);
    const addProducts = (turn: number) => {
      const bVectors = times(TILE_VECTORS, (vector) => body.vector(load(b, turn * TILE_BYTES + vector * VECTOR_BYTES)));
      sums.forEach((row, index) => {
        const splat = body.vector(loadSplat(lanes.size, add(aAt, aOffsets[index])));
        row.forEach((sum, vector) => body.set(sum, lanes.mulAdd(splat, bVectors[vector], sum)));
      });
      body.advance(aAt, aDepth);
    };
    const addTurns = (turns: number, count: Code) => {
      const end = body.int(add(b, mul(count, TILE_BYTES)));
      body.while(lt(b, end), (leaveIf) => {
        for (let turn = 0; turn < turns; turn++) {
          // Never taken, as nothing lies at address 0. The branch keeps V8 from doing every turn's loads first.
          if (turn > 0) leaveIf(eq(aAt, 0));
          addProducts(turn);
        }
        body.advance(b, turns * TILE_BYTES);
      });
    };
    addTurns(UNROLLED, and(depth, -UNROLLED));
    addTurns(1, and(depth, UNROLLED - 1));
    body.advance(b, gap);

    const targets = cOffsets.map((offset) => body.int(add(c, column, offset)));
    const left = body.int(sub(width, column));
    for (let vector = 0; vector < TILE_VECTORS; vector++) {
      const offset = vector * VECTOR_BYTES;
      const eachRow = (write: (target: Code, sum: Code) => void) => () =>
        targets.forEach((target, row) => write(target, sums[row][vector]));
      const addOld = eachRow((target, sum) => body.set(sum, lanes.add(sum, load(target, offset))));
      const storeAll = eachRow((target, sum) => body.emit(store(target, sum, offset)));
      const storeSome = eachRow((target, sum) => storePart(body, lanes.size, add(target, offset), sum, left));
      body.if(accumulate, addOld);
      body.if(lt(offset + VECTOR_BYTES - 1, left), storeAll, () => body.if(lt(offset, left), storeSome));
    }
  });
}

/** The strip is a function of its own, so that a long first call moves to optimised code as soon as that is ready. */
function writeMultiply(body: Body): void {
  const { a, aRow, aDepth, aTile } = body.parameters('a', 'aRow', 'aDepth', 'aTile');
  const { b, gap, c, cPitch } = body.parameters('b', 'gap', 'c', 'cPitch');
  const { rows, width, depth, accumulate } = body.parameters('rows', 'width', 'depth', 'accumulate');
  body.for(0, rows, TILE_ROWS, (row) => {
    body.emit(call('strip', a, aRow, aDepth, b, gap, c, cPitch, sub(sub(rows, row), 1), width, depth, accumulate));
    body.advance(a, aTile);
    body.advance(c, mul(cPitch, TILE_ROWS));
  });
}
