// MatMul and BatchMatMulV2.
import { bytesPerElement, sizeOf, type OpSpec } from '../../../sdk/index.js';
import { LANES } from '../codegen/lanes.js';
import { renderSmallMatmul, SMALL_SIDE, type SmallMatmulCode } from '../codegen/small-matmul.js';
import type { CpuKernel, Located } from '../kernel.js';
import { blockConverter } from './convert.js';
import { foldSteps, foldWorkspace, type FoldedAxis } from './fold.js';
import { broadcastBatch, matmulShapeOf } from './matmul-shape.js';
import {
  DEPTH_BLOCK,
  packingOf,
  PRODUCT_SCRATCH,
  productCost,
  productSteps,
  productWorkspace,
  storedMatrix,
  tileCodeOf,
  type Matrix,
  type Product,
} from './product.js';
import { ceilDiv, ELEMENTS_PER_CALL, groupedStep, template, withTail, type KernelTable } from './steps.js';
import { fewRowsKernel, thinProductKernel } from './thin-matmul.js';

/** Fewer small products do not repay assembling code for their shape. */
const MIN_SMALL_BATCHES = 16;
/** Of a block of a narrow operand in the scratch space. The extra cache line keeps lines out of each other's cache sets. */
const WIDENED_PITCH = DEPTH_BLOCK * 4 + 64;

const smallCode = template<SmallMatmulCode, Parameters<typeof renderSmallMatmul>>(renderSmallMatmul);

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

/** In machine code, a few rows are faster if a float32 matrix is read where it lies, as a narrow one always is. */
function thinInMachineCode(op: OpSpec, portable: CpuKernel): CpuKernel {
  const thin = fewRowsKernel(op);
  if (!thin?.suitsMachineCode) return portable;
  return {
    cost: () => thin.cost(op),
    workspace: () => Math.max(thin.workspace!(op), portable.workspace!(op)),
    appliesTail: true,
    plan(call, machine) {
      if (machine.loadMachineCode?.()) return thin.plan(call, machine);
      const steps = portable.plan(call, machine);
      return call.tail && !portable.appliesTail ? [...steps, call.tail] : steps;
    },
  };
}

/** Its operands may be narrower than a float32 result, if casts were fused into it. */
function matmulKernel(op: OpSpec): CpuKernel | undefined {
  const { dtype } = op.outputs[0];
  const thin = thinProductKernel(op);
  if (thin || (dtype !== 'float32' && dtype !== 'float64' && dtype !== 'int32')) return thin;
  const lanes = LANES[dtype];
  const [aShape, bShape] = [op.inputs[0].shape, op.inputs[1].shape];
  const { batches, rows, depth, columns, transposeA, transposeB } = matmulShapeOf(op);
  const product: Product = { lanes, batches, rows, depth, columns };
  const converts = op.inputs.some((input) => input.dtype !== dtype);
  if (!converts && batches === 1 && (rows === 1 || columns === 1))
    return thinInMachineCode(op, matrixVectorKernel(product, transposeA, transposeB));
  const isSmall =
    !converts && batches >= MIN_SMALL_BATCHES && depth > 0 && Math.max(rows, depth, columns) <= SMALL_SIDE;
  if (isSmall && [aShape, bShape].every((operand) => [1, batches].includes(sizeOf(operand.slice(0, -2))))) {
    return smallBatchKernel(product, transposeA, transposeB);
  }
  return thinInMachineCode(op, tiledProductKernel(op));
}

/** The general kernel of a product whose result is float32, float64 or int32. */
function tiledProductKernel(op: OpSpec): CpuKernel {
  const { dtype, shape } = op.outputs[0];
  const { transposeA, transposeB, ...sizes } = matmulShapeOf(op);
  // Matrices that are taken as one taller matrix must follow one another in memory.
  const isStacked = sizes.rows !== shape.at(-2);
  const product: Product = { lanes: LANES[dtype as 'float32'], ...sizes };
  const [, b] = op.inputs;
  const isWhole = b.dtype === dtype && sizeOf(b.shape) === sizes.depth * sizes.columns;
  return {
    packing: isWhole ? packingOf(product, transposeB) : undefined,
    cost: () => productCost(product),
    workspace: () => productWorkspace(product),
    appliesTail: true,
    takesStrides: (operand, strides) =>
      (operand === 1 || (operand === 0 && !isStacked)) && strides.at(-1) === bytesPerElement(op.inputs[operand].dtype),
    plan(call, machine) {
      const { widens } = tileCodeOf(machine, product);
      const matrixOf = (operand: number, batch: number, transposed: boolean): Matrix => {
        const input = call.inputs[operand];
        const size = bytesPerElement(input.dtype);
        const stride = input.strides ? input.strides.at(-2)! / size : input.shape.at(-1)!;
        const place = broadcastBatch(batch, shape, input.shape, input.strides);
        const address = input.address + (input.strides ? place : place * input.shape.at(-2)! * stride * size);
        if (input.dtype === dtype) return storedMatrix(address, stride, { size }, transposed);
        if (widens && operand === 1)
          return { ...storedMatrix(address, stride, { size }, transposed), dtype: input.dtype };
        const block = machine.scratch + PRODUCT_SCRATCH + operand * DEPTH_BLOCK * WIDENED_PITCH;
        const locate = blockConverter(machine, { dtype: input.dtype, address }, stride, block, WIDENED_PITCH);
        return { transposed, pitch: WIDENED_PITCH, isGathered: true, locate };
      };
      const operandsOf = (batch: number) => [matrixOf(0, batch, transposeA), matrixOf(1, batch, transposeB)] as const;
      return productSteps(machine, product, operandsOf, call);
    },
  };
}

export const MATMUL_KERNELS: KernelTable = { MatMul: matmulKernel, BatchMatMulV2: matmulKernel };
