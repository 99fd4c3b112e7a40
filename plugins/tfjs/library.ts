// What both bridges need of the program's own TF.js. Nothing here loads it.
import type * as Core from '@tensorflow/tfjs-core';
import type { MathBackendCPU } from '@tensorflow/tfjs-backend-cpu';
import { invalid, show, StatusError } from '../../sdk/index.js';

export type Library = typeof Core;
export type Info = Core.TensorInfo;
/** Strings are bytes, and a complex number is two floats. */
export type Values = Float32Array | Int32Array | Uint8Array | Uint8Array[];

/** Marks the factories of backends that `registerTfjsBackend` made, with their contexts. */
export const BRIDGED_CONTEXT = Symbol.for('tensoryard.tfjs.context');

export function libraryOf(where: string, given: unknown): Library {
  const isLibrary = (tf: Partial<Library> | undefined): tf is Library =>
    typeof tf?.engine === 'function' && typeof tf.registerKernel === 'function';
  const tf = [given as Library, (given as { default?: Library } | undefined)?.default].find(isLibrary);
  if (!tf) {
    throw invalid(`${where}: tf is ${show(given)}. Give the module @tensorflow/tfjs-core or @tensorflow/tfjs first.`);
  }
  if (tf.version_core.startsWith('4.')) return tf;
  throw new StatusError(
    'FAILED_PRECONDITION',
    `${where}: this is TF.js ${tf.version_core}. Run: npm install @tensorflow/tfjs-core@4.22`,
  );
}

export function checkRegistered(where: string, tf: Library, backend: string): void {
  if (tf.engine().backendNames().includes(backend)) return;
  const names = tf.engine().backendNames().join(', ') || 'none';
  const remedy = `Install @tensorflow/tfjs-backend-${backend} and import it first.`;
  throw new StatusError(
    'FAILED_PRECONDITION',
    `${where} needs TF.js's ${show(backend)} backend, but this tf has: ${names}. ${remedy}`,
  );
}

/** An instance of TF.js's CPU backend that its engine knows nothing of. */
export function privateCpu(factory: () => unknown): MathBackendCPU {
  const cpu = factory() as MathBackendCPU;
  return Object.assign(cpu, {
    // It would greet each first write with advice to install another backend.
    firstUse: false,
    // Its own hands the result to the engine, where a `tf.tidy` would free it.
    makeOutput: (values: Values, shape: number[], dtype: Core.DataType) => cpu.makeTensorInfo(shape, dtype, values),
  });
}

const ARRAYS = { float32: Float32Array, complex64: Float32Array, int32: Int32Array, bool: Uint8Array };

/** TF.js's CPU kernels keep results in whichever array was at hand, and its bools may be any byte. */
export function valuesAs(dtype: Core.DataType, values: Values | ArrayLike<number>): Values {
  if (dtype === 'string') return values as Values;
  const numbers = values as Uint8Array;
  if (dtype === 'bool' && numbers.some((value) => value > 1)) return Uint8Array.from(numbers, (value) => +(value > 0));
  return values instanceof ARRAYS[dtype] ? values : new ARRAYS[dtype](numbers);
}
