// A registered device: its place among the others, and whether it is still working.
import { Lane } from '../base/async/lane.js';
import { ALL_TYPES, isNarrow, VALUE_TYPES, type DType } from '../base/dtype.js';
import { shortName, type DeviceName } from '../base/names.js';
import { checkValue, option } from '../base/options.js';
import { invalid, StatusError, statusOf } from '../base/status.js';
import type { DeviceState } from '../contract/context.js';
import type { CustomDevice, Device, DeviceHost, DeviceProperties, PhysicalDevice } from '../contract/device.js';
import type { OpSpec } from '../contract/op.js';
import { EagerCompiler } from './compiler.js';
import { ConstantCache } from './constant-cache.js';
import { DeviceCalls } from './device-calls.js';
import { Hooks, unchanged } from './hooks.js';
import { Runners } from './runners.js';
import type { Runtime } from './runtime.js';
import { Store } from './storage.js';

/** Ending a thread waits for the native call that it is in, however little time the queued work was given. */
const MIN_DISPOSE_MS = 5000;

/** The SDK keeps these two current. As getters they would make every access to the host slow. */
export type LiveHost = DeviceHost & { timeoutMs: number; timing: boolean };

export class Driver {
  readonly name: string;
  readonly isCustom: boolean;
  /** The device at the bottom of its stack of wrappers: itself, unless it has `over`. */
  readonly backing: Driver;
  readonly lane: Lane;
  readonly store: Store;
  readonly host: LiveHost;
  readonly hooks: Hooks;
  readonly calls: DeviceCalls;
  readonly runners: Runners;
  compiler: EagerCompiler | undefined;
  readonly constants = new ConstantCache();
  /** What the device says of itself once it is open. */
  properties: DeviceProperties | undefined;
  /** Bytes that its tensors may take, if it has memory of its own. */
  capacity = Infinity;
  /** Why it takes no more calls. */
  failure: StatusError | undefined;
  isRegistered = false;
  /** It has reported a failure through `host.fail`, so some payloads may only fail when they are read. */
  hasFailedLate = false;
  /** A new one each time that it may have lost its tensors. */
  registration = Symbol();
  #closed = false;
  #storesAll = false;

  constructor(
    readonly runtime: Runtime,
    readonly definition: Device,
    readonly parsedName: DeviceName,
    readonly over: Driver | undefined,
    readonly components: readonly Driver[],
    createHost: (driver: Driver) => LiveHost,
  ) {
    // As a property key it is interned, which makes the many comparisons of names quick.
    this.name = Object.keys({ [parsedName.toString()]: true })[0];
    this.isCustom = definition.kind === 'custom';
    this.backing = over?.backing ?? this;
    this.lane = new Lane(runtime.scheduler, this.isCustom);
    this.store = new Store(!this.isCustom && parsedName.job === 'localhost' ? runtime.localMemory : undefined);
    this.hooks = new Hooks(this);
    this.calls = new DeviceCalls(this, this.hooks);
    this.host = createHost(this);
    this.runners = new Runners(this);
  }

  /** Follows `open`, before which a device may not know its hardware, nor one on another thread its members. */
  readMembers(): void {
    this.compiler = EagerCompiler.for(this);
    this.#storesAll = ALL_TYPES.every((dtype) => this.stores(dtype));
    this.properties = this.hooks.ask('properties', () => this.definition.properties);
    const { memoryBytes } = this.properties ?? {};
    if (memoryBytes === undefined || this.isCustom || this.physical.hostMemory) return;
    checkValue(
      `Device ${this.label}`,
      'properties.memoryBytes',
      memoryBytes,
      option.rule('a number of bytes', (bytes) => typeof bytes === 'number' && bytes >= 0),
    );
    this.capacity = memoryBytes;
    this.store.total = { bytes: 0 };
  }

  get label(): string {
    return shortName(this.name);
  }

  get state(): DeviceState {
    return this.#closed ? 'closed' : this.failure ? 'lost' : 'ready';
  }

  get physical(): PhysicalDevice {
    return this.definition as PhysicalDevice;
  }

  get custom(): CustomDevice {
    return this.definition as CustomDevice;
  }

  /** Its tensors are whole values that have layouts, as on a mesh. */
  get hasLayouts(): boolean {
    return this.isCustom && this.custom.layoutOf !== undefined;
  }

