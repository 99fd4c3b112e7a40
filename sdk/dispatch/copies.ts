// Makes one copy between two devices.
import { chain, ensure, Future, type Eventual } from '../base/async/future.js';
import { copyOf, type TensorData } from '../base/dtype.js';
import type { StatusError } from '../base/status.js';
import { CustomCall } from '../core/custom-call.js';
import type { Driver } from '../core/driver.js';
import { TensorHandle } from '../core/handle.js';
import { inOrder } from '../core/order.js';
import { copyOut, readValues } from '../core/read.js';
import { Storage } from '../core/storage.js';
import { isSmallInteger } from './fold.js';
import { pendOn, poisonAll, produce } from './produce.js';

/** Copies a tensor off the custom device that holds it. What has to be waited for lands on the host. */
export function copyOffCustom(tensor: TensorHandle): TensorHandle {
  const { dtype, shape, runtime, storage } = tensor;
  const { devices, scheduler } = runtime;
  if (storage.error)
    return new TensorHandle(
      dtype,
      shape,
      upload(tensor, devices.host, () => readValues(tensor, 'own')),
    );
  let out = storage.device.custom.traceable ? copyOut(tensor, 'own') : runtime.untraced(() => copyOut(tensor, 'own'));
  if (dtype === 'resource') out = scheduler.block(out, 'reaching the variable');
  if (out instanceof TensorHandle) {
    // A payload that a reshape shared comes back under its first shape.
    using inner = out;
    return new TensorHandle(dtype, shape, inner.storage.retain());
  }
  const caller = runtime.scopes.current();
  const data = chain(out, (arrived) => {
    if (!(arrived instanceof TensorHandle)) return arrived;
    using inner = arrived;
    return readValues(inner, 'own', caller);
  });
  return new TensorHandle(
    dtype,
    shape,
    upload(tensor, devices.host, () => data),
  );
}

export function copyBetween(tensor: TensorHandle, device: Driver, mirror: boolean): Storage {
  const { dtype, shape, storage: source } = tensor;
  const { family, hostMemory, separateMemory } = device.physical;
  const direct =
    family !== undefined && family === source.device.physical.family && device.physical.copyFrom !== undefined;
  if (!direct || source.isVirtual || source.device.failure) {
    return upload(tensor, device, () => readValues(tensor, hostMemory || separateMemory ? 'borrow' : 'own'), mirror);
  }
  const copy = emptyCopy(tensor, device);
  const call = (): Eventual<unknown[]> =>
    chain(device.calls.copyFrom({ dtype, shape, payload: source.payload, device: source.device.name }), (payload) => [
      payload,
    ]);
  produce({ device, sources: [tensor], outputs: [{ storage: copy }], call });
  return copy;
}

function emptyCopy(tensor: TensorHandle, device: Driver): Storage {
  const { bytes, origin, known } = tensor.storage;
  const copy = new Storage(device, bytes, origin === 'kernel' ? 'kernel' : 'copy');
  if (isSmallInteger(tensor)) copy.known = known;
  return copy;
}

/** Passes what `read` gives, now or later, to the `copyIn` of a physical device. */
function upload(tensor: TensorHandle, device: Driver, read: () => Eventual<TensorData>, mirror = false): Storage {
  const { dtype, shape, storage: source } = tensor;
  const copy = emptyCopy(tensor, device);
  let values: Eventual<TensorData>;
  try {
    values = read();
  } catch (error) {
    poisonAll(device, [{ storage: copy }], error as StatusError);
    return copy;
  }
  const future = values instanceof Future ? values : undefined;
  const copyIn = (): Eventual<unknown[]> => {
    const data = future ? future.get() : (values as TensorData);
    return chain(device.calls.copyIn(mirror ? { dtype, shape, data, mirror } : { dtype, shape, data }), (payload) => [
      payload,
    ]);
  };
  produce({
    device,
    sources: [tensor],
    outputs: [{ storage: copy }],
    call: copyIn,
    upload: { future, bytes: source.bytes },
  });
  // The values may be the program's own array, which a later try must not find changed.
  if (copy.pending && source.isVirtual && values === source.known) values = copyOf(dtype, source.known);
  return copy;
}

export function copyOntoCustom(original: TensorHandle, device: Driver, literal: boolean): TensorHandle {
  const { dtype, shape, runtime } = original;
  const call = CustomCall.from(runtime, runtime.scopes.current());
  const tensor = original.share();
  const source = {
    dtype,
    shape,
    tensor,
    literal,
    get data(): TensorData {
      return runtime.scheduler.block(readValues(tensor, 'own'), `reading what is copied onto ${device.label}`);
    },
  };
  const copy = emptyCopy(tensor, device);
  const copyIn = (): Eventual<void> => chain(device.calls.copyIn(source, call), (payload) => copy.own(payload));
  const arrived = ensure(
    () => inOrder(device, [], copyIn),
    () => tensor.dispose(),
  );
  if (arrived instanceof Future) pendOn(device, [{ storage: copy }], arrived);
  return new TensorHandle(dtype, shape, copy);
}
