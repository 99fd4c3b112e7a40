// Finds NVIDIA's libraries, and binds their functions through koffi.
import { createRequire } from 'node:module';
import { delimiter, join } from 'node:path';
import type * as Koffi from 'koffi';
import { loadPeer, StatusError, statusOf } from '../../sdk/index.js';
import { uninterrupted } from '../worker/index.js';

type Table = Readonly<Record<string, string>>;

/** Each function throws a `NativeError` unless it succeeds. Those in `raw` return their status instead. */
export type Library<Names extends Table> = { readonly [Name in keyof Names]: (...args: unknown[]) => void } & {
  readonly raw: { readonly [Name in keyof Names]: (...args: unknown[]) => number };
};

/** A call has failed. That may be the first sign of a fault that has ruined the whole context. */
export class NativeError extends StatusError {}

export interface LibrarySpec<Names extends Table> {
  /** The preferred one first. */
  readonly files: readonly string[];
  readonly functions: Names;
  /** The status that means that memory has run out. */
  readonly outOfMemory?: number;
  /** It comes with the system, wherever the other libraries are. */
  readonly isSystem?: boolean;
  readonly nameOf?: (status: number) => string;
}

let loaded: typeof Koffi | undefined;
/** koffi unloads a library that nothing refers to, and some are loaded only for other libraries to find. */
const opened = new Set<object>();

/** koffi aborts the process if its thread is stopped while it makes or reads an object. Numbers and typed arrays are safe. */
export function withKoffi<T>(use: (koffi: typeof Koffi) => T): T {
  const load = (): typeof Koffi => createRequire(import.meta.url)('koffi') as typeof Koffi;
  return uninterrupted(() => use((loaded ??= loadPeer('cudaDevice', 'koffi', load))));
}

/** The empty folder leaves the search to the system's loader. */
function foldersFor(isSystem: boolean): string[] {
  const { TENSORYARD_CUDA_PATH, CUDA_PATH, CUDA_HOME, CONDA_PREFIX } = process.env;
  const chosen = TENSORYARD_CUDA_PATH?.split(delimiter).filter(Boolean) ?? [];
  if (isSystem) return [...chosen, ''];
  if (chosen.length > 0) return chosen;
  const prefixes = [CUDA_PATH, CUDA_HOME, CONDA_PREFIX, '/usr/local/cuda'];
  return ['', ...prefixes.flatMap((prefix) => (prefix ? [join(prefix, 'lib64'), join(prefix, 'lib')] : []))];
}

/** The library, or why there is none. */
export function findLibrary<Names extends Table>(spec: LibrarySpec<Names>): Library<Names> | string {
  return withKoffi((koffi) => search(koffi, spec));
}

function search<Names extends Table>({ load }: typeof Koffi, spec: LibrarySpec<Names>): Library<Names> | string {
  let why = `${spec.files.join(' or ')} was not found`;
  for (const path of spec.files.flatMap((file) => foldersFor(spec.isSystem ?? false).map((at) => join(at, file)))) {
    try {
      return bind(load(path), spec);
    } catch (thrown) {
      const { message } = statusOf(thrown);
      if (!message.startsWith('Failed to load shared library: cannot open shared object file'))
        why = `${path} cannot be used (${message})`;
    }
  }
  return why;
}

function bind<Names extends Table>(library: ReturnType<typeof Koffi.load>, spec: LibrarySpec<Names>): Library<Names> {
  const raw: Record<string, (...args: unknown[]) => number> = {};
  const checked: Record<string, unknown> = { raw };
  for (const [name, parameters] of Object.entries(spec.functions)) {
    const call: (...args: unknown[]) => number = (raw[name] = library.func(`int ${name}(${parameters})`));
    checked[name] = (...args: unknown[]): void => {
      const status = call(...args);
      if (status === 0) return;
      const code = status === spec.outOfMemory ? 'RESOURCE_EXHAUSTED' : 'INTERNAL';
      throw new NativeError(code, `${name} failed with ${spec.nameOf?.(status) ?? `status ${status}`}.`);
    };
  }
  opened.add(library);
  return checked as Library<Names>;
}

/** The handle, address or size that `call` leaves in its first argument. */
export function resultOf(call: (...args: unknown[]) => void, ...args: unknown[]): number {
  const result = new BigUint64Array(1);
  call(result, ...args);
  return Number(result[0]);
}

/** Writes a number of up to 53 bits as two words. */
export function setAddress(words: Uint32Array, at: number, address: number): void {
  words[at] = address;
  words[at + 1] = address / 2 ** 32;
}
