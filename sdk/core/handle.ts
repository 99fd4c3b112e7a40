// The implementation of `Tensor`.
import { inspect, type InspectOptions } from 'node:util';
import { chain, type Eventual } from '../base/async/future.js';
import { TENSOR_BRAND } from '../base/brands.js';
import { decodeData, isNarrow, type DType, type TensorData } from '../base/dtype.js';
import { checkNestable, nest, type NestedArray } from '../base/literal.js';
import { shortName } from '../base/names.js';
import { checkOptions, option, type OptionRule } from '../base/options.js';
import { formatSpec, type Shape } from '../base/shape.js';
import { invalid, show, StatusError } from '../base/status.js';
import type { Context } from '../contract/context.js';
import { isTensor, type DeviceRef, type ReadOptions, type Tensor, type WaitOptions } from '../contract/tensor.js';
import type { Driver } from './driver.js';
import type { Owner } from './lifetimes.js';
import { describeTensor, primitiveOf } from './print.js';
import { readValues, whenReady } from './read.js';
import type { Runtime } from './runtime.js';
import type { Storage } from './storage.js';
import type { TapeNode } from './tape-node.js';

const WAIT_OPTIONS = { signal: option.signal };
const READ_OPTIONS = { bits: option.boolean };
const DATA_OPTIONS = { ...WAIT_OPTIONS, ...READ_OPTIONS };

export class TensorHandle implements Tensor {
  disposed = false;
  /** Set while the program, rather than the SDK or a device, holds it. */
  owner: Owner | undefined = undefined;
  /** Its identity on tapes, once one has watched it. */
  node: TapeNode | undefined = undefined;
  /** The twin that the finalizer disposes in its place. A twin points at itself. */
  guard: TensorHandle | undefined = undefined;

  /** Takes over one reference to `storage`. `shape` is frozen. */
  constructor(
    readonly dtype: DType,
    readonly shape: Shape,
    public storage: Storage,
  ) {}

  get [TENSOR_BRAND](): true {
    return true;
  }

  get runtime(): Runtime {
    return this.storage.device.runtime;
  }

  get context(): Context {
    return this.storage.device.runtime.context;
  }

  get device(): string {
    return this.storage.device.name;
  }

  get backingDevice(): string {
    return this.backing.name;
  }

  get layout(): string | undefined {
    const { device, payload, layout } = this.storage;
    if (!device.backing.hasLayouts) return undefined;
    if (device.over) return layout ?? this.inner?.layout;
    return this.#hasPayload ? device.hooks.ask('layoutOf', () => device.custom.layoutOf!(payload)) : undefined;
  }

  get failed(): boolean {
    if (this.disposed) return false;
    if (this.storage.error) return true;
    return this.contents?.some((part) => part.failed) ?? false;
  }

  get backing(): Driver {
    const { device } = this.storage;
    return device.over ? (this.inner?.backing ?? device.backing.homeFor(this.dtype)) : device;
  }

