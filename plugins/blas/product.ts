// The steps of a matrix product that the library computes in the device's memory.
import type { KernelCall, Machine, KernelStep } from '../../devices/cpu/index.js';
import { bytesPerElement } from '../../sdk/index.js';
import { AS_STORED, ROW_MAJOR, TRANSPOSED, type Cblas } from './cblas.js';
import { edge, type Cuts, type Product } from './tiles.js';

/** An operand, stored as lines of adjacent elements: its rows, or its columns if it is `transposed`. */
export interface Matrix {
  readonly transposed: boolean;
  /** Elements from one line to the next. */
  readonly stride: number;
  /** The most that `locate` can give at once. */
  readonly maxLines: number;
  readonly maxLength: number;
  /** The address of a block of `lines` lines by `length` elements. Good until the next call. */
  locate(line: number, lines: number, start: number, length: number): number;
}

/** The beginning and the end of a stretch of an axis. */
export type Range = readonly [number, number];

/** A kernel for one call, still without its library. */
export interface NativeKernel {
  readonly product: Product;
  readonly workspace: number;
  plan(call: KernelCall, machine: Machine, cblas: Cblas): KernelStep[];
}

/** Elements of the result that one call adds a slice to. */
const SUM_BLOCK = 4096;

export function storedMatrix({ dtype }: Product, address: number, stride: number, transposed: boolean): Matrix {
  const size = bytesPerElement(dtype);
  const locate: Matrix['locate'] = (line, _, start) => address + (line * stride + start) * size;
  return { transposed, stride, maxLines: Infinity, maxLength: Infinity, locate };
}

export function partOf(length: number, parts: number, index: number): Range {
  return [edge(length, parts, index), edge(length, parts, index + 1)];
}

/** Visits a range in near-equal blocks of at most `longest`. */
export function forEachBlock(
  [begin, end]: Range,
  longest: number,
  visit: (start: number, length: number) => void,
): void {
  const step = Math.min(longest, Math.ceil((end - begin) / Math.max(1, Math.ceil((end - begin) / longest)) / 8) * 8);
  for (let start = begin; start < end; start += step) visit(start, Math.min(step, end - start));
}

/** Writes a part of A B with its first element at `c`.  `finish` gets rows as they are done. */
export type Multiply = (
  a: Matrix,
  b: Matrix,
  rows: Range,
  depths: Range,
  columns: Range,
  c: number,
  cStride: number,
  finish?: (row: number, rows: number) => void,
) => void;

export function multiplier(machine: Machine, cblas: Cblas, { dtype }: Product): Multiply {
  const { gemm } = cblas[dtype];
  const size = bytesPerElement(dtype);
  const at = (address: number) => machine.view(dtype, address, 1);
  const formOf = ({ transposed }: Matrix) => (transposed ? TRANSPOSED : AS_STORED);
  const blockOf = (matrix: Matrix, row: number, rows: number, column: number, columns: number) =>
    at(matrix.transposed ? matrix.locate(column, columns, row, rows) : matrix.locate(row, rows, column, columns));

  const limitsOf = ({ transposed, maxLines, maxLength }: Matrix) =>
    transposed ? [maxLength, maxLines] : [maxLines, maxLength];

  return (a, b, rowRange, depthRange, columnRange, c, cStride, finish) => {
    const [[maxRows, aDepth], [bDepth, maxColumns]] = [limitsOf(a), limitsOf(b)];
    const [aForm, bForm] = [formOf(a), formOf(b)];
    forEachBlock(rowRange, maxRows, (row, rows) => {
      forEachBlock(depthRange, Math.min(aDepth, bDepth), (k, depth) => {
        const left = blockOf(a, row, rows, k, depth);
        const kept = k > depthRange[0] ? 1 : 0;
        forEachBlock(columnRange, maxColumns, (column, columns) => {
          const right = blockOf(b, k, depth, column, columns);
          const to = at(c + ((row - rowRange[0]) * cStride + column - columnRange[0]) * size);
          gemm(ROW_MAJOR, aForm, bForm, rows, columns, depth, 1, left, a.stride, right, b.stride, kept, to, cStride);
        });
      });
      finish?.(row, rows);
    });
  };
}

/** A step whose units are done one at a time, so that the result does not depend on its ranges. */
export function unitStep(units: number, run: (unit: number) => void): KernelStep {
  return {
    units,
    run(begin, end) {
      for (let unit = begin; unit < end; unit++) run(unit);
    },
  };
}

/** Runs a tail over some columns of rows that are `width` long, counted from element `first` of the output. */
function finishWith(tail: KernelStep, first: number, width: number, [begin, end]: Range) {
  return (row: number, rows: number): void => {
    const [top, bottom] = [first + row * width, first + (row + rows) * width];
    if (end - begin === width) tail.run(top, bottom);
    else for (let at = top; at < bottom; at += width) tail.run(at + begin, at + end);
  };
}

/** Writes output 0 and applies any tail. The first slice of the depth goes straight there, and the others are added from the workspace. */
export function productKernel(
  product: Product,
  cuts: Cuts,
  operandsOf: (call: KernelCall, machine: Machine) => (batch: number) => readonly [Matrix, Matrix],
): NativeKernel {
  const { dtype, batches, rows, depth, columns } = product;
  const size = bytesPerElement(dtype);
  const elements = rows * columns;
  return {
    product,
    workspace: (cuts.depth - 1) * elements * size,
    plan(call, machine, cblas) {
      const multiply = multiplier(machine, cblas, product);
      const operands = operandsOf(call, machine);
      const to = call.outputs[0].address;
      const sliceAt = (slice: number) => (slice === 0 ? to : call.workspace + (slice - 1) * elements * size);
      const tiles = cuts.rows * cuts.columns;

      const pieces = unitStep(batches * cuts.depth * tiles, (unit) => {
        const [result, tile] = [Math.floor(unit / tiles), unit % tiles];
        const [batch, slice] = [Math.floor(result / cuts.depth), result % cuts.depth];
        const down = partOf(rows, cuts.rows, Math.floor(tile / cuts.columns));
        const across = partOf(columns, cuts.columns, tile % cuts.columns);
        const corner = sliceAt(slice) + (batch * elements + down[0] * columns + across[0]) * size;
        const finish =
          call.tail && cuts.depth === 1 ? finishWith(call.tail, batch * elements, columns, across) : undefined;
        multiply(...operands(batch), down, partOf(depth, cuts.depth, slice), across, corner, columns, finish);
      });
      if (cuts.depth === 1) return [pieces];

      const sums = unitStep(Math.ceil(elements / SUM_BLOCK), (block) => {
        const length = Math.min(SUM_BLOCK, elements - block * SUM_BLOCK);
        const blockOf = (slice: number) => machine.view(dtype, sliceAt(slice) + block * SUM_BLOCK * size, length);
        for (let slice = 1; slice < cuts.depth; slice++) cblas[dtype].axpy(length, 1, blockOf(slice), 1, blockOf(0), 1);
        call.tail?.run(block * SUM_BLOCK, block * SUM_BLOCK + length);
      });
      return [pieces, sums];
    },
  };
}
