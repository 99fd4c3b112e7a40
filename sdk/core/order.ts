// Keeps the calls on a device in program order, and their inputs alive until they have ended.
import { Future, type Eventual } from '../base/async/future.js';
import type { Driver } from './driver.js';
import type { Storage } from './storage.js';

/** A tensor, or whatever else points at storage. */
export interface Stored {
  readonly storage: Storage;
}

/** A host array that a call waits for, and holds until it runs. */
export interface Upload {
  readonly future: Future<unknown> | undefined;
  readonly bytes: number;
}

/** Whether a call on `sources` may be made now. */
export function isDue(device: Driver, sources: readonly Stored[]): boolean {
  for (let i = 0; i < sources.length; i++) if (sources[i].storage.pending) return false;
  return device.lane.idle;
}

/** Runs `call` in the device's order, once `sources` are no longer pending, and keeps them until it has ended. */
export function inOrder<T>(
  device: Driver,
  sources: readonly Stored[],
  call: () => Eventual<T>,
  upload?: Upload,
): Eventual<T> {
  const after = upload?.future ? [upload.future] : [];
  for (const { storage } of sources) if (storage.pending) after.push(storage.pending);
  const result = device.lane.run(after, call, upload?.bytes);
  if (result instanceof Future) keepUntil(result, sources);
  device.noteLoad();
  return result;
}

/**
 * Runs `call`, which only reads `tensor`, without waiting for later work that may itself be waiting for the read.
 * A wrapper's tensors are opened by the SDK, so not even its outstanding promise comes first.
 */
export function whenReadable<T>(tensor: Stored, call: () => Eventual<T>): Eventual<T> {
  const { device, pending } = tensor.storage;
  const read = (): Eventual<T> => (throwIfPoisoned([tensor]), call());
  if (!device.over && (pending || device.lane.awaitsPromise)) return inOrder(device, [tensor], read);
  const result = pending ? pending.after(read) : read();
  if (result instanceof Future) keepUntil(result, [tensor]);
  return result;
}

export function keepUntil(future: Future<unknown>, tensors: readonly Stored[]): void {
  const storages = tensors.map(({ storage }) => storage.retain());
  future.whenSettled(() => storages.forEach((storage) => storage.release()));
}

export function throwIfPoisoned(sources: readonly Stored[]): void {
  for (let i = 0; i < sources.length; i++) if (sources[i].storage.error) throw sources[i].storage.error!;
}
