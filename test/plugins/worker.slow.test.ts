// A worker device whose thread ends, spins or hangs.
import { workerDevice } from 'tensoryard/devices/worker';
import { abs, neg } from 'tensoryard/ops';
import { describe, expect, it } from 'vitest';
import { ACME, failure, open } from './support';
import { QUEUED, inWorker } from './in-worker.js';

describe('workerDevice', () => {
  describe.each(['data', 'dataSync', 'sync'])('seen through %s', (read) => {
    it.each([
      ['exits', 'UNAVAILABLE', /exited with code 3/],
      ['crashesLater', 'UNAVAILABLE', /the board is too small/],
      ['reportsLoss', 'UNAVAILABLE', /unplugged/],
      ['spins', 'DEADLINE_EXCEEDED', /Abs/],
      ['neverSettles', 'DEADLINE_EXCEEDED', /Abs/],
    ])('a thread that %s loses its device alone, which can be replaced', async (onAbs, code, message) => {
      const { ctx, device, x } = await inWorker({ onAbs }, { timeoutMs: code === 'UNAVAILABLE' ? 60_000 : 1000 });
      const y = abs(x);
      const error = await failure(() => (read === 'sync' ? ctx.sync() : y[read]()));
      expect([error.code, error.device]).toEqual([code, device.name]);
      expect(error.message).toMatch(message);
      await ctx.sync();
      expect((await failure(() => neg(x).data())).code).toBe(code);
      expect((await failure(() => device.double(1))).code).toBe(code);
      expect([ctx.listDevices()[1].state, await neg(ctx.tensor(1)).array()]).toEqual(['lost', -1]);

      await ctx.unregister(device);
      const fresh = await ctx.register(workerDevice({ module: ACME }));
      expect(await neg(ctx.tensor([5], { device: fresh })).array()).toEqual([-5]);
      expect((await failure(() => x.data())).code).toBe(code);
    });
  });

  it.each([
    ['exits', 'UNAVAILABLE', /dispose failed on QUEUED:0.*exited with code 5/],
    ['hangs', 'DEADLINE_EXCEEDED', /dispose failed on QUEUED:0.*thread was stopped/],
  ])('tells close of a dispose that %s', async (onDispose, code, message) => {
    const ctx = await open();
    const device = await ctx.register(workerDevice({ module: QUEUED, options: { onDispose } }));
    const error = await failure(() => ctx.unregister(device));
    expect(error.code).toBe(code);
    expect(error.message).toMatch(message);
  });
});
