// Reads values from a device, or waits until they are ready.
import { chain, ensure, Future, recover, settleAll, type Eventual } from '../base/async/future.js';
import { copyOf, type TensorData } from '../base/dtype.js';
import { invalid, type StatusError } from '../base/status.js';
import { isTensor } from '../contract/tensor.js';
import { CustomCall } from './custom-call.js';
import type { TensorHandle } from './handle.js';
import { keepUntil, throwIfPoisoned, whenReadable } from './order.js';
import type { Scope } from './scope.js';

/** What is borrowed must not be changed, and is valid only while the tensor's storage lives. */
export function readValues(
  tensor: TensorHandle,
  mode: 'own' | 'borrow',
  caller = tensor.runtime.scopes.current(),
): Eventual<TensorData> {
  const { dtype, storage } = tensor;
  const { device, known } = storage;
  device.runtime.reentry.check();
  if (dtype === 'resource') throw invalid("A variable's handle has no values. Read the variable instead.");
  throwIfPoisoned([tensor]);
  // A kernel's result is read from its device even when it is known, so that a wrong kernel shows.
  if (known && storage.origin !== 'kernel' && !device.isCustom) return mode === 'own' ? copyOf(dtype, known) : known;
  // A group may have no one value to give, and its refusal must not hide why a part has failed.
  const out =
    tensor.backing.components.length > 1
      ? chain(whenReady(tensor), () => copyOut(tensor, mode, caller))
      : copyOut(tensor, mode, caller);
  if (!device.isCustom) return out as Eventual<TensorData>;
  const values = chain(out, (out) =>
    isTensor(out)
      ? ensure(
          () => readValues(out, 'own', caller),
          () => out.dispose(),
        )
      : out,
  );
  return readInSteps(tensor, values);
}

/** A read that calls several devices in turn keeps its tensor, and is counted so that `drain` can follow it. */
export function readInSteps<T>(tensor: TensorHandle, read: Eventual<T>): Eventual<T> {
  if (!(read instanceof Future)) return read;
  const { runtime } = tensor;
  keepUntil(read, [tensor]);
  runtime.readsInSteps++;
  read.whenSettled(() => runtime.readsInSteps--);
  return read;
}

/** One call of the device's `copyOut`. A custom device may answer with a tensor, which is then the caller's. */
export function copyOut(
  tensor: TensorHandle,
  mode: 'own' | 'borrow',
  caller: Scope = tensor.runtime.scopes.current(),
): Eventual<TensorData | TensorHandle> {
  const { dtype, storage } = tensor;
  const { device } = storage;
  const call = device.isCustom ? CustomCall.from(device.runtime, caller) : undefined;
  return whenReadable(tensor, () => {
    const out = device.calls.copyOut(storage, tensor, call) as Eventual<TensorData | TensorHandle>;
    return mode === 'own' && device.physical.hostMemory ? chain(out, (data) => copyOf(dtype, data as TensorData)) : out;
  });
}

/** Settles when the values are computed, and fails if they are poisoned. */
export function whenReady(tensor: TensorHandle): Eventual<void> {
  const { storage } = tensor;
  const { device, cell } = storage;
  device.runtime.reentry.check();
  throwIfPoisoned([tensor]);
  if (storage.isVirtual) return;
  if (cell && !device.isCustom) return cell.value && whenReady(tensor.assigned!);
  return whenReadable(tensor, () => {
    const { contents } = tensor;
    if (contents) return whenAllReady(contents, device.hasLayouts);
    const { physical, host } = device;
    if (physical.ready)
      return chain(
        device.hooks.call('ready', () => physical.ready!(storage.payload, host)),
        () => undefined,
      );
    return chain(
      device.hooks.call('sync', () => physical.sync?.(host)),
      () => undefined,
    );
  });
}

/**
 * Waits for every part, and then fails with the first failure that is not merely a cancellation.
 * @param isOneValue That failure stands for those of the other parts, so no later `sync` repeats them.
 */
function whenAllReady(parts: readonly TensorHandle[], isOneValue: boolean): Eventual<void> {
  const failures = parts.map((part) =>
    recover<StatusError | void>(
      () => whenReady(part),
      (error) => error as StatusError,
    ),
  );
  return chain(settleAll(failures), () => {
    const errors = failures.flatMap((failure) => (failure instanceof Future ? failure.get() : failure) ?? []);
    if (errors.length === 0) return;
    const first = errors.find(({ code }) => code !== 'CANCELLED') ?? errors[0];
    if (isOneValue) for (const error of errors) if (error !== first) parts[0].runtime.failures.observe(error);
    throw first;
  });
}
