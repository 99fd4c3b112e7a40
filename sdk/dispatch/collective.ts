// Runs a collective natively, on devices that offer it through their `collective` member.
import { Future } from '../base/async/future.js';
import { sameShape } from '../base/shape.js';
import { StatusError } from '../base/status.js';
import type { Collective, CollectiveOffer, DeviceInput } from '../contract/device.js';
import type { Driver } from '../core/driver.js';
import { TensorHandle } from '../core/handle.js';
import { inOrder, throwIfPoisoned } from '../core/order.js';
import { Storage } from '../core/storage.js';
import { pendOn } from './produce.js';

const OPS = { allReduce: 'AllReduce', allGather: 'AllGather', broadcast: 'Broadcast' } as const;

/** One result on the device of each piece, or undefined if those devices do not offer this collective. */
export function runCollective(pieces: readonly TensorHandle[], collective: Collective): TensorHandle[] | undefined {
  // A broadcast can replace parts that have failed, so it depends on its root alone.
  const senders = collective.kind === 'broadcast' ? [pieces[collective.root]] : pieces;
  const [{ dtype, shape, storage: first }] = senders;
  const { family } = first.device.physical;
  const devices = pieces.map(({ storage }) => storage.device);
  if (family === undefined || devices.some((device) => device.failure || device.physical.family !== family))
    return undefined;
  const fits = (piece: TensorHandle): boolean =>
    !piece.storage.error && !piece.storage.isVirtual && piece.dtype === dtype && sameShape(piece.shape, shape);
  if (!senders.every(fits)) return undefined;

  const asked = askForOffer(senders[0], collective, devices);
  try {
    const offer = asked ?? adaptAllReduce(pieces, collective, devices);
    if (!offer || (offer.immediate && !canRunNow(senders, devices))) return undefined;
    return runOffer(offer, collective, senders, devices);
  } catch (error) {
    // The group falls back to copies and arithmetic, which free memory and try again.
    if (error instanceof StatusError && error.code === 'RESOURCE_EXHAUSTED') return undefined;
    throw error;
  }
}

function canRunNow(senders: readonly TensorHandle[], devices: readonly Driver[]): boolean {
  return senders.every(({ storage }) => !storage.pending) && devices.every(({ lane }) => lane.idle);
}

function askForOffer(
  { dtype, shape, storage }: TensorHandle,
  collective: Collective,
  devices: readonly Driver[],
): CollectiveOffer | undefined {
  const { physical, host, hooks } = storage.device;
  const op = OPS[collective.kind];
  const names = devices.map(({ name }) => name);
  const offer = hooks.ask('collective', () => physical.collective?.(collective, { dtype, shape }, names, host), op);
  if (offer === undefined || typeof offer?.run === 'function') return offer;
  throw hooks.fault('collective', op, offer, 'it needs an object with a run method, or undefined to decline.');
}

function runOffer(
  offer: CollectiveOffer,
  collective: Collective,
  senders: readonly TensorHandle[],
  devices: readonly Driver[],
): TensorHandle[] {
  const op = OPS[collective.kind];
  const [{ dtype, shape, storage: first }] = senders;
  const isStacked = collective.kind === 'allGather';
  const bytes = first.bytes * (isStacked ? devices.length : 1);
  const outputs = devices.map(
    (device) =>
      new TensorHandle(dtype, isStacked ? [devices.length, ...shape] : shape, new Storage(device, bytes, 'kernel', op)),
  );
  // The program may dispose of the handles before the call is made.
  const sources = senders.map(({ storage }) => ({ dtype, shape, storage }));
  const filling = inOrder(first.device, sources, () => {
    throwIfPoisoned(sources);
    const payloads = first.device.hooks.ask('collective', () => offer.run(sources.map(inputOf)), op);
    checkPayloads(first.device, 'collective', op, payloads, devices.length);
    outputs.forEach(({ storage }, k) => {
      storage.own(payloads[k]);
      storage.device.noteLoad();
    });
  });
  if (filling instanceof Future) for (const { storage } of outputs) pendOn(storage.device, [{ storage }], filling);
  return outputs;
}

/** Makes an offer of the deprecated `allReduce` member. That sees the payloads before it decides, so it runs here. */
function adaptAllReduce(
  pieces: readonly TensorHandle[],
  collective: Collective,
  devices: readonly Driver[],
): CollectiveOffer | undefined {
  const [device] = devices;
  if (!device.physical.allReduce || collective.kind !== 'allReduce' || !canRunNow(pieces, devices)) return undefined;
  const reduce = (): unknown => device.physical.allReduce!(pieces.map(inputOf), collective.reduction, device.host);
  const payloads = device.hooks.ask('allReduce', reduce, OPS.allReduce);
  if (payloads === undefined) return undefined;
  checkPayloads(device, 'allReduce', OPS.allReduce, payloads, pieces.length);
  return { run: () => payloads as unknown[] };
}

function inputOf({ dtype, shape, storage }: Pick<TensorHandle, 'dtype' | 'shape' | 'storage'>): DeviceInput<unknown> {
  return { dtype, shape, payload: storage.payload };
}

function checkPayloads(device: Driver, hook: string, op: string, payloads: unknown, count: number): void {
  if (!Array.isArray(payloads) || payloads.length !== count)
    throw device.hooks.fault(hook, op, payloads, `it needs one payload for each of the ${count} pieces.`);
}
