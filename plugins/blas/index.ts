// tensoryard/plugins/blas: matrix products and convolutions on CPU devices, by machine code or the system's native CBLAS.
import { existsSync } from 'node:fs';
import { basename, resolve } from 'node:path';
import {
  enableMachineCode,
  MAX_THREADS,
  probeMachineCode,
  threadsEach,
  type MachineCodeStatus,
} from '../../devices/cpu/index.js';
import { threadModule } from '../../devices/worker/index.js';
import { API_VERSION, checkOptions, definePlugin, option, StatusError, type Plugin } from '../../sdk/index.js';
import { cblasAt, searchList, tryCblas, Unsafe } from './cblas.js';
import kernel, { KERNELS, type KernelOptions } from './kernels.js';
import { findLibraries } from './locate.js';

export type { MachineCodeStatus };

export interface BlasOptions {
  /** A shared library, which must then work. Default: `TENSORYARD_BLAS`, or else the system's, if there is one. */
  readonly path?: string;
  /** How many threads a product is cut up for. Default: those of a CPU device that has the machine to itself. */
  readonly threads?: number;
  /** Also takes the calls for which the portable kernels are faster, to check a library. Default: false. */
  readonly everySize?: boolean;
}

export type BlasStatus =
  | {
      readonly native: true;
      readonly path: string;
      readonly build: string | undefined;
      /** Why each library that was found before it is not used, if there are any. */
      readonly passedOver?: readonly string[];
    }
  | { readonly native: false; readonly reason: string };

/** Ahead of the device's own kernels, and behind any that a program registers with the default priority. */
const PRIORITY = -0.5;
const VARIABLE = 'TENSORYARD_BLAS';
const OPTIONS = {
  path: option.rule('the path of a shared library', (value) => typeof value === 'string' && value !== ''),
  threads: option.integer(1, MAX_THREADS),
  everySize: option.boolean,
};

/** The library or search list to use, or why there is none. One that was named is loaded at once, to report its faults. */
function chooseLibrary(
  given: string | undefined,
): { readonly path: string } | { readonly reason: string; readonly isUnsafe?: true } {
  const named = given ?? (process.env[VARIABLE] || undefined);
  if (named === undefined) {
    const paths = findLibraries();
    const remedy = `Install OpenBLAS (on Debian and Ubuntu: apt install libopenblas0-pthread), or set ${VARIABLE} to the path of a CBLAS.`;
    return paths.length === 0 ? { reason: `No native BLAS was found. ${remedy}` } : { path: searchList(paths) };
  }
  if (given === undefined && named === 'off') return { reason: `${VARIABLE} is off. Unset it to use a native BLAS.` };
  // A bare name that is not in the working directory is left to the system's loader.
  const path = basename(named) === named && !existsSync(named) ? named : resolve(named);
  try {
    cblasAt(path);
  } catch (error) {
    const { code, message, cause } = error as StatusError;
    const reason = given === undefined ? `${message} (${VARIABLE} names it.)` : message;
    if (cause instanceof Unsafe) return { reason, isUnsafe: true };
    throw new StatusError(code, reason, { cause });
  }
  return { path };
}

/** What asks for a library, or for none, and so turns machine code off. */
function overriding({ path, everySize }: BlasOptions = {}): string | undefined {
  if (path !== undefined) return 'blas.path';
  if (everySize) return 'blas.everySize';
  return process.env[VARIABLE] ? VARIABLE : undefined;
}

/** Undefined inside a bundle. Small ops still work there, and the first large one says how to bundle. */
function kernelModule(): string | undefined {
  try {
    return threadModule('#blas-kernels');
  } catch {
    return undefined;
  }
}

/** `createContext` uses this unless it is given `blas: false`. It turns machine code on, and registers kernels if there is a library. */
export function blas(options?: BlasOptions): Plugin {
  checkOptions('blas', options, OPTIONS);
  const { threads = threadsEach(1), everySize = false } = options ?? {};
  return definePlugin({
    name: 'blas',
    apiVersion: API_VERSION,
    async setup(host) {
      const library = chooseLibrary(options?.path);
      if ('isUnsafe' in library) throw new StatusError('FAILED_PRECONDITION', library.reason);
      const hasMachineCode = overriding(options) === undefined && enableMachineCode(host.context);
      if (!('path' in library)) return;
      const module = kernelModule();
      if (module === undefined) return;
      const settings: KernelOptions = { ...library, threads, everySize, hasMachineCode };
      const code = { module, options: settings, loaded: kernel(settings) };
      const target = { deviceType: 'CPU', dtypes: ['float32', 'float64'], priority: PRIORITY } as const;
      await Promise.all(Object.keys(KERNELS).map((op) => host.registerKernel({ op, ...target, ...code })));
    },
  });
}

/** Which library `blas(options)` would use, or why none and what to do about it. It loads the library to be sure. */
export function blasStatus(options?: BlasOptions): BlasStatus {
  checkOptions('blasStatus', options, OPTIONS);
  const library = chooseLibrary(options?.path);
  if (!('path' in library)) return { native: false, reason: library.reason };
  const cblas = tryCblas(library.path);
  if (cblas instanceof StatusError) return { native: false, reason: cblas.message };
  const { path, build, passedOver } = cblas;
  return { native: true, path, build, ...(passedOver.length > 0 && { passedOver }) };
}

/** Which instructions `blas(options)` would have float32 products use, ahead of any library, or why none. */
export function machineCodeStatus(options?: BlasOptions): MachineCodeStatus {
  checkOptions('machineCodeStatus', options, OPTIONS);
  const setting = overriding(options);
  return setting
    ? { instructions: undefined, reason: `Machine code is off, since ${setting} is set.` }
    : probeMachineCode();
}
