// The values of some variables at one point of the program. Storage is immutable, so a snapshot copies nothing.
import { recover } from '../base/async/future.js';
import type { StatusError } from '../base/status.js';
import type { Driver } from '../core/driver.js';
import { disposeAll, type TensorHandle } from '../core/handle.js';
import { setValue, type Storage } from '../core/storage.js';
import { executeOn } from '../dispatch/dispatcher.js';

/** What one device holds of a variable. */
export interface Replica {
  /** Borrowed from the variable. */
  readonly handle: TensorHandle;
  readonly value: TensorHandle;
}

/** The handles at the bottom of `handle`, or those of a device that hides them or has yet to pass ops on to them. */
export function holdersOf(handle: TensorHandle): TensorHandle[] {
  const holders: TensorHandle[] = [];
  addHolders(handle, holders);
  return holders;
}

function addHolders(handle: TensorHandle, holders: TensorHandle[]): void {
  const { device } = handle.storage;
  if (!device.isCustom || !device.lane.idle) return void holders.push(handle);
  const { contents } = handle;
  if (!contents) holders.push(handle);
  else for (const part of contents) addHolders(part, holders);
}

function holds({ storage }: TensorHandle, value: TensorHandle): boolean {
  return !storage.device.isCustom && storage.cell!.value?.storage === value.storage;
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

  /** Whether the variable is sure to hold these values still. This may have been released. */
  isCurrentFor(handle: TensorHandle): boolean {
    const replicas = this.variables.get(handle.storage);
    const holders = holdersOf(handle);
    return replicas?.length === holders.length && replicas.every(({ value }, k) => holds(holders[k], value));
  }

  /** Whether it has a value on `device`, or on any, that its variable has given up. */
  hasOldValues(device: Driver | undefined): boolean {
    const isOld = ({ handle, value }: Replica): boolean =>
      !handle.storage.device.isCustom && !holds(handle, value) && (!device || value.storage.device === device);
    return [...this.variables.values()].flat().some(isOld);
  }

  /** Tells the devices that could not ask for it in time, by failing an op, that these values may give way. */
  offerForEviction(): void {
    const { values } = this;
    for (const device of new Set(values.map(({ storage }) => storage.device))) {
      if (device.isCustom || !device.physical.mayEvict || device.failure) continue;
      const hasPayload = ({ storage }: TensorHandle): boolean =>
        storage.device === device && storage.refs > 0 && !storage.pending && !storage.error && !storage.isVirtual;
      const inputOf = ({ dtype, shape, storage }: TensorHandle) => ({ dtype, shape, payload: storage.payload });
      const offer = (): void => device.physical.mayEvict!(values.filter(hasPayload).map(inputOf));
      void recover(
        () => device.lane.run([], () => device.hooks.call('mayEvict', offer)),
        (error) => device.failure ?? device.runtime.failures.report(error as StatusError),
      );
    }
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
    if (!holder.storage.device.isCustom) return holder.assigned?.share();
    this.isOpaque = true;
    return run('ReadVariableOp', holder)[0];
  }
}
