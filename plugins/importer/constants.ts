// A model's constants, each uploaded to a device when an op there first needs it.

import {
  decodeData,
  holdsBits,
  isInteger,
  isNarrow,
  sizeOf,
  type Context,
  type CurrentDevice,
  type HostTensor,
  type Literal,
  type Tensor,
  type TensorData,
  type TensorSpec,
  type ValueType,
} from '../../sdk/index.js';
import { checkArray } from './heap.js';

/** The most values in a constant that is used as a literal: enough for any shape. */
const MAX_LITERAL_LENGTH = 32;

/** Values that stay in the file until they are needed. */
export interface Stored {
  readonly spec: TensorSpec;
  read(): HostTensor;
}

export class Constant {
  readonly spec: TensorSpec;

  /** By the device's full name. */
  readonly #uploads = new Map<string, { readonly tensor: Tensor; readonly registration: symbol }>();

  /** @param device Where its node asks to be, if it does. */
  constructor(
    readonly stored: Stored,
    readonly device?: string,
  ) {
    this.spec = this.stored.spec;
  }

  /** A scalar or a shape as JavaScript values. A trace can compute with those, and fuse a scalar into a kernel. */
  asLiteral(): Literal | undefined {
    const { dtype, shape } = this.spec;
    // An Int8Array would be taken for int32.
    const isShape = shape.length === 1 && isInteger(dtype) && !isNarrow(dtype) && sizeOf(shape) <= MAX_LITERAL_LENGTH;
    if (shape.length > 0 && !isShape) return undefined;
    const data = this.#values();
    return shape.length === 1 ? data : dtype === 'bool' ? data[0] === 1 : data[0];
  }

  toNumbers(): number[] {
    checkArray('the values of an input', sizeOf(this.spec.shape));
    return Array.from(this.#values() as ArrayLike<unknown>, Number);
  }

  #values(): TensorData {
    return decodeData(this.spec.dtype, this.stored.read().data);
  }

  /** Borrowed. It belongs to no `tidy`, tape or trace. */
  on(ctx: Context, { name: device, registration }: CurrentDevice): Tensor {
    const earlier = this.#uploads.get(device);
    if (earlier?.registration === registration) return earlier.tensor;
    const { dtype, shape, data } = this.stored.read();
    const tensor = ctx.detached(() =>
      ctx.tensor(data, { dtype: dtype as ValueType, shape, device, bits: holdsBits(dtype) }),
    );
    earlier?.tensor.dispose();
    this.#uploads.set(device, { tensor, registration });
    return tensor;
  }

  /** Forgets the uploads that have failed, so that the next use tries again. True if there were any. */
  dropFailed(): boolean {
    const { size } = this.#uploads;
    for (const [device, { tensor }] of this.#uploads)
      if (tensor.failed && this.#uploads.delete(device)) tensor.dispose();
    return this.#uploads.size < size;
  }

  dispose(): void {
    for (const { tensor } of this.#uploads.values()) tensor.dispose();
    this.#uploads.clear();
  }
}

/** The constants that last as long as a model. */
export class Weights<Key> extends Map<Key, Constant> {
  /** True if some had failed to reach a device, and will be sent again. */
  dropFailedUploads(): boolean {
    let dropped = false;
    for (const constant of this.values()) dropped = constant.dropFailed() || dropped;
    return dropped;
  }

  dispose(): void {
    for (const constant of this.values()) constant.dispose();
    this.clear();
  }
}