  /** Its tensors are one value for each component, as on a parallel device. */
  get hasParts(): boolean {
    return this.components.length > 0 && !this.hasLayouts;
  }

  /** How full its queues are. Above 1, callers are held back. */
  get load(): number {
    try {
      const load = this.failure ? 0 : (this.physical.load?.() ?? 0);
      return Math.max(this.lane.load, typeof load === 'number' ? load : this.hooks.atOnce('load', load));
    } catch (thrown) {
      this.lose(this.hooks.stamp(thrown, 'load'));
      return 0;
    }
  }

  /** Follows each call that may have queued something. */
  noteLoad(): void {
    if (this.load > 1) this.runtime.crowded.add(this);
  }

  /** Whether it is `other`, or a wrapper somewhere above it. */
  covers(other: Driver): boolean {
    return this === other || (this.over?.covers(other) ?? false);
  }

  stores(dtype: DType): boolean {
    const { dtypes } = this.definition;
    return dtypes ? dtype === 'resource' || dtypes.includes(dtype) : !isNarrow(dtype);
  }

  /** Where a value that is meant for it is kept. Without fallback, copying it there gives the error. */
  homeFor(dtype: DType): Driver {
    const { devices, options } = this.runtime;
    return this.isCustom || this.stores(dtype) || !options.fallback ? this : devices.host;
  }

  /** A dtype of the op that it does not store. Host inputs do not count. */
  unstoredTypeOf({ inputs, outputs }: Pick<OpSpec, 'inputs' | 'outputs'>): DType | undefined {
    if (this.#storesAll) return undefined;
    for (const { dtype, value } of inputs) if (value === undefined && !this.stores(dtype)) return dtype;
    for (const { dtype } of outputs) if (!this.stores(dtype)) return dtype;
    return undefined;
  }

  /** The error for a tensor of a dtype that it does not store. */
  cannotStore(dtype: DType): StatusError {
    const stored = (this.definition.dtypes ?? VALUE_TYPES).join(' or ');
    const listing = this.isCustom ? ` If the device can handle ${dtype}, list that in its dtypes.` : '';
    return invalid(
      `${this.label} does not store ${dtype}. Cast the tensor to ${stored}, or keep it on the host.${listing}`,
    );
  }

  /** Gives up the copies that it keeps of tensors elsewhere, and of constants. */
  dropMirrors(): void {
    for (const source of this.store.mirrored) source.dropMirror(this);
    this.constants.clear();
  }

  /** Fails its pending and later calls. */
  lose(reason: unknown): StatusError {
    const { code, message } = statusOf(reason);
    const text = `${this.label} is lost: ${typeof reason === 'string' ? reason : message}`;
    return this.#stop(
      new StatusError(code === 'DEADLINE_EXCEEDED' ? code : 'UNAVAILABLE', text, { device: this.name, cause: reason }),
    );
  }

  /** Takes calls again. What can be made anew is: mirrors, and the constants of traced functions. */
  recover(): void {
    if (!this.isRegistered) return;
    this.failure = undefined;
    this.dropMirrors();
    this.compiler?.clear();
    for (const device of this.runtime.devices.all) if (device.#restsOn(this)) device.registration = Symbol();
    this.runtime.epoch++;
  }

  #restsOn(other: Driver): boolean {
    return this.covers(other) || this.backing.components.some((component) => component.#restsOn(other));
  }

  /** Releases every payload and disposes of the device. Tensors that were on it then fail with `error`. */
  async close(error: StatusError, timeoutMs: number): Promise<void> {
    this.compiler?.clear();
    this.#stop(error);
    this.runtime.scheduler.advance();
    this.dropMirrors();
    this.store.evacuate(this.failure!);
    this.runtime.crowded.delete(this);
    this.runners.clear();
    this.#closed = true;
    if (!this.definition.dispose) return;
    const disposed = this.hooks.guard(
      'dispose',
      undefined,
      () => this.definition.dispose!(this.host),
      unchanged,
      Math.max(timeoutMs, MIN_DISPOSE_MS),
    );
    await this.runtime.scheduler.wait(disposed);
  }

  #stop(error: StatusError): StatusError {
    this.failure ??= error;
    this.hooks.abandon(this.failure);
    return this.failure;
  }
}
