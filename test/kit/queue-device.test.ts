// A stranger's device with a queue, built on the kit's failure tracker.
import { sgd } from 'tensoryard';
import { workerDevice } from 'tensoryard/devices/worker';
import { add, floorDiv, neg, sparseSoftmaxCrossEntropy } from 'tensoryard/ops';
import { assertConforms, checkDevice } from 'tensoryard/testing';
import { describe, expect, test } from 'vitest';
import { expectReject, open } from '../support/core.js';
import outOfOrder, { OPS } from './out-of-order.mjs';

test('it passes the conformance kit', async () => {
  const report = await checkDevice(outOfOrder, { only: [...OPS, 'storage', 'behaviour'] });
  assertConforms(report);
  expect(Object.keys(report.coverage.native).sort()).toEqual(OPS);
  expect(report.skipped).toBe(0);
});

describe.each([
  ['in place', outOfOrder],
  ['on a thread', () => workerDevice({ module: new URL('out-of-order.mjs', import.meta.url) })],
])('%s, it', (_, make) => {
  async function start() {
    const ctx = await open();
    const device = await ctx.register(make());
    return { ctx, device, ints: (...values: number[]) => ctx.tensor(Int32Array.from(values), { device }) };
  }

  test('poisons what depends on a failed op with one error, and nothing else', async () => {
    const { ctx, ints } = await start();
    const bad = floorDiv(ints(1), ints(0));
    const [later, good] = [add(ints(1), neg(bad)), neg(ints(2))];
    const error = await expectReject(later.array(), 'INVALID_ARGUMENT', 'FloorDiv', 'LATE:0');
    await expect(bad.ready()).rejects.toBe(error);
    expect(await good.array()).toEqual([-2]);
    await ctx.sync();
  });

  test('has sync report an unread failure once, without the faults that it caused', async () => {
    const { ctx, ints } = await start();
    ctx.tidy(() => void floorDiv(ints(1), floorDiv(ints(1), ints(0))));
    const error = await expectReject(ctx.sync(), 'INVALID_ARGUMENT', 'FloorDiv');
    expect(error.message).not.toContain('more failed');
    await ctx.sync();
  });

  test('has sync report an unread failure after any number that were read', async () => {
    const { ctx, device, ints } = await start();
    const [one, zero] = [ints(1), ints(0)];
    const failed = Array.from({ length: 1001 }, () => floorDiv(one, zero));
    for (const tensor of failed) await tensor.ready().catch(() => undefined);
    sparseSoftmaxCrossEntropy(ctx.tensor([[0]], { device }), ints(7));
    await expectReject(ctx.sync(), 'INVALID_ARGUMENT', 'SparseSoftmaxCrossEntropyWithLogits');
  });

  test('lets an optimizer go back to its last good step', async () => {
    const { ctx, device, ints } = await start();
    const logits = ctx.variable(ctx.tensor([[0, 0]], { device }));
    const optimizer = sgd(logits, { learningRate: 1 });
    for (const label of [0, -100, 1])
      optimizer.minimize(() => sparseSoftmaxCrossEntropy(logits, ints(label))).dispose();
    expect(await optimizer.recover()).toMatchObject({ code: 'INVALID_ARGUMENT' });
    expect(await logits.read().array()).toEqual([[0.5, -0.5]]);
  });
});
