// What tensors point at: a counted payload on one device, with its state and its mirrors.
import type { Future } from '../base/async/future.js';
import type { DType, TensorData } from '../base/dtype.js';
import type { Shape } from '../base/shape.js';
import type { StatusError } from '../base/status.js';
import type { Driver } from './driver.js';

/**
 * - `kernel`: a device computed it, or the value that it is a copy of.
 * - `copy`: it was copied onto its device from JavaScript values.
 * - `operand`: a JavaScript value given to an op. It has no payload and no place of its own.
 * - `shape`: computed from shapes on the dispatching thread. It has a place but no payload.
 * - `traced`: it stands for a value of a graph. Its poison keeps it from everything but the tracer.
 */
export type Origin = 'kernel' | 'copy' | 'operand' | 'shape' | 'traced';

/** A variable's state, behind its handle. */
export interface Cell {
  readonly dtype: DType;
  trainable: boolean;
  /** Set by `Variable.dispose`, for graphs, which have handles of their own. */
  disposed?: boolean;
  /** The count of `assignments` at the last one to this variable. */
  assignedAt?: number;
  /** Those that keep earlier values of the variable. */
  watchers?: Set<VariableWatcher>;
  /** On a physical device, the current value; a custom device keeps its own. */
  value: { readonly storage: Storage; readonly shape: Shape } | undefined;
}

export interface VariableWatcher {
  /** Comes before the program reads the variable. */
  noteRead(value: Storage | undefined): void;
  /** The variable is gone. */
  forget(variable: Storage): void;
}

export function newCell(dtype: DType): Cell {
  return { dtype, trainable: false, value: undefined };
}

export function setValue(cell: Cell, value: Cell['value']): void {
  const old = cell.value;
  cell.value = value;
  old?.storage.release();
}

export function forgetVariable(variable: Storage, cell = variable.cell!): void {
  for (const watcher of cell.watchers ?? []) watcher.forget(variable);
}

export class Storage {
  refs = 1;
  payload: unknown = undefined;
  /** Its place in the device's store while it owns a payload; otherwise -1. */
  slot = -1;
  /** Set until the payload or the error has arrived. */
  pending: Future<unknown> | undefined = undefined;
  /** Set if the op that should have made it failed. The storage is then poisoned: every use fails with this. */
  error: StatusError | undefined = undefined;
  /** The values, if the dispatching thread has them. Never changed. */
  known: TensorData | undefined = undefined;
  /** The storage that owns the payload, when a kernel returned one that it was given. */
  base: Storage | undefined = undefined;
  mirrors: Map<Driver, Storage> | undefined = undefined;
  cell: Cell | undefined = undefined;
  /** For a stand-in on a wrapper, the layout of what is inside. */
  declare layout?: string;
  /** Called once the device has let go of adopted memory. */
  onFree: (() => void) | undefined = undefined;

  constructor(
    readonly device: Driver,
    readonly bytes: number,
    readonly origin: Origin,
    /** The op that computed it. */
    readonly producer?: string,
  ) {}

  /** Its values, if they are known without asking the device and it is not poisoned. */
  get sureValues(): TensorData | undefined {
    return this.error && this.origin !== 'traced' ? undefined : this.known;
  }

  /** Its values are only in `known`. */
  get isVirtual(): boolean {
    return this.origin === 'operand' || this.origin === 'shape';
  }

  /** Nothing but its one holder can see its payload. Adopted memory is the program's too. */
  get isExclusive(): boolean {
    return this.refs === 1 && !this.onFree && (this.base?.isExclusive ?? true);
  }

  retain(): this {
    this.refs++;
    return this;
  }

  release(): void {
    if (--this.refs === 0) this.free();
  }

  own(payload: unknown): void {
    this.payload = payload;
    this.device.store.add(this);
  }

  /** Owns `payload`, unless `holder` already does. */
  take(payload: unknown, holder: Storage | undefined): void {
    if (holder) this.borrow(holder);
    else this.own(payload);
  }

  borrow(from: Storage): void {
    this.payload = from.payload;
    this.base = (from.base ?? from).retain();
  }

  poison(error: StatusError): void {
    this.error = error;
    this.known = undefined;
    this.device.runtime.failures.report(error);
  }

  /** Takes over one reference to `mirror`. */
  addMirror(mirror: Storage): void {
    this.dropMirror(mirror.device);
    (this.mirrors ??= new Map()).set(mirror.device, mirror);
    mirror.device.store.mirrored.add(this);
  }

  dropMirror(device: Driver): void {
    const mirror = this.mirrors?.get(device);
    if (!mirror) return;
    this.mirrors!.delete(device);
    device.store.mirrored.delete(this);
    mirror.release();
  }

  dropMirrors(): void {
    if (this.mirrors) for (const device of this.mirrors.keys()) this.dropMirror(device);
  }

  /** Lets go of all that it holds. Harmless to repeat. */
  free(): void {
    const { payload, base, cell, onFree } = this;
    this.payload = this.base = this.onFree = undefined;
    if (this.slot >= 0) {
      this.device.store.remove(this);
      this.device.calls.release(payload);
    }
    base?.release();
    this.dropMirrors();
    if (cell?.value) {
      cell.value.storage.release();
      cell.value = undefined;
    }
    onFree?.();
  }
}

/** The payloads that are alive on one device. */
export class Store {
  bytes = 0;
  /** The most that `bytes` has been. */
  peakBytes = 0;
  /** Storage elsewhere that has a mirror here. */
  readonly mirrored = new Set<Storage>();
  readonly #live: Storage[] = [];

  /** @param total Counts the bytes of several stores. */
  constructor(public total = { bytes: 0 }) {}

  get count(): number {
    return this.#live.length;
  }

  add(storage: Storage): void {
    storage.slot = this.#live.push(storage) - 1;
    if ((this.bytes += storage.bytes) > this.peakBytes) this.peakBytes = this.bytes;
    this.total.bytes += storage.bytes;
  }

  remove(storage: Storage): void {
    const last = this.#live.pop()!;
    if (last !== storage) this.#live[(last.slot = storage.slot)] = last;
    storage.slot = -1;
    this.bytes -= storage.bytes;
    this.total.bytes -= storage.bytes;
  }

  /** Frees every payload, whoever still points at it. */
  evacuate(error: StatusError): void {
    for (let storage; (storage = this.#live.at(-1));) {
      storage.error ??= error;
      storage.free();
    }
  }
}
