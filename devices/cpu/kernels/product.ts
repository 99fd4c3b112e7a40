// Matrix products in cache-sized blocks, for operands that lie in memory or are gathered as they are needed.
import type { Lanes } from '../codegen/lanes.js';
import {
  renderMatmul,
  renderPack,
  TILE_BYTES,
  TILE_ROWS,
  type MatmulCode,
  type PackCode,
  type PackKind,
} from '../codegen/matmul.js';
import type { KernelCall, KernelStep } from '../kernel.js';
import type { Machine } from '../machine.js';
import { bytesOfAxis, foldSteps, foldWorkspace, type FoldedAxis } from './fold.js';
import { ceilDiv, groupedStep, template, zeroStep } from './steps.js';

/** An operand, stored as lines of adjacent elements: its rows, or its columns if it is `transposed`. */
export interface Matrix {
  readonly transposed: boolean;
  /** Bytes from one line to the next. */
  readonly pitch: number;
  /** The address of a block of `lines` lines by `length` elements, neither above `DEPTH_BLOCK`. Good until the next call. */
  locate(line: number, lines: number, start: number, length: number): number;
}

/** `batches` products of [rows, depth] by [depth, columns]. */
export interface Product {
  readonly lanes: Lanes;
  readonly batches: number;
  readonly rows: number;
  readonly depth: number;
  readonly columns: number;
}

// A block of B (256 KiB in float32) stays in the second-level cache, and four rows of A in the first.
export const DEPTH_BLOCK = 256;
const COLUMN_BLOCK = 256;
const ROW_BLOCK = 64;

// The layout of the scratch space.
const PACKED_B = 0;
const PACKED_A = 576 << 10;
/** From this offset on, the scratch space is the caller's. */
export const PRODUCT_SCRATCH = 768 << 10;

const matmulCode = template<MatmulCode, [Lanes]>(renderMatmul);
const packCode = template<PackCode, [Lanes, PackKind]>(renderPack);

export function storedMatrix(address: number, lineLength: number, { size }: Lanes, transposed: boolean): Matrix {
  const pitch = lineLength * size;
  return { transposed, pitch, locate: (line, _, start) => address + line * pitch + start * size };
}

/** `begin` to `end` of each axis of a product. */
export interface Block {
  readonly rowBegin: number;
  readonly rowEnd: number;
  readonly columnBegin: number;
  readonly columnEnd: number;
  readonly depthBegin: number;
  readonly depthEnd: number;
}

/** Called for each part of a block as soon as its sums are complete. */
type Finish = (row: number, rows: number, column: number, columns: number) => void;

/** Writes a block of A B with its first element at `c`. Each element is summed in an order that only the depths decide. */
export type MultiplyBlock = (a: Matrix, b: Matrix, block: Block, c: number, cPitch: number, finish?: Finish) => void;

export function blockMultiplier(machine: Machine, lanes: Lanes): MultiplyBlock {
  const code = matmulCode(machine, lanes);
  const { size } = lanes;
  const packedA = machine.scratch + PACKED_A;
  const packedB = machine.scratch + PACKED_B;
  const panelRow = TILE_ROWS * size;

  return (a, b, { rowBegin, rowEnd, columnBegin, columnEnd, depthBegin, depthEnd }, c, cPitch, finish) => {
    const packB = packCode(machine, lanes, b.transposed ? 'transposedB' : 'b');
    const packA = a.transposed && packCode(machine, lanes, 'transposedA');
    const depthStep = ceilDiv(depthEnd - depthBegin, ceilDiv(depthEnd - depthBegin, DEPTH_BLOCK));
    for (let column = columnBegin; column < columnEnd; column += COLUMN_BLOCK) {
      const columns = Math.min(COLUMN_BLOCK, columnEnd - column);
      const width = columns * size;
      for (let k = depthBegin; k < depthEnd; k += depthStep) {
        const depth = Math.min(depthStep, depthEnd - k);
        const adding = k > depthBegin ? 1 : 0;
        if (b.transposed) packB.pack(packedB, b.locate(column, columns, k, depth), b.pitch, depth, columns);
        else packB.pack(packedB, b.locate(k, depth, column, columns), b.pitch, depth, width);

        for (let row = rowBegin; row < rowEnd; row += ROW_BLOCK) {
          const rows = Math.min(ROW_BLOCK, rowEnd - row);
          const to = c + (row - rowBegin) * cPitch + (column - columnBegin) * size;
          if (packA) {
            packA.pack(packedA, a.locate(k, depth, row, rows), a.pitch, depth, rows * size);
            code.multiply(packedA, size, panelRow, depth * panelRow, packedB, to, cPitch, rows, width, depth, adding);
          } else {
            const from = a.locate(row, rows, k, depth);
            code.multiply(from, a.pitch, size, TILE_ROWS * a.pitch, packedB, to, cPitch, rows, width, depth, adding);
          }
          if (k + depth === depthEnd) finish?.(row, rows, column, columns);
        }
      }
    }
  };
}

