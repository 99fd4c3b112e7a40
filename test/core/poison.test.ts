import { setTimeout as sleep } from 'node:timers/promises';
import { StatusError } from 'tensoryard';
import { add, cast, gather, identity, neg, sum } from 'tensoryard/ops';
import { describe, expect, test } from 'vitest';
import {
  expectNoLeaks,
  expectReject,
  expectTensor,
  expectThrow,
  full,
  keepBusy,
  open,
  poisoned,
} from '../support/core.js';
import { addAcme, addWrapper, randomDelay } from '../support/core-devices.js';

describe.each(['inline', 'queued'])('a failure of an op that ran %s', (how) => {
  /** CPU:1 runs its next ops in the way that is under test. */
  async function prepare() {
    const ctx = await open();
    await addAcme(ctx, { delay: randomDelay(5) });
    await addWrapper(ctx, 'WRAP:0', 'CPU:2');
    if (how === 'queued') keepBusy(ctx, 'CPU:1', 256).dispose();
    return ctx;
  }

  test('throws from every kind of read, naming the first op and device', async () => {
    const ctx = await prepare();
    const derived = identity(sum(neg(poisoned(ctx, 'CPU:1'))));
    const error = expectThrow(() => derived.dataSync(), 'INVALID_ARGUMENT', 'FloorDiv', 'CPU:1');
    expect(error).toMatchObject({ op: 'FloorDiv', device: full('CPU:1') });
    for (const read of ['data', 'array', 'ready'] as const) await expect(derived[read]()).rejects.toBe(error);
    await expect(ctx.sync()).resolves.toBeUndefined();
  });

  test('spreads across devices, leaves them usable, and leaks nothing', async () => {
    const ctx = await prepare();
    await ctx.tidy(async () => {
      const bad = gather(ctx.tensor([1, 2], { device: 'CPU:1' }), [5]);
      const devices = ['CPU:0', 'CPU:2', 'ACME:0', 'WRAP:0'];
      const results = devices.flatMap((device) => [bad.to(device), ctx.device(device, () => add(bad, 1))]);
      for (const result of results) await expectReject(result.data(), 'INVALID_ARGUMENT', 'GatherV2', 'CPU:1');
      for (const device of ['CPU:1', ...devices]) await expectTensor(neg(ctx.tensor(1, { device })), device, -1);
    });
    await expectNoLeaks(ctx);
  });

  test('poisons a variable until it is assigned', async () => {
    const ctx = await prepare();
    const variable = ctx.variable([1, 2], { device: 'CPU:1' });
    const before = variable.read();
    variable.assignAdd(cast(poisoned(ctx, 'CPU:1'), 'float32'));
    variable.assignSub([1, 1]);
    await expectReject(variable.read().data(), 'INVALID_ARGUMENT', 'FloorDiv');
    variable.assign(before);
    await expectTensor(variable.read(), 'CPU:1', [1, 2]);
  });

  test('is reported by sync once, even if its tensors are gone', async () => {
    const ctx = await prepare();
    ctx.tidy(() => void neg(poisoned(ctx, 'CPU:1')).to('CPU:2'));
    const error = await expectReject(ctx.sync(), 'INVALID_ARGUMENT', 'FloorDiv');
    expect(error.message).not.toContain('more failed');
    await expectNoLeaks(ctx);
  });

  test('is reported by sync when the op has no output', async () => {
    const ctx = await prepare();
    ctx.device('CPU:1', () => ctx.execute('Assert', [false, 7]));
    await expectReject(ctx.sync(), 'INVALID_ARGUMENT', 'Assert');
  });
});

test('one sync throws all unobserved failures as one error', async () => {
  const ctx = await open();
  const [, , seen] = ['CPU:0', 'CPU:1', 'CPU:2'].map((device) => poisoned(ctx, device));
  await expectReject(seen.data(), 'INVALID_ARGUMENT');
  const error = await expectReject(ctx.sync(), 'INVALID_ARGUMENT', 'CPU:0', '1 more failed', 'CPU:1');
  expect((error.cause as AggregateError).errors).toHaveLength(2);
  await expect(ctx.sync()).resolves.toBeUndefined();
});

test('syncing one device reports the failures of that device and those below it', async () => {
  const ctx = await open();
  await addWrapper(ctx, 'WRAP:0', 'CPU:1');
  poisoned(ctx, 'WRAP:0');
  await expect(ctx.sync({ device: 'CPU:2' })).resolves.toBeUndefined();
  await expectReject(ctx.sync({ device: 'WRAP:0' }), 'INVALID_ARGUMENT', 'CPU:1');
});

test('poison survives queued copies that go back and forth between CPU devices', async () => {
  const ctx = await open();
  keepBusy(ctx, 'CPU:1');
  const there = neg(poisoned(ctx, 'CPU:1', 100).to('CPU:2'));
  const back = there.to('CPU:1');
  await sleep(2000);
  await expectReject(there.data(), 'INVALID_ARGUMENT', 'FloorDiv');
  await expectReject(back.data(), 'INVALID_ARGUMENT', 'FloorDiv');
});

test('a copy of small integers is poisoned when the kernel that makes them fails later', async () => {
  const ctx = await open();
  await addAcme(ctx, { kernels: { Neg: { run: () => Promise.reject(new StatusError('DATA_LOSS', 'bit flip')) } } });
  const copy = neg(ctx.tensor([1], { dtype: 'int32', device: 'ACME:0' })).to('CPU:1');
  await expectReject(copy.data(), 'DATA_LOSS', 'bit flip');
});
