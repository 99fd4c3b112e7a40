// Keeps variable ops in program order when an asynchronous custom device will only get to one later.
import type { Future } from '../base/async/future.js';
import { bytesOf } from '../base/shape.js';
import { StatusError } from '../base/status.js';
import type { TensorHandle } from '../core/handle.js';
import { throwIfPoisoned } from '../core/order.js';
import { setValue, Storage } from '../core/storage.js';
import { pendOn } from './produce.js';

/** The handles on physical devices behind `handle`. Undefined if a device on the way does not show them. */
function leavesOf(handle: TensorHandle): TensorHandle[] | undefined {
  if (!handle.storage.device.isCustom) return [handle];
  const leaves = handle.contents?.map(leavesOf);
  return leaves?.every((leaf) => leaf !== undefined) ? leaves.flat() : undefined;
}

/**
 * Points `handle`, which only the device holds, at a private copy of its variable as that is now. If the op
 * writes, the real variable is given whatever the copy holds once `done` has settled.
 */
export function forkVariable(handle: TensorHandle, writes: boolean, done: Future<unknown>): void {
  const { runtime, shape, storage } = handle;
  const real = leavesOf(handle);
  if (!real) return;
  const { dtype } = storage.cell!;
  using fork = runtime.dispatcher.executeOn(
    runtime,
    'VarHandleOp',
    [],
    { dtype, shape, _layout: handle.layout },
    runtime.devices.requestFor(storage.device.name),
  )[0];
  const forked = leavesOf(fork);
  if (!forked) return;
  real.forEach((leaf, k) => {
    const { value } = leaf.storage.cell!;
    setValue(forked[k].storage.cell!, value && { ...value, storage: value.storage.retain() });
    if (writes && (value ?? !shape.includes(-1))) writeBack(forked[k].storage.retain(), leaf, done);
  });
  handle.storage = fork.storage.retain();
  storage.release();
}

/** Takes over one reference to `fork`. */
function writeBack(fork: Storage, real: TensorHandle, done: Future<unknown>): void {
  const cell = real.storage.cell!;
  const shape = cell.value?.shape ?? real.shape;
  const device = real.storage.device.homeFor(cell.dtype);
  const later = new Storage(device, bytesOf({ dtype: cell.dtype, shape }), 'kernel');
  const fill = (): void => {
    const written = fork.cell!.value;
    if (!written) throw new StatusError('FAILED_PRECONDITION', 'The variable was never assigned.');
    throwIfPoisoned([written]);
    later.borrow(written.storage);
  };
  const filled = done.after(() => fork.cell!.value?.storage.pending?.after(fill) ?? fill());
  filled.whenSettled(() => fork.release());
  pendOn(device, [{ storage: later }], filled);
  setValue(cell, { storage: later, shape });
}
