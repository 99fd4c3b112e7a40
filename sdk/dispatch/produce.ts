// Makes a call on a device when its turn has come and its inputs are there, and fills in or poisons its outputs.
// Functions on the path of a tiny op hold no closures: V8 allocates for those on entry, whether they are used or not.
import { chain, Future, recover, type Eventual } from '../base/async/future.js';
import type { Driver } from '../core/driver.js';
import { StatusError } from '../base/status.js';
import { FREE_TENSORS_HINT } from '../core/lifetimes.js';
import type { Storage } from '../core/storage.js';
import { shedOldValues } from '../training/history.js';

/** A tensor, or whatever else points at storage. */
export interface Stored {
  readonly storage: Storage;
}

/** A call that makes payloads. */
export interface Work {
  readonly device: Driver;
  /** What it reads. Borrowed. */
  sources: readonly Stored[];
  outputs: readonly Stored[];
  /** A host array that it waits for, and holds until it runs. */
  readonly upload?: { readonly future: Future<unknown> | undefined; readonly bytes: number };
  call(): Eventual<readonly unknown[]>;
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
  upload?: Work['upload'],
): Eventual<T> {
  const after = [upload?.future, ...sources.map(({ storage }) => storage.pending)].filter(
    (future) => future !== undefined,
  );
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

function keepUntil(future: Future<unknown>, tensors: readonly Stored[]): void {
  const storages = tensors.map(({ storage }) => storage.retain());
  future.whenSettled(() => storages.forEach((storage) => storage.release()));
}

export function throwIfPoisoned(sources: readonly Stored[]): void {
  for (let i = 0; i < sources.length; i++) if (sources[i].storage.error) throw sources[i].storage.error!;
}

/**
 * Gives the outputs the payloads that the call returns. A failure poisons them instead, except that running out of
 * memory throws if the caller is still there: a loop that never reads must end somehow.
 */
export function produce(work: Work): void {
  const { device, outputs } = work;
  try {
    const filling = !work.upload?.future && isDue(device, work.sources) ? attempt(work, true) : attemptLater(work);
    if (filling instanceof Future) {
      // Both lists may be the program's, which is free to change them.
      work.sources = work.sources.slice();
      work.outputs = outputs.slice();
      keepUntil(filling, work.sources);
      pendOn(device, work.outputs, filling);
    }
    device.noteLoad();
  } catch (error) {
    if (isOutOfMemory(device, error)) throw error;
    poisonAll(device, outputs, error as StatusError);
  }
}

function attemptLater(work: Work): Eventual<void> {
  return inOrder(work.device, work.sources, () => attempt(work), work.upload);
}

/** @param canWait The caller is still there, so nothing is queued behind this. */
function attempt(work: Work, canWait = false): Eventual<void> {
  throwIfPoisoned(work.sources);
  let payloads: Eventual<readonly unknown[]>;
  try {
    payloads = work.call();
  } catch (error) {
    return retry(work, error, canWait);
  }
  return payloads instanceof Future ? fillLater(work, payloads) : fill(work, payloads);
}

function fillLater(work: Work, payloads: Future<readonly unknown[]>): Eventual<void> {
  return recover(
    () => chain(payloads, (arrived) => fill(work, arrived)),
    (error) => retry(work, error),
  );
}

function fill({ device, sources, outputs }: Work, payloads: readonly unknown[]): void {
  const met = payloadsMet(sources, outputs.length);
  for (let i = 0; i < outputs.length; i++)
    outputs[i].storage.take(payloads[i], holderOf(payloads[i], device, sources, outputs, i, met));
}

/** Up to this many outputs, looking through them all is quicker than keeping a set. */
const FEW_OUTPUTS = 32;

/** For `holderOf`, which would otherwise take quadratic time over a long list of outputs. */
export function payloadsMet(sources: readonly Stored[], outputCount: number): Set<unknown> | undefined {
  return outputCount > FEW_OUTPUTS ? new Set(sources.map(({ storage }) => storage.payload)) : undefined;
}

/** The storage that has `payload` already, among `sources` and the first `count` of `outputs`. */
export function holderOf(
  payload: unknown,
  device: Driver,
  sources: readonly Stored[],
  outputs: readonly Stored[],
  count: number,
  met: Set<unknown> | undefined,
): Storage | undefined {
  if (met && !met.has(payload)) return void met.add(payload);
  return holderAmong(payload, device, sources, sources.length) ?? holderAmong(payload, device, outputs, count);
}

function holderAmong(payload: unknown, device: Driver, tensors: readonly Stored[], count: number): Storage | undefined {
  for (let i = 0; i < count; i++) {
    const { storage } = tensors[i];
    if (
      storage.device === device &&
      (typeof payload === 'object' ? storage.payload === payload : Object.is(storage.payload, payload))
    )
      return storage;
  }
  return undefined;
}

/** When the device is full, drops the mirrors on it, or else what optimizers keep there, and tries again. */
function retry(work: Work, error: unknown, canWait = false): Eventual<void> {
  const { device } = work;
  if (!isOutOfMemory(device, error)) throw error;
  const { mirrored, count, bytes } = device.store;
  if (mirrored.size > 0) {
    device.dropMirrors();
    return attempt(work, canWait);
  }
  if (shedOldValues(device.runtime, device, canWait)) return attempt(work, canWait);
  const { message, op, hook } = error as StatusError;
  const text = `${message} It holds ${count} tensors in ${bytes} bytes. ${FREE_TENSORS_HINT}`;
  throw new StatusError('RESOURCE_EXHAUSTED', text, { op, hook, device: device.name, cause: error });
}

function isOutOfMemory({ runtime: { failures, reentry } }: Driver, error: unknown): boolean {
  return (
    error instanceof StatusError && error.code === 'RESOURCE_EXHAUSTED' && !reentry.exceeded && !failures.knows(error)
  );
}

/** Keeps `outputs` pending until `filling` has given them their payloads, and poisons them if it fails. */
export function pendOn(device: Driver, outputs: readonly Stored[], filling: Future<unknown>): void {
  const settled = filling.after(() => {
    for (const { storage } of outputs) storage.pending = undefined;
    try {
      filling.get();
    } catch (error) {
      poisonAll(device, outputs, error as StatusError);
    }
  });
  for (const { storage } of outputs) storage.pending = settled;
  device.lane.include(settled);
  keepUntil(settled, outputs);
}

export function poisonAll(device: Driver, outputs: readonly Stored[], error: StatusError): void {
  // An op such as Assert has no output to carry its failure.
  device.runtime.failures.report(error);
  for (const { storage } of outputs) storage.poison(error);
}
