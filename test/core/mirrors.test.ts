import { cpuDevice } from 'tensoryard/devices/cpu';
import { exp, mean, neg, sum, zeros } from 'tensoryard/ops';
import { expect, test } from 'vitest';
import { expectNoLeaks, expectTensor, expectThrow, keepBusy, memoryOn, open } from '../support/core.js';
import { addAcme } from '../support/core-devices.js';

const MIB = 1 << 20;

async function withSmallDevice() {
  const ctx = await open();
  await ctx.register(cpuDevice({ name: 'SMALL:0', threads: 1, memoryLimit: 3.5 * MIB }));
  return ctx;
}

test('an implicit copy is made once, and dropped with its source', async () => {
  const ctx = await open();
  const acme = await addAcme(ctx);
  const x = ctx.tensor([1, 2]);
  ctx.tidy(() => ctx.device('ACME:0', () => void [neg(x), neg(x)]));
  expect(acme.calls).toEqual(['copyIn', 'Neg', 'Neg']);
  expect(memoryOn(ctx, 'ACME:0')).toEqual({ buffers: 1, bytes: 8, mirrorBytes: 8 });
  x.dispose();
  await expectNoLeaks(ctx);
});

test('a direct copy that reuses a mirror outlives the source', async () => {
  const ctx = await open();
  const acme = await addAcme(ctx);
  const copy = ctx.tidy(() => {
    const x = ctx.tensor([1, 2]);
    ctx.device('ACME:0', () => neg(x));
    return x.to('ACME:0');
  });
  await expectTensor(copy, 'ACME:0', [1, 2]);
  expect(acme.calls).toEqual(['copyIn', 'Neg', 'copyOut']);
});

test('a chain of fallbacks reads the device only once', async () => {
  const ctx = await open();
  const acme = await addAcme(ctx);
  ctx.tidy(() => void exp(exp(exp(ctx.tensor(0, { device: 'ACME:0' })))));
  expect(acme.calls.filter((call) => call === 'copyOut')).toHaveLength(1);
  await expectNoLeaks(ctx);
});

test('the mirror of a variable does not outlive an assignment', async () => {
  const ctx = await open();
  const variable = ctx.variable(1);
  for (const value of [2, 3]) {
    variable.assign(value);
    await ctx.tidy(() =>
      expectTensor(
        ctx.device('CPU:1', () => neg(variable)),
        'CPU:1',
        -value,
      ),
    );
    expect(memoryOn(ctx, 'CPU:1').buffers).toBe(1);
  }
});

test('mirrors make way when the device is full', async () => {
  const ctx = await withSmallDevice();
  const sources = [1, 2, 3, 4, 5, 6].map((value) => ctx.tensor(new Float32Array(MIB / 4).fill(value)));
  for (const [i, source] of [...sources.entries(), ...sources.entries()]) {
    await expectTensor(
      ctx.device('SMALL:0', () => sum(source)),
      'SMALL:0',
      ((i + 1) * MIB) / 4,
    );
    expect(memoryOn(ctx, 'SMALL:0').mirrorBytes).toBeLessThanOrEqual(3 * MIB);
  }
});

test('a loop that disposes of nothing runs out of memory at a call, and is told of tidy', async () => {
  const ctx = await withSmallDevice();
  const allocate = () => ctx.device('SMALL:0', () => zeros(ctx, [MIB / 4]));
  expectThrow(() => ctx.tidy(() => Array.from({ length: 100 }, allocate)), 'RESOURCE_EXHAUSTED', 'SMALL:0', 'ctx.tidy');
  for (let step = 0; step < 100; step++) allocate().dispose();
  await expectNoLeaks(ctx);
});

test('mirrors make way on a device that is busy', async () => {
  const ctx = await open();
  await ctx.register(cpuDevice({ name: 'SMALL:0', threads: 1, memoryLimit: 3.5 * 2 ** 20 }));
  await addAcme(ctx);
  const sources = [1, 2, 3, 4, 5, 6].map((value) =>
    ctx.tensor(new Float32Array(2 ** 18).fill(value), { device: 'ACME:0' }),
  );
  keepBusy(ctx, 'SMALL:0', 128).dispose();
  const means = sources.map((source) => ctx.device('SMALL:0', () => mean(source)));
  expect(await Promise.all(means.map((tensor) => tensor.array()))).toEqual([1, 2, 3, 4, 5, 6]);
});
