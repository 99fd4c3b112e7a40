// Matrix products of floats, by cuBLAS.
import { bytesOf, byteStrides, coalesce, sizeOf, widen, type DType, type OpSpec } from '../../sdk/index.js';
import { C, CUBLAS } from './api.js';
import { majorsOf, type Driver } from './driver.js';
import { findLibrary, resultOf, type Library } from './native.js';
import type { Task } from './task.js';

/** For each op, the attributes that transpose its operands. */
export const PRODUCTS: ReadonlyMap<string, readonly string[]> = new Map([
  ['MatMul', ['transpose_a', 'transpose_b']],
  ['BatchMatMulV2', ['adj_x', 'adj_y']],
]);

/** cuBLAS may fail with a smaller workspace, and does not use a larger one. */
const WORKSPACE_BYTES = { least: 16 << 10, most: 32 << 20 };
/** A deep product is split, and each part's results wait in the workspace. */
const DEPTH_PER_PART = 128;

/** For each dtype, its name in cuBLAS and the least compute capability at which `cublasGemmEx` takes it. */
const ELEMENTS: Readonly<Partial<Record<DType, { readonly type: number; readonly since: number }>>> = {
  float32: { type: C.CUDA_R_32F, since: 0 },
  float64: { type: C.CUDA_R_64F, since: 0 },
  float16: { type: C.CUDA_R_16F, since: 5 },
  bfloat16: { type: C.CUDA_R_16BF, since: 8 },
};

export interface ProductOptions {
  readonly allowsTf32: boolean;
  /** The card's compute capability. */
  readonly capability: number;
}

const SCALES = {
  float32: [Float32Array.of(1), Float32Array.of(0)],
  float64: [Float64Array.of(1), Float64Array.of(0)],
};

export class Cublas {
  readonly #library: Library<typeof CUBLAS>;
  readonly #handle: number;
  readonly #options: ProductOptions;

  private constructor(library: Library<typeof CUBLAS>, options: ProductOptions) {
    this.#library = library;
    this.#options = options;
    this.#handle = resultOf(library.cublasCreate_v2);
    // Otherwise the parts of a deep product of 16-bit floats may be added up in 16 bits.
    library.cublasSetMathMode(this.#handle, C.CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);
  }

  /** Null if it is not installed. */
  static find(cu: Driver, options: ProductOptions): Cublas | null {
    const files = majorsOf(cu).map((major) => `libcublas.so.${major}`);
    const library = findLibrary({ files, functions: CUBLAS, outOfMemory: C.CUBLAS_STATUS_ALLOC_FAILED });
    return typeof library === 'string' ? null : new Cublas(library, options);
  }

  /** Undefined for what it does not take: integers, floats that are newer than the card, empty matrices, and batches whose matrices are not evenly spaced. */
  taskOf({ name, attrs, inputs: [a, b], outputs: [output] }: OpSpec): Task | undefined {
    const [flipsA, flipsB] = PRODUCTS.get(name)!.map((attr) => attrs[attr] === true);
    const batch = output.shape.slice(0, -2);
    const matrixStrides = [a, b].map(({ shape }) =>
      byteStrides({ dtype: 'bool', shape }, output.shape.length).slice(0, -2),
    );
    const [axis = { length: 1, strides: [0, 0] }, ...others] = coalesce(batch, matrixStrides);
    const depth = a.shape.at(flipsA ? -2 : -1)!;
    const { type, since = Infinity } = ELEMENTS[output.dtype] ?? {};
    if (this.#options.capability < since || others.length > 0 || depth * sizeOf(output.shape) === 0) return undefined;
    // Matrices that lie one after another and share their other operand are one tall matrix.
    const isTall = axis.strides[1] === 0 && !flipsA;
    const [count, columns] = [isTall ? 1 : axis.length, output.shape.at(-1)!];
    const rows = sizeOf(output.shape) / count / columns;
    if (Math.max(count, rows, columns, depth) >= 2 ** 31) return undefined;

    const isDouble = output.dtype === 'float64';
    const isTf32 = this.#options.allowsTf32 && output.dtype === 'float32';
    const single = isTf32 ? C.CUBLAS_COMPUTE_32F_FAST_TF32 : C.CUBLAS_COMPUTE_32F;
    const method = [isDouble ? C.CUBLAS_COMPUTE_64F : single, C.CUBLAS_GEMM_DEFAULT];
    const [one, zero] = SCALES[isDouble ? 'float64' : 'float32'];
    const [pitchA, pitchB] = [a, b].map(({ shape }) => shape.at(-1));
    const [strideA, strideB] = axis.strides;
    const { least, most } = WORKSPACE_BYTES;
    const workspace = Math.min(
      Math.max(bytesOf({ ...output, dtype: widen(output.dtype) }) * Math.floor(depth / DEPTH_PER_PART), least),
      most,
    );
    const [cublas, handle] = [this.#library, this.#handle];
    // cuBLAS is column-major, so it is asked for the transposed product, with the operands swapped.
    const forms = [flipsB, flipsA].map((flips) => (flips ? C.CUBLAS_OP_T : C.CUBLAS_OP_N));
    const head = [handle, ...forms, columns, rows, depth, one];
    return {
      sources: [],
      temporaries: [workspace],
      launches: 1,
      work: depth * sizeOf(output.shape),
      issue([x, y, z, scratch], stream) {
        // In this order, since choosing a stream forgets the workspace.
        cublas.cublasSetStream_v2(handle, stream);
        cublas.cublasSetWorkspace_v2(handle, scratch, workspace);
        const [first, second, result] = [
          [y, type, pitchB],
          [x, type, pitchA],
          [zero, z, type, columns],
        ];
        if (count === 1) return cublas.cublasGemmEx(...head, ...first, ...second, ...result, ...method);
        const strided = [...first, strideB, ...second, strideA, ...result, rows * columns, count];
        cublas.cublasGemmStridedBatchedEx(...head, ...strided, ...method);
      },
    };
  }

  close(): void {
    this.#library.raw.cublasDestroy_v2(this.#handle);
  }
}
