// Lets a family of devices carry out a collective by its own means.
import { Future } from '../base/async/future.js';
import { sameShape } from '../base/shape.js';
import { StatusError } from '../base/status.js';
import type { Collective, DeviceInput } from '../contract/device.js';
import { TensorHandle } from '../core/handle.js';
import { inOrder, throwIfPoisoned } from '../core/order.js';
import { Storage } from '../core/storage.js';
import { pendOn } from './produce.js';

const OPS = { allReduce: 'AllReduce', allGather: 'AllGather', broadcast: 'Broadcast' } as const;

/** One result on the device of each piece, or undefined if those devices have no way of their own just now. */
export function runCollective(pieces: readonly TensorHandle[], collective: Collective): TensorHandle[] | undefined {
  const op = OPS[collective.kind];
  // A broadcast can replace parts that have failed, so it depends on its root alone.
  const senders = collective.kind === 'broadcast' ? [pieces[collective.root]] : pieces;
  const [{ dtype, shape, storage: first }] = senders;
  const { physical, host } = first.device;
  const devices = pieces.map(({ storage }) => storage.device);
  if (!physical.allReduce && !physical.collective) return undefined;
  if (devices.some((device) => device.failure || device.physical.family !== physical.family)) return undefined;
  const fits = (piece: TensorHandle): boolean =>
    !piece.storage.error && !piece.storage.isVirtual && piece.dtype === dtype && sameShape(piece.shape, shape);
  if (!senders.every(fits)) return undefined;

  const names = devices.map(({ name }) => name);
  const promised = first.device.hooks.ask(
    'collective',
    () => physical.collective?.(collective, { dtype, shape }, names, host),
    op,
  );
  if (promised !== undefined && typeof promised?.run !== 'function')
    throw first.device.hooks.fault(
      'collective',
      op,
      promised,
      'it needs an object with a run method, or undefined to decline.',
    );
  // One call serves all the devices, so for `allReduce` it has to be the turn of each.
  const isTurn = pieces.every(({ storage }) => storage.device.lane.idle && !storage.pending);
  const reduction = collective.kind === 'allReduce' && isTurn ? collective.reduction : undefined;
  if (!promised && !reduction) return undefined;
  const run = (inputs: readonly DeviceInput<unknown>[]): unknown =>
    promised ? promised.run(inputs) : physical.allReduce?.(inputs, reduction!, host);

  const hook = promised ? 'collective' : 'allReduce';
  const sources = senders.map(({ storage }) => ({ storage }));
  const isStacked = collective.kind === 'allGather';
  const bytes = first.bytes * (isStacked ? pieces.length : 1);
  const outputs = devices.map(
    (device) =>
      new TensorHandle(dtype, isStacked ? [pieces.length, ...shape] : shape, new Storage(device, bytes, 'kernel', op)),
  );
  const call = (): boolean => {
    throwIfPoisoned(sources);
    const inputs = sources.map(({ storage }) => ({ dtype, shape, payload: storage.payload }));
    const payloads = first.device.hooks.ask(hook, () => run(inputs), op);
    if (payloads === undefined && !promised) return false;
    if (!Array.isArray(payloads) || payloads.length !== devices.length)
      throw first.device.hooks.fault(
        hook,
        op,
        payloads,
        `it needs one payload for each of the ${devices.length} pieces.`,
      );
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
