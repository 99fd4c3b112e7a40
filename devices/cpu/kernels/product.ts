// Matrix products in cache-sized blocks, for operands that lie in memory or are gathered as they are needed.
import { F32, type Lanes } from '../codegen/lanes.js';
import { TILE_BYTES, TILE_ROWS } from '../codegen/matmul.js';
import { MAX_INLINE_NS, type KernelCall, type KernelStep, type Packing } from '../kernel.js';
import type { Machine } from '../machine.js';
import { bytesOfAxis, foldSteps, foldWorkspace, type FoldedAxis } from './fold.js';
import type { PatchMover } from './patches.js';
import { aligned, CACHE_LINE_BYTES, ceilDiv, groupedStep, zeroStep } from './steps.js';
import { tileCodeFor, type Layout, type TileCode } from './tiles.js';

export interface Matrix extends Layout {
  /** `locate` writes each block to the scratch space. */
  readonly isGathered?: boolean;
  /** For an A whose rows are made of runs that lie in memory, and so need not be gathered. */
  readonly runs?: Pick<PatchMover, 'runLength' | 'point'>;
  /** For a B that `packWhole` has packed. */
  readonly packed?: { readonly address: number; readonly depth: number };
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

// A block of B (256 KiB in float32) stays in the second-level cache, and a tile's rows of A in the first.
export const DEPTH_BLOCK = 256;
const COLUMN_BLOCK = 256;
/** A whole number of panels, whatever code packs them. */
const COLUMN_GRAIN = 64;
const FIRST_LEVEL_BYTES = 32 << 10;
const MAX_PANELS_IN_PLACE = 8;
/** Each step of the depth reads and writes C, which a shorter run does not repay. */
const MIN_RUN = 48;
/** Multiply-adds that repay the calls into machine code. */
const MIN_MACHINE_CODE_PRODUCT = 2048;
/** With more rows, packing B each time adds too little to repay the memory of a copy. */
const MAX_ROWS_FOR_PACKED_COPY = 1024;

// The layout of the scratch space.
const PACKED_B = 0;
const PACKED_A = 576 << 10;
/** From this offset on, the scratch space is the caller's. */
export const PRODUCT_SCRATCH = 768 << 10;

export function storedMatrix(
  address: number,
  lineLength: number,
  { size }: Pick<Lanes, 'size'>,
  transposed: boolean,
): Matrix {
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
  /** The product is added to what is there. */
  readonly adds?: boolean;
}

/** Called for each part of a block as soon as its sums are complete. */
type Finish = (row: number, rows: number, column: number, columns: number) => void;

/** Writes a block of A B with its first element at `c`. Each element is summed in an order that only the depths decide. */
export type MultiplyBlock = (a: Matrix, b: Matrix, block: Block, c: number, cPitch: number, finish?: Finish) => void;

/** Packing may write a few rows more. The extra cache line keeps panels out of each other's cache sets. */
function panelStepOf({ panelBytes }: Pick<TileCode, 'panelBytes'>, depth: number): number {
  return (depth + 8) * panelBytes + CACHE_LINE_BYTES;
}

/** Packs depths `first` to `last` of some columns, `step` at a time. */
function packPanels(
  code: TileCode,
  b: Matrix,
  to: number,
  panelStep: number,
  first: number,
  last: number,
  step: number,
  column: number,
  columns: number,
): void {
  for (let k = first; k < last; k += step) {
    const depth = Math.min(step, last - k);
    const from = b.transposed ? b.locate(column, columns, k, depth) : b.locate(k, depth, column, columns);
    code.packB(to + (k - first) * code.panelBytes, panelStep, from, b, depth, columns);
  }
}

/** Enough for `packWhole`, whatever code it uses. */
export function packedBytes({ depth, columns }: Packing): number {
  const panels = (ceilDiv(columns, COLUMN_GRAIN) * COLUMN_GRAIN * F32.size) / TILE_BYTES;
  return panels * panelStepOf({ panelBytes: TILE_BYTES }, depth) + CACHE_LINE_BYTES;
}

export function packWhole(machine: Machine, from: number, to: number, { depth, columns, transposed }: Packing): void {
  const code = tileCodeFor(machine, F32, Infinity);
  const b = storedMatrix(from, transposed ? depth : columns, F32, transposed);
  const panelStep = panelStepOf(code, depth);
  for (let column = 0; column < columns; column += COLUMN_BLOCK) {
    const panels = aligned(to) + ((column * F32.size) / code.panelBytes) * panelStep;
    packPanels(code, b, panels, panelStep, 0, depth, DEPTH_BLOCK, column, Math.min(COLUMN_BLOCK, columns - column));
  }
}

/** For a product whose B is the whole of its second input. */
export function packingOf(product: Product, transposed: boolean): Packing | undefined {
  const { lanes, batches, rows, depth, columns } = product;
  const isWorthIt = lanes === F32 && batches * rows <= MAX_ROWS_FOR_PACKED_COPY && costForCode(product) > MAX_INLINE_NS;
  return isWorthIt ? { depth, columns, transposed } : undefined;
}

/** Packing a transposed A does not pay if few tiles read it, and its lines are in the cache without crowding a few sets. */
function isReadInPlace({ lanes, panelBytes }: TileCode, a: Matrix, depth: number, columns: number): boolean {
  const isCached = a.isGathered || depth * a.pitch <= FIRST_LEVEL_BYTES;
  return isCached && columns * lanes.size <= MAX_PANELS_IN_PLACE * panelBytes;
}

/** Cuts a length into near-equal steps of the depth. */
const stepFor = (length: number): number => ceilDiv(length, ceilDiv(length, DEPTH_BLOCK));

/** Whether runs can be cut into long steps, of which none spans two runs. */
function suitsSteps(runLength: number, depthBegin: number): boolean {
  return runLength >= MIN_RUN && runLength % stepFor(runLength) === 0 && depthBegin % stepFor(runLength) === 0;
}

export function blockMultiplier(machine: Machine, code: TileCode): MultiplyBlock {
  const { lanes, panelBytes, rowBlock } = code;
  const { size } = lanes;
  const packedA = machine.scratch + PACKED_A;

  /** The address and the layout of a block of A. */
  const blockOf = (a: Matrix, row: number, rows: number, k: number, depth: number, columns: number) => {
    const from = a.transposed ? a.locate(k, depth, row, rows) : a.locate(row, rows, k, depth);
    if (!a.transposed || isReadInPlace(code, a, depth, columns)) return [from, a] as const;
    code.packA(packedA, from, a.pitch, depth, rows);
    return [packedA, undefined] as const;
  };

  /** The address of the panels for some depths and columns, and the step from one panel to the next. */
  const panelsOf = (b: Matrix, first: number, last: number, step: number, column: number, columns: number) => {
    const panelStep = panelStepOf(code, b.packed?.depth ?? last - first);
    if (b.packed)
      return [b.packed.address + ((column * size) / panelBytes) * panelStep + first * panelBytes, panelStep];
    const panels = machine.scratch + PACKED_B;
    packPanels(code, b, panels, panelStep, first, last, step, column, columns);
    return [panels, panelStep];
  };

  return (
    a,
    b,
    { rowBegin, rowEnd, columnBegin, columnEnd, depthBegin, depthEnd, adds = false },
    c,
    cPitch,
    finish,
  ) => {
    const runs = code.followsPointers && a.runs && suitsSteps(a.runs.runLength, depthBegin) ? a.runs : undefined;
    const pointers = runs && { transposed: false, pitch: a.pitch, isIndirect: true };
    const depthStep = stepFor(runs?.runLength ?? depthEnd - depthBegin);
    for (let column = columnBegin; column < columnEnd; column += COLUMN_BLOCK) {
      const columns = Math.min(COLUMN_BLOCK, columnEnd - column);
      // Few columns leave room for several steps of the depth, which saves passes over C.
      const room = (DEPTH_BLOCK * COLUMN_BLOCK) / (ceilDiv(columns, COLUMN_GRAIN) * COLUMN_GRAIN);
      const reach = depthStep * Math.floor(room / depthStep);
      for (let first = depthBegin; first < depthEnd; first += reach) {
        const last = Math.min(depthEnd, first + reach);
        const [panels, panelStep] = panelsOf(b, first, last, depthStep, column, columns);

        for (let row = rowBegin; row < rowEnd; row += rowBlock) {
          const rows = Math.min(rowBlock, rowEnd - row);
          const to = c + (row - rowBegin) * cPitch + (column - columnBegin) * size;
          for (let k = first; k < last; k += depthStep) {
            const depth = Math.min(depthStep, last - k);
            const [left, layout] = runs
              ? [runs.point(row, rows, k, depth), pointers]
              : blockOf(a, row, rows, k, depth, columns);
            const right = panels + (k - first) * panelBytes;
            code.multiply(left, layout, right, panelStep, to, cPitch, rows, columns, depth, adds || k > depthBegin);
          }
          if (last === depthEnd) finish?.(row, rows, column, columns);
        }
      }
    }
  };
}

/** C = A B or C += A B, as in a BLAS. Strides count the elements from one stored line to the next. No size may be 0. */
export type StridedProduct = (
  rows: number,
  depth: number,
  columns: number,
  a: number,
  aStride: number,
  transposeA: boolean,
  b: number,
  bStride: number,
  transposeB: boolean,
  c: number,
  cStride: number,
  adds: boolean,
) => void;

/**
 * Products of float32 on the calling thread, for a step of another kernel. They use the scratch space below `PRODUCT_SCRATCH`.
 * @param cost That of the whole op, which decides between WebAssembly and machine code.
 */
export function stridedMultiplier(machine: Machine, cost: number): StridedProduct {
  const multiply = blockMultiplier(machine, tileCodeFor(machine, F32, cost));
  return (rows, depth, columns, a, aStride, transposeA, b, bStride, transposeB, c, cStride, adds) =>
    multiply(
      storedMatrix(a, aStride, F32, transposeA),
      storedMatrix(b, bStride, F32, transposeB),
      { rowBegin: 0, rowEnd: rows, columnBegin: 0, columnEnd: columns, depthBegin: 0, depthEnd: depth, adds },
      c,
      cStride * F32.size,
    );
}

/** The cost by which a product's inner loops are chosen. */
function costForCode(product: Product): number {
  return product.rows * product.depth * product.columns < MIN_MACHINE_CODE_PRODUCT ? 0 : productCost(product);
}

export function tileCodeOf(machine: Machine, product: Product): TileCode {
  return tileCodeFor(machine, product.lanes, costForCode(product));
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
  { inputs: [, { packed }], outputs: [{ address: to }], workspace, tail }: KernelCall,
): KernelStep[] {
  const { lanes, batches, rows, depth, columns } = product;
  const pitch = columns * lanes.size;
  const secondPass = tail ? [tail] : [];
  if (depth === 0) return [zeroStep(machine, to, batches * rows * pitch), ...secondPass];

  const code = tileCodeOf(machine, product);
  const multiply = blockMultiplier(machine, code);
  const slices = slicesOf(product);
  const sliced = slices.length > 1;
  const band = bandWidth(product);
  const bands = ceilDiv(columns, band);
  const strips = ceilDiv(rows, code.tileRows);
  // A unit is one strip of tiles in one band of one result. Whole bands that are neighbours are multiplied as one.
  const step = groupedStep(batches * slices.length, bands * strips, (result, begin, end) => {
    const [a, stored] = operandsOf(sliced ? 0 : result);
    const b = packed ? { ...stored, packed: { address: aligned(packed), depth } } : stored;
    const slice = sliced ? result : 0;
    const finish = tail && !sliced ? finishWith(tail, result * rows * columns, columns) : undefined;
    while (begin < end) {
      const strip = begin % strips;
      const wholeBands = strip === 0 ? Math.floor((end - begin) / strips) : 0;
      const count = wholeBands * strips || Math.min(strips - strip, end - begin);
      const columnBegin = Math.floor(begin / strips) * band;
      const block = {
        rowBegin: strip * code.tileRows,
        rowEnd: Math.min(rows, (strip + count) * code.tileRows),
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
  // Each range packs its band of B anew, at about a nanosecond for an element.
  const rangeCost = packed || batches > 1 ? 0 : (depth / slices.length) * Math.min(band, columns);
  if (!sliced) return [{ ...step, rangeCost }];
  const places = { from: workspace, to, workspace: workspace + bytesOfAxis(slices, lanes) };
  return [{ ...step, rangeCost }, ...foldSteps(machine, 'sum', lanes, slices, places), ...secondPass];
}
