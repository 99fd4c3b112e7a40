// The inner loops of float32 products. Only the tile has a form for AVX-512, since memory limits the others.
import { bytesPerElement, type DType } from '../../../sdk/index.js';
import { times } from '../codegen/wat.js';
import { Assembler, at, constant, type Memory, type Register } from './assembler.js';

/** Six rows by two vectors of sums, two vectors of B and two splats of A fill AVX2's registers. AVX-512 has room for four. */
export const TILE_ROWS = 6;
export const tileVectors = (isWide: boolean): number => (isWide ? 4 : 2);
export const vectorBytes = (isWide: boolean): number => (isWide ? 64 : 32);
/** Turns of a loop over the depth in each pass through it. */
export const UNROLLED = 4;
/** Elements in one of AVX2's vectors. */
export const LANES = 8;
/** Lines of B that a thin product reads side by side. */
export const THIN_LINES = 4;
const CACHE_LINE = 64;

export interface Lines {
  at(line: number, offset?: number): Memory;
  advance(bytes: number | Memory): void;
}

/** Pointers to `count` lines. One register reaches three of them. */
export function linesFrom(x: Assembler, start: Register, pitch: Register, count: number): Lines {
  const pointers = [x.copy(start)];
  while (3 * pointers.length < count) {
    const next = x.copy(pitch);
    x.point(next, { ...at(next), index: pitch, scale: 2 });
    x.add(next, pointers.at(-1)!);
    pointers.push(next);
  }
  return {
    at: (line, offset = 0) => ({
      ...at(pointers[Math.floor(line / 3)], offset),
      ...(line % 3 > 0 && { index: pitch, scale: (line % 3) as 1 | 2 }),
    }),
    advance: (bytes) =>
      pointers.forEach((pointer) => (typeof bytes === 'number' ? x.advance(pointer, bytes) : x.add(pointer, bytes))),
  };
}

/** Loads eight elements as float32. */
function widen(x: Assembler, dtype: DType, register: Register, from: Memory): void {
  if (dtype === 'float32') return x.load(register, from);
  if (dtype === 'float16') return x.vector('fromFloat16', register, 0, from);
  if (dtype === 'bfloat16') {
    x.vector('fromUint16', register, 0, from);
    // The 6 selects a shift to the left.
    return x.vector('shift', 6, register, register, 16);
  }
  x.vector(dtype === 'int8' ? 'fromInt8' : 'fromUint8', register, 0, from);
  x.vector('toFloat', register, 0, register);
}

/**
 * Gives a quicker `widen`, which keeps a constant in `order`. As in WebAssembly's thin products, an int8 lands in the top
 * byte of its lane, and so comes out `INT8_FACTOR` times too large.
 */
function quickWidener(x: Assembler, dtype: DType, order: Register): (register: Register, from: Memory) => void {
  if (dtype !== 'bfloat16' && dtype !== 'int8' && dtype !== 'uint8')
    return (register, from) => widen(x, dtype, register, from);
  x.load(order, constant(dtype));
  return (register, from) => {
    x.vector(dtype === 'bfloat16' ? 'splat16Bytes' : 'splat8Bytes', register, 0, from);
    x.vector('pickBytes', register, register, order);
    if (dtype !== 'bfloat16') x.vector('toFloat', register, 0, register);
  };
}

/** Pointers to the rows whose addresses lie `pitch` bytes apart from `table` on. */
function rowsFrom(x: Assembler, table: Register, pitch: Memory, count: number): Lines {
  const pointers = [x.copy(table)];
  while (pointers.length < count) {
    pointers.push(x.copy(pointers.at(-1)!));
    x.add(pointers.at(-1)!, pitch);
  }
  for (const pointer of pointers) x.follow(pointer);
  return {
    at: (row, offset) => at(pointers[row], offset),
    advance: (bytes: number) => pointers.forEach((pointer) => x.advance(pointer, bytes)),
  };
}

/** What the lines of A are. */
export const FORMS = ['rows', 'columns', 'pointers'] as const;

/**
 * `strips` by `panels` tiles, each of `rows` rows and `vectors` vectors. `gap` bytes lie between panels.
 * @param isMasked Only some lanes of a tile's last vector are in C.
 */
