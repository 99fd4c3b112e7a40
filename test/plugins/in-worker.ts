// Devices in a worker, for the tests of workerDevice.
import { workerDevice } from 'tensoryard/devices/worker';
import { ACME, open } from './support';

export const QUEUED = new URL('fixtures/queued.mjs', import.meta.url);

export async function inWorker(options?, rest?) {
  const ctx = await open();
  const device = await ctx.register(workerDevice({ module: ACME, options, ...rest }));
  return { ctx, device, x: ctx.tensor([1, 2], { device }) };
}
