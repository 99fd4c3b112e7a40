// Conv2D and its gradients, as products with a matrix of patches that exists only a block at a time.
import type { CpuKernel, KernelStep } from '../kernel.js';
import type { Machine } from '../machine.js';
import { convolutionOf, patchMover, pixelsTouching, type Convolution } from './patches.js';
import {
  blockMultiplier,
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
import { CACHE_LINE_BYTES, withTail, type KernelTable } from './steps.js';

/** Pixels whose patch gradients are made at once: enough to repay packing the filter, and few enough to stay in cache. */
const SCATTER_PIXELS = 192;

/** The extra cache line leaves room for the gather's overrun, and keeps rows out of each other's cache sets. */
function blockPitch({ lanes, patch }: Convolution): number {
  return Math.min(patch, DEPTH_BLOCK) * lanes.size + 64;
}

function patchMatrix(machine: Machine, convolution: Convolution, images: number, transposed: boolean): Matrix {
  const { lanes, patch, pointwise } = convolution;
  if (pointwise) return storedMatrix(images, patch, lanes, transposed);
  // A row's pointer lies before it.
  const [block, pitch] = [machine.scratch + PRODUCT_SCRATCH + CACHE_LINE_BYTES, blockPitch(convolution)];
  const patches = patchMover(machine, convolution, images, block, pitch);
  return {
    transposed,
    runs: transposed ? undefined : patches,
    pitch,
    isGathered: true,
    locate(pixel, pixels, start, length) {
      patches.gather(pixel, pixels, start, length);
      return block;
    },
  };
}

/**
 * Multiplies the output's gradient by the transposed filter, and adds the resulting patches into the images. Units
 * are lines of the images, and blocks begin at fixed pixels, so that no range changes the order of a sum.
 */
function scatterStep(
  machine: Machine,
  convolution: Convolution,
  product: Product,
  dy: Matrix,
  filter: Matrix,
  images: number,
): KernelStep {
  const { lanes, window, patch, filters } = convolution;
  const multiply = blockMultiplier(machine, tileCodeOf(machine, product));
  const [block, pitch] = [machine.scratch + PRODUCT_SCRATCH, blockPitch(convolution)];
  const patches = patchMover(machine, convolution, images, block, pitch);
  const lineBytes = window.columns.input * window.channels * lanes.size;
  return {
    units: window.batch * window.rows.input,
    run(begin, end) {
      machine.zero(images + begin * lineBytes, (end - begin) * lineBytes);
      const [first, last] = pixelsTouching(window, begin, end);
      for (let columnBegin = 0; columnBegin < patch; columnBegin += DEPTH_BLOCK) {
        const columnEnd = Math.min(patch, columnBegin + DEPTH_BLOCK);
        for (let row = first - (first % SCATTER_PIXELS); row < last; row += SCATTER_PIXELS) {
          const [rowBegin, rowEnd] = [Math.max(first, row), Math.min(last, row + SCATTER_PIXELS)];
          const bounds = { rowBegin, rowEnd, columnBegin, columnEnd, depthBegin: 0, depthEnd: filters };
          multiply(dy, filter, bounds, block, pitch);
          patches.scatter(rowBegin, rowEnd - rowBegin, columnBegin, columnEnd - columnBegin, begin, end);
        }
      }
    },
  };
}

function productOf({ lanes }: Convolution, rows: number, depth: number, columns: number): Product {
  return { lanes, batches: 1, rows, depth, columns };
}

/** The patches of input 0, or their transpose, times input `other`. */
function patchProductKernel(convolution: Convolution, other: number, transposed: boolean): CpuKernel {
  const { lanes, pixels, patch, filters } = convolution;
  const product = productOf(convolution, transposed ? patch : pixels, transposed ? pixels : patch, filters);
  return {
    cost: () => productCost(product),
    workspace: () => productWorkspace(product),
    appliesTail: true,
    packing: transposed ? undefined : packingOf(product, false),
    plan(call, machine) {
      const { inputs } = call;
      const a = patchMatrix(machine, convolution, inputs[0].address, transposed);
      const b = storedMatrix(inputs[other].address, filters, lanes, false);
      return productSteps(machine, product, () => [a, b], call);
    },
  };
}

function inputGradientKernel(convolution: Convolution): CpuKernel {
  const { lanes, pixels, patch, filters, pointwise } = convolution;
  const product = productOf(convolution, pixels, filters, patch);
  return {
    cost: () => productCost(product),
    workspace: () => (pointwise ? productWorkspace(product) : 0),
    appliesTail: true,
    plan(call, machine) {
      const { inputs, outputs, tail } = call;
      const dy = storedMatrix(inputs[2].address, filters, lanes, false);
      const filter = storedMatrix(inputs[1].address, filters, lanes, true);
      if (pointwise) return productSteps(machine, product, () => [dy, filter], call);
      // Patches that straddle the edge of a piece are made twice, so a piece is as many lines as an image has.
      const step = scatterStep(machine, convolution, product, dy, filter, outputs[0].address);
      return [withTail(step, tail, convolution.window.rows.input)];
    },
  };
}

export const CONVOLUTION_KERNELS: KernelTable = {
  Conv2D(op) {
    const convolution = convolutionOf(op, op.inputs[0].shape, op.inputs[1].shape);
    return convolution && patchProductKernel(convolution, 1, false);
  },
  Conv2DBackpropFilter(op) {
    const convolution = convolutionOf(op, op.inputs[0].shape, op.outputs[0].shape);
    return convolution && patchProductKernel(convolution, 2, true);
  },
  Conv2DBackpropInput(op) {
    const convolution = convolutionOf(op, op.outputs[0].shape, op.inputs[1].shape);
    return convolution && inputGradientKernel(convolution);
  },
};
