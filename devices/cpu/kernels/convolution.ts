// Conv2D and its gradients, as products with a matrix of patches that exists only a block at a time.
import { resolveWindow, sizeOf, type OpSpec, type Shape, type WindowGeometry } from '../../../sdk/index.js';
import { LANES, type Lanes } from '../codegen/lanes.js';
import { PATCH_GEOMETRY, renderPatches, type PatchCode } from '../codegen/patches.js';
import type { CpuKernel, Step } from '../kernel.js';
import type { Machine } from '../machine.js';
import {
  blockMultiplier,
  DEPTH_BLOCK,
  PRODUCT_SCRATCH,
  productCost,
  productSteps,
  productWorkspace,
  storedMatrix,
  type Matrix,
  type Product,
} from './product.js';
import { ceilDiv, template, type KernelTable } from './steps.js';

/** Pixels whose patch gradients are made at once: enough to repay packing the filter, and few enough to stay in cache. */
const SCATTER_PIXELS = 192;

const patchCode = template<PatchCode, [Lanes]>(renderPatches);

interface Convolution {
  readonly lanes: Lanes;
  readonly window: WindowGeometry;
  /** The patch matrix is [pixels, patch], and the filter [patch, filters]. */
  readonly pixels: number;
  readonly patch: number;
  readonly filters: number;
  /** Whether the images are their own patch matrix. */
  readonly pointwise: boolean;
}

/** The extra cache line leaves room for the gather's overrun, and keeps rows out of each other's cache sets. */
function blockPitch({ lanes, patch }: Convolution): number {
  return Math.min(patch, DEPTH_BLOCK) * lanes.size + 64;
}

function patchGeometry({ lanes, window: { rows, columns, channels } }: Convolution, images: number): number[] {
  const pixelBytes = channels * lanes.size;
  const adjacent = columns.dilation === 1;
  const geometry: Record<(typeof PATCH_GEOMETRY)[number], number> = {
    images,
    height: rows.input,
    lineBytes: columns.input * pixelBytes,
    outHeight: rows.output,
    outWidth: columns.output,
    strideY: rows.stride,
    strideX: columns.stride * pixelBytes,
    dilationY: rows.dilation,
    dilationX: columns.dilation * pixelBytes,
    padY: rows.before,
    padX: columns.before * pixelBytes,
    runBytes: (adjacent ? columns.size : 1) * pixelBytes,
    runsPerLine: adjacent ? 1 : columns.size,
  };
  return PATCH_GEOMETRY.map((name) => geometry[name]);
}

function patchMatrix(machine: Machine, convolution: Convolution, images: number, transposed: boolean): Matrix {
  const { lanes, window, patch, pointwise } = convolution;
  if (pointwise) return storedMatrix(images, patch, lanes, transposed);
  const { gather } = patchCode(machine, lanes);
  const geometry = patchGeometry(convolution, images);
  const [block, pitch] = [machine.scratch + PRODUCT_SCRATCH, blockPitch(convolution)];
  const lines = window.batch * window.rows.input;
  return {
    transposed,
    pitch,
    locate(pixel, pixels, start, length) {
      gather(block, pitch, pixel, pixels, start * lanes.size, length * lanes.size, 0, lines, ...geometry);
      return block;
    },
  };
}

/** The output pixels whose patches may touch lines `begin` to `end` of the images. */
function pixelsTouching({ rows, columns }: WindowGeometry, begin: number, end: number): [number, number] {
  const firstPixel = (line: number, outputLineOf: (y: number) => number) => {
    const outputLine = Math.min(Math.max(outputLineOf((line % rows.input) + rows.before), 0), rows.output);
    return (Math.floor(line / rows.input) * rows.output + outputLine) * columns.output;
  };
  return [
    firstPixel(begin, (y) => ceilDiv(y - (rows.size - 1) * rows.dilation, rows.stride)),
    firstPixel(end - 1, (y) => Math.floor(y / rows.stride) + 1),
  ];
}

/**
 * Multiplies the output's gradient by the transposed filter, and adds the resulting patches into the images. Units
 * are lines of the images, and blocks begin at fixed pixels, so that no range changes the order of a sum.
 */
function scatterStep(machine: Machine, convolution: Convolution, dy: Matrix, filter: Matrix, images: number): Step {
  const { lanes, window, patch, filters } = convolution;
  const multiply = blockMultiplier(machine, lanes);
  const { scatter } = patchCode(machine, lanes);
  const geometry = patchGeometry(convolution, images);
  const [block, pitch] = [machine.scratch + PRODUCT_SCRATCH, blockPitch(convolution)];
  const lineBytes = window.columns.input * window.channels * lanes.size;
  return {
    units: window.batch * window.rows.input,
    run(begin, end) {
      machine.zero(images + begin * lineBytes, (end - begin) * lineBytes);
      const [first, last] = pixelsTouching(window, begin, end);
      for (let columnBegin = 0; columnBegin < patch; columnBegin += DEPTH_BLOCK) {
        const columnEnd = Math.min(patch, columnBegin + DEPTH_BLOCK);
        const [start, bytes] = [columnBegin * lanes.size, (columnEnd - columnBegin) * lanes.size];
        for (let row = first - (first % SCATTER_PIXELS); row < last; row += SCATTER_PIXELS) {
          const [rowBegin, rowEnd] = [Math.max(first, row), Math.min(last, row + SCATTER_PIXELS)];
          const bounds = { rowBegin, rowEnd, columnBegin, columnEnd, depthBegin: 0, depthEnd: filters };
          multiply(dy, filter, bounds, block, pitch);
          scatter(block, pitch, rowBegin, rowEnd - rowBegin, start, bytes, begin, end, ...geometry);
        }
      }
    },
  };
}

/** Undefined if an operand is empty, which leaves the zeros to the reference kernel. */
function convolutionOf({ attrs, outputs: [{ dtype }] }: OpSpec, images: Shape, filter: Shape): Convolution | undefined {
  const window = resolveWindow(images, filter, attrs);
  const { batch, rows, columns } = window;
  const pixels = batch * rows.output * columns.output;
  if (pixels * sizeOf(images) * sizeOf(filter) === 0) return undefined;
  const pointwise = [rows, columns].every((axis) => axis.size === 1 && axis.stride === 1 && axis.output === axis.input);
  return { lanes: LANES[dtype], window, pixels, patch: sizeOf(filter) / filter[3], filters: filter[3], pointwise };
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
    plan({ inputs, outputs, workspace }, machine) {
      const a = patchMatrix(machine, convolution, inputs[0].address, transposed);
      const b = storedMatrix(inputs[other].address, filters, lanes, false);
      return productSteps(machine, product, () => [a, b], outputs[0].address, workspace);
    },
  };
}

function inputGradientKernel(convolution: Convolution): CpuKernel {
  const { lanes, pixels, patch, filters, pointwise } = convolution;
  const product = productOf(convolution, pixels, filters, patch);
  return {
    cost: () => productCost(product),
    workspace: () => (pointwise ? productWorkspace(product) : 0),
    plan({ inputs, outputs: [{ address }], workspace }, machine) {
      const dy = storedMatrix(inputs[2].address, filters, lanes, false);
      const filter = storedMatrix(inputs[1].address, filters, lanes, true);
      if (pointwise) return productSteps(machine, product, () => [dy, filter], address, workspace);
      return [scatterStep(machine, convolution, dy, filter, address)];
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
