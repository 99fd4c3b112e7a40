// MatMul and BatchMatMulV2.
import { blockConverter, broadcastBatch, matmulShapeOf } from '../../devices/cpu/index.js';
import { bytesPerElement, sizeOf, type OpSpec } from '../../sdk/index.js';
import { productKernel, storedMatrix, type Matrix, type NativeKernel } from './product.js';
import { cutsOf, type Product } from './tiles.js';

/** A narrow operand is widened in blocks of at most this many lines and elements. Two blocks fill the scratch space. */
const WIDENED_SIDE = 704;
const WIDENED_STRIDE = WIDENED_SIDE + 16;

/** Undefined if an operand is empty. */
export function matmulKernel(op: OpSpec, threads: number): NativeKernel | undefined {
  if (op.inputs.some(({ shape }) => sizeOf(shape) === 0)) return undefined;
  const { batches, rows, depth, columns, transposeA, transposeB } = matmulShapeOf(op);
  const { dtype, shape } = op.outputs[0];
  const product = { dtype: dtype as Product['dtype'], batches, rows, depth, columns };

  return productKernel(product, cutsOf(product, threads, 1), ({ inputs }, machine) => {
    const matrixOf = (operand: number, batch: number, lineLength: number, transposed: boolean): Matrix => {
      const input = inputs[operand];
      const bytes = (operand === 0 ? rows : columns) * depth * bytesPerElement(input.dtype);
      const address = input.address + broadcastBatch(batch, shape, input.shape) * bytes;
      if (input.dtype === dtype) return storedMatrix(product, address, lineLength, transposed);
      const pitch = WIDENED_STRIDE * 4;
      const block = machine.scratch + operand * WIDENED_SIDE * pitch;
      const locate = blockConverter(machine, { ...input, address }, lineLength, block, pitch);
      return { transposed, stride: WIDENED_STRIDE, maxLines: WIDENED_SIDE, maxLength: WIDENED_SIDE, locate };
    };
    return (batch) => [
      matrixOf(0, batch, transposeA ? rows : depth, transposeA),
      matrixOf(1, batch, transposeB ? depth : columns, transposeB),
    ];
  });
}
