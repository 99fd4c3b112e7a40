// Makes a call on a device when its turn has come and its inputs are there, and fills in or poisons its outputs.
import { chain, Future, recover, type Eventual } from '../async/future.js';
import type { Driver } from '../device/driver.js';
import { StatusError } from '../status.js';
import { FREE_TENSORS_HINT } from '../values/lifetimes.js';
import type { Storage } from '../values/storage.js';

/** A host array that a call waits for, and holds until it runs. */
export interface Upload {
  readonly future: Future<unknown> | undefined;
  readonly bytes: number;
}

/** Runs `call` in the device's order, once `sources` are no longer pending, and keeps them until it has ended. */
export function inOrder<T>(
  device: Driver,
  sources: readonly Storage[],
  call: () => Eventual<T>,
  upload?: Upload,
): Eventual<T> {
  const after = upload?.future ? [upload.future] : [];
  for (let i = 0; i < sources.length; i++) if (sources[i].pending) after.push(sources[i].pending!);
  const result = device.lane.run(after, call, upload?.bytes);
  if (result instanceof Future) keepUntil(result, sources);
  if (device.load > 1) device.runtime.crowded.add(device);
  return result;
}

/**
 * Runs `call`, which only reads `storage`, without waiting for later work that may itself be waiting for the read.
 * A wrapper's tensors are opened by the SDK, so not even its outstanding promise comes first.
 */
export function whenReadable<T>(storage: Storage, call: () => Eventual<T>): Eventual<T> {
  const { device, pending } = storage;
  const read = (): Eventual<T> => (throwIfPoisoned([storage]), call());
  if (!device.over && (pending || device.lane.awaitsPromise)) return inOrder(device, [storage], read);
  const result = pending ? pending.after(read) : read();
  if (result instanceof Future) keepUntil(result, [storage]);
  return result;
}

function keepUntil(future: Future<unknown>, storages: readonly Storage[]): void {
  for (const storage of storages) storage.retain();
  future.whenSettled(() => storages.forEach((storage) => storage.release()));
}

export function throwIfPoisoned(sources: readonly Storage[]): void {
  for (let i = 0; i < sources.length; i++) if (sources[i].error) throw sources[i].error!;
}

/**
 * Gives `outputs` the payloads that `call` returns. A failure poisons them instead, except that running out of
 * memory throws if the caller is still there: a loop that never reads must end somehow.
 */
export function produce(
  device: Driver,
  sources: readonly Storage[],
  outputs: readonly Storage[],
  call: () => Eventual<readonly unknown[]>,
  upload?: Upload,
): void {
  const start = (): Eventual<void> => {
    throwIfPoisoned(sources);
    return chain(withRoom(device, call), (payloads) => fillOutputs(device, sources, outputs, payloads));
  };
  try {
    const result = inOrder(device, sources, start, upload);
    if (result instanceof Future) pendOn(device, outputs, result);
  } catch (error) {
    if (isOutOfMemory(device, error)) throw error;
    poisonAll(device, outputs, error as StatusError);
  }
}

/** Keeps `outputs` pending until `filling` has given them their payloads, and poisons them if it fails. */
export function pendOn(device: Driver, outputs: readonly Storage[], filling: Future<unknown>): void {
  const settled = filling.after(() => {
    for (const output of outputs) output.pending = undefined;
    try {
      filling.get();
    } catch (error) {
      poisonAll(device, outputs, error as StatusError);
    }
  });
  for (const output of outputs) output.pending = settled;
  device.lane.include(settled);
  keepUntil(settled, outputs);
}

export function poisonAll(device: Driver, outputs: readonly Storage[], error: StatusError): void {
  // An op such as Assert has no output to carry its failure.
  device.runtime.failures.report(error);
  for (const output of outputs) output.poison(error);
}

export function fillOutputs(
  device: Driver,
  sources: readonly Storage[],
  outputs: readonly Storage[],
  payloads: readonly unknown[],
): void {
  for (let i = 0; i < outputs.length; i++) {
    const payload = payloads[i];
    const holder = holderOf(payload, device, sources, sources.length) ?? holderOf(payload, device, outputs, i);
    if (holder) outputs[i].borrow(holder);
    else outputs[i].own(payload);
  }
}

function holderOf(payload: unknown, device: Driver, storages: readonly Storage[], count: number): Storage | undefined {
  for (let i = 0; i < count; i++)
    if (Object.is(storages[i].payload, payload) && storages[i].device === device) return storages[i];
  return undefined;
}

function isOutOfMemory(device: Driver, error: unknown): boolean {
  return error instanceof StatusError && error.code === 'RESOURCE_EXHAUSTED' && !device.runtime.failures.knows(error);
}

/** When the device is full, drops the mirrors on it and tries once more. */
function withRoom<T>(device: Driver, call: () => Eventual<T>): Eventual<T> {
  return recover(call, (error) => {
    if (!isOutOfMemory(device, error)) throw error;
    const { mirrored, count, bytes } = device.store;
    if (mirrored.size > 0) {
      for (const source of mirrored) source.dropMirror(device);
      return withRoom(device, call);
    }
    const { message, op, hook } = error as StatusError;
    const text = `${message} It holds ${count} tensors in ${bytes} bytes. ${FREE_TENSORS_HINT}`;
    throw new StatusError('RESOURCE_EXHAUSTED', text, { op, hook, device: device.name, cause: error });
  });
}
