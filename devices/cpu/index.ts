// tensoryard/devices/cpu: a shared WebAssembly memory, and threads that run generated SIMD kernels in it.
import { availableParallelism, cpus } from 'node:os';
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
import { SHARED_RECORDS, TAKEN_WHOLE, WHOLE_IF_FAST } from './kernel.js';
import { capacityOf } from './heap.js';
import { scratchOf } from './machine.js';
import { hasFastKernel, isFasterWidened } from './select.js';
import { CpuStorage, type CpuBuffer } from './storage.js';

export { hasFastKernel } from './select.js';
export { blockConverter } from './kernels/convert.js';
export { broadcastBatch, matmulShapeOf, type MatmulShape } from './kernels/matmul-shape.js';
export { thinProductKernel } from './kernels/thin-matmul.js';
export { convolutionOf, patchMover, pixelsTouching, type Convolution, type PatchMover } from './kernels/patches.js';

export type { CpuKernel, KernelCall, KernelStep, Located, Step } from './kernel.js';
export { SCRATCH_BYTES, type Machine } from './machine.js';
export { threadedKernel } from './threaded-kernel.js';
export { enableMachineCode, probeMachineCode, type MachineCodeStatus } from './x86/setting.js';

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
  const whole: Kernel<CpuBuffer> = {
    supports(op) {
      const { name, attrs } = op;
      const record = engine.host.record(name);
      if (record !== SHARED_RECORDS.get(name)) return record?.reference !== undefined && !record.composite;
      // On a worker the record is the standard one, even if the op is a plugin's of the same name.
      if (!Object.keys(record!.attrs).every((attribute) => attribute in attrs)) return false;
      return !WHOLE_IF_FAST.includes(name) || hasFastKernel(record!, op);
    },
    run: (op) => engine.execute(op),
  };
  return defineDevice<CpuBuffer>({
    name,
    dtypes: ALL_TYPES,
    properties: {
      // Asking the system is slow, and few programs want to know.
      get model() {
        return cpus()[0]?.model.trim() ?? process.arch;
      },
      driver: `WebAssembly SIMD, V8 ${process.versions.v8}`,
      threads,
      memoryBytes: capacityOf(scratchOf(threads + 1), memoryLimit),
    },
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
    supports(op, host) {
      if (engine.repeats(op)) return true;
      const shared = SHARED_RECORDS.get(op.name);
      // The SDK then puts casts around the wide op.
      if (shared) return !isFasterWidened(shared, op) || `it computes ${op.name} in wider dtypes`;
      return host.record(op.name)?.reference !== undefined || `${op.name} has no reference kernel`;
    },
    execute: (op) => engine.execute(op),
    runModuleKernel: (op, kernel) => engine.runModuleKernel(op, kernel),
    compile: (graph) => compile(engine, graph),
    compiles: (node) => kernelOfNode(engine.host, node) !== undefined,
    fuses: true,
    fusesCasts: true,
    clearCaches() {
      storage.packed.clear();
      return storage.queue.clearCaches();
    },
    ready: (buffer) => storage.queue.when(buffer.ticket, () => buffer.throwIfFailed()),
    sync: () => storage.queue.when(storage.queue.sent, () => undefined),
    load: () => storage.queue.load,
    memory: () => storage.figures,
    release: (buffer) => buffer.release(),
    dispose: (host) => (host && engine?.host === host ? engine.close() : undefined),
  });
}
