// Binds one of the device's tables of functions, for the tests that call a library themselves.
import koffi from 'koffi';

// eslint-disable-next-line tensoryard/layering -- These tables are under test, and the package does not export them.
export * from '../../devices/cuda/api.js';

export type Functions<Table> = Record<keyof Table, (...args: unknown[]) => number>;

export function bind<Table extends Record<string, string>>(path: string, table: Table): Functions<Table> {
  const library = koffi.load(path);
  const entries = Object.entries(table).map(([name, types]) => [name, library.func(`int ${name}(${types})`)]);
  return Object.fromEntries(entries);
}

/** What a function that must succeed leaves in the 64 bits that it is handed. */
export function resultOf(call: (result: BigUint64Array) => number): bigint {
  const result = new BigUint64Array(1);
  const status = call(result);
  if (status !== 0) throw new Error(`${call} returned ${status}`);
  return result[0];
}

/** Compiles CUDA C++ to a cubin, which is empty for a virtual architecture, or throws the compiler's log. */
export function compile(nvrtc: Functions<Record<string, string>>, source: string, options: readonly string[]): Buffer {
  const program = resultOf((result) => nvrtc.nvrtcCreateProgram(result, source, 'program.cu', 0, null, null));
  const status = nvrtc.nvrtcCompileProgram(program, options.length, options);
  const output = status === 0 ? 'CUBIN' : 'ProgramLog';
  const bytes = Buffer.alloc(Number(resultOf((result) => nvrtc[`nvrtcGet${output}Size`](program, result))));
  if (bytes.length > 0) nvrtc[`nvrtcGet${output}`](program, bytes);
  nvrtc.nvrtcDestroyProgram(BigUint64Array.of(program));
  if (status !== 0) throw new Error(`NVRTC returned ${status}: ${bytes}`);
  return bytes;
}
