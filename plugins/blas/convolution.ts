// Conv2D and its gradients, as products with a matrix of patches that exists only a block at a time.
import {
  convolutionOf,
  patchMover,
  pixelsTouching,
  SCRATCH_BYTES,
  type Convolution,
  type KernelCall,
  type Machine,
  type PatchMover,
} from '../../devices/cpu/index.js';
import { bytesPerElement, type OpSpec } from '../../sdk/index.js';
import {
  forEachBlock,
  multiplier,
  partOf,
  productKernel,
  storedMatrix,
  unitStep,
  type Matrix,
  type NativeKernel,
} from './product.js';
import { costOf, cutsOf, piecesFor, type Product } from './tiles.js';

/** A block of patches stays in the second-level cache between its gather and the library's packing. */
const BLOCK_BYTES = Math.min(256 << 10, SCRATCH_BYTES / 4);
const MAX_BLOCK_LENGTH = 320;
/** The library packs the other operand anew for each block, which this many pixels repay. */
const MIN_BLOCK_PIXELS = 256;
/** A patch is gathered and then packed. */
const WEIGHT_OF_PATCHES = 2;

/** The block of patches in a thread's scratch space. */
type PatchBlock = PatchMover & Pick<Matrix, 'stride' | 'maxLines' | 'maxLength'>;

function patchBlock(machine: Machine, convolution: Convolution, { dtype }: Product, images: number): PatchBlock {
  const size = bytesPerElement(dtype);
  const maxLength = Math.min(convolution.patch, MAX_BLOCK_LENGTH);
  // The extra cache line leaves room for the gather's overrun, and keeps rows out of each other's cache sets.
  const pitch = maxLength * size + 64;
  const maxLines = Math.max(MIN_BLOCK_PIXELS, Math.floor(BLOCK_BYTES / pitch));
  return {
    ...patchMover(machine, convolution, images, machine.scratch, pitch),
    stride: pitch / size,
    maxLines,
    maxLength,
  };
}

function productOf({ outputs }: OpSpec, rows: number, depth: number, columns: number): Product {
  return { dtype: outputs[0].dtype as Product['dtype'], batches: 1, rows, depth, columns };
}

/** The patches of input 0, or their transpose, times input `other`. */
function patchProductKernel(
  op: OpSpec,
  convolution: Convolution,
  threads: number,
  other: number,
  transposed: boolean,
): NativeKernel {
  const { pixels, patch, filters, pointwise } = convolution;
  const product = productOf(op, transposed ? patch : pixels, transposed ? pixels : patch, filters);
  return productKernel(product, cutsOf(product, threads, pointwise ? 1 : WEIGHT_OF_PATCHES), ({ inputs }, machine) => {
    const b = storedMatrix(product, inputs[other].address, filters, false);
    if (pointwise) return () => [storedMatrix(product, inputs[0].address, patch, transposed), b];
    const block = patchBlock(machine, convolution, product, inputs[0].address);
    const locate: Matrix['locate'] = (pixel, count, start, length) => {
      block.gather(pixel, count, start, length);
      return machine.scratch;
    };
    return () => [{ ...block, transposed, locate }, b];
  });
}

/** Multiplies the output's gradient by the transposed filter, and adds the resulting patches into the images. */
function scatterKernel(convolution: Convolution, product: Product, threads: number): NativeKernel {
  const { window, patch, filters } = convolution;
  const lines = window.batch * window.rows.input;
  const lineBytes = window.columns.input * window.channels * bytesPerElement(product.dtype);
  const pieces = Math.min(lines, piecesFor(costOf(product), threads));
  return {
    product,
    workspace: 0,
    plan(call, machine, cblas) {
      const multiply = multiplier(machine, cblas, product);
      const [dy, filter] = gradientOperands(call, product);
      const images = call.outputs[0].address;
      const block = patchBlock(machine, convolution, product, images);
      // Each piece owns some lines of the images, so patches that straddle two pieces are computed by both.
      const step = unitStep(pieces, (piece) => {
        const [begin, end] = partOf(lines, pieces, piece);
        machine.zero(images + begin * lineBytes, (end - begin) * lineBytes);
        forEachBlock(pixelsTouching(window, begin, end), block.maxLines, (pixel, pixels) =>
          forEachBlock([0, patch], block.maxLength, (start, length) => {
            multiply(
              dy,
              filter,
              [pixel, pixel + pixels],
              [0, filters],
              [start, start + length],
              machine.scratch,
              block.stride,
            );
            block.scatter(pixel, pixels, start, length, begin, end);
          }),
        );
      });
      return call.tail ? [step, call.tail] : [step];
    },
  };
}

function gradientOperands({ inputs: [, filter, dy] }: KernelCall, product: Product): readonly [Matrix, Matrix] {
  return [
    storedMatrix(product, dy.address, product.depth, false),
    storedMatrix(product, filter.address, product.depth, true),
  ];
}

export function forwardKernel(op: OpSpec, threads: number): NativeKernel | undefined {
  const convolution = convolutionOf(op, op.inputs[0].shape, op.inputs[1].shape);
  return convolution && patchProductKernel(op, convolution, threads, 1, false);
}

export function filterGradientKernel(op: OpSpec, threads: number): NativeKernel | undefined {
  const convolution = convolutionOf(op, op.inputs[0].shape, op.outputs[0].shape);
  return convolution && patchProductKernel(op, convolution, threads, 2, true);
}

export function inputGradientKernel(op: OpSpec, threads: number): NativeKernel | undefined {
  const convolution = convolutionOf(op, op.outputs[0].shape, op.inputs[1].shape);
  if (!convolution) return undefined;
  const product = productOf(op, convolution.pixels, convolution.filters, convolution.patch);
  if (!convolution.pointwise) return scatterKernel(convolution, product, threads);
  return productKernel(product, cutsOf(product, threads, 1), (call) => () => gradientOperands(call, product));
}
