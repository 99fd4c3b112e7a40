// Making tensors from JavaScript values and from outside memory.
import { copyOf } from '../base/dtype.js';
import { bytesOf, type HostTensor } from '../base/shape.js';
import type { Driver } from '../core/driver.js';
import { TensorHandle } from '../core/handle.js';
import type { Request } from '../core/registry.js';
import type { Runtime } from '../core/runtime.js';
import { Storage } from '../core/storage.js';
import { unplacedTensor } from './check.js';
import { isSmallInteger } from './fold.js';
import { placeByRequest } from './placement.js';
import { copyTo } from './transfer.js';

/**
 * A new tensor on the requested device.
 * @param isBorrowed The array is the program's, so it is neither kept nor changed.
 */
export function createLiteral(
  runtime: Runtime,
  given: HostTensor,
  isBorrowed: boolean,
  request: Request | undefined,
): TensorHandle {
  const placement = placeByRequest(runtime, request);
  const device = placement.device.homeFor(given.dtype);
  // An idle physical device has taken its copy by the time that this returns.
  const borrows = !isBorrowed || (!device.isCustom && device.lane.idle && !isSmallInteger(given));
  using literal = unplacedTensor(runtime, borrows ? given : { ...given, data: copyOf(given.dtype, given.data) });
  const create = (): TensorHandle => copyTo(literal, device, true);
  if (!runtime.placements.watched) return create();
  const step = {
    op: 'Const',
    requested: request?.text ?? '',
    device: device.name,
    reason: placement.reason,
    copies: [],
    children: [],
  };
  const declined = { device: placement.device.name, why: `it does not store ${given.dtype}`, bytesBack: 0 };
  const by = device.isCustom ? 'custom' : 'sdk';
  return runtime.placements.record(
    device === placement.device ? { ...step, by } : { ...step, by, reason: 'fallback', declined },
    create,
  );
}

/**
 * A tensor that uses `memory` in place if its device can, and else a copy.
 * @param onFree Called once nothing uses `memory` any more, unless this throws.
 */
export function adoptMemory(
  runtime: Runtime,
  memory: HostTensor,
  request: Request | undefined,
  onFree: () => void,
): TensorHandle {
  const { dtype, shape } = memory;
  const inPlace = adoptInPlace(memory, placeByRequest(runtime, request).device.homeFor(dtype));
  if (inPlace) {
    inPlace.onFree = onFree;
    return new TensorHandle(dtype, Object.freeze(shape), inPlace);
  }
  const copy = createLiteral(runtime, memory, true, request);
  onFree();
  return copy;
}

function adoptInPlace(memory: HostTensor, device: Driver): Storage | undefined {
  const { physical, host } = device;
  if (!physical.adopt || device.failure || !device.stores(memory.dtype) || !device.lane.idle) return undefined;
  const payload = device.hooks.ask('adopt', () => physical.adopt!(memory, host));
  if (payload === undefined) return undefined;
  const storage = new Storage(device, bytesOf(memory), 'copy');
  storage.own(payload);
  return storage;
}
