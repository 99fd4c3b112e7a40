// tensoryard/devices/cpu: a shared WebAssembly memory, and threads that run generated SIMD kernels in it.
import { availableParallelism } from 'node:os';
import {
  ALL_TYPES,
  checkOptions,
  defineDevice,
  option,
  StatusError,
  type Kernel,
  type PhysicalDevice,
} from '../../sdk/index.js';
import { compile, kernelOfNode } from './compile.js';
import { Engine } from './engine.js';
import { collective, copyFrom } from './exchange.js';
import { SHARED_RECORDS } from './kernel.js';
import { CpuStorage, type CpuBuffer } from './storage.js';

export { hasFastKernel } from './select.js';
export { broadcastBatch } from './kernels/matmul.js';
export { convolutionOf, patchMover, pixelsTouching, type Convolution, type PatchMover } from './kernels/patches.js';

export type { CpuKernel, KernelCall, KernelStep, Located, Step } from './kernel.js';
export { SCRATCH_BYTES, type Machine } from './machine.js';
export { threadedKernel } from './threaded-kernel.js';

export const MAX_THREADS = 128;
/** Each thread takes some 15 MB, and few ops gain from more. */
const MAX_DEFAULT_THREADS = 16;
const FAMILY = Symbol('cpu');

export interface CpuDeviceOptions {
  readonly name: string;
  /** Default: the machine's cores, up to 16. */
  readonly threads?: number;
  /** Bytes that its tensors may take. Default: all of its 4 GiB. */
  readonly memoryLimit?: number;
}

/** Threads for each of `devices` that share the machine's cores. */
export function threadsEach(devices: number): number {
  return Math.min(MAX_DEFAULT_THREADS, Math.max(1, Math.floor(availableParallelism() / devices)));
}

const TAKEN_WHOLE = [
  ...['Cumprod', 'TensorScatterUpdate', 'StatelessRandomSlice', 'StatelessRandomUniformInt'],
  ...['Bitcast', 'BitwiseAnd', 'BitwiseOr', 'BitwiseXor', 'LeftShift', 'RightShift'],
];

/** A CPU device for one context. `createContext({ cpus })` registers these. */
export function cpuDevice(options: CpuDeviceOptions): PhysicalDevice {
  checkOptions('cpuDevice', options, {
    name: option.required(option.string),
    threads: option.integer(1, MAX_THREADS),
    memoryLimit: option.integer(1, 2 ** 32),
  });
  const { name, threads = threadsEach(1), memoryLimit = Infinity } = options;
  let storage: CpuStorage;
  let engine: Engine;
  // A composite op whose reference kernel is one pass, where its pieces are many.
  const whole: Kernel<CpuBuffer> = {
    // On a worker the record is the standard one, even if the op is a plugin's of the same name.
    supports: ({ name, attrs }) => {
      const record = engine.host.record(name);
      return record?.reference !== undefined && Object.keys(record.attrs).every((attribute) => attribute in attrs);
    },
    run: (op) => engine.execute(op),
  };
  return defineDevice<CpuBuffer>({
    name,
    dtypes: ALL_TYPES,
    hostMemory: true,
    ignoresConstants: true,
    timesItself: true,
    family: FAMILY,
    open(host) {
      if (engine)
        throw new StatusError(
          'FAILED_PRECONDITION',
          'it was registered before. Call cpuDevice again for each registration.',
        );
      storage = new CpuStorage(host, threads, memoryLimit);
      engine = new Engine(storage);
    },
    copyIn: (tensor) => storage.copyIn(tensor),
    copyOut: (buffer, spec) => storage.queue.when(buffer.ticket, () => storage.read(buffer, spec)),
    copyFrom: (source) => copyFrom(storage, source),
    collective,
    kernels: Object.fromEntries(TAKEN_WHOLE.map((op) => [op, whole])),
    supports: (op, host) =>
      SHARED_RECORDS.has(op.name) ||
      host.record(op.name)?.reference !== undefined ||
      `${op.name} has no reference kernel`,
    execute: (op) => engine.execute(op),
    runModuleKernel: (op, kernel) => engine.runModuleKernel(op, kernel),
    compile: (graph) => compile(engine, graph),
    compiles: (node) => kernelOfNode(node) !== undefined,
    fuses: true,
    clearCaches: () => storage.queue.clearCaches(),
    ready: (buffer) => storage.queue.when(buffer.ticket, () => buffer.throwIfFailed()),
    sync: () => storage.queue.when(storage.queue.sent, () => undefined),
    load: () => storage.queue.load,
    memory: () => storage.figures,
    release: (buffer) => buffer.release(),
    dispose: (host) => (host && engine?.host === host ? engine.close() : undefined),
  });
}