export function productCost({ lanes, batches, rows, depth, columns }: Product): number {
  const tiles = ceilDiv(rows, TILE_ROWS) * ceilDiv(columns * lanes.size, TILE_BYTES);
  return batches * (100 + tiles * (10 + 2 * depth) + (depth * columns) / 4);
}

/** A small result of a long sum has too few tiles to share out, so its depth is cut into slices that are added up. */
function slicesOf({ batches, rows, depth, columns }: Product): FoldedAxis {
  const inner = rows * columns;
  const length = batches > 1 || inner > 1 << 16 ? 1 : Math.min(16, Math.max(1, Math.floor(depth / 1024)));
  return { outer: 1, length, inner };
}

export function productWorkspace(product: Product): number {
  const slices = slicesOf(product);
  return slices.length === 1 ? 0 : bytesOfAxis(slices, product.lanes) + foldWorkspace(slices, product.lanes);
}

/**
 * Each range packs its own part of B and reads its own part of A, which is least work when the ranges are near to
 * square. So a result with few rows is cut into narrower bands of columns.
 */
function bandWidth({ rows }: Product): number {
  return rows >= 512 ? COLUMN_BLOCK : rows >= 128 ? COLUMN_BLOCK / 2 : COLUMN_BLOCK / 4;
}

/** @param first The element of the output at which this result begins. */
function finishWith(tail: KernelStep, first: number, width: number): Finish {
  return (row, rows, column, columns) => {
    const corner = first + row * width + column;
    if (columns === width) return tail.run(corner, corner + rows * width);
    for (let at = corner; at < corner + rows * width; at += width) tail.run(at, at + columns);
  };
}

/** Writes the call's output, and applies its tail. */
export function productSteps(
  machine: Machine,
  product: Product,
  operandsOf: (batch: number) => readonly [Matrix, Matrix],
  { outputs: [{ address: to }], workspace, tail }: KernelCall,
): KernelStep[] {
  const { lanes, batches, rows, depth, columns } = product;
  const pitch = columns * lanes.size;
  const secondPass = tail ? [tail] : [];
  if (depth === 0) return [zeroStep(machine, to, batches * rows * pitch), ...secondPass];

  const multiply = blockMultiplier(machine, lanes);
  const slices = slicesOf(product);
  const sliced = slices.length > 1;
  const band = bandWidth(product);
  const bands = ceilDiv(columns, band);
  const strips = ceilDiv(rows, TILE_ROWS);
  // A unit is one strip of tiles in one band of one result. Whole bands that are neighbours are multiplied as one.
  const step = groupedStep(batches * slices.length, bands * strips, (result, begin, end) => {
    const [a, b] = operandsOf(sliced ? 0 : result);
    const slice = sliced ? result : 0;
    const finish = tail && !sliced ? finishWith(tail, result * rows * columns, columns) : undefined;
    while (begin < end) {
      const strip = begin % strips;
      const wholeBands = strip === 0 ? Math.floor((end - begin) / strips) : 0;
      const count = wholeBands * strips || Math.min(strips - strip, end - begin);
      const columnBegin = Math.floor(begin / strips) * band;
      const block = {
        rowBegin: strip * TILE_ROWS,
        rowEnd: Math.min(rows, (strip + count) * TILE_ROWS),
        columnBegin,
        columnEnd: Math.min(columns, columnBegin + (wholeBands || 1) * band),
        depthBegin: Math.floor((slice * depth) / slices.length),
        depthEnd: Math.floor(((slice + 1) * depth) / slices.length),
      };
      const corner = (result * rows + block.rowBegin) * pitch + columnBegin * lanes.size;
      multiply(a, b, block, (sliced ? workspace : to) + corner, pitch, finish);
      begin += count;
    }
  });
  if (!sliced) return [step];
  const places = { from: workspace, to, workspace: workspace + bytesOfAxis(slices, lanes) };
  return [step, ...foldSteps(machine, 'sum', lanes, slices, places), ...secondPass];
}
