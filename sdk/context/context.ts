// The implementation of `Context`: it checks what the program passes, and hands each request to its layer.
import { isThenable, onRejection } from '../base/async/future.js';
import { ALL_TYPES, DTYPES, isDataOf, type NumericData } from '../base/dtype.js';
import { fromBits, toHostTensor, type Literal } from '../base/literal.js';
import { checkOptions, checkValue, option } from '../base/options.js';
import { checkShape } from '../base/shape.js';
import { invalid, show, SHOWN, statusOf } from '../base/status.js';
import type { Attrs } from '../contract/attrs.js';
import {
  COPY_POLICIES,
  type AdoptOptions,
  type CloseOptions,
  type Context as ContextInterface,
  type CopyPolicy,
  type CurrentDevice,
  type DeviceInfo,
  type DispatchOptions,
  type LiteralOptions,
  type MemoryReport,
  type TensorTracker,
  type TidyOptions,
  type VariableOptions,
} from '../contract/context.js';
import type { Device, DeviceHandle, Eventually } from '../contract/device.js';
import type { Explanation, Observer } from '../contract/explanation.js';
import type { FileSystem } from '../contract/files.js';
import type { FunctionOptions, TracedFunction } from '../contract/graph.js';
import type { OpRecord } from '../contract/op.js';
import type { Plugin } from '../contract/plugin.js';
import type { CustomGradient, Tape, TapeOptions } from '../contract/tape.js';
import {
  isTensor,
  isVariable,
  type DeviceRef,
  type Operand,
  type Tensor,
  type Variable,
  type WaitOptions,
} from '../contract/tensor.js';
import { whenRoom } from '../core/backpressure.js';
import { checkTensor } from '../core/handle.js';
import { tensorsInside } from '../core/lifetimes.js';
import { memoryOf } from '../core/memory.js';
import type { Request } from '../core/registry.js';
import { DISPATCH_OPTIONS, Runtime } from '../core/runtime.js';
import { tidy } from '../core/scope.js';
import { labelError } from '../dispatch/check.js';
import { beforeWork, dispatch, executeOn, moveTensor, readWhereItIs } from '../dispatch/dispatcher.js';
import { EAGER } from '../dispatch/eager.js';
import { explain } from '../dispatch/explain.js';
import { adoptMemory, createLiteral } from '../dispatch/literals.js';
import { placeByRequest } from '../dispatch/placement.js';
import { createFunction } from '../graph/function.js';
import { rehearse } from '../graph/rehearse.js';
import { customGradient } from '../tape/custom-gradient.js';
import { GradientTape } from '../tape/tape.js';
import { install } from './install.js';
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
import { VariableHandle } from './variable.js';

const TENSOR_OPTIONS = { shape: option.any, dtype: option.oneOf(...ALL_TYPES), device: option.device };
const LITERAL_OPTIONS = { ...TENSOR_OPTIONS, bits: option.boolean };
const OP_NAME = option.rule("an op's name, such as 'MatMul'", (value) => typeof value === 'string');
const CLOSE_OPTIONS = { timeoutMs: option.duration };

export class Context implements ContextInterface {
  readonly #runtime: Runtime;
  #closing: Promise<void> | undefined;

