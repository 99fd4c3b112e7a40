// MatMul and BatchMatMulV2.
import { broadcastBatch } from '../../devices/cpu/index.js';
import { bytesPerElement, sizeOf, type OpSpec } from '../../sdk/index.js';
import { productKernel, storedMatrix, type NativeKernel } from './product.js';
import { cutsOf, type Product } from './tiles.js';

/** Undefined if an operand is empty. */
export function matmulKernel({ attrs, inputs, outputs }: OpSpec, threads: number): NativeKernel | undefined {
  const [aShape, bShape, shape] = [inputs[0].shape, inputs[1].shape, outputs[0].shape];
  if (sizeOf(aShape) * sizeOf(bShape) === 0) return undefined;
  const [transposeA, transposeB] = [!!(attrs.transpose_a ?? attrs.adj_x), !!(attrs.transpose_b ?? attrs.adj_y)];
  const dtype = outputs[0].dtype as Product['dtype'];
  const depth = aShape[aShape.length - (transposeA ? 2 : 1)];
  const columns = shape[shape.length - 1];
  // Matrices that share one B are a single taller matrix.
  const stacked = !transposeA && sizeOf(bShape) === depth * columns;
  const rows = stacked ? sizeOf(shape) / columns : shape[shape.length - 2];
  const product = { dtype, batches: sizeOf(shape) / (rows * columns), rows, depth, columns };

  return productKernel(product, cutsOf(product, threads, 1), ({ inputs: [a, b] }) => (batch) => {
    const lineBytes = depth * bytesPerElement(dtype);
    const aAt = a.address + broadcastBatch(batch, shape, aShape) * rows * lineBytes;
    const bAt = b.address + broadcastBatch(batch, shape, bShape) * columns * lineBytes;
    return [
      storedMatrix(product, aAt, transposeA ? rows : depth, transposeA),
      storedMatrix(product, bAt, transposeB ? depth : columns, transposeB),
    ];
  });
}
