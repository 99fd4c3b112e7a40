// Cuts a block of a product into calls of routines, each of which is for one shape of tile.
import type { DType } from '../../../sdk/index.js';
import { F32 } from '../codegen/lanes.js';
import type { ThinMatmulCode } from '../codegen/thin-matmul.js';
import { ceilDiv } from '../kernels/steps.js';
import type { Layout, MachineCode, TileCode } from '../kernels/tiles.js';
import type { Machine } from '../machine.js';
import { maskOf } from './assembler.js';
import { depthwiseOf } from './depthwise.js';
import { idOf, type Linker } from './linker.js';
import {
  alongRowsRoutine,
  dotsRoutine,
  FORMS,
  LANES,
  packRoutine,
  THIN_LINES,
  TILE_ROWS,
  tileRoutine,
  tileVectors,
  transposingPackRoutine,
  UNROLLED,
  vectorBytes,
} from './routines.js';

const DTYPES: readonly DType[] = ['float32', 'float16', 'bfloat16', 'int8', 'uint8'];
/** Sums that a dot product of a few rows keeps in registers. */
const DOT_SUMS = 8;
/** Of each strip of a packed A. */
const PACKED_A: Layout = { transposed: true, pitch: 4 * TILE_ROWS };

export function machineCodeOf(machine: Machine, link: Linker, isWide: boolean): MachineCode {
  return {
    tiles: tilesOf(link, isWide),
    depthwise: depthwiseOf(link),
    thin: (dtype, rows, transposed) => (transposed ? dots(link, dtype, rows) : alongRows(machine, link, dtype, rows)),
  };
}

export function tilesOf(link: Linker, isWide: boolean): TileCode {
  const lanes = vectorBytes(isWide) / 4;
  const width = tileVectors(isWide) * lanes;
  const packedStrip = (depth: number) => (depth + 1) * TILE_ROWS * 4;

  const pack = (
    dtype: DType,
    width: number,
    to: number,
    step: number,
    from: number,
    pitch: number,
    depth: number,
    length: number,
  ) => {
    const routine = link(idOf(0, DTYPES.indexOf(dtype), ceilDiv(width, LANES), 0), () => packRoutine(dtype, width));
    routine(to, step, from, pitch, depth, Math.floor(length / width), ceilDiv(length % width, LANES));
  };

  return {
    lanes: F32,
    tileRows: TILE_ROWS,
    panelBytes: width * 4,
    rowBlock: 16 * TILE_ROWS,
    widens: true,
    followsPointers: true,
    packA: (to, from, pitch, depth, rows) =>
      pack('float32', TILE_ROWS, to, packedStrip(depth), from, pitch, depth, rows),

    packB(to, panelStep, from, { transposed, pitch, dtype = 'float32' }, depth, columns) {
      if (!transposed) return pack(dtype, width, to, panelStep, from, pitch, depth, columns);
      const routine = link(idOf(1, DTYPES.indexOf(dtype), +isWide, 0), () => transposingPackRoutine(dtype, width));
      const [whole, rest] = [Math.floor(columns / width), columns % width];
      const [last, squares] = [from + (columns - 1) * pitch, ceilDiv(depth, LANES)];
      if (whole > 0) routine(to, panelStep, from, pitch, last, whole, width / LANES, squares);
      if (rest > 0)
        routine(to + whole * panelStep, 0, from + whole * width * pitch, pitch, last, 1, ceilDiv(rest, LANES), squares);
    },

    multiply(a, layout, b, panelStep, c, cPitch, rows, columns, depth, adds) {
      const { transposed, pitch, isIndirect } = layout ?? PACKED_A;
      const form = isIndirect ? 'pointers' : transposed ? 'columns' : 'rows';
      const aStrip = layout ? TILE_ROWS * (transposed ? 4 : pitch) : packedStrip(depth);
      // Whole tiles come first, and then what is left of each axis.
      for (let row = 0; row < rows;) {
        const height = Math.min(TILE_ROWS, rows - row);
        const strips = Math.floor((rows - row) / height);
        for (let column = 0; column < columns;) {
          const length = Math.min(width, columns - column);
          const panels = Math.floor((columns - column) / length);
          const vectors = ceilDiv(length, lanes);
          const isMasked = length % lanes > 0;
          const id = idOf(isWide ? 5 : 2, 2 * FORMS.indexOf(form) + +isMasked, height, vectors);
          link(id, () => tileRoutine(isWide, form, isMasked, height, vectors))(
            a + (row / TILE_ROWS) * aStrip,
            pitch,
            aStrip,
            b + (column / width) * panelStep,
            panelStep - depth * width * 4,
            c + row * cPitch + column * 4,
            cPitch,
            strips,
            panels,
            Math.floor(depth / UNROLLED),
            depth % UNROLLED,
            +adds,
            maskOf(isWide, length % lanes),
          );
          column += panels * length;
        }
        row += strips * height;
      }
    },
  };
}

/** Visits `length` lines as groups of `count`, and the rest as groups of one. */
function inGroups(length: number, count: number, visit: (first: number, count: number, groups: number) => void): void {
  const rest = length % count;
  if (length > rest) visit(0, count, (length - rest) / count);
  if (rest > 0) visit(length - rest, 1, rest);
}

function alongRows(machine: Machine, link: Linker, dtype: DType, rows: number): ThinMatmulCode {
  return {
    multiply(c, cPitch, a, aPitch, b, bPitch, depth, columns, sums) {
      const pairs = ceilDiv(columns, 2 * LANES);
      const pitch = pairs * 2 * LANES * 4;
      machine.zero(sums, rows * pitch);
      inGroups(depth, THIN_LINES, (k, count, groups) => {
        const routine = link(idOf(3, DTYPES.indexOf(dtype), count, rows), () => alongRowsRoutine(dtype, count, rows));
        routine(sums, a + k * 4, aPitch, b + k * bPitch, bPitch, pitch, groups, pairs);
      });
      for (let row = 0; row < rows; row++) machine.copy(c + row * cPitch, sums + row * pitch, columns * 4);
    },
  };
}

function dots(link: Linker, dtype: DType, rows: number): ThinMatmulCode {
  return {
    multiply(c, cPitch, a, aPitch, b, bPitch, depth, columns) {
      const [vectors, rest] = [Math.floor(depth / LANES), depth % LANES];
      const lengths = [Math.floor(vectors / UNROLLED), vectors % UNROLLED, +(rest > 0), maskOf(false, rest)];
      inGroups(columns, Math.min(THIN_LINES, Math.floor(DOT_SUMS / rows)), (line, count, groups) => {
        const routine = link(idOf(4, DTYPES.indexOf(dtype), count, rows), () => dotsRoutine(dtype, count, rows));
        routine(c + line * 4, cPitch, a, aPitch, b + line * bPitch, bPitch, groups, ...lengths);
      });
    },
  };
}
