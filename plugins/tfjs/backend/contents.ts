// The values behind one TF.js data id, wherever they are.
import type { DataType } from '@tensorflow/tfjs-core';
import {
  DeviceName,
  sizeOf,
  StatusError,
  type Context,
  type CurrentDevice,
  type Shape,
  type Tensor,
  type ValueType,
} from '../../../sdk/index.js';
import { valuesAs, type Values } from '../library.js';

/** Up to this many elements always stay on the host as well, where indices can be checked and reads need no wait. */
const KEPT_ELEMENTS = 1024;

export const isPlaceable = (dtype: string): dtype is DataType & ValueType =>
  dtype === 'float32' || dtype === 'int32' || dtype === 'bool';

/** A tensor, by the device that was asked for. */
interface Placed {
  readonly on: string;
  readonly registration: symbol | undefined;
  readonly tensor: Tensor;
}

/**
 * Values that TF.js wrote wait on the host until a kernel needs them, so they go straight to the device that does.
 * Each device gets them once. All members must be called outside the program's `tidy`, tapes and scopes.
 */
export class Contents {
  refs = 1;
  /** The first tensor, and after it those that stand for it on other devices. */
  readonly #placed: Placed[] = [];
  #values: Values | undefined;

  constructor(
    readonly dtype: DataType,
    from: { readonly values: Values } | Placed,
  ) {
    if ('values' in from) this.#values = from.values;
    else this.#placed.push(from);
  }

  /** The values, if the host has them. Not to be changed. */
  get known(): Values | undefined {
    return this.#values;
  }

  /** The first tensor that its device has not lost, or else one that fails with the reason. Borrowed, in any shape. */
  get source(): Tensor | undefined {
    const placed = this.#placed;
    if (placed.length === 1 && !this.#values) return placed[0].tensor;
    return (placed.find(isLive) ?? (this.#values ? undefined : placed[0]))?.tensor;
  }

  /** The values on `device`. Borrowed, and not always in `shape`. */
  on(ctx: Context, device: CurrentDevice, shape: Shape): Tensor {
    const { name, registration } = device;
    for (const placed of this.#placed) {
      if (placed.on === name && placed.registration === registration) return placed.tensor;
    }
    const tensor = this.#copy(ctx, device, shape);
    this.#placed.push({ on: name, registration, tensor });
    // Any other device may go away, and must not take a model's weights with it.
    if (sizeOf(shape) > KEPT_ELEMENTS && isHostMemory(name)) this.#values = undefined;
    return tensor;
  }

  #copy(ctx: Context, device: CurrentDevice, shape: Shape): Tensor {
    const source = this.#values ? undefined : this.source;
    if (!source || partCount(source) > 0 || leavesMesh(source, device)) {
      const options = { shape, dtype: this.dtype as ValueType, device: device.requested ? device : undefined };
      return ctx.tensor(valuesAs(this.dtype, this.#values ?? this.readSync()), options);
    }
    // A wrapper takes no tensor of another wrapper, so the values come out from under theirs first.
    using below = source.backingDevice === source.device ? undefined : source.to(source.backingDevice);
    const op = partsOn(device) > 0 ? 'Replicate' : 'Identity';
    return ctx.device(device, () => ctx.execute(op, [below ?? source])[0]);
  }

  /** The caller may change the result only while no device has the values, as on TF.js's CPU backend. */
  readSync(): Values {
    if (this.#values) return this.#placed.length > 0 ? this.#values.slice() : this.#values;
    return this.#agreed(eachPart(this.source!, (part) => part.dataSync() as Values));
  }

  async read(): Promise<Values> {
    if (this.#values) return this.readSync();
    return this.#agreed(await Promise.all(eachPart(this.source!, (part) => part.data() as Promise<Values>)));
  }

  #agreed([values, ...others]: Values[]): Values {
    const isSame = (other: Values): boolean => other.every((value, i) => Object.is(value, values[i]));
    if (others.every(isSame)) return values;
    throw new StatusError(
      'FAILED_PRECONDITION',
      'TF.js needs the values of a tensor on a parallel device, but its parts differ. ' +
        "Pass it to the bridge's fromTfjs, and gather or reduce it there.",
    );
  }

  dispose(): void {
    for (const { tensor } of this.#placed) tensor.dispose();
  }
}

export function isHostMemory(device: string): boolean {
  const { job, type } = DeviceName.parse(device);
  return job === 'localhost' && type === 'CPU';
}

/** Undefined if the device is lost or unregistered. */
export function workingDevice(ctx: Context, name: string): CurrentDevice | undefined {
  const isReady = ctx.listDevices().some((device) => device.name === name && device.state === 'ready');
  return isReady ? ctx.device(name, () => ctx.currentDevice()) : undefined;
}

function isLive({ on, registration, tensor }: Placed): boolean {
  return registration !== undefined && workingDevice(tensor.context, on)?.registration === registration;
}

/** Zero on a mesh too, whose tensors are whole values. */
function partsOn(device: CurrentDevice | undefined): number {
  return device && !device.hasLayouts ? device.components.length : 0;
}

function partCount({ context, device }: Tensor): number {
  return partsOn(workingDevice(context, device));
}

function leavesMesh({ context, device, layout }: Tensor, target: CurrentDevice): boolean {
  return layout !== undefined && workingDevice(context, device)?.components !== target.components;
}

/** `read` of the tensor, or of each of its parts if it is on a group. */
function eachPart<T>(tensor: Tensor, read: (part: Tensor) => T): T[] {
  const num = partCount(tensor);
  if (num === 0) return [read(tensor)];
  const { context, device } = tensor;
  // Parts that are only read combine nothing, so a function on uneven shards need not refuse this as a collective.
  const parts = context.detached(() => context.device(device, () => context.execute('UnpackParts', [tensor], { num })));
  try {
    return parts.flatMap((part) => eachPart(part, read));
  } finally {
    for (const part of parts) part.dispose();
  }
}