  /** On a wrapper, the tensor inside, once it is there. Borrowed. */
  get inner(): TensorHandle | undefined {
    const { device, payload } = this.storage;
    if (!device.over || !this.#hasPayload) return undefined;
    return device.calls.open('unwrap', payload) as TensorHandle;
  }

  /** On a group, the tensors inside, once they are there. Borrowed. */
  get parts(): readonly TensorHandle[] | undefined {
    const { device, payload } = this.storage;
    if (!device.custom.unpack || !this.#hasPayload) return undefined;
    return device.calls.open('unpack', payload) as TensorHandle[];
  }

  /** What is inside a wrapper's or a group's tensor, once it is there. Borrowed. */
  get contents(): readonly TensorHandle[] | undefined {
    const { inner } = this;
    return inner ? [inner] : this.parts;
  }

  /** For a variable's handle on a physical device, its value if it has one. Borrowed. */
  get assigned(): TensorHandle | undefined {
    const { cell } = this.storage;
    return cell?.value && new TensorHandle(cell.dtype, cell.value.shape, cell.value.storage);
  }

  get #hasPayload(): boolean {
    return (this.storage.base ?? this.storage).slot >= 0;
  }

  /** Another handle to the same storage, which no tape knows. */
  share(): TensorHandle {
    return new TensorHandle(this.dtype, this.shape, this.storage.retain());
  }

  /** A borrowed handle that the program does not know, so that holding it does not keep this one from the collector. */
  unowned(): TensorHandle {
    return new TensorHandle(this.dtype, this.shape, this.storage);
  }

  to(device: DeviceRef): Tensor {
    this.runtime.checkOpen();
    return this.runtime.dispatcher.moveTensor(checkTensor(this.runtime, this, 'to'), this.runtime.devices.get(device));
  }

  ready(options?: WaitOptions): Promise<void> {
    return this.#wait('ready', options, WAIT_OPTIONS, () => whenReady(this));
  }

  data(options?: WaitOptions & ReadOptions): Promise<TensorData> {
    return this.#wait('data', options, DATA_OPTIONS, () => this.#read(options));
  }

  async array(options?: WaitOptions): Promise<NestedArray> {
    checkNestable(this);
    return nest({
      dtype: this.dtype,
      shape: this.shape,
      data: await this.#wait('array', options, WAIT_OPTIONS, () => this.#read(undefined)),
    });
  }

  dataSync(options?: ReadOptions): TensorData {
    const { runtime } = this;
    try {
      if (options !== undefined) checkOptions('dataSync', options, READ_OPTIONS);
      runtime.checkOpen();
      return runtime.scheduler.block(checkTensor(runtime, this, 'dataSync').#read(options), 'dataSync');
    } catch (error) {
      runtime.failures.observe(error);
      throw error;
    }
  }

  dispose(): void {
    if (this.disposed) return;
    this.disposed = true;
    if (this.owner) this.storage.device.runtime.lifetimes.untrack(this);
    this.node?.release();
    this.storage.release();
  }

  [Symbol.dispose](): void {
    this.dispose();
  }

  /** As in `Tensor float32[2,3] on CPU:0`. It reads nothing. */
  toString(): string {
    const { layout } = this;
    return `Tensor ${formatSpec(this)} on ${shortName(this.device)}${layout ? ` as ${layout}` : ''}`;
  }

  [Symbol.toPrimitive](hint: string): string {
    return primitiveOf(this.toString(), hint, 'await t.array()');
  }

  toJSON(): { dtype: DType; shape: Shape; device: string } {
    return { dtype: this.dtype, shape: this.shape, device: this.device };
  }

  [inspect.custom](_depth: number, options: InspectOptions): string {
    return describeTensor(this, this.toString(), options);
  }

  #read(options: ReadOptions | undefined): Eventual<TensorData> {
    const data = readValues(this, 'own');
    return options?.bits || !isNarrow(this.dtype) ? data : chain(data, (bits) => decodeData(this.dtype, bits));
  }

  async #wait<T>(
    what: string,
    options: WaitOptions | undefined,
    rules: Readonly<Record<string, OptionRule>>,
    start: () => Eventual<T>,
  ): Promise<T> {
    const { runtime } = this;
    try {
      if (options !== undefined) checkOptions(what, options, rules);
      runtime.checkOpen();
      checkTensor(runtime, this, what);
      return await runtime.scheduler.wait(start(), options?.signal);
    } catch (error) {
      runtime.failures.observe(error);
      throw error;
    }
  }
}

/** Checks that `value` is a live tensor of this context. */
export function checkTensor(runtime: Runtime, value: unknown, where: string): TensorHandle {
  if (value instanceof TensorHandle && value.runtime === runtime) {
    if (!value.disposed) return value;
    const message =
      value.dtype === 'resource'
        ? 'the variable was disposed. Make a new one.'
        : `${value.toString()} was disposed. To keep a tensor past ctx.tidy, return it or pass it to ctx.keep.`;
    throw new StatusError('FAILED_PRECONDITION', `${where}: ${message}`);
  }
  if (!isTensor(value)) throw invalid(`${where}: ${show(value)} is not a tensor. Make one with ctx.tensor.`);
  throw invalid(
    `${where}: this ${formatSpec(value)} tensor belongs to another context. Read its data and make a tensor in this one.`,
  );
}

/** Whether any of the tensor's values will only exist when a graph runs. */
export function isTraced(tensor: TensorHandle): boolean {
  const { origin, device } = tensor.storage;
  return origin === 'traced' || (device.custom.traceable === true && (tensor.parts?.some(isTraced) ?? false));
}

export function disposeAll(tensors: readonly (Tensor | null | undefined)[]): void {
  for (let i = 0; i < tensors.length; i++) tensors[i]?.dispose();
}

/** Shapes are shared between tensors, so none may change. */
export function freezeShape(shape: Shape): Shape {
  return Object.isFrozen(shape) ? shape : Object.freeze(shape);
}
