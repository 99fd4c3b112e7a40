// Loads a CBLAS through koffi, holds it to the calling thread, and checks that it is safe and multiplies correctly.
import { createRequire } from 'node:module';
import { isMainThread } from 'node:worker_threads';
import type * as Koffi from 'koffi';
import { uninterrupted } from '../../devices/worker/index.js';
import { loadPeer, StatusError, statusOf, type NumericData } from '../../sdk/index.js';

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
  readonly path: string;
  /** Why each library before it in the search list was not used. */
  readonly passedOver: readonly string[];
}

type Library = ReturnType<typeof Koffi.load>;

/** The device's threads split each product, so the library's own would only compete with them. */
const THREAD_SETTERS = [
  // OpenMP keeps a count for each thread, which some builds of OpenBLAS prefer to their own. Each thread sets it.
  'void omp_set_num_threads(int)',
  'void openblas_set_num_threads(int)',
  'void flexiblas_set_num_threads(int)',
  'void bli_thread_set_num_threads(int64_t)',
  'void MKL_Set_Num_Threads(int)',
  'int BLASSetThreading(unsigned int)',
];

/** What `openblas_get_parallel` gives. A build with threads of its own gives 1. */
const Threading = { SERIAL: 0, OPENMP: 2 };

/** Separates the paths of a search list. No path contains it. */
const SEPARATOR = '\0';

/** Joins `paths` into one string, accepted wherever a path is, that names the first usable one on every thread. */
export const searchList = (paths: readonly string[]): string => paths.join(SEPARATOR);

/** A library that works on one thread, but not when several call it at once. */
export class Unsafe extends StatusError {
  constructor(path: string, why: string) {
    const remedy = 'Use a build with pthreads (on Debian and Ubuntu: apt install libopenblas0-pthread).';
    super('FAILED_PRECONDITION', `${path} is not safe to use: ${why}. ${remedy}`);
  }
}

/** By search list. A library stays loaded while the thread lives, and a failure is not tried again. */
const loaded = new Map<string, Cblas | StatusError>();

function outcomeOf(list: string): Cblas | StatusError {
  let outcome = loaded.get(list);
  if (!outcome) loaded.set(list, (outcome = uninterrupted(() => loadFirst(list.split(SEPARATOR)))));
  return outcome;
}

/** For a library that may only have been found. Nothing can hold back `terminate()` on a program's own worker. */
export function tryCblas(list: string): Cblas | StatusError {
  if (loaded.has(list) || isMainThread) return outcomeOf(list);
  return new StatusError(
    'FAILED_PRECONDITION',
    "In a worker thread the system's BLAS is left alone, since terminating the worker while the library loads would " +
      'abort the process. To use it all the same, name it in blas: { path } or TENSORYARD_BLAS.',
  );
}

/** For a library that was named, and on a device's threads. */
export function cblasAt(list: string): Cblas {
  const outcome = outcomeOf(list);
  if (outcome instanceof StatusError) throw new StatusError(outcome.code, outcome.message, { cause: outcome });
  return outcome;
}

function loadFirst(paths: readonly string[]): Cblas | StatusError {
  const refusals: StatusError[] = [];
  const reasons = (): string[] => [...new Set(refusals.map(({ message }) => message))];
  for (const path of paths) {
    try {
      return { ...load(path), path, passedOver: reasons() };
    } catch (error) {
      refusals.push(error as StatusError);
    }
  }
  return reasons().length === 1 ? refusals[0] : new StatusError(refusals[0].code, reasons().join('\n'));
}

function load(path: string): Pick<Cblas, 'float32' | 'float64' | 'build'> {
  const koffi = loadPeer('A native BLAS', 'koffi', () => createRequire(import.meta.url)('koffi') as typeof Koffi);
  try {
    const library = withoutThreadPool(() => koffi.load(path));
    const build = optional(library, 'const char *openblas_get_config()')?.() as string | undefined;
    if (build?.includes('USE64BITINT')) throw new Error('its integers have 64 bits');
    const cblas = { float32: bind(library, 's', 'float'), float64: bind(library, 'd', 'double'), build };
    holdToOneThread(library, path);
    checkProduct(cblas.float32, Float32Array);
    checkProduct(cblas.float64, Float64Array);
    return cblas;
  } catch (cause) {
    if (cause instanceof Unsafe) throw cause;
    const remedy = 'Give the path of a shared library that has cblas_sgemm with 32-bit integers, such as OpenBLAS.';
    const message = `${path} cannot be used as a BLAS: ${statusOf(cause).message}. ${remedy}`;
    throw new StatusError('INVALID_ARGUMENT', message, { cause });
  }
}

function holdToOneThread(library: Library, path: string): void {
  const threading = optional(library, 'int openblas_get_parallel()')?.();
  // Some serial builds have locks, but they do not say so, and no test can rule a race out.
  if (threading === Threading.SERIAL)
    throw new Unsafe(
      path,
      'it is a serial build of OpenBLAS, which can give wrong products when threads call it at once',
    );
  for (const setter of THREAD_SETTERS) optional(library, setter)?.(1);
  if (threading === Threading.OPENMP && optional(library, 'int omp_get_max_threads()')?.() !== 1)
    throw new Unsafe(path, 'it is an OpenMP build of OpenBLAS that cannot be held to one thread');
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
