// A plugin: a name, a version, and a function that adds things to a context.
import type { Context } from '../context/context.js';
import type { Device, DeviceHandle, Eventually, Span } from './device.js';
import type { Observer } from '../core/placement-log.js';
import type { FileSystem } from './files.js';
import { checkNameLength } from '../base/limits.js';
import type { OpRecord } from './op.js';
import { checkMembers, isObject, option } from '../base/options.js';
import { invalid, printable, show } from '../base/status.js';
import type { TensorData } from '../base/dtype.js';
import type { KernelDefinition } from '../core/kernel-table.js';
import type { ModuleRef } from './modules.js';

/** The version of the contract between the SDK and its plugins. Additions keep it. */
export const API_VERSION = 1;

/** Valid until `setup` ends. `ctx.use` waits for every registration, whether `setup` does or not. */
export interface PluginHost {
  readonly apiVersion: number;
  readonly context: Context;
  registerDevice<Payload, Methods>(device: Eventually<Device<Payload, Methods>>): Promise<DeviceHandle<Methods>>;
  /** A record given by module also runs on a CPU device's own thread. */
  registerOp(op: OpRecord | ModuleRef): Promise<void>;
  registerKernel<Payload = TensorData, State = unknown>(kernel: KernelDefinition<Payload, State>): Promise<void>;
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

const MEMBERS = {
  name: option.required(option.string),
  apiVersion: option.required(
    option.rule(`the number ${API_VERSION}, which the SDK exports as API_VERSION`, (v) => typeof v === 'number'),
  ),
  setup: option.required(option.function),
};

export function checkPlugin(plugin: unknown): asserts plugin is Plugin {
  if (!isObject(plugin)) {
    throw invalid(
      `${show(plugin)} is not a plugin. ${typeof plugin === 'function' ? 'Call the factory first.' : 'Make one with definePlugin.'}`,
    );
  }
  if ('copyIn' in plugin && !('setup' in plugin))
    throw invalid(`${show(plugin.name)} is a device, not a plugin. Add it with ctx.register.`);
  if (typeof plugin.name === 'string') checkNameLength("A plugin's name", plugin.name);
  checkMembers(typeof plugin.name === 'string' ? `Plugin ${printable(plugin.name)}` : 'A plugin', plugin, MEMBERS);
}

/** Checks a plugin. It may have further members of its own. */
export function definePlugin<P extends Plugin>(plugin: P & Plugin): P {
  checkPlugin(plugin);
  return plugin;
}
