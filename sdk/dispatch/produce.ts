// Makes a call on a device when its turn has come and its inputs are there, and fills in or poisons its outputs.
// Functions on the path of a tiny op hold no closures: V8 allocates for those on entry, whether they are used or not.
import { chain, Future, recover, type Eventual } from '../base/async/future.js';
import { StatusError } from '../base/status.js';
import type { Driver } from '../core/driver.js';
import { FREE_TENSORS_HINT } from '../core/lifetimes.js';
import { evict } from '../core/memory.js';
import { inOrder, isDue, keepUntil, throwIfPoisoned, type Stored, type Upload } from '../core/order.js';
import type { Storage } from '../core/storage.js';

/** A call that makes payloads. */
export interface Work {
  readonly device: Driver;
  /** What it reads. Borrowed. */
  sources: readonly Stored[];
  outputs: readonly Stored[];
  readonly upload?: Upload;
  /** Comes before each `call`. Donates what it can, and gives the bytes of that. */
  donate?(): number;
  call(): Eventual<readonly unknown[]>;
}

/**
 * Gives the outputs the payloads that the call returns. A failure poisons them instead, except that running out of
 * memory throws if the caller is still there: a loop that never reads must end somehow.
 */
export function produce(work: Work): void {
  const { device, outputs } = work;
  try {
    const isNow = !work.upload?.future && isDue(device, work.sources);
    const filling = isNow ? attempt(work, true) : attemptLater(work);
    if (filling instanceof Future) {
      // Both lists may be the program's, which is free to change them.
      work.sources = work.sources.slice();
      work.outputs = outputs.slice();
      // A queued call has one reference to each source already. Donation counts on there being no second.
      if (isNow) keepUntil(filling, work.sources);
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
    const reused = work.donate?.() ?? 0;
    if (work.device.capacity < Infinity) checkCapacity(work, reused);
    payloads = work.call();
  } catch (error) {
    return retry(work, error, canWait);
  }
  return payloads instanceof Future ? fillLater(work, payloads) : fill(work, payloads);
}

function checkCapacity({ device, outputs }: Work, reused: number): void {
  const needed = outputs.reduce((sum, { storage }) => sum + storage.bytes, -reused);
  if (needed <= 0 || device.store.bytes + needed <= device.capacity) return;
  const op = outputs[0].storage.producer;
  const message = `${op ?? 'A copy'} needs ${needed} bytes on ${device.label}, whose memory is ${device.capacity} bytes.`;
  throw new StatusError('RESOURCE_EXHAUSTED', message, { op, device: device.name });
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
  if (mirrored.size > 0 || !device.constants.isEmpty) {
    device.dropMirrors();
    return attempt(work, canWait);
  }
  if (evict(device.runtime, device, canWait)) return attempt(work, canWait);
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