export function tileRoutine(
  isWide: boolean,
  form: (typeof FORMS)[number],
  isMasked: boolean,
  rows: number,
  vectors: number,
): Uint8Array {
  const bytes = vectorBytes(isWide);
  const panelBytes = tileVectors(isWide) * bytes;

  const sum = (row: number, vector: number) => row * vectors + vector;
  const isTransposed = form === 'columns';
  const firstOfB = rows * vectors;
  const firstOfA = firstOfB + vectors;

  return Assembler.routine(isWide, (x) => {
    const { a, aPitch, aStrip, b, gap } = x.parameters('a', 'aPitch', 'aStrip', 'b', 'gap');
    const { c, cPitch, strips, panels } = x.parameters('c', 'cPitch', 'strips', 'panels');
    const { passes, turns, adds, mask } = x.parameters('passes', 'turns', 'adds', 'mask');
    const [aCorner, cCorner] = [x.pointer(a), x.pointer(c)];
    const eachRow = (corner: Register, step: Memory, write: (row: number, line: Register) => void) =>
      x.scope(() => {
        const line = x.copy(corner);
        times(rows, (row) => {
          if (row > 0) x.add(line, step);
          write(row, line);
        });
      });

    const addProducts = (right: Register) => {
      const left =
        form === 'pointers'
          ? rowsFrom(x, aCorner, aPitch, rows)
          : linesFrom(x, aCorner, x.copy(aPitch), isTransposed ? 1 : rows);
      const addTurns = (count: number) => () => {
        times(count, (turn) => {
          times(vectors, (vector) => x.load(firstOfB + vector, at(right, turn * panelBytes + vector * bytes)));
          times(rows, (row) => {
            const splat = firstOfA + (row % 2);
            x.vector('splat', splat, 0, isTransposed ? left.at(turn % 2, 4 * row) : left.at(row, 4 * turn));
            times(vectors, (vector) => x.vector('mulAdd', sum(row, vector), splat, firstOfB + vector));
          });
          if (isTransposed && (turn % 2 === 1 || count === 1)) x.point(left.at(0).base, left.at(1 + (turn % 2)));
        });
        if (!isTransposed) left.advance(4 * count);
        x.advance(right, count * panelBytes);
      };
      x.repeat(passes, addTurns(UNROLLED));
      x.repeat(turns, addTurns(1));
    };

    const storeSums = (corner: Register) => {
      const [lanes, old] = [firstOfA, firstOfB];
      const eachSum = (write: (sum: Register, place: Memory, isPartial: boolean) => void) =>
        eachRow(corner, cPitch, (row, line) =>
          times(vectors, (v) => write(sum(row, v), at(line, v * bytes), isMasked && v === vectors - 1)),
        );
      if (isMasked) x.setMask(lanes, mask);
      x.repeat(adds, () =>
        eachSum((sum, place, isPartial) => {
          if (isPartial) x.loadMasked(old, lanes, place);
          x.vector('add', sum, sum, isPartial ? old : place);
        }),
      );
      eachSum((sum, place, isPartial) => (isPartial ? x.storeMasked(place, lanes, sum) : x.store(place, sum)));
    };

    x.repeat(strips, () => {
      const [panel, corner] = [x.pointer(b), x.copy(cCorner)];
      const ahead = form === 'rows' ? x.copy(aCorner) : undefined;
      if (ahead !== undefined) x.add(ahead, aStrip);
      x.repeat(panels, () => {
        // Each tile asks for its part of C, and for a little of the next strip of A.
        eachRow(corner, cPitch, (_, line) =>
          times(Math.ceil((vectors * bytes) / CACHE_LINE) + 1, (i) =>
            x.prefetch(at(line, Math.min(i * CACHE_LINE, vectors * bytes - 1))),
          ),
        );
        if (ahead !== undefined) {
          eachRow(ahead, aPitch, (_, line) => x.prefetch(at(line), 2));
          x.advance(ahead, CACHE_LINE);
        }
        times(rows * vectors, (register) => x.clear(register));
        x.scope(() => addProducts(panel));
        storeSums(corner);
        x.add(panel, gap);
        x.advance(corner, panelBytes);
      });
      x.add(aCorner, aStrip);
      times(rows, () => x.add(cCorner, cPitch));
    });
  });
}

