// The values behind one TF.js data id, wherever they are.
import type { DataType } from '@tensorflow/tfjs-core';
import {
  sizeOf,
  StatusError,
  type Context,
  type CurrentDevice,
  type Shape,
  type Tensor,
  type ValueType,
} from '../../../sdk/index.js';
import { valuesAs, type Values } from '../library.js';

/** Up to this many elements stay on the host as well, where indices can be checked and reads need no wait. */
const KEPT_ELEMENTS = 1024;

export const isPlaceable = (dtype: string): dtype is DataType & ValueType =>
  dtype === 'float32' || dtype === 'int32' || dtype === 'bool';

/**
 * Values that TF.js wrote wait on the host until a kernel needs them, so they go straight to the device that does.
 * Each device gets them once. All members must be called outside the program's `tidy`, tapes and scopes.
 */
export class Contents {
  refs = 1;
  /** The first tensor, and after it those that stand for it on other devices, by the device that was asked for. */
  readonly #placed: { readonly on: string; readonly registration?: symbol; readonly tensor: Tensor }[] = [];
  #values: Values | undefined;

  constructor(
    readonly dtype: DataType,
    from: { readonly values: Values } | { readonly tensor: Tensor },
  ) {
    if ('values' in from) this.#values = from.values;
    else this.#placed.push({ on: from.tensor.device, tensor: from.tensor });
  }

  /** The values, if the host has them. Not to be changed. */
  get known(): Values | undefined {
    return this.#values;
  }

  /** Borrowed, and in any shape. */
  get first(): Tensor | undefined {
    return this.#placed[0]?.tensor;
  }

  /** The values on `device`. Borrowed, and not always in `shape`. */
  on(ctx: Context, device: CurrentDevice, shape: Shape): Tensor {
    const placed = this.#placed;
    // A device that has taken over a lost one's name needs a copy of its own.
    for (const { on, registration = device.registration, tensor } of placed) {
      if (on === device.name && registration === device.registration) return tensor;
    }
    const tensor = this.#copy(ctx, device, shape);
    placed.push({ on: device.name, registration: device.registration, tensor });
    if (sizeOf(shape) > KEPT_ELEMENTS) this.#values = undefined;
    return tensor;
  }

  #copy(ctx: Context, device: CurrentDevice, shape: Shape): Tensor {
    const { first } = this;
    if (!first || this.#values || partCount(first) > 0) {
      const options = { shape, dtype: this.dtype as ValueType, device: device.requested ? device : undefined };
      return ctx.tensor(valuesAs(this.dtype, this.#values ?? this.readSync()), options);
    }
    // A wrapper takes no tensor of another wrapper, so the values come out from under theirs first.
    using below = first.to(first.backingDevice);
    const op = device.components.length > 0 ? 'Replicate' : 'Identity';
    return ctx.device(device, () => ctx.execute(op, [below])[0]);
  }

  /** The caller may change the result only while no device has the values, as on TF.js's CPU backend. */
  readSync(): Values {
    if (this.#values) return this.first ? this.#values.slice() : this.#values;
    return this.#agreed(eachPart(this.first!, (part) => part.dataSync() as Values));
  }

  async read(): Promise<Values> {
    if (this.#values) return this.readSync();
    return this.#agreed(await Promise.all(eachPart(this.first!, (part) => part.data() as Promise<Values>)));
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

function partCount({ context, device }: Tensor): number {
  return context.device(device, () => context.currentDevice().components.length);
}

/** `read` of the tensor, or of each of its parts if it is on a group. */
function eachPart<T>(tensor: Tensor, read: (part: Tensor) => T): T[] {
  const num = partCount(tensor);
  if (num === 0) return [read(tensor)];
  const { context, device } = tensor;
  const parts = context.device(device, () => context.execute('UnpackParts', [tensor], { num }));
  try {
    return parts.flatMap((part) => eachPart(part, read));
  } finally {
    for (const part of parts) part.dispose();
  }
}
