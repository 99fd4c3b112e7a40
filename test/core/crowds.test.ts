// Many failures, and many waiters. Work is counted, never timed.
import { getEventListeners } from 'node:events';
import { defineDevice, type Tensor } from 'tensoryard';
import { gather, neg } from 'tensoryard/ops';
import { describe, expect, test } from 'vitest';
import { expectReject, full, gate, open } from '../support/core.js';

describe('sync', () => {
  async function withFailures(count: number) {
    const ctx = await open();
    const x = ctx.tensor([1, 2]);
    return { ctx, x, failed: Array.from({ length: count }, () => gather(x, [7])) };
  }

  test("throws a device's failure however many another has", async () => {
    const { ctx, x } = await withFailures(1100);
    ctx.device('CPU:1', () => gather(x, [9]));
    await ctx.sync({ device: 'CPU:2' });
    expect(await expectReject(ctx.sync({ device: 'CPU:1' }), 'INVALID_ARGUMENT')).toMatchObject({
      device: full('CPU:1'),
    });
    const { cause } = await expectReject(ctx.sync(), 'INVALID_ARGUMENT');
    expect((cause as AggregateError).errors.at(-1).message).toContain('100 unread failures');
    await ctx.sync();
  });

  test('throws while any is unread, also one that came too late to be kept', async () => {
    const read = (tensors: Tensor[]) => Promise.allSettled(tensors.map((tensor) => tensor.data()));
    const some = await withFailures(1002);
    await read(some.failed.filter((_, k) => k !== 1000));
    await expectReject(some.ctx.sync(), 'INVALID_ARGUMENT', 'GatherV2');
    const all = await withFailures(1002);
    await read(all.failed);
    await all.ctx.sync();
  });
});

describe('concurrent waiters', () => {
  /** A device whose ops end, one in each turn of the microtask queue, once the gate is open. */
  async function withHeldDevice() {
    const ctx = await open();
    const held = gate();
    const counts = { loads: 0, ops: 0 };
    const device = await ctx.register(
      defineDevice({
        name: 'HELD:0',
        copyIn: ({ data }) => data,
        copyOut: (data) => data,
        load: () => (counts.loads++, 0),
        execute: async () => (await held.passed, counts.ops++, [Float32Array.of(1)]),
      }),
    );
    return { ctx, held, counts, x: ctx.tensor([1], { device }) };
  }

  test('share one listener on their signal, and leave none', async () => {
    const { held, x } = await withHeldDevice();
    const y = neg(x);
    const [ended, kept] = [new AbortController(), new AbortController()];
    const reads = [ended, kept].map(({ signal }) => Array.from({ length: 50 }, () => y.data({ signal })));
    const listeners = () => [ended, kept].map(({ signal }) => getEventListeners(signal, 'abort').length);
    expect(listeners()).toEqual([1, 1]);
    ended.abort();
    await Promise.all(reads[0].map((read) => expectReject(read, 'CANCELLED')));
    held.open();
    expect(await Promise.all(reads[1])).toEqual(Array(50).fill(Float32Array.of(1)));
    expect(listeners()).toEqual([0, 0]);
  });

  test('for room share one look at the queues', async () => {
    const { ctx, held, counts, x } = await withHeldDevice();
    const ops = 4200;
    for (let i = 0; i < ops; i++) neg(x).dispose();
    counts.loads = 0;
    const waiters = Array.from({ length: 1000 }, () => ctx.room());
    held.open();
    await Promise.all(waiters);
    expect(counts.ops).toBeGreaterThan(ops / 2);
    expect(counts.loads).toBeLessThan(10 * ops);
  });

  test('in sync each wait for all that came before them', async () => {
    const { ctx, held, counts, x } = await withHeldDevice();
    // With a callback for each pair of an op and a waiter, these would need gigabytes.
    const waiters = Array.from({ length: 10_000 }, (_, k) => {
      neg(x).dispose();
      return ctx.sync({ device: 'HELD:0' }).then(() => counts.ops > k);
    });
    held.open();
    expect(await Promise.all(waiters)).not.toContain(false);
  });
});