/**
 * Deals `depth` lines out to panels that are `width` elements wide: `panels` whole ones, and `vectors` vectors of one more.
 * A width that is no multiple of a vector spills into the panel's next row, which is written later.
 */
export function packRoutine(dtype: DType, width: number): Uint8Array {
  const size = bytesPerElement(dtype);
  return Assembler.routine(false, (x) => {
    const { to, panelStep, from, pitch } = x.parameters('to', 'panelStep', 'from', 'pitch');
    const { depth, panels, vectors } = x.parameters('depth', 'panels', 'vectors');
    const [row, line, step, ahead] = [x.pointer(to), x.pointer(from), x.copy(pitch), x.copy(pitch)];
    // The processor does not foresee lines that lie far apart.
    times(3, () => x.add(ahead, ahead));
    x.repeat(depth, () => {
      const [target, source] = [x.copy(row), x.copy(line)];
      const copy = (vector: number) => {
        if (vector % 2 === 0) x.prefetch({ ...at(source, vector * LANES * size), index: ahead });
        widen(x, dtype, 0, at(source, vector * LANES * size));
        x.store(at(target, vector * LANES * 4), 0);
      };
      x.repeat(panels, () => {
        times(Math.ceil(width / LANES), copy);
        x.add(target, panelStep);
        x.advance(source, width * size);
      });
      x.repeat(vectors, () => {
        copy(0);
        x.advance(target, LANES * 4);
        x.advance(source, LANES * size);
      });
      x.add(line, step);
      x.advance(row, width * 4);
    });
  });
}

/** Transposes registers 0 to 7 into registers 8 to 15. */
function transposeSquare(x: Assembler): void {
  times(8, (i) => x.vector(i & 1 ? 'interleaveHigh' : 'interleaveLow', 8 + i, i & 6, (i & 6) + 1));
  times(8, (i) => {
    const first = 8 + (i & 4) + ((i >> 1) & 1);
    x.vector('shuffle', i, first, first + 2, i & 1 ? 0xee : 0x44);
  });
  times(8, (i) => x.vector('pickHalves', 8 + i, i & 3, 4 + (i & 3), i & 4 ? 0x31 : 0x20));
}

/**
 * Writes `panels` panels from lines that are their columns, in `groups` groups of eight lines for each panel and
 * `squares` squares along the depth. Lines past the one at `last` repeat it.
 */
export function transposingPackRoutine(dtype: DType, width: number): Uint8Array {
  const size = bytesPerElement(dtype);
  return Assembler.routine(false, (x) => {
    const { to, panelStep, from, pitch, last } = x.parameters('to', 'panelStep', 'from', 'pitch', 'last');
    const { panels, groups, squares } = x.parameters('panels', 'groups', 'squares');
    const [panel, firstLine, ahead] = [x.pointer(to), x.pointer(from), x.copy(pitch)];
    times(3, () => x.add(ahead, ahead));
    x.repeat(panels, () => {
      const column = x.copy(panel);
      x.repeat(groups, () => {
        const [target, source, limit] = [x.copy(column), x.copy(firstLine), x.pointer(last)];
        x.repeat(squares, () => {
          const line = x.copy(source);
          times(LANES, (i) => {
            widen(x, dtype, i, at(line));
            x.prefetch({ ...at(line), index: ahead }, 2);
            x.add(line, pitch);
            x.limit(line, limit);
          });
          transposeSquare(x);
          times(LANES, (i) => x.store(at(target, i * width * 4), 8 + i));
          x.advance(target, LANES * width * 4);
          for (const pointer of [source, limit]) x.advance(pointer, LANES * size);
        });
        x.add(firstLine, ahead);
        x.advance(column, LANES * 4);
      });
      x.add(panel, panelStep);
    });
  });
}

