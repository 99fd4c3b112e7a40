// Moving values between devices.
import { chain, ensure, Future, type Eventual } from '../base/async/future.js';
import type { Driver } from '../core/driver.js';
import { isTraced } from '../graph/builder.js';
import { invalid, type StatusError } from '../base/status.js';
import { copyOf, type DType, type TensorData } from '../base/dtype.js';
import { TensorHandle } from '../core/handle.js';
import { Storage } from '../core/storage.js';
import { CustomCall } from '../core/custom-call.js';
import { isSmallInteger } from './fold.js';
import { inOrder, pendOn, poisonAll, produce } from './produce.js';
import { copyOut, readValues } from '../core/read.js';

/** Whether using `tensor` on a physical device would take a copy from another device now. */
export function needsCopy({ storage }: TensorHandle, device: Driver): boolean {
  return storage.device !== device && !storage.isVirtual && !usableMirror(storage, device);
}

/** Where a value that is meant for `device` is kept. Without fallback, copying it there gives the error. */
export function homeFor(dtype: DType, device: Driver): Driver {
  const { devices, options } = device.runtime;
  return device.isCustom || device.stores(dtype) || !options.fallback ? device : devices.host;
}

function usableMirror(storage: Storage, device: Driver): Storage | undefined {
  const mirror = storage.mirrors?.get(device);
  return mirror?.error ? undefined : mirror;
}

/**
 * The storage of a physical tensor on `device`, retained for the caller. A copy is kept as a mirror.
 * @param briefly The caller only needs it for one op, so that it will soon be nothing but a mirror.
 */
export function residentOn(tensor: TensorHandle, device: Driver, briefly = false): Storage {
  const { storage } = tensor;
  if (storage.device === device && !storage.isVirtual) return storage.retain();
  if (storage.origin === 'traced') return copyStorage(tensor, device);
  let mirror = usableMirror(storage, device);
  if (!mirror) storage.addMirror((mirror = copyStorage(tensor, device, briefly)));
  return mirror.retain();
}

/** A new handle with the values of `tensor` on `device`. */
export function copyTo(tensor: TensorHandle, device: Driver, literal = false): TensorHandle {
  const { dtype, shape, storage } = tensor;
  // A variable never moves.
  if (dtype === 'resource') return tensor.share();
  const leavesWrapper = storage.device !== device && storage.device.covers(device);
  if (device.isCustom && !leavesWrapper) return copyOntoCustom(tensor, device, literal || storage.origin === 'operand');
  if (storage.device.isCustom) {
    using below = stepDown(tensor);
    return below.storage.device === device ? below.share() : copyTo(below, device);
  }
  if (literal) device = homeFor(dtype, device);
  if (storage.device === device && !storage.isVirtual) return tensor.share();
  return new TensorHandle(dtype, shape, usableMirror(storage, device)?.retain() ?? copyStorage(tensor, device));
}

/** A new handle on a physical device: wherever the custom devices that hold `tensor` copy it out to. */
export function toPhysical(tensor: TensorHandle): TensorHandle {
  if (!tensor.storage.device.isCustom) return tensor.share();
  using below = stepDown(tensor);
  return toPhysical(below);
}

/** Copies a tensor off the custom device that holds it. What has to be waited for lands on the host. */
function stepDown(tensor: TensorHandle): TensorHandle {
  const { dtype, shape, runtime, storage } = tensor;
  const { devices, scheduler } = runtime;
  const { device } = storage;
  if (runtime.tracer && storage.origin === 'traced') return runtime.tracer.stepDown(tensor);
  if (storage.error)
    return new TensorHandle(
      dtype,
      shape,
      upload(tensor, devices.host, () => readValues(tensor, 'own')),
    );
  let out = device.custom.traceable ? copyOut(tensor, 'own') : runtime.untraced(() => copyOut(tensor, 'own'));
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

function copyStorage(tensor: TensorHandle, device: Driver, mirror = false): Storage {
  const { dtype, shape, storage: source } = tensor;
  const { family, dtypes, hostMemory, separateMemory } = device.physical;
  if (!device.stores(dtype)) {
    throw invalid(
      `${device.label} does not store ${dtype}. Cast the tensor to ${dtypes!.join(' or ')}, or keep it on the host.`,
    );
  }
  const { tracer } = device.runtime;
  if (tracer && source.origin === 'traced') return tracer.copy(tensor, device, false).storage;
  const direct =
    family !== undefined && family === source.device.physical.family && device.physical.copyFrom !== undefined;
  if (!direct || source.isVirtual || source.device.failure) {
    return upload(tensor, device, () => readValues(tensor, hostMemory || separateMemory ? 'borrow' : 'own'), mirror);
  }
  const copy = emptyCopy(tensor, device);
  const call = (): Eventual<unknown[]> =>
    chain(device.copyFrom({ dtype, shape, payload: source.payload, device: source.device.name }), (payload) => [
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
    return chain(device.copyIn(mirror ? { dtype, shape, data, mirror } : { dtype, shape, data }), (payload) => [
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

function copyOntoCustom(original: TensorHandle, device: Driver, literal: boolean): TensorHandle {
  const { dtype, shape, runtime } = original;
  const { tracer } = runtime;
  if (tracer && original.storage.device === device && isTraced(original)) return original.share();
  if (tracer && !device.custom.traceable) {
    return isTraced(original)
      ? tracer.copy(original, device, literal)
      : runtime.untraced(() => copyOntoCustom(original, device, literal));
  }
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
  const copyIn = (): Eventual<void> => chain(device.copyIn(source, call), (payload) => copy.own(payload));
  const arrived = ensure(
    () => inOrder(device, [], copyIn),
    () => tensor.dispose(),
  );
  if (arrived instanceof Future) pendOn(device, [{ storage: copy }], arrived);
  return new TensorHandle(dtype, shape, copy);
}
