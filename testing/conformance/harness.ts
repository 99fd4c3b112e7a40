// A context with the device under test in it, and the few things that checks do with one.
import {
  createContext,
  defineDevice,
  DeviceName,
  isNarrow,
  shortName,
  StatusError,
  type Context,
  type ContextOptions,
  type Device,
  type DeviceHost,
  type DType,
  type Eventually,
  type Explanation,
  type HostTensor,
  type PhysicalDevice,
  type Precision,
  type Tensor,
  type ValueType,
  type Variable,
} from '../../index.js';
import { Audit } from './audit.js';
import { HOST_CPU, valuesOf, type Case, type CaseInput } from './cases.js';
import { CheckError, NotApplicable } from './compare.js';
import { Watchdog, within } from './deadline.js';

export interface HarnessOptions {
  readonly factory: () => Eventually<Device>;
  readonly context: ContextOptions | undefined;
  readonly setup: ((ctx: Context) => unknown) | undefined;
  readonly timeoutMs: number;
  readonly precision: Precision | undefined;
}

/** Somewhere to run a case: the device under test, something built on it, or the reference. */
export class Target {
  constructor(
    readonly ctx: Context,
    readonly name: string,
    readonly deviceHost: DeviceHost,
  ) {}

  /** A host input, such as an axis, stays on CPU:0, as in a program. */
  homeOf(input: CaseInput): string {
    return input.host ? HOST_CPU : this.name;
  }

  put(input: CaseInput, device = this.homeOf(input)): Tensor {
    const { dtype, shape, data } = valuesOf(input);
    return this.ctx.tensor(data, { dtype: dtype as ValueType, shape, device });
  }

  /** A variable whose value nothing else holds. */
  variable(input: CaseInput): Variable {
    using initial = this.put(input);
    try {
      return this.ctx.variable(initial, { device: this.name });
    } catch (error) {
      throw error instanceof StatusError && error.code === 'UNIMPLEMENTED' ? new NotApplicable(error.message) : error;
    }
  }

  execute({ op, attrs }: Case, inputs: readonly Tensor[]): Tensor[] {
    return this.ctx.device(this.name, () => this.ctx.execute(op, inputs, attrs));
  }

  run(call: Case): Tensor[] {
    const inputs = call.inputs.map((input) => this.put(input));
    return this.execute(call, inputs);
  }

  /** A tensor's values, or on a group those of each part. All reads start before this returns. */
  read(tensor: Tensor): Promise<HostTensor[]> {
    return Promise.all(
      this.#partsOf(tensor).map(async (part) => ({ dtype: part.dtype, shape: part.shape, data: await part.data() })),
    );
  }

  readAll(tensors: readonly Tensor[]): Promise<HostTensor[][]> {
    return Promise.all(tensors.map((tensor) => this.read(tensor)));
  }

  /** How the physical devices under any wrappers and groups would run `call`. It runs nothing on them. */
  explain({ op, inputs, attrs }: Case): Explanation {
    const bottom = (each: Explanation): Explanation =>
      each.by === 'custom' && each.children.length > 0 ? bottom(each.children[0]) : each;
    return this.ctx.tidy(() => {
      const operands = inputs.map((input) => this.put(input, HOST_CPU));
      return bottom(this.ctx.device(this.name, () => this.ctx.explain(op, operands, attrs)));
    });
  }

  /** The same context, seen from another of its devices. */
  through(device: { readonly name: string }): Target {
    return new Target(this.ctx, shortName(device.name), this.deviceHost);
  }

  /** Of each tensor on `device`. Zero if they are whole values, as they are on a mesh too. */
  partCount(device: string): number {
    const { length } = this.deviceHost.componentsOf(device);
    return length > 0 && this.ctx.device(device, () => this.ctx.currentDevice().hasLayouts) ? 0 : length;
  }

  #partsOf(tensor: Tensor): Tensor[] {
    const num = this.partCount(tensor.device);
    if (num === 0) return [tensor];
    return this.ctx.execute('UnpackParts', [tensor], { num }).flatMap((part) => this.#partsOf(part));
  }
}

export class Harness extends Target {
  readonly #made: Tensor[] = [];