/** Adds multiples of `groups` groups of `count` lines of B to `rows` rows of sums, `pairs` pairs of vectors long. */
export function alongRowsRoutine(dtype: DType, count: number, rows: number): Uint8Array {
  const size = bytesPerElement(dtype);
  const [firstSum, splat, order] = [8, 10, 11];
  return Assembler.routine(false, (x) => {
    const { sums, a, aPitch, b, bPitch } = x.parameters('sums', 'a', 'aPitch', 'b', 'bPitch');
    const { sumsPitch, groups, pairs } = x.parameters('sumsPitch', 'groups', 'pairs');
    const [factors, first, pitch] = [x.pointer(a), x.pointer(b), x.copy(bPitch)];
    const read = quickWidener(x, dtype, order);
    x.repeat(groups, () => {
      const lines = linesFrom(x, first, pitch, count);
      times(count, () => x.add(first, pitch));
      const [next, column] = [linesFrom(x, first, pitch, count), x.pointer(sums)];
      x.repeat(pairs, () => {
        times(count, (line) => {
          x.prefetch(next.at(line));
          times(2, (half) => read(2 * line + half, lines.at(line, half * LANES * size)));
        });
        const [factor, place] = [x.copy(factors), x.copy(column)];
        times(rows, (row) => {
          if (row > 0) x.add(factor, aPitch);
          if (row > 0) x.add(place, sumsPitch);
          times(2, (half) => x.load(firstSum + half, at(place, half * LANES * 4)));
          times(count, (line) => {
            x.vector('splat', splat, 0, at(factor, 4 * line));
            times(2, (half) => x.vector('mulAdd', firstSum + half, splat, 2 * line + half));
          });
          times(2, (half) => x.store(at(place, half * LANES * 4), firstSum + half));
        });
        for (const pointers of [lines, next]) pointers.advance(2 * LANES * size);
        x.advance(column, 2 * LANES * 4);
      });
      x.advance(factors, 4 * count);
    });
  });
}

/** Dot products of `rows` rows with `groups` groups of `count` lines. The depth ends with `partials` masked vectors: 0 or 1. */
export function dotsRoutine(dtype: DType, count: number, rows: number): Uint8Array {
  const size = bytesPerElement(dtype);
  const sum = (row: number, line: number) => count + row * count + line;
  const [order, other, lanes] = [13, 14, 15];
  return Assembler.routine(false, (x) => {
    const { c, cPitch, a, aPitch, b, bPitch } = x.parameters('c', 'cPitch', 'a', 'aPitch', 'b', 'bPitch');
    const { groups, passes, turns, partials, mask } = x.parameters('groups', 'passes', 'turns', 'partials', 'mask');
    const [results, left, first] = [x.pointer(c), x.pointer(a), x.pointer(b)];
    const [rowPitch, pitch] = [x.copy(aPitch), x.copy(bPitch)];
    const read = quickWidener(x, dtype, order);
    x.setMask(lanes, mask);

    const addProducts = () => {
      const [factors, lines] = [linesFrom(x, left, rowPitch, rows), linesFrom(x, first, pitch, count)];
      times(count, () => x.add(first, pitch));
      const next = linesFrom(x, first, pitch, count);
      const addTurns = (length: number, isMasked: boolean) => () => {
        times(length, (turn) => {
          const offset = turn * LANES * size;
          times(count, (line) => {
            if (offset % CACHE_LINE === 0) x.prefetch(next.at(line, offset));
            read(line, lines.at(line, offset));
            if (isMasked) x.vector('and', line, line, lanes);
          });
          times(rows, (row) => {
            if (isMasked) x.loadMasked(other, lanes, factors.at(row));
            else x.load(other, factors.at(row, turn * LANES * 4));
            times(count, (line) => x.vector('mulAdd', sum(row, line), other, line));
          });
        });
        factors.advance(length * LANES * 4);
        for (const pointers of [lines, next]) pointers.advance(length * LANES * size);
      };
      x.repeat(passes, addTurns(UNROLLED, false));
      x.repeat(turns, addTurns(1, false));
      x.repeat(partials, addTurns(1, true));
    };

    x.repeat(groups, () => {
      times(rows * count, (i) => x.clear(count + i));
      x.scope(addProducts);
      const place = x.copy(results);
      times(rows, (row) => {
        times(count, (line) => {
          const total = sum(row, line);
          for (const [name, order] of [
            ['pickHalves', 0x01],
            ['shuffle', 0x4e],
            ['shuffle', 0xb1],
          ] as const) {
            x.vector(name, other, total, total, order);
            x.vector('add', total, total, other);
          }
          x.vector('storeFirst', total, 0, at(place, 4 * line));
        });
        x.add(place, cPitch);
      });
      x.advance(results, 4 * count);
    });
  });
}
