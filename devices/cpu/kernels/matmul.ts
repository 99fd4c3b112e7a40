// MatMul and BatchMatMulV2.
import { isFloat, sizeOf, type OpSpec, type Shape } from '../../../sdk/index.js';
import { LANES } from '../codegen/lanes.js';
import { renderSmallMatmul, SMALL_SIDE, type SmallMatmulCode } from '../codegen/small-matmul.js';
import type { CpuKernel, Located } from '../kernel.js';
import { foldSteps, foldWorkspace, type FoldedAxis } from './fold.js';
import { productCost, productSteps, productWorkspace, storedMatrix, type Product } from './product.js';
import { ceilDiv, ELEMENTS_PER_CALL, groupedStep, template, withTail, type KernelTable } from './steps.js';

/** Fewer small products do not repay assembling code for their shape. */
const MIN_SMALL_BATCHES = 16;

const smallCode = template<SmallMatmulCode, Parameters<typeof renderSmallMatmul>>(renderSmallMatmul);

/** Which of an operand's matrices goes with a matrix of the result. */
export function broadcastBatch(batch: number, result: Shape, operand: Shape): number {
  let index = 0;
  for (let back = 3, stride = 1; back <= operand.length; back++) {
    const length = operand[operand.length - back];
    const resultLength = result[result.length - back];
    if (length > 1) index += (batch % resultLength) * stride;
    batch = Math.floor(batch / resultLength);
    stride *= length;
  }
  return index;
}

/** With a vector on one side, each element of the matrix is used once, so it is folded where it lies, unpacked. */
function matrixVectorKernel({ lanes, rows, depth, columns }: Product, transposeA: boolean, transposeB: boolean) {
  const matrix = rows === 1 ? 1 : 0;
  const results = rows * columns;
  const alongLines = matrix === 1 ? transposeB : !transposeA;
  const axis: FoldedAxis = { outer: alongLines ? results : 1, length: depth, inner: alongLines ? 1 : results };
  return {
    cost: () => (results * (depth + 8)) / 8,
    workspace: () => foldWorkspace(axis, lanes),
    plan({ inputs, outputs, workspace }, machine) {
      const [from, weights] = [inputs[matrix].address, inputs[1 - matrix].address];
      return foldSteps(machine, 'dot', lanes, axis, { from, weights, to: outputs[0].address, workspace });
    },
  } satisfies CpuKernel;
}

/** Each operand has one matrix, or one for each result. */
function smallBatchKernel(product: Product, transposeA: boolean, transposeB: boolean): CpuKernel {
  const { lanes, batches, rows, depth, columns } = product;
  return {
    cost: () => batches * (2 + (rows * depth * ceilDiv(columns, lanes.count)) / 4),
    appliesTail: true,
    plan({ inputs: [a, b], outputs: [c], tail }, machine) {
      const code = smallCode(machine, lanes, rows, depth, columns, transposeA, transposeB);
      const stepOf = ({ shape }: Located, size: number) => (sizeOf(shape) === size ? 0 : size * lanes.size);
      const [aStep, bStep] = [stepOf(a, rows * depth), stepOf(b, depth * columns)];
      const cStep = rows * columns * lanes.size;
      const run = (_: number, begin: number, end: number) =>
        code.multiply(
          c.address + begin * cStep,
          a.address + begin * aStep,
          aStep,
          b.address + begin * bStep,
          bStep,
          end - begin,
        );
      return [withTail(groupedStep(1, batches, run, ceilDiv(ELEMENTS_PER_CALL, rows * columns)), tail)];
    },
  };
}

function matmulKernel({ inputs, outputs }: OpSpec, transposeA: boolean, transposeB: boolean): CpuKernel | undefined {
  const { dtype, shape } = outputs[0];
  if (!(dtype in LANES) || (!isFloat(dtype) && dtype !== 'int32')) return undefined;
  const lanes = LANES[dtype];
  const [aShape, bShape] = [inputs[0].shape, inputs[1].shape];
  const depth = aShape[aShape.length - (transposeA ? 2 : 1)];
  const columns = shape[shape.length - 1];
  let rows = shape[shape.length - 2];
  let batches = sizeOf(shape) / (rows * columns);
  // Matrices that share one B are a single taller matrix.
  if (!transposeA && sizeOf(bShape) === depth * columns) [rows, batches] = [rows * batches, 1];

  const product: Product = { lanes, batches, rows, depth, columns };
  if (batches === 1 && (rows === 1 || columns === 1)) return matrixVectorKernel(product, transposeA, transposeB);
  const isSmall = batches >= MIN_SMALL_BATCHES && depth > 0 && Math.max(rows, depth, columns) <= SMALL_SIDE;
  if (isSmall && [aShape, bShape].every((operand) => [1, batches].includes(sizeOf(operand.slice(0, -2))))) {
    return smallBatchKernel(product, transposeA, transposeB);
  }
  return {
    cost: () => productCost(product),
    workspace: () => productWorkspace(product),
    appliesTail: true,
    plan(call, machine) {
      const [a, b] = call.inputs;
      const operandsOf = (batch: number) => {
        const aAt = a.address + broadcastBatch(batch, shape, aShape) * rows * depth * lanes.size;
        const bAt = b.address + broadcastBatch(batch, shape, bShape) * depth * columns * lanes.size;
        return [
          storedMatrix(aAt, transposeA ? rows : depth, lanes, transposeA),
          storedMatrix(bAt, transposeB ? depth : columns, lanes, transposeB),
        ] as const;
      };
      return productSteps(machine, product, operandsOf, call);
    },
  };
}

export const MATMUL_KERNELS: KernelTable = {
  MatMul: (op) => matmulKernel(op, !!op.attrs.transpose_a, !!op.attrs.transpose_b),
  BatchMatMulV2: (op) => matmulKernel(op, !!op.attrs.adj_x, !!op.attrs.adj_y),
};
