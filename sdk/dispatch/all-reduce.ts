// Lets a family of devices all-reduce by its own means.
import type { Reduction } from '../device/contract.js';
import { StatusError } from '../status.js';
import { TensorHandle } from '../values/handle.js';
import { sameShape } from '../values/shape.js';
import { Storage } from '../values/storage.js';

/** One result on the device of each piece, or undefined if those devices have no way of their own just now. */
export function allReduceNatively(pieces: readonly TensorHandle[], reduction: Reduction): TensorHandle[] | undefined {
  const [{ dtype, shape, storage: first }] = pieces;
  const { physical, host } = first.device;
  // One call serves all the devices, so it has to be the turn of each.
  const isAtHand = ({ storage: { device, pending, error, isVirtual } }: TensorHandle): boolean =>
    device.physical.family === physical.family &&
    device.lane.idle &&
    !device.failure &&
    !pending &&
    !error &&
    !isVirtual;
  if (
    !physical.allReduce ||
    first.device.runtime.tracer ||
    !pieces.every((piece) => isAtHand(piece) && piece.dtype === dtype && sameShape(piece.shape, shape))
  )
    return undefined;
  const inputs = pieces.map(({ storage }) => ({ dtype, shape, payload: storage.payload }));
  let payloads: readonly unknown[] | undefined;
  try {
    payloads = first.device.ask('allReduce', () => physical.allReduce!(inputs, reduction, host), 'AllReduce');
  } catch (error) {
    // Copies and arithmetic know how to make room.
    if (error instanceof StatusError && error.code === 'RESOURCE_EXHAUSTED') return undefined;
    throw error;
  }
  if (payloads === undefined) return undefined;
  if (!Array.isArray(payloads) || payloads.length !== pieces.length) {
    throw first.device.fault(
      'allReduce',
      'AllReduce',
      payloads,
      `it needs one payload for each of the ${pieces.length} pieces.`,
    );
  }
  return pieces.map(({ storage: { device, bytes } }, k) => {
    const storage = new Storage(device, bytes, 'kernel', 'AllReduce');
    storage.own(payloads[k]);
    device.noteLoad();
    return new TensorHandle(dtype, shape, storage);
  });
}
