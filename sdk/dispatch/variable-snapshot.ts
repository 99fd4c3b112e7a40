// The values of some variables at one point of the program. Storage is immutable, so a snapshot copies nothing.
import { disposeAll, TensorHandle } from '../values/handle.js';
import type { Storage } from '../values/storage.js';
import { executeOn } from './dispatcher.js';
import { setValue } from './variables.js';

/** What one device holds of a variable. */
export interface Replica {
  /** Borrowed from the variable. */
  readonly handle: TensorHandle;
  readonly value: TensorHandle;
}

/** The handles at the bottom of `handle`, or those of a device that hides them or has yet to pass ops on to them. */
export function holdersOf(handle: TensorHandle): TensorHandle[] {
  const { device } = handle.storage;
  if (!device.isCustom || !device.lane.idle) return [handle];
  const { inner, parts = inner && [inner] } = handle;
  return parts ? parts.flatMap(holdersOf) : [handle];
}

/** A borrowed handle that the program does not know, so that holding it does not keep the variable from the collector. */
export function unowned({ dtype, shape, storage }: TensorHandle): TensorHandle {
  return new TensorHandle(dtype, shape, storage);
}

function run(op: string, ...inputs: TensorHandle[]): TensorHandle[] {
  const [{ runtime, device }] = inputs;
  return executeOn(runtime, op, inputs, undefined, runtime.devices.requestFor(device), 'silent');
}

export class Snapshot implements Disposable {
  /** By the storage of each variable's handle. */
  readonly variables = new Map<Storage, readonly Replica[]>();
  /** Some values were read by an op, so their storage does not tell whether they have changed. */
  isOpaque = false;

  constructor(handles: Iterable<TensorHandle>) {
    try {
      for (const handle of handles) {
        const replicas: Replica[] = [];
        this.variables.set(handle.storage, replicas);
        for (const holder of holdersOf(handle)) {
          const value = this.#read(holder);
          if (value) replicas.push({ handle: holder, value });
        }
      }
    } catch (error) {
      this.release();
      throw error;
    }
  }

  get values(): TensorHandle[] {
    const values: TensorHandle[] = [];
    for (const replicas of this.variables.values()) for (const { value } of replicas) values.push(value);
    return values;
  }

  /** Whether `variable` is sure to be the same in both. Either may have been released. */
  agreesOn(variable: Storage, other: Snapshot): boolean {
    const [mine, theirs] = [this.variables.get(variable)!, other.variables.get(variable)];
    return mine.length === theirs?.length && mine.every(({ value }, k) => value.storage === theirs[k].value.storage);
  }

  /** Whether `other` has all that this has. */
  isPartOf(other: Snapshot): boolean {
    for (const variable of this.variables.keys()) if (!this.agreesOn(variable, other)) return false;
    return true;
  }

  /** Gives the variables these values again. */
  restore(): void {
    for (const { handle, value } of [...this.variables.values()].flat()) {
      if (handle.storage.device.isCustom) run('AssignVariableOp', handle, value);
      else setValue(handle.storage.cell!, { storage: value.storage.retain(), shape: value.shape });
    }
  }

  forget(variable: Storage): void {
    for (const { value } of this.variables.get(variable) ?? []) value.dispose();
    this.variables.delete(variable);
  }

  release(): void {
    disposeAll(this.values);
  }

  [Symbol.dispose](): void {
    this.release();
  }

  #read(holder: TensorHandle): TensorHandle | undefined {
    const { device, cell } = holder.storage;
    if (!device.isCustom)
      return cell!.value && new TensorHandle(cell!.dtype, cell!.value.shape, cell!.value.storage.retain());
    this.isOpaque = true;
    return run('ReadVariableOp', holder)[0];
  }
}
