// The context: a program's way to its devices, tensors and scopes.
import { isThenable, onRejection } from '../base/async/future.js';
import type { Device, DeviceHandle, Eventually } from '../contract/device.js';
import type { DeviceState } from '../core/driver.js';
import {
  checkRemovable,
  clearCaches,
  closeAll,
  DEFAULT_CLOSE_TIMEOUT_MS,
  drain,
  made,
  register,
  stackOf,
  unregister,
} from './lifecycle.js';
import { memoryOf, type MemoryReport } from '../core/memory.js';
import type { Request } from '../core/registry.js';
import { whenRoom } from '../core/backpressure.js';
import { labelError } from '../dispatch/call.js';
import { admit, dispatch, readWhereItIs } from '../dispatch/dispatcher.js';
import { explain, type Explanation } from '../dispatch/explain.js';
import { adoptMemory, createLiteral } from '../dispatch/literals.js';
import { placeByRequest } from '../dispatch/placement.js';
import { COPY_POLICIES, tidy, type CopyPolicy } from '../core/scope.js';
import type { Observer } from '../core/placement-log.js';
import type { FileSystem } from '../contract/files.js';
import { createFunction, type FunctionOptions, type TracedFunction } from '../graph/function.js';
import type { Attrs } from '../contract/attrs.js';
import { checkOptions, checkValue, option } from '../base/options.js';
import { install } from './install.js';
import type { Plugin } from '../contract/plugin.js';
import { DISPATCH_OPTIONS, Runtime, type DispatchOptions } from '../core/runtime.js';
import { invalid, show, statusOf } from '../base/status.js';
import { customGradient, type CustomGradient } from '../tape/custom-gradient.js';
import { Tape, type TapeOptions } from '../tape/tape.js';
import { isDataOf, VALUE_TYPES, type NumericData, type ValueType } from '../base/dtype.js';
import { checkTensor } from '../core/handle.js';
import { tensorsInside, type TensorTracker } from '../core/lifetimes.js';
import { toHostTensor } from '../base/literal.js';
import { checkShape, type Shape } from '../base/shape.js';
import {
  isTensor,
  isVariable,
  type DeviceRef,
  type Literal,
  type Operand,
  type Tensor,
  type Variable,
  type WaitOptions,
} from '../contract/tensor.js';
import { VariableHandle } from './variable.js';

export interface TidyOptions {
  /** For a library's own block: what wrappers and other custom devices make is left to the `tidy` around it, if any. */
  readonly spareDevices?: boolean;
}

export interface TensorOptions {
  /** Default: the nesting of the values. */
  readonly shape?: Shape;
  /** Default: that of a typed array; else float32 for numbers, int64 for bigints, bool or string. */
  readonly dtype?: ValueType;
  /** As if inside `ctx.device(device, ...)`. */
  readonly device?: DeviceRef;
}

export interface VariableOptions extends TensorOptions {
  /** Whether tapes watch it when it is read. Default: true. */
  readonly trainable?: boolean;
}

export interface AdoptOptions extends TensorOptions {
  /** Called exactly once, when nothing uses the memory any more; also if `adopt` throws. */
  readonly deallocator?: () => void;
}

export interface DeviceInfo {
  readonly name: string;
  readonly type: string;
  readonly kind: 'physical' | 'custom';
  readonly state: DeviceState;
}

export interface CurrentDevice {
  /** Full name. */
  readonly name: string;
  /** The full name that the scope asks for. Empty outside any scope. */
  readonly requested: string;
  /** Full names of its components, under any wrappers. Empty unless it is a group. */
  readonly components: readonly string[];
  /** Tells it from an earlier device of the same name, and from itself before it recovered: their tensors are lost. */
  readonly registration: symbol;
}

export interface CloseOptions {
  /** How long queued work may take before it is cancelled. Default: ten seconds. */
  readonly timeoutMs?: number;
}

const TENSOR_OPTIONS = { shape: option.any, dtype: option.oneOf(...VALUE_TYPES), device: option.device };
const CLOSE_OPTIONS = { timeoutMs: option.duration };

