// Runs a plugin's `setup`, and takes back all that it did if it fails.
import { isThenable } from '../base/async/future.js';
import { ALL_TYPES } from '../base/dtype.js';
import { checkMembers, checkOptions, checkValue, isObject, option } from '../base/options.js';
import { StatusError, statusOf } from '../base/status.js';
import type { Device, DeviceHandle, Eventually } from '../contract/device.js';
import type { FileSystem } from '../contract/files.js';
import type { KernelCode, KernelDefinition } from '../contract/kernels.js';
import { loadModule, MODULE_REF, resolveModule, type ModuleRef } from '../contract/modules.js';
import type { OpRecord } from '../contract/op.js';
import { API_VERSION, type Plugin, type PluginHost } from '../contract/plugin.js';
import type { Runtime } from '../core/runtime.js';
import { checkPlugin } from './define-plugin.js';
import { DEFAULT_CLOSE_TIMEOUT_MS, made, register, unregister } from './lifecycle.js';

const TARGET = {
  op: option.required(option.string),
  deviceType: option.required(
    option.rule("a device type such as 'CPU', with no index", (v) => typeof v === 'string' && /^[A-Za-z]\w*$/.test(v)),
  ),
  dtypes: option.listOf(option.oneOf(...ALL_TYPES)),
  priority: option.rule('a finite number', Number.isFinite),
  label: option.string,
  hostInputs: option.listOf(option.string),
};
const CODE = {
  run: option.required(option.function),
  supports: option.function,
  create: option.function,
  delete: option.function,
};
const FILE_SYSTEM = { open: option.required(option.function), create: option.required(option.function) };
const SCHEME = option.rule(
  "a URL scheme such as 's3'",
  (value) => typeof value === 'string' && /^[a-z][a-z0-9+.-]+$/i.test(value),
);

export async function install(runtime: Runtime, plugin: Plugin): Promise<void> {
  runtime.checkOpen();
  checkPlugin(plugin);
  const { name, apiVersion } = plugin;
  if (apiVersion !== API_VERSION) {
    const remedy = apiVersion > API_VERSION ? 'Upgrade tensoryard.' : 'Upgrade the plugin.';
    throw new StatusError(
      'FAILED_PRECONDITION',
      `Plugin ${name} is for API version ${apiVersion}, but this SDK has version ${API_VERSION}. ${remedy}`,
    );
  }
  if (runtime.plugins.has(name))
    throw new StatusError('ALREADY_EXISTS', `Plugin ${name} is already in use in this context. Use it once.`);
  runtime.plugins.add(name);
  const installation = new Installation(runtime, name);
  try {
    await installation.run(plugin);
  } catch (cause) {
    await installation.undo();
    runtime.plugins.delete(name);
    const { code, message } = statusOf(cause);
    throw new StatusError(code, `Plugin ${name} failed in setup: ${message}`, { hook: 'setup', cause });
  }
}

/** A registration that may still be under way. Its failure fails the plugin, unless `setup` has looked at it. */
class Registration<T> extends Promise<T> {
  seen = false;

  static override get [Symbol.species](): PromiseConstructor {
    return Promise;
  }

  override then<A = T, B = never>(
    onValue?: ((value: T) => A | PromiseLike<A>) | null,
    onError?: ((error: unknown) => B | PromiseLike<B>) | null,
  ): Promise<A | B> {
    this.seen = true;
    return super.then(onValue, onError);
  }
}

class Installation {
  readonly #undo: (() => unknown)[] = [];
  readonly #started: { readonly work: Promise<unknown>; readonly registration: Registration<unknown> }[] = [];
  #state: 'open' | 'done' | 'undone' = 'open';

  constructor(
    readonly runtime: Runtime,
    readonly name: string,
  ) {}