  /** A context whose host is `host`, which must be named `CPU:0` and should run every op. */
  static async create(host: Device, options: DispatchOptions = {}): Promise<ContextInterface> {
    checkOptions('createContext', options, DISPATCH_OPTIONS);
    const context = new Context(options);
    await context.register(host);
    if (context.#runtime.devices.host?.isCustom === false) return context;
    await context.close();
    throw invalid(`createContext: the host is ${host.name}. Give a physical device named CPU:0.`);
  }

  private constructor(options: DispatchOptions) {
    this.#runtime = new Runtime(this, options, { executeOn, moveTensor, rehearse }, EAGER);
  }

  async register<Payload, Methods>(device: Eventually<Device<Payload, Methods>>): Promise<DeviceHandle<Methods>> {
    return (await register(this.#runtime, isThenable(device) ? await made(device) : device)) as DeviceHandle<Methods>;
  }

  async unregister(device: DeviceRef | readonly DeviceRef[], options?: CloseOptions): Promise<void> {
    checkOptions('unregister', options, CLOSE_OPTIONS);
    const runtime = this.#open();
    // Unlike `flat`, this stops at the first hole of a sparse list.
    const list = (Array.isArray(device) ? device : [device]) as readonly DeviceRef[];
    const drivers = Array.from(list, (each) => runtime.devices.get(each));
    drivers.forEach((driver, k) => checkRemovable(runtime, driver, drivers.slice(0, k)));
    for (const driver of drivers) await unregister(runtime, driver, options?.timeoutMs ?? DEFAULT_CLOSE_TIMEOUT_MS);
  }

  use(plugin: Plugin): Promise<void> {
    return install(this.#runtime, plugin);
  }

  async clearCaches(): Promise<void> {
    const runtime = this.#open();
    await runtime.scheduler.wait(clearCaches(runtime));
  }

  listDevices(): DeviceInfo[] {
    return this.#runtime.devices.all.map(({ name, parsedName, isCustom, state, properties }) => ({
      name,
      type: parsedName.type!,
      kind: isCustom ? 'custom' : 'physical',
      state,
      ...(properties && { properties: { ...properties } }),
    }));
  }

  fileSystem(scheme: string): FileSystem | undefined {
    checkValue('fileSystem', 'the scheme', scheme, option.string);
    return this.#open().fileSystems.get(scheme.toLowerCase());
  }

  tensor(values: Literal, options?: LiteralOptions): Tensor {
    const runtime = this.#runtime;
    if (options !== undefined) checkOptions('tensor', options, LITERAL_OPTIONS);
    beforeWork(runtime);
    try {
      const shape = options?.shape === undefined ? undefined : checkShape(options.shape);
      const request = this.#request(options?.device);
      const given = options?.bits
        ? fromBits(values, options.dtype, shape)
        : toHostTensor(values, options?.dtype, shape, true);
      const tensor = createLiteral(runtime, given, given.data === values, request);
      return runtime.lifetimes.track(tensor, runtime.scopes.current().tidy);
    } catch (error) {
      throw labelError(runtime, error, 'Const', 'tensor');
    }
  }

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
      beforeWork(runtime);
      const shape = options?.shape === undefined ? undefined : checkShape(options.shape);
      const isBits = options?.dtype !== undefined && DTYPES[options.dtype].encode !== undefined;
      const memory = ArrayBuffer.isView(data)
        ? (isBits ? fromBits : toHostTensor)(data, options?.dtype, shape, true)
        : undefined;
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

  variable(initial: Operand, options?: VariableOptions): Variable {
    const runtime = this.#open();
    checkOptions('variable', options, { ...LITERAL_OPTIONS, trainable: option.boolean });
    const { trainable = true, device, ...literal } = options ?? {};
    const isLiteral = !isTensor(initial) && !isVariable(initial);
    if (!isLiteral && (literal.dtype ?? literal.shape ?? literal.bits) !== undefined) {
      throw invalid('variable: dtype and shape describe JavaScript values. Cast or reshape a tensor first.');
    }
    const request = this.#request(device);
    return tidy(runtime, { request, copyPolicy: 'silent', recorder: undefined }, () => {
      const given = isLiteral ? this.tensor(initial, literal) : initial;
      const source = checkTensor(runtime, isVariable(given) ? given.handle : given, 'variable');
      const value = source.dtype === 'resource' ? readWhereItIs(source) : source;
      const home = request ?? runtime.devices.requestFor(value.device);
      return runtime.scopes.within({ request: home }, () => VariableHandle.create(runtime, value, trainable));
    });
  }

  execute(op: string, inputs: readonly Operand[], attrs?: Attrs): Tensor[] {
    return dispatch(this.#runtime, op, inputs, attrs);
  }

  pack(device: DeviceRef, parts: readonly Operand[]): Tensor {
    return dispatch(this.#runtime, 'PackParts', parts, undefined, this.#open().devices.get(device))[0];
  }

  explain(op: string, inputs: readonly Operand[], attrs?: Attrs): Explanation {
    checkValue('explain', 'the op', op, OP_NAME);
    return explain(this.#open(), op, inputs, attrs, this.#request(undefined));
  }

  /** @internal */
  get [SHOWN](): string {
    return 'a context';
  }

  findOp(name: string): OpRecord | undefined {
    return this.#open().ops.find(name)?.record;
  }

  currentDevice(): CurrentDevice {
    const request = this.#request(undefined);
    const { name, backing, registration } = placeByRequest(this.#open(), request).device;
    const { host, hasLayouts } = backing;
    return { name, requested: request?.text ?? '', components: host.components, hasLayouts, registration };
  }

  observe(observer: Observer): () => void {
    return this.#open('observe', observer).placements.observers.add(observer);
  }

  device<T>(device: DeviceRef | null, fn: () => T): T {
    const { scopes, devices } = this.#open('device', fn);
    return scopes.within(
      { request: device === null ? undefined : devices.enter(scopes.current().request, device) },
      fn,
    );
  }

  copyPolicy<T>(policy: CopyPolicy, fn: () => T): T {
    checkValue('copyPolicy', 'the policy', policy, option.oneOf(...COPY_POLICIES));
    return this.#open('copyPolicy', fn).scopes.within({ copyPolicy: policy }, fn);
  }

  tidy<T>(fn: () => T, options?: TidyOptions): T {
    if (options !== undefined) checkOptions('tidy', options, { spareDevices: option.boolean });
    return tidy(this.#open('tidy', fn), {}, fn, !options?.spareDevices);
  }

  detached<T>(fn: () => T): T {
    const runtime = this.#open('detached', fn);
    return runtime.untraced(() => runtime.scopes.run(runtime.scopes.root, () => fn()));
  }

  keep<T>(tensors: T): T {
    const runtime = this.#open();
    if (typeof tensors !== 'object' || tensors === null) checkTensor(runtime, tensors, 'keep');
    for (const tensor of tensorsInside(tensors)) runtime.lifetimes.keep(checkTensor(runtime, tensor, 'keep'));
    return tensors;
  }

  fn<Args extends unknown[], Result>(
    f: (...args: Args) => Result,
    options?: FunctionOptions,
  ): TracedFunction<Args, Result> {
    return createFunction(this.#open(), f, options);
  }

  tape(options?: TapeOptions): Tape {
    return new GradientTape(this.#open(), options);
  }

  customGradient<Value extends Tensor | readonly Tensor[]>(
    inputs: readonly (Tensor | Variable)[],
    forward: (...inputs: Tensor[]) => CustomGradient<Value>,
  ): Value {
    return customGradient(this.#open(), inputs, forward);
  }

  memory(options?: { readonly detail?: boolean }): MemoryReport {
    checkOptions('memory', options, { detail: option.boolean });
    return memoryOf(this.#runtime, options?.detail ?? false);
  }

  trackTensors(): TensorTracker {
    return this.#open().lifetimes.startTracker();
  }

  async sync(options?: WaitOptions & { readonly device?: DeviceRef }): Promise<void> {
    checkOptions('sync', options, { device: option.device, signal: option.signal });
    const runtime = this.#open();
    const chosen = options?.device === undefined ? undefined : stackOf(runtime.devices.get(options.device));
    await runtime.scheduler.wait(drain(runtime, chosen ?? runtime.devices.all), options?.signal);
    // A thread that had finished already was not waited for, so its earlier answers may still hold tensors.
    runtime.scheduler.advance();
    runtime.failures.throwUnobserved((device) => chosen?.some(({ name }) => name === device) ?? true);
  }

  async room(options?: WaitOptions): Promise<void> {
    checkOptions('room', options, { signal: option.signal });
    const runtime = this.#open();
    await runtime.scheduler.wait(whenRoom(runtime), options?.signal);
  }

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
