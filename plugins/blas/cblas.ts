// Loads a CBLAS through koffi, holds it to the calling thread, and checks that it multiplies correctly.
import { createRequire } from 'node:module';
import type * as Koffi from 'koffi';
import { uninterrupted } from '../../devices/worker/index.js';
import { StatusError, statusOf, type NumericData } from '../../sdk/index.js';

export const ROW_MAJOR = 101;
export const AS_STORED = 111;
export const TRANSPOSED = 112;

/** With C's own parameters. An array stands for the address of its first element, whatever its length. */
export interface Routines {
  readonly gemm: (
    order: number,
    formOfA: number,
    formOfB: number,
    rows: number,
    columns: number,
    depth: number,
    alpha: number,
    a: NumericData,
    aStride: number,
    b: NumericData,
    bStride: number,
    beta: number,
    c: NumericData,
    cStride: number,
  ) => void;
  readonly axpy: (length: number, alpha: number, x: NumericData, xStep: number, y: NumericData, yStep: number) => void;
}

export interface Cblas {
  readonly float32: Routines;
  readonly float64: Routines;
  /** What the library says of its version and build, if it does. */
  readonly build: string | undefined;
}

type Library = ReturnType<typeof Koffi.load>;

/** The device's threads split each product, so the library's own would only compete with them. */
const THREAD_SETTERS = [
  'void openblas_set_num_threads(int)',
  'void flexiblas_set_num_threads(int)',
  'void bli_thread_set_num_threads(int64_t)',
  'void MKL_Set_Num_Threads(int)',
  'int BLASSetThreading(unsigned int)',
];

/** A library stays loaded while the thread lives, and a failure is not tried again. */
const loaded = new Map<string, Cblas | StatusError>();

export function tryCblas(path: string): Cblas | StatusError {
  let outcome = loaded.get(path);
  if (!outcome) {
    try {
      outcome = uninterrupted(() => load(path));
    } catch (error) {
      outcome = error as StatusError;
    }
    loaded.set(path, outcome);
  }
  return outcome;
}

export function cblasAt(path: string): Cblas {
  const outcome = tryCblas(path);
  if (outcome instanceof StatusError) throw new StatusError(outcome.code, outcome.message, { cause: outcome.cause });
  return outcome;
}

function load(path: string): Cblas {
  const koffi = requireKoffi();
  try {
    const library = withoutThreadPool(() => koffi.load(path));
    const build = optional(library, 'const char *openblas_get_config()')?.() as string | undefined;
    if (build?.includes('USE64BITINT')) throw new Error('its integers have 64 bits');
    const cblas = { float32: bind(library, 's', 'float'), float64: bind(library, 'd', 'double'), build };
    for (const setter of THREAD_SETTERS) optional(library, setter)?.(1);
    checkProduct(cblas.float32, Float32Array);
    checkProduct(cblas.float64, Float64Array);
    return cblas;
  } catch (cause) {
    const remedy = 'Give the path of a shared library that has cblas_sgemm with 32-bit integers, such as OpenBLAS.';
    const message = `${path} cannot be used as a BLAS: ${statusOf(cause).message}. ${remedy}`;
    throw new StatusError('INVALID_ARGUMENT', message, { cause });
  }
}

function requireKoffi(): typeof Koffi {
  try {
    return createRequire(import.meta.url)('koffi') as typeof Koffi;
  } catch (cause) {
    const message = 'A native BLAS is called through koffi, which cannot be loaded. Run: npm install koffi';
    throw new StatusError('FAILED_PRECONDITION', message, { cause });
  }
}

/** As it is loaded, OpenBLAS starts a spinning thread for each core unless the environment says otherwise. */
function withoutThreadPool(open: () => Library): Library {
  const before = process.env.OPENBLAS_NUM_THREADS;
  process.env.OPENBLAS_NUM_THREADS = '1';
  try {
    return open();
  } finally {
    if (before === undefined) delete process.env.OPENBLAS_NUM_THREADS;
    else process.env.OPENBLAS_NUM_THREADS = before;
  }
}

function optional(library: Library, prototype: string): ((...args: number[]) => unknown) | undefined {
  try {
    return library.func(prototype);
  } catch {
    return undefined;
  }
}

function bind(library: Library, prefix: string, real: string): Routines {
  const matrix = 'void *, int';
  return {
    gemm: library.func(
      `void cblas_${prefix}gemm(int, int, int, int, int, int, ${real}, ${matrix}, ${matrix}, ${real}, ${matrix})`,
    ),
    axpy: library.func(`void cblas_${prefix}axpy(int, ${real}, void *, int, void *, int)`),
  };
}

/** Old builds of OpenBLAS are wrong on some newer processors. Small whole numbers make the true product exact. */
function checkProduct({ gemm }: Routines, Values: Float32ArrayConstructor | Float64ArrayConstructor): void {
  const [rows, depth, columns] = [19, 7, 29];
  const a = new Values(rows * depth).map((_, i) => (i % 11) - 5);
  const b = new Values(depth * columns).map((_, i) => (i % 13) - 6);
  const c = new Values(rows * columns);
  gemm(ROW_MAJOR, AS_STORED, AS_STORED, rows, columns, depth, 1, a, depth, b, columns, 0, c, columns);
  c.forEach((value, i) => {
    for (let k = 0; k < depth; k++) value -= a[Math.floor(i / columns) * depth + k] * b[k * columns + (i % columns)];
    if (value !== 0) throw new Error('it gets a test product wrong');
  });
}
