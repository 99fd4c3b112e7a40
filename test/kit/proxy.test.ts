// The kit's proxy, over pipes to a child process.
import { CallMemo, DeviceProxy } from 'tensoryard/kit';
import { add, floorDiv, neg } from 'tensoryard/ops';
import { expect, test } from 'vitest';
import { expectReject, expectThrow, open } from '../support/core.js';
import pipeDevice from './pipe-device.mjs';

async function start() {
  const ctx = await open();
  const device: any = await ctx.register(pipeDevice());
  return { ctx, device, ints: (...values: number[]) => ctx.tensor(Int32Array.from(values), { device }) };
}

test('ops do not wait, and a call is described only when it differs from the last of its op', async () => {
  const { device, ints } = await start();
  const [x, longer] = [ints(1, 2), ints(1, 2, 3)];
  const results = [neg(x), add(x, x), neg(x), neg(longer), neg(longer), neg(x)];
  expect(device.isBusy()).toBe(true);
  expect([results[4].device, await results[4].array()]).toEqual([device.name, [-1, -2, -3]]);
  expect(await device.counts()).toMatchObject({ described: 4, repeated: 2 });
  expect(device.isBusy()).toBe(false);
});

test('releases go in batches, each id once, and closing ends the process', async () => {
  const { ctx, device, ints } = await start();
  const [x, child] = [ints(1), device.child()];
  for (const y of Array.from({ length: 300 }, () => neg(x))) y.dispose();
  await ctx.sync();
  expect(await device.counts()).toMatchObject({ batches: [256, 44], live: 1 });
  await ctx.close();
  expect(child.exitCode).toBe(0);
});

test('a failure gives one error wherever it spreads, and sync reports only one that was not read', async () => {
  const { ctx, ints } = await start();
  const bad = floorDiv(ints(1), ints(0));
  const error = await expectReject(neg(bad).array(), 'INVALID_ARGUMENT', 'FloorDiv', 'PIPE:0', 'division by zero');
  await expect(bad.array()).rejects.toBe(error);
  await ctx.sync();
  floorDiv(ints(2), ints(0));
  await expectReject(ctx.sync(), 'INVALID_ARGUMENT', 'FloorDiv');
  expect(await neg(ints(2)).array()).toEqual([-2]);
});

test('once the process has died, reads fail and tensors can still be disposed', async () => {
  const { ctx, device, ints } = await start();
  const x = ints(1);
  device.child().kill('SIGKILL');
  const many = Array.from({ length: 300 }, () => neg(x));
  await expectReject(many[0].array(), 'UNAVAILABLE', 'its process ended');
  for (const y of many) y.dispose();
  await ctx.close();
});

test('it refuses what is not a transport, a proxy or a format', () => {
  const transport = { failure: undefined, done: 0, send: () => 1, finish: async () => undefined };
  for (const bad of [undefined, {}, { ...transport, done: undefined }, { ...transport, finish: 1 }])
    expectThrow(() => new DeviceProxy(bad as any), 'INVALID_ARGUMENT', 'the transport', 'send and finish');
  expectThrow(() => new CallMemo(transport as any, { describe: () => 0 }), 'INVALID_ARGUMENT', 'a DeviceProxy');
  expectThrow(() => new CallMemo(new DeviceProxy(transport), undefined as any), 'INVALID_ARGUMENT', 'format.describe');
});
