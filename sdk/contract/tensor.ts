// Tensors and variables as programs see them.
import { TENSOR_BRAND, VARIABLE_BRAND, type Branded } from '../base/brands.js';
import type { DType, TensorData } from '../base/dtype.js';
import type { Literal, NestedArray } from '../base/literal.js';
import type { Shape, TensorSpec } from '../base/shape.js';
import type { Context } from './context.js';

/** Anything that an op takes as an input. Literals take the dtype that the op expects. */
export type Operand = Tensor | Variable | Literal;
/** A device's name, or the handle that `ctx.register` gave. */
export type DeviceRef = string | { readonly name: string };

export interface WaitOptions {
  /** Ends the wait with CANCELLED, or DEADLINE_EXCEEDED for a timeout signal. The work itself goes on. */
  readonly signal?: AbortSignal;
}

export interface ReadOptions {
  /** Gives a 16-bit float's elements as a Uint16Array of their bits, not as a Float32Array. Other dtypes are unaffected. */
  readonly bits?: boolean;
}

/** An immutable handle to values on a device. Free it with `dispose`, `using` or `ctx.tidy`. */
export interface Tensor extends TensorSpec, Disposable {
  readonly context: Context;
  readonly dtype: DType;
  readonly shape: Shape;
  /** Full name of the device that holds it. */
  readonly device: string;
  /** Full name of the device under any wrappers. */
  readonly backingDevice: string;
  /** On a mesh, how it is spread over the devices, as text such as `[data,_]`. */
  readonly layout?: string;
  readonly disposed: boolean;
  /** Whether it is known by now that reading it will fail. Asking neither waits nor hides the failure from `ctx.sync`. */
  readonly failed: boolean;
  /** A new tensor with these values on `device`. Gradients flow back through it. */
  to(device: DeviceRef): Tensor;
  /** Resolves once the values are computed, and rejects if that failed. */
  ready(options?: WaitOptions): Promise<void>;
  /** The values in row-major order, as the caller's own copy. */
  data(options?: WaitOptions & ReadOptions): Promise<TensorData>;
  /** Like `data`, but blocks the thread. FAILED_PRECONDITION if the values wait on a promise. */
  dataSync(options?: ReadOptions): TensorData;
  /** The values as nested arrays; a scalar gives its value. */
  array(options?: WaitOptions): Promise<NestedArray>;
  dispose(): void;
}

/** Mutable state that stays on one device. `ctx.tidy` spares it. */
export interface Variable extends TensorSpec, Disposable {
  readonly context: Context;
  /** The `resource` tensor that variable ops take. */
  readonly handle: Tensor;
  readonly device: string;
  /** Whether tapes watch it when it is read. */
  readonly trainable: boolean;
  /** A snapshot: later assignments leave it as it is. */
  read(): Tensor;
  assign(value: Operand): void;
  assignAdd(value: Operand): void;
  assignSub(value: Operand): void;
  dispose(): void;
}

export function isTensor(value: unknown): value is Tensor {
  return (value as Branded)?.[TENSOR_BRAND] === true;
}

export function isVariable(value: unknown): value is Variable {
  return (value as Branded)?.[VARIABLE_BRAND] === true;
}