  static async open(options: HarnessOptions): Promise<Harness> {
    const { factory, context, setup, timeoutMs } = options;
    const ctx = await createContext({ threads: 1, ...context, timeoutMs });
    const watchdog = new Watchdog(timeoutMs);
    try {
      await within(timeoutMs, 'setup', setup?.(ctx));
      const device = await make(factory, watchdog);
      const audit = new Audit(device, watchdog, freeName(ctx, device.name));
      const { name } = await within(timeoutMs, 'Registration', ctx.register(audit.device));
      return new Harness(ctx, shortName(name), audit, watchdog, options);
    } catch (error) {
      await abandon(ctx, timeoutMs);
      throw error;
    }
  }

  private constructor(
    ctx: Context,
    name: string,
    readonly audit: Audit,
    readonly watchdog: Watchdog,
    readonly options: HarnessOptions,
  ) {
    super(ctx, name, audit.host!);
  }

  override put(input: CaseInput, device = this.homeOf(input)): Tensor {
    const tensor = super.put(input, device);
    if (device !== HOST_CPU) this.#made.push(tensor);
    return tensor;
  }

  override execute(call: Case, inputs: readonly Tensor[]): Tensor[] {
    const outputs = super.execute(call, inputs);
    this.#made.push(...outputs);
    return outputs;
  }

  /** One watchdog serves the many questions that a decomposition raises. */
  override explain(call: Case): Explanation {
    return this.watchdog.run(() => super.explain(call));
  }

  /** Whether more checks can run here. */
  get healthy(): boolean {
    return !this.watchdog.fired && this.ctx.listDevices().every(({ state }) => state === 'ready');
  }

  get precision(): Precision {
    return this.options.precision ?? (this.audit.device as PhysicalDevice).precision ?? {};
  }

  stores(dtype: DType): boolean {
    return this.audit.device.dtypes?.includes(dtype as ValueType) ?? !isNarrow(dtype);
  }

  /** Another device from the factory, not yet registered. */
  async another(name: string): Promise<Device> {
    return new Audit(await make(this.options.factory, this.watchdog), this.watchdog, name).device;
  }

  /** Registers another device from the factory, under an index that is free. */
  async addSibling(): Promise<Target> {
    return this.through(await this.ctx.register(await this.another(freeName(this.ctx, this.name))));
  }

  /** Runs `check`, then frees its tensors and throws what the device has done wrong in the meantime. */
  async tidy(check: () => Promise<void>): Promise<void> {
    const { ctx, watchdog } = this;
    try {
      await ctx.tidy(async () => {
        const start = this.#made.length;
        await watchdog.run(check);
        // Left to `tidy`, each release would start a watchdog of its own.
        await watchdog.run(() => {
          for (const tensor of this.#made.splice(start)) tensor.dispose();
          return ctx.sync();
        });
      });
    } catch (error) {
      // Late errors from this check must not be blamed on the next.
      if (this.healthy) await ctx.sync().catch(() => undefined);
      this.audit.faults.length = 0;
      throw watchdog.fired ?? error;
    }
    const [fault] = this.audit.faults.splice(0);
    if (fault) throw new CheckError(fault);
  }

  /** Closes the context whatever state it is in. */
  abandon(): Promise<void> {
    return abandon(this.ctx, this.options.timeoutMs);
  }
}

/** `name`, or if that is taken, as by CPU:0 or a plugin's device, the same with the next index that is free. */
export function freeName(ctx: Context, name: string): string {
  const taken = ctx.listDevices().map((device) => device.name);
  const rival = taken.find((other) => other === name || shortName(other) === name);
  if (rival === undefined) return name;
  const parsed = DeviceName.parse(rival);
  return freeName(ctx, new DeviceName({ ...parsed, index: parsed.index! + 1 }).toString());
}

async function make(factory: HarnessOptions['factory'], watchdog: Watchdog): Promise<Device> {
  const device = await within(watchdog.timeoutMs, 'The factory', watchdog.run(factory));
  return defineDevice(device as PhysicalDevice);
}

/** Ignores a failure to close, which `behaviour/shutdown` reports. */
function abandon(ctx: Context, timeoutMs: number): Promise<void> {
  return within(3 * timeoutMs, 'close', ctx.close({ timeoutMs })).catch(() => undefined);
}