/** Owns devices, ops and scopes. Two contexts never meet. Programs make one with `createContext`. */
export class Context implements AsyncDisposable {
  readonly #runtime: Runtime;
  #closing: Promise<void> | undefined;

  /** A context whose host is `host`, which must be named `CPU:0` and should run every op. */
  static async create(host: Device, options: DispatchOptions = {}): Promise<Context> {
    checkOptions('createContext', options, DISPATCH_OPTIONS);
    const context = new Context(options);
    await context.register(host);
    if (context.#runtime.devices.host?.isCustom === false) return context;
    await context.close();
    throw invalid(`createContext: the host is ${host.name}. Give a physical device named CPU:0.`);
  }

  private constructor(options: DispatchOptions) {
    this.#runtime = new Runtime(this, options);
  }

  /** Adds a device. If that fails, the device is disposed. */
  async register<Payload, Methods>(device: Eventually<Device<Payload, Methods>>): Promise<DeviceHandle<Methods>> {
    return (await register(this.#runtime, isThenable(device) ? await made(device) : device)) as DeviceHandle<Methods>;
  }

  /**
   * Lets the device's queued work end, then disposes of it and frees its name. Tensors left on it are lost. Those of a
   * list go in its order, and none goes if one is refused.
   */
  async unregister(device: DeviceRef | readonly DeviceRef[], options?: CloseOptions): Promise<void> {
    checkOptions('unregister', options, CLOSE_OPTIONS);
    const runtime = this.#open();
    // Unlike `flat`, this stops at the first hole of a sparse list.
    const list = (Array.isArray(device) ? device : [device]) as readonly DeviceRef[];
    const drivers = Array.from(list, (each) => runtime.devices.get(each));
    drivers.forEach((driver, k) => checkRemovable(runtime, driver, drivers.slice(0, k)));
    for (const driver of drivers) await unregister(runtime, driver, options?.timeoutMs ?? DEFAULT_CLOSE_TIMEOUT_MS);
  }

  /** Runs a plugin's `setup`. If that fails, nothing of the plugin stays. */
  use(plugin: Plugin): Promise<void> {
    return install(this.#runtime, plugin);
  }

  /** Lets queued work end, then deletes the states that plugins' kernels have created. */
  async clearCaches(): Promise<void> {
    const runtime = this.#open();
    await runtime.scheduler.wait(clearCaches(runtime));
  }

  listDevices(): DeviceInfo[] {
    return this.#runtime.devices.all.map(({ name, parsedName, isCustom, state }) => ({
      name,
      type: parsedName.type!,
      kind: isCustom ? 'custom' : 'physical',
      state,
    }));
  }

  /** The file system that a plugin has registered for a URL scheme, such as `s3`. */
  fileSystem(scheme: string): FileSystem | undefined {
    checkValue('fileSystem', 'the scheme', scheme, option.string);
    return this.#open().fileSystems.get(scheme.toLowerCase());
  }

  /** A tensor from a scalar, a nested array, or a flat or typed array with a shape. The values are copied. */
  tensor(values: Literal, options?: TensorOptions): Tensor {
    const runtime = this.#runtime;
    if (options !== undefined) checkOptions('tensor', options, TENSOR_OPTIONS);
    admit(runtime);
    try {
      const shape = options?.shape === undefined ? undefined : checkShape(options.shape);
      const tensor = createLiteral(runtime, values, options?.dtype, shape, this.#request(options?.device));
      return runtime.lifetimes.track(tensor, runtime.scopes.current().tidy);
    } catch (error) {
      throw labelError(runtime, error, 'Const', 'tensor');
    }
  }

  /** Like `tensor`, but without a copy where the device allows. Leave `data` unchanged until the deallocator runs. */
  adopt(data: NumericData, options?: AdoptOptions): Tensor {
    const runtime = this.#runtime;
    let deallocator = typeof options?.deallocator === 'function' ? options.deallocator : undefined;
    const warn = (thrown: unknown): void =>
      runtime.options.onWarning(`A deallocator failed: ${statusOf(thrown).message}`);
    const onFree = (): void => {
      const once = deallocator;
      deallocator = undefined;
      try {
        onRejection(once?.(), warn);
      } catch (thrown) {
        warn(thrown);
      }
    };
    try {
      checkOptions('adopt', options, { ...TENSOR_OPTIONS, deallocator: option.function });
      admit(runtime);
      const shape = options?.shape === undefined ? undefined : checkShape(options.shape);
      const memory = ArrayBuffer.isView(data) ? toHostTensor(data, options?.dtype, shape, true) : undefined;
      if (!memory || !isDataOf(memory.dtype, data)) {
        throw invalid(
          `adopt: the memory is ${show(data)}. Give the typed array of its dtype, or let ctx.tensor convert it.`,
        );
      }
      const tensor = adoptMemory(runtime, { ...memory, data }, this.#request(options?.device), onFree);
      return runtime.lifetimes.track(tensor, runtime.scopes.current().tidy);
    } catch (error) {
      onFree();
      throw error;
    }
  }

  /** A variable on `device`, else on the scope's device, else where its initial value lives. */
  variable(initial: Operand, options?: VariableOptions): Variable {
    const runtime = this.#open();
    checkOptions('variable', options, { ...TENSOR_OPTIONS, trainable: option.boolean });
    const { trainable = true, device, ...literal } = options ?? {};
    const isLiteral = !isTensor(initial) && !isVariable(initial);
    if (!isLiteral && (literal.dtype ?? literal.shape) !== undefined) {
      throw invalid('variable: dtype and shape describe JavaScript values. Cast or reshape a tensor first.');
    }
    const request = this.#request(device);
    return tidy(runtime, { request, copyPolicy: 'silent', recording: undefined }, () => {
      const given = isLiteral ? this.tensor(initial, literal) : initial;
      const source = checkTensor(runtime, isVariable(given) ? given.handle : given, 'variable');
      const value = source.dtype === 'resource' ? readWhereItIs(source) : source;
      const home = request ?? runtime.devices.requestFor(value.device);
      return runtime.scopes.within({ request: home }, () => VariableHandle.create(runtime, value, trainable));
    });
  }

  /** Runs an op by TensorFlow's raw name, with list inputs flattened. It returns at once; reads wait. */
  execute(op: string, inputs: readonly Operand[], attrs?: Attrs): Tensor[] {
    return dispatch(this.#runtime, op, inputs, attrs);
  }

  /** One tensor on a group such as a parallel device, made of `parts`. */
  pack(device: DeviceRef, parts: readonly Operand[]): Tensor {
    return dispatch(this.#runtime, 'PackParts', parts, undefined, this.#open().devices.get(device))[0];
  }

  /** Where `execute` would run an op from here, why, and what it would copy. It runs nothing. */
  explain(op: string, inputs: readonly Operand[], attrs?: Attrs): Explanation {
    return explain(this.#open(), op, inputs, attrs, this.#request(undefined));
  }

  /** Where a literal would go from here: the scope's device, or else the default one. */
  currentDevice(): CurrentDevice {
    const request = this.#request(undefined);
    const { name, backing, registration } = placeByRequest(this.#open(), request).device;
    return { name, requested: request?.text ?? '', components: backing.host.components, registration };
  }

  /** Tells `observer` where each op, literal and copy went. Returns the function that stops it. */
  observe(observer: Observer): () => void {
    return this.#open('observe', observer).trail.observers.add(observer);
  }

  /** Runs `fn`, across its awaits, with its ops on `device`. The name merges onto the outer scope's; null clears that. */
  device<T>(device: DeviceRef | null, fn: () => T): T {
    const { scopes, devices } = this.#open('device', fn);
    return scopes.within(
      { request: device === null ? undefined : devices.enter(scopes.current().request, device) },
      fn,
    );
  }

  /** Runs `fn`, across its awaits, under another copy policy. */
  copyPolicy<T>(policy: CopyPolicy, fn: () => T): T {
    checkValue('copyPolicy', 'the policy', policy, option.oneOf(...COPY_POLICIES));
    return this.#open('copyPolicy', fn).scopes.within({ copyPolicy: policy }, fn);
  }

  /** Runs `fn`, then disposes of the tensors that it made, except variables, kept ones and those inside its result. */
  tidy<T>(fn: () => T, options?: TidyOptions): T {
    if (options !== undefined) checkOptions('tidy', options, { spareDevices: option.boolean });
    return tidy(this.#open('tidy', fn), {}, fn, !options?.spareDevices);
  }

  /** Runs `fn` outside all device, `tidy`, tape and copy-policy scopes, and outside any trace. */
  detached<T>(fn: () => T): T {
    const runtime = this.#open('detached', fn);
    return runtime.untraced(() => runtime.scopes.run(runtime.scopes.root, () => fn()));
  }

  /** Spares a tensor, or all those inside an array or object, from every `tidy`. */
  keep<T>(tensors: T): T {
    const runtime = this.#open();
    if (typeof tensors !== 'object' || tensors === null) checkTensor(runtime, tensors, 'keep');
    for (const tensor of tensorsInside(tensors)) runtime.lifetimes.keep(checkTensor(runtime, tensor, 'keep'));
    return tensors;
  }

  /** `f`, traced to a graph and compiled once for each signature of its arguments. It must not await or read tensors. */
  fn<Args extends unknown[], Result>(
    f: (...args: Args) => Result,
    options?: FunctionOptions,
  ): TracedFunction<Args, Result> {
    return createFunction(this.#open(), f, options);
  }

  tape(options?: TapeOptions): Tape {
    return new Tape(this.#open(), options);
  }

  /** Runs `forward` off all tapes, which see one op with the gradient that it returns. */
  customGradient<Value extends Tensor | readonly Tensor[]>(
    inputs: readonly (Tensor | Variable)[],
    forward: (...inputs: Tensor[]) => CustomGradient<Value>,
  ): Value {
    return customGradient(this.#open(), inputs, forward);
  }

  /** The program's live tensors and variables, and the bytes on physical devices. `detail` adds each device's own figures. */
  memory(options?: { readonly detail?: boolean }): MemoryReport {
    checkOptions('memory', options, { detail: option.boolean });
    return memoryOf(this.#runtime, options?.detail ?? false);
  }

  /** Notes where each new tensor is made, until it is stopped. That costs some microseconds a tensor. */
  trackTensors(): TensorTracker {
    return this.#open().lifetimes.startTracker();
  }

  /** Waits for the work queued so far, on all devices or on one and those below it. Throws failures that no read has. */
  async sync(options?: WaitOptions & { readonly device?: DeviceRef }): Promise<void> {
    checkOptions('sync', options, { device: option.device, signal: option.signal });
    const runtime = this.#open();
    const chosen = options?.device === undefined ? undefined : stackOf(runtime.devices.get(options.device));
    await runtime.scheduler.wait(drain(runtime, chosen ?? runtime.devices.all), options?.signal);
    runtime.failures.throwUnobserved((device) => chosen?.some(({ name }) => name === device) ?? true);
  }

  /** Resolves when every device's queue has room. A caller that awaits it before each batch of ops is not blocked. */
  async room(options?: WaitOptions): Promise<void> {
    checkOptions('room', options, { signal: option.signal });
    const runtime = this.#open();
    await runtime.scheduler.wait(whenRoom(runtime), options?.signal);
  }

  /** Lets queued work end, then frees every tensor and disposes of every device. */
  async close(options?: CloseOptions): Promise<void> {
    checkOptions('close', options, CLOSE_OPTIONS);
    const runtime = this.#runtime;
    runtime.closed = true;
    this.#closing ??= closeAll(runtime, options?.timeoutMs ?? DEFAULT_CLOSE_TIMEOUT_MS).finally(() => {
      runtime.scheduler.close();
      runtime.scopes.close();
    });
    await this.#closing;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  #open(method?: string, fn?: unknown): Runtime {
    this.#runtime.checkOpen();
    if (method !== undefined) checkValue(method, 'the function', fn, option.function);
    return this.#runtime;
  }

  #request(device: DeviceRef | undefined): Request | undefined {
    const { request } = this.#runtime.scopes.current();
    return device === undefined ? request : this.#runtime.devices.enter(request, device);
  }
}