  async run(plugin: Plugin): Promise<void> {
    const { timeoutMs } = this.runtime.options;
    let cancel = (): void => undefined;
    const late = new Promise<never>((_, reject) => {
      cancel = this.runtime.scheduler.setDeadline(timeoutMs, () =>
        reject(new StatusError('DEADLINE_EXCEEDED', `it did not end within ${timeoutMs} ms.`)),
      );
    });
    const setUp = async (): Promise<void> => {
      await plugin.setup(this.#host());
      for (const { work, registration } of this.#started)
        await (registration.seen ? work.catch(() => undefined) : work);
    };
    try {
      await Promise.race([setUp(), late]);
      this.#state = 'done';
    } finally {
      cancel();
    }
  }

  /** A registration that is still under way is undone when it completes. */
  async undo(): Promise<void> {
    this.#state = 'undone';
    for (const step of this.#undo.splice(0).reverse()) {
      try {
        await step();
      } catch (error) {
        this.runtime.options.onWarning(`Plugin ${this.name} could not be fully removed: ${statusOf(error).message}`);
      }
    }
  }

  #host(): PluginHost {
    const { placements, spans, context } = this.runtime;
    const observing =
      <T>(what: string, add: (observer: T) => () => void) =>
      (observer: T) => {
        this.#checkOpen(what);
        checkValue(what, 'the observer', observer, option.function);
        return this.#added(add(observer));
      };
    return {
      apiVersion: API_VERSION,
      context,
      registerDevice: (device) => this.#start('registerDevice', () => this.#addDevice(device)) as never,
      registerOp: (op) => this.#start('registerOp', () => this.#addOp(op)),
      registerKernel: (kernel) => this.#start('registerKernel', () => this.#addKernel(kernel)),
      registerFileSystem: (scheme, fileSystem) => this.#addFileSystem(scheme, fileSystem),
      observe: observing('observe', (observer) => placements.observers.add(observer)),
      observeSpans: observing('observeSpans', (observer) => spans.add(observer)),
    };
  }

  #checkOpen(what: string): void {
    if (this.#state === 'open') return;
    throw new StatusError(
      'FAILED_PRECONDITION',
      `Plugin ${this.name} called ${what} after its setup had ended. Call it inside setup.`,
    );
  }

  #added<Undo extends () => unknown>(undo: Undo): Undo {
    this.#undo.push(undo);
    if (this.#state === 'undone') void this.undo();
    return undo;
  }

  #start<T>(what: string, add: () => Promise<T>): Promise<T> {
    this.#checkOpen(what);
    const work = add();
    const registration = new Registration<T>((resolve, reject) => void work.then(resolve, reject));
    void Promise.prototype.then.call(registration, undefined, () => undefined);
    this.#started.push({ work, registration });
    return registration;
  }

  async #addDevice(given: Eventually<Device>): Promise<DeviceHandle> {
    const { runtime } = this;
    const device = isThenable(given) ? await made(given) : given;
    const newOps = (Array.isArray(device?.ops) ? (device.ops as OpRecord[]) : []).filter((record) =>
      runtime.ops.isFree(record?.name),
    );
    const handle = await register(runtime, device);
    const driver = runtime.devices.get(handle);
    this.#added(async () => {
      await unregister(runtime, driver, DEFAULT_CLOSE_TIMEOUT_MS);
      for (const record of newOps)
        if (!runtime.devices.all.some(({ definition }) => definition.ops?.includes(record)))
          runtime.ops.remove(record.name);
    });
    return handle;
  }

  async #addOp(op: OpRecord | ModuleRef): Promise<void> {
    const { ops } = this.runtime;
    let record = op as OpRecord;
    if (isObject(op) && 'module' in op) {
      checkOptions('registerOp', op, MODULE_REF);
      const source = resolveModule(op as ModuleRef);
      record = { ...((await loadModule(source)) as OpRecord), source };
    }
    const isNew = ops.isFree(record?.name);
    const replaces = isNew && ops.find(record?.name) !== undefined;
    ops.addAll([record]);
    // A traced graph may hold the standard op under this name.
    if (replaces) this.runtime.epoch++;
    if (isNew) this.#added(() => (replaces && this.runtime.epoch++, ops.remove(record.name)));
  }

  async #addKernel(definition: KernelDefinition<unknown>): Promise<void> {
    const byModule = isObject(definition) && 'module' in definition;
    checkOptions('registerKernel', definition, {
      ...TARGET,
      ...(byModule ? { ...MODULE_REF, loaded: option.object } : CODE),
    });
    const source = byModule ? resolveModule(definition as ModuleRef) : undefined;
    const code = (
      source ? ((definition as { loaded?: unknown }).loaded ?? (await loadModule(source))) : definition
    ) as KernelCode<unknown>;
    if (source) {
      checkValue(
        'registerKernel',
        `the export of ${source.module}`,
        code,
        option.rule('{ run, ... }, or a factory of that', isObject),
      );
      checkMembers(`registerKernel: in ${source.module}`, code, CODE);
    }
    const { op, dtypes, priority = 0, label, hostInputs } = definition;
    const deviceType = /^[cg]pu$/.test(definition.deviceType)
      ? definition.deviceType.toUpperCase()
      : definition.deviceType;
    const kernel = { op, deviceType, dtypes, priority, label, hostInputs, code, source, plugin: this.name };
    this.runtime.kernels.add(kernel);
    this.runtime.epoch++;
    this.#added(() => (this.runtime.epoch++, this.runtime.kernels.remove(kernel)));
  }

  #addFileSystem(scheme: string, fileSystem: FileSystem): void {
    const where = 'registerFileSystem';
    const { fileSystems } = this.runtime;
    this.#checkOpen(where);
    checkValue(where, 'the scheme', scheme, SCHEME);
    checkValue(where, 'the file system', fileSystem, option.object);
    checkMembers(where, fileSystem, FILE_SYSTEM);
    const key = scheme.toLowerCase();
    if (fileSystems.has(key))
      throw new StatusError('ALREADY_EXISTS', `${key}:// already has a file system. Choose another scheme.`);
    fileSystems.set(key, fileSystem);
    this.#added(() => fileSystems.delete(key));
  }
}
