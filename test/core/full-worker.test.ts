// A worker device hears that it is full only after the calls that filled it have returned.
import { workerDevice } from 'tensoryard/devices/worker';
import { neg, sum } from 'tensoryard/ops';
import { describe, expect, test } from 'vitest';
import { expectNoLeaks, expectReject, full, memoryOn, open } from '../support/core.js';

async function withSmallWorker(options: object) {
  const ctx = await open();
  const module = new URL('fixtures/small-device.mjs', import.meta.url);
  const device = await ctx.register(workerDevice({ module, options }));
  // Two of these fit, and three do not.
  const batches = Array.from({ length: 6 }, (_, k) => ctx.tensor(new Float32Array(100).fill(k)));
  const totalOf = (k: number) => ctx.device(device, () => sum(batches[k]));
  return { ctx, device, batches, totalOf };
}

describe.each([{ isAsync: false }, { isAsync: true }])('%o', (options) => {
  test('mirrors make way, also for queued ops that read them again', async () => {
    const { ctx, batches, totalOf } = await withSmallWorker(options);
    const order = [0, 1, 2, 3, 4, 5, 0, 5, 1, 0, 2, 2, 4];
    for (const k of order) expect(await ctx.tidy(() => totalOf(k).array())).toBe(100 * k);
    expect(memoryOn(ctx, 'SMALL:0').mirrorBytes).toBeLessThanOrEqual(800);
    const queued = await ctx.tidy(() => Promise.all(order.map(totalOf).map((total) => total.array())));
    expect(queued).toEqual(order.map((k) => 100 * k));
    for (const batch of batches) batch.dispose();
    await expectNoLeaks(ctx);
    expect(ctx.memory({ detail: true }).devices[full('SMALL:0')].detail).toEqual({ usedBytes: 0 });
  });

  test("they make way for an op's result, and a tensor that shares one keeps its values", async () => {
    const { ctx, device, batches, totalOf } = await withSmallWorker(options);
    totalOf(1);
    const shared = batches[1].to(device);
    const negated = ctx.device(device, () => neg(batches[2]));
    expect([(await negated.data())[0], (await shared.data())[0]]).toEqual([-2, 1]);
    await shared.ready();
    expect(await sum(shared).array()).toBe(100);
  });

  test('tensors of its own do not, and the mirror that did not fit is made anew', async () => {
    const { ctx, device, batches, totalOf } = await withSmallWorker(options);
    const own = [ctx.tensor(new Float32Array(100), { device }), ctx.variable(batches[0], { device })];
    await expectReject(totalOf(3).data(), 'RESOURCE_EXHAUSTED', 'It is full');
    own[0].dispose();
    expect(await totalOf(3).array()).toBe(300);
  });
});

test('a mirror whose copy failed for another reason is made anew too', async () => {
  const { totalOf } = await withSmallWorker({ failedCopies: 1 });
  await expectReject(totalOf(3).data(), 'ABORTED', 'The copy failed');
  expect(await totalOf(3).array()).toBe(300);
});
