// The module that each thread of a CPU device loads: which calls go to the library, and their kernels.
import { probeMachineCode, thinProductKernel, threadedKernel, type CpuKernel } from '../../devices/cpu/index.js';
import { sizeOf, StatusError, type OpSpec } from '../../sdk/index.js';
import { cblasAt, tryCblas } from './cblas.js';
import { filterGradientKernel, forwardKernel, inputGradientKernel } from './convolution.js';
import { matmulKernel } from './matmul.js';
import type { NativeKernel } from './product.js';
import { costOf, type Product } from './tiles.js';

export interface KernelOptions {
  readonly path: string;
  readonly threads: number;
  readonly everySize: boolean;
  /** The devices use machine code for float32 if they can. */
  readonly hasMachineCode: boolean;
}

export const KERNELS: Readonly<Record<string, (op: OpSpec, threads: number) => NativeKernel | undefined>> = {
  MatMul: matmulKernel,
  BatchMatMulV2: matmulKernel,
  Conv2D: forwardKernel,
  Conv2DBackpropFilter: filterGradientKernel,
  Conv2DBackpropInput: inputGradientKernel,
};

// Where OpenBLAS with AVX2 draws level with the portable kernels.
/** Multiply-adds in all (64 cubed), and in each matrix of a batch (40 cubed). */
const MIN_PRODUCTS = 1 << 18;
const MIN_PRODUCTS_EACH = 1 << 16;
/** The library clears the result before it adds to it, which a short sum does not repay. */
const MIN_DEPTH = 16;
/** The library packs both operands, though a thin partner uses each element only a few times. */
const MIN_SIDE = 4;

function isFasterNatively({ batches, rows, depth, columns }: Product): boolean {
  const each = rows * depth * columns;
  if (depth < MIN_DEPTH || Math.min(rows, columns) < MIN_SIDE) return false;
  return each >= MIN_PRODUCTS_EACH && batches * each >= MIN_PRODUCTS;
}

/** The sizes' product bounds the multiply-adds, so tiny calls are declined without being planned. */
function isTiny({ inputs, outputs }: OpSpec): boolean {
  return inputs.reduce((bound, { shape }) => bound * sizeOf(shape), sizeOf(outputs[0].shape)) < MIN_PRODUCTS;
}

/** Once a cast has been fused into a product of few rows, the portable kernel that reads narrow weights is faster. */
function thinKernelFor(op: OpSpec): CpuKernel | undefined {
  return KERNELS[op.name] === matmulKernel ? thinProductKernel(op) : undefined;
}

export default function kernel({
  path,
  threads,
  everySize,
  hasMachineCode,
}: KernelOptions): ReturnType<typeof threadedKernel> {
  const kernelFor = (op: OpSpec) => KERNELS[op.name](op, threads);
  return threadedKernel({
    supports(op) {
      const native = everySize || !isTiny(op) ? kernelFor(op) : undefined;
      if (!native || !(everySize || isFasterNatively(native.product)))
        return 'the portable kernel is faster for these shapes';
      if (hasMachineCode && native.product.dtype === 'float32' && probeMachineCode().instructions)
        return "the device's machine code is as fast";
      // The first call that gets this far loads the library. If that fails, every call stays with the portable kernels.
      const cblas = tryCblas(path);
      return cblas instanceof StatusError ? cblas.message : true;
    },
    appliesTail: true,
    convertsInputs: true,
    cost: (op) => thinKernelFor(op)?.cost(op) ?? costOf(kernelFor(op)!.product),
    workspace: (op) => thinKernelFor(op)?.workspace!(op) ?? kernelFor(op)!.workspace,
    plan: (call, machine) =>
      thinKernelFor(call)?.plan(call, machine) ?? kernelFor(call)!.plan(call, machine, cblasAt(path)),
  });
}
