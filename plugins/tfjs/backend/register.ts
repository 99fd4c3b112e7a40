// Makes a context a TF.js backend.
import type { MeshHandle } from '../../../devices/mesh/index.js';
import {
  checkOptions,
  checkValue,
  formatSpec,
  invalid,
  isTensor,
  option,
  show,
  StatusError,
  type Context,
  type DeviceRef,
  type Tensor,
} from '../../../sdk/index.js';
import { BRIDGED_CONTEXT, checkRegistered, libraryOf, type Info, type Library } from '../library.js';
import type { Tfjs, TfjsTensor } from '../types.js';
import { batchSplitOf, type DistributeOptions } from './batches.js';
import { isPlaceable } from './contents.js';
import type { TfjsReport } from './report.js';
import { conformed, Runner } from './runner.js';
import { Storage } from './storage.js';

export interface TfjsBackendOptions {
  /** The backend's name in TF.js. Default: `tensoryard`. */
  readonly name?: string;
  /** Where kernels run outside any `ctx.device` scope. Default: the context's default device. */
  readonly device?: DeviceRef;
  /** Whether a kernel that the ops cannot run goes to TF.js's CPU backend, rather than fail. Default: true. */
  readonly forward?: boolean;
}

export interface TfjsBridge<T extends TfjsTensor = TfjsTensor> extends Disposable {
  readonly name: string;
  /** Which kernels have run where, and how often. */
  report(): TfjsReport;
  clearReport(): void;
  /** A TF.js tensor that shares the storage of `tensor`. Each is freed on its own. */
  toTfjs(tensor: Tensor): T;
  /** A tensor that shares the storage of a TF.js one. Each is freed on its own, this one also by `ctx.tidy`. */
  fromTfjs(tensor: TfjsTensor): Tensor;
  /** From now on kernels run on `mesh`, with each batch split and the weights replicated. Null undoes it. */
  distribute(mesh: MeshHandle | null, options?: DistributeOptions): void;
  /** Removes the backend from TF.js, and frees its tensors. */
  dispose(): void;
}

const WHERE = 'registerTfjsBackend';
const OPTIONS = {
  name: option.rule('a name that is not empty', (value) => typeof value === 'string' && !(value in {}) && value !== ''),
  device: option.device,
  forward: option.boolean,
};
const CONTEXT = option.rule(
  'a context from createContext',
  (value) => typeof (value as Partial<Context> | null)?.currentDevice === 'function',
);
/** Above TF.js's own backends, so that it is chosen again after the engine is reset. */
const PRIORITY = 4;

/** Registers `ctx` as a backend of `tf`, and makes that the active one. */
export async function registerTfjsBackend<T extends TfjsTensor>(
  tf: Tfjs<T>,
  ctx: Context,
  options?: TfjsBackendOptions,
): Promise<TfjsBridge<T>> {
  const library = libraryOf(WHERE, tf);
  checkValue(WHERE, 'the second argument', ctx, CONTEXT);
  checkOptions(WHERE, options, OPTIONS);
  checkRegistered(WHERE, library, 'cpu');
  const { name = 'tensoryard', device, forward = true } = options ?? {};
  // A device that is not there, or a closed context, fails now rather than at the first kernel.
  const { requested } = ctx.detached(() => ctx.device(device ?? null, () => ctx.currentDevice()));
  makeRoom(library, name);

  const runner = new Runner(library, ctx, { device: requested || undefined, forward });
  const factory = (): never => {
    ctx.currentDevice();
    return new Storage(library, ctx, name, () => runner.clear()) as never;
  };
  library.registerBackend(name, Object.assign(factory, { [BRIDGED_CONTEXT]: ctx }), PRIORITY);
  registerKernels(library, name, runner);
  await library.setBackend(name);

  const isRegistered = (): boolean => library.findBackendFactory(name) === factory;
  const storage = (): Storage => {
    if (isRegistered()) return library.findBackend(name) as never;
    throw new StatusError('FAILED_PRECONDITION', `The TF.js backend '${name}' was removed. Register it again.`);
  };
  const dispose = (): void => void (isRegistered() && library.removeBackend(name));
  return {
    name,
    report: () => runner.tally.report(),
    clearReport: () => runner.tally.clear(),
    toTfjs: (tensor) => toTfjs(storage(), tensor) as TfjsTensor as T,
    fromTfjs: (tensor) => fromTfjs(storage(), runner, tensor),
    distribute: (mesh, options) =>
      runner.distribute(mesh === null ? undefined : batchSplitOf(storage().ctx, mesh, options)),
    dispose,
    [Symbol.dispose]: dispose,
  };
}

/** A backend whose context has been closed gives up its name. */
function makeRoom(tf: Library, name: string): void {
  const factory = tf.findBackendFactory(name) as { [BRIDGED_CONTEXT]?: Context } | null;
  if (!factory) return;
  try {
    factory[BRIDGED_CONTEXT]?.detached(() => undefined);
  } catch {
    return tf.removeBackend(name);
  }
  const remedy = `Give another name, or call tf.removeBackend(${show(name)}) first.`;
  throw new StatusError('ALREADY_EXISTS', `${WHERE}: TF.js has a backend named ${show(name)}. ${remedy}`);
}

/** TF.js has no hook for a missing kernel, so each of its CPU backend's is registered. */
function registerKernels(tf: Library, backendName: string, runner: Runner): void {
  for (const { kernelName } of tf.getKernelsForBackend('cpu')) {
    // Kernels outlive `removeBackend`.
    if (tf.getKernel(kernelName, backendName)) tf.unregisterKernel(kernelName, backendName);
    tf.registerKernel({
      kernelName,
      backendName,
      kernelFunc: (call) => runner.run(call.backend as Storage, kernelName, call),
    });
  }
}

function toTfjs(storage: Storage, tensor: Tensor): Info {
  const { tf, ctx } = storage;
  if (!isTensor(tensor)) throw invalid(`toTfjs: ${show(tensor)} is not a tensor. Give one of the context's.`);
  if (tensor.context !== ctx) throw invalid('toTfjs: the tensor belongs to another context than the backend.');
  if (!isPlaceable(tensor.dtype) || tensor.shape.includes(-1)) {
    throw invalid(
      `toTfjs: the tensor is ${formatSpec(tensor)}. Give float32, int32 or bool, by a cast if need be, with parts of one shape.`,
    );
  }
  const info = storage.adopt(ctx.detached(() => tensor.to(tensor.device)));
  return tf.engine().makeTensorFromTensorInfo(info, storage);
}

function fromTfjs(storage: Storage, runner: Runner, given: unknown): Tensor {
  const { tf, ctx } = storage;
  if (!(given instanceof tf.Tensor)) throw invalid(`fromTfjs: ${show(given)} is not a TF.js tensor. Give one.`);
  const tensor = given as Info & { readonly isDisposed: boolean };
  if (tensor.isDisposed) throw new StatusError('FAILED_PRECONDITION', 'fromTfjs: the TF.js tensor was disposed.');
  if (!isPlaceable(tensor.dtype))
    throw invalid(`fromTfjs: the tensor is ${tensor.dtype}. Give float32, int32 or bool.`);
  const contents = storage.get(tensor.dataId);
  const held = ctx.detached(() => contents.source) ?? runner.placed((device) => contents.on(ctx, device, tensor.shape));
  return ctx.tidy(() => ctx.device(held.device, () => conformed(held.to(held.device), tensor)), { spareDevices: true });
}
