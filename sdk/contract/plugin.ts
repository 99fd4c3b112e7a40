// A plugin: a name, a version, and a function that adds things to a context.
import type { TensorData } from '../base/dtype.js';
import type { Context } from './context.js';
import type { Device, DeviceHandle, Eventually, Span } from './device.js';
import type { Observer } from './explanation.js';
import type { FileSystem } from './files.js';
import type { KernelDefinition } from './kernels.js';
import type { ModuleRef } from './modules.js';
import type { LooseAttrs, OpName, StrictKernelDefinition } from './op-types.js';
import type { OpRecord } from './op.js';

/** The version of the contract between the SDK and its plugins. Additions keep it. */
export const API_VERSION = 1;

/** Valid until `setup` ends. `ctx.use` waits for every registration, whether `setup` does or not. */
export interface PluginHost {
  readonly apiVersion: number;
  readonly context: Context;
  registerDevice<Payload, Methods>(device: Eventually<Device<Payload, Methods>>): Promise<DeviceHandle<Methods>>;
  /** A record given by module also runs on a CPU device's own thread. */
  registerOp(op: OpRecord | ModuleRef): Promise<void>;
  registerKernel<Payload = TensorData, State = unknown, Op extends string = string>(
    kernel: KernelDefinition<Payload, State, LooseAttrs<NoInfer<Op>>> & { readonly op: Op },
  ): Promise<void>;
  /** Serves the URLs that start with `scheme://`. */
  registerFileSystem(scheme: string, fileSystem: FileSystem): void;
  /** As `ctx.observe`. */
  observe(observer: Observer): () => void;
  /** Has each kernel timed where it runs. Spans from other threads arrive late, and at the latest by `ctx.sync`. */
  observeSpans(observer: (span: Span) => void): () => void;
}

export interface Plugin {
  readonly name: string;
  /** The `API_VERSION` that it was written for. */
  readonly apiVersion: number;
  /** If it fails, nothing that it registered stays. */
  setup(host: PluginHost): Eventually<unknown>;
}

/** The host as `tensoryard/plugin` types it: a kernel is for a known op, and sees only that op's attributes. */
export interface StrictPluginHost extends Omit<PluginHost, 'registerKernel'> {
  registerKernel<Payload = TensorData, State = unknown, Op extends string = never>(
    kernel: StrictKernelDefinition<Payload, State, Op>,
  ): Promise<void>;
  /** A call with type arguments infers no `Op`, so the value of `op` picks from a union. */
  registerKernel<Payload = TensorData, State = unknown>(
    kernel: { [Op in OpName]: StrictKernelDefinition<Payload, State, Op> }[OpName],
  ): Promise<void>;
}

export interface StrictPlugin extends Omit<Plugin, 'setup'> {
  /** If it fails, nothing that it registered stays. */
  setup(host: StrictPluginHost): Eventually<unknown>;
}
