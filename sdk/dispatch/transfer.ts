// Gets a tensor's values to a device: by a mirror that is there already, or by one copy after another.
import type { Driver } from '../core/driver.js';
import { TensorHandle } from '../core/handle.js';
import type { Storage } from '../core/storage.js';

/** Whether using `tensor` on a physical device would take a copy from another device now. */
export function needsCopy({ storage }: TensorHandle, device: Driver): boolean {
  return storage.device !== device && !storage.isVirtual && !usableMirror(storage, device);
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
  if (storage.origin === 'traced' || device.runtime.executor.isDry) return copyStorage(tensor, device);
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
  if (device.isCustom && !leavesWrapper) {
    if (!device.stores(dtype)) throw device.cannotStore(dtype);
    return device.runtime.executor.copyOntoCustom(tensor, device, literal || storage.origin === 'operand');
  }
  if (storage.device.isCustom) {
    using below = tensor.runtime.executor.copyOffCustom(tensor);
    return below.storage.device === device ? below.share() : copyTo(below, device, literal && !device.isCustom);
  }
  if (literal) device = device.homeFor(dtype);
  if (storage.device === device && !storage.isVirtual) return tensor.share();
  return new TensorHandle(dtype, shape, usableMirror(storage, device)?.retain() ?? copyStorage(tensor, device));
}

/** A new handle on a physical device: wherever the custom devices that hold `tensor` copy it out to. */
export function toPhysical(tensor: TensorHandle): TensorHandle {
  if (!tensor.storage.device.isCustom) return tensor.share();
  using below = tensor.runtime.executor.copyOffCustom(tensor);
  return toPhysical(below);
}

function copyStorage(tensor: TensorHandle, device: Driver, mirror = false): Storage {
  const { constants, runtime } = device;
  if (!device.stores(tensor.dtype)) throw device.cannotStore(tensor.dtype);
  if (!constants.takes(tensor)) return runtime.executor.copy(tensor, device, mirror);
  return constants.get(tensor, () => runtime.executor.copy(tensor, device, true));
}
