// The sizes of a MatMul or BatchMatMulV2, and where its matrices lie.
import { sizeOf, type OpSpec, type Shape } from '../../../sdk/index.js';

/** `batches` products of [rows, depth] by [depth, columns]. */
export interface MatmulShape {
  readonly batches: number;
  readonly rows: number;
  readonly depth: number;
  readonly columns: number;
  readonly transposeA: boolean;
  readonly transposeB: boolean;
}

/** The result must not be empty. */
export function matmulShapeOf({ attrs, inputs: [a, b], outputs: [{ shape }] }: OpSpec): MatmulShape {
  const [transposeA, transposeB] = [!!(attrs.transpose_a ?? attrs.adj_x), !!(attrs.transpose_b ?? attrs.adj_y)];
  const depth = a.shape[a.shape.length - (transposeA ? 2 : 1)];
  const columns = shape[shape.length - 1];
  // Matrices that share one B are a single taller matrix.
  const isStacked = !transposeA && sizeOf(b.shape) === depth * columns;
  const rows = isStacked ? sizeOf(shape) / columns : shape[shape.length - 2];
  return { batches: sizeOf(shape) / (rows * columns), rows, depth, columns, transposeA, transposeB };
}

/** Which of an operand's matrices goes with a matrix of the result. Given the operand's `strides`, where that one begins. */
export function broadcastBatch(batch: number, result: Shape, operand: Shape, strides?: readonly number[]): number {
  let index = 0;
  for (let back = 3, stride = 1; back <= operand.length; back++) {
    const length = operand[operand.length - back];
    const resultLength = result[result.length - back];
    if (length > 1) index += (batch % resultLength) * (strides?.[operand.length - back] ?? stride);
    batch = Math.floor(batch / resultLength);
    stride *= length;
  }
  return index;
}
