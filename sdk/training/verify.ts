// Finds out whether a snapshot's values were computed without a failure.
import { chain, ensure, Future, recover, settleAll, type Eventual } from '../base/async/future.js';
import { StatusError } from '../base/status.js';
import type { Driver } from '../core/driver.js';
import { TensorHandle } from '../core/handle.js';
import { throwIfPoisoned } from '../core/order.js';
import { copyOut, readValues, whenReady } from '../core/read.js';
import type { Snapshot } from './snapshot.js';

export const REMEDY =
  "It has poisoned an optimizer's variables: await optimizer.recover() to go back to the last step that succeeded.";

export function failureOf(check: () => Eventual<unknown>): Eventual<StatusError | undefined> {
  return recover(
    () => chain(check(), () => undefined),
    (error) => error as StatusError | undefined,
  );
}

/** Waits for all values, and then throws the first failure. */
export function verify({ values }: Snapshot): Eventual<void> {
  // One wait for a device's last value lets it answer for the others at once, which costs far less than a wait each.
  const lasts = new Map<Driver, TensorHandle>();
  for (const value of values) if (value.storage.device.physical.hostMemory) lasts.set(value.storage.device, value);
  const waited = settleAll([...lasts.values()].map((value) => failureOf(() => whenReady(value))));
  return chain(waited, () => verifyEach(values.filter(({ disposed }) => !disposed)));
}

function verifyEach(values: readonly TensorHandle[]): Eventual<void> {
  const failures = values.map((value) => {
    const { device } = value.storage;
    return recover<unknown>(
      () => whenVerified(value),
      (thrown) => {
        const error = thrown as StatusError;
        // A device may report a failure only once, so it is kept for the next `ctx.sync`.
        if (error.hook === 'sync') device.runtime.failures.report(error);
        if (!device.failure) nameRemedy(error);
        return error;
      },
    );
  });
  return chain(settleAll(failures), () => {
    for (const outcome of failures) {
      const failure: unknown = outcome instanceof Future ? outcome.get() : outcome;
      if (failure instanceof StatusError) throw failure;
    }
  });
}

/** Like `whenReady`, but on a device that has no `ready` to say what has failed, it looks at the values. */
function whenVerified(value: TensorHandle): Eventual<unknown> {
  const { device } = value.storage;
  if (device.physical.ready) return whenReady(value);
  const held = value.share();
  const inspect = (): Eventual<unknown> => {
    if (!device.isCustom) return device.hasFailedLate ? readValues(held, 'borrow') : undefined;
    const { contents } = held;
    if (contents) return settleAll(contents.map(whenVerified));
    return chain(copyOut(held, 'borrow'), (out) => {
      using below = out instanceof TensorHandle ? out : undefined;
      return below && whenVerified(below);
    });
  };
  return ensure(
    () => chain(whenReady(held), inspect),
    () => held.dispose(),
  );
}

/** A wrapper's own failure keeps an update from the variable below, rather than poisoning it. */
export function wrapperFailures(tensor: TensorHandle): (() => Eventual<void>)[] {
  const { storage } = tensor;
  const { device, pending, error } = storage;
  if (!device.isCustom) return [];
  if (pending || error) return [() => chain(pending, () => throwIfPoisoned([{ storage }]))];
  return tensor.contents?.flatMap(wrapperFailures) ?? [];
}

/** Every tensor that a failure has poisoned throws the same error object, so the remedy is added to that. */
export function nameRemedy(error: StatusError): void {
  const { message, stack } = error;
  if (message.includes(REMEDY) || Object.isFrozen(error)) return;
  error.message = `${message} ${REMEDY}`;
  error.stack = stack?.replace(message, () => error.message);
}
