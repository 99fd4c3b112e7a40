// Lets a family of devices all-reduce by its own means.
import { Future } from '../async/future.js';
import type { Reduction } from '../device/contract.js';
import { StatusError } from '../status.js';
import { TensorHandle } from '../values/handle.js';
import { sameShape } from '../values/shape.js';
import { Storage } from '../values/storage.js';
import { inOrder, pendOn, throwIfPoisoned } from './produce.js';

/** One result on the device of each piece, or undefined if those devices have no way of their own just now. */
export function allReduceNatively(pieces: readonly TensorHandle[], reduction: Reduction): TensorHandle[] | undefined {
  const [{ dtype, shape, storage: first }] = pieces;
  const { physical, host, runtime } = first.device;
  const fits = (piece: TensorHandle): boolean => {
    const { device, error, isVirtual } = piece.storage;
    const isSound = !device.failure && !error && !isVirtual;
    return (
      isSound && device.physical.family === physical.family && piece.dtype === dtype && sameShape(piece.shape, shape)
    );
  };
  if (!physical.allReduce || runtime.tracer || !pieces.every(fits)) return undefined;
  const names = pieces.map(({ storage }) => storage.device.name);
  const isPromised =
    physical.allReduces &&
    first.device.ask('allReduces', () => physical.allReduces!({ dtype, shape }, names, reduction), 'AllReduce');
  // One call serves all the devices, so unless they allow otherwise it has to be the turn of each.
  if (!(isPromised ?? pieces.every(({ storage }) => storage.device.lane.idle && !storage.pending))) return undefined;

  const sources = pieces.map(({ storage }) => ({ storage }));
  const outputs = pieces.map(
    ({ storage: { device, bytes } }) =>
      new TensorHandle(dtype, shape, new Storage(device, bytes, 'kernel', 'AllReduce')),
  );
  const call = (): boolean => {
    throwIfPoisoned(sources);
    const inputs = sources.map(({ storage }) => ({ dtype, shape, payload: storage.payload }));
    const payloads = first.device.ask('allReduce', () => physical.allReduce!(inputs, reduction, host), 'AllReduce');
    if (payloads === undefined && !isPromised) return false;
    if (!Array.isArray(payloads) || payloads.length !== pieces.length) {
      const expected = `it needs one payload for each of the ${pieces.length} pieces.`;
      throw first.device.fault('allReduce', 'AllReduce', payloads, expected);
    }
    outputs.forEach(({ storage }, k) => {
      storage.own(payloads[k]);
      storage.device.noteLoad();
    });
    return true;
  };
  try {
    const filling = inOrder(first.device, sources, call);
    if (filling instanceof Future) for (const { storage } of outputs) pendOn(storage.device, [{ storage }], filling);
    return filling ? outputs : undefined;
  } catch (error) {
    // Copies and arithmetic know how to make room.
    if (error instanceof StatusError && error.code === 'RESOURCE_EXHAUSTED') return undefined;
    throw error;
  }
}
