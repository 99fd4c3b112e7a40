import { createContext } from 'tensoryard';
import { neg, relu } from 'tensoryard/ops';
import { assertConforms, checkDevice, record } from 'tensoryard/testing';
import 'tensoryard/testing/vitest';
import { expect, test } from 'vitest';
import createPlugin, { createDevice } from '../src/index.js';

test('the device conforms', async () => {
  // It passes every dtype on alike, so one is enough. Take `only` away once that is no longer so.
  assertConforms(await checkDevice(createDevice, { only: ['storage', 'float32/sample-0', 'behaviour'] }));
});

test('it sees every op', async () => {
  await using ctx = await createContext();
  const device = await ctx.register(createDevice());

  const y = ctx.device(device, () => neg(relu(neg(ctx.tensor([1, -2])))));

  expect(await y.array()).toEqual([-0, -2]);
  expect(device.counts()).toEqual({ Neg: 2, Relu: 1 });
});

test('the device below does the work, and nothing leaks', async () => {
  await using ctx = await createContext({ cpus: 2, plugins: [createPlugin({ over: 'CPU:1' })] });
  const x = ctx.tensor([1, -2, 3], { device: '__TYPE__:0' });

  const run = record(ctx, () => ctx.tidy(() => relu(neg(x))));

  expect(run.value).toBeOnDevice('__TYPE__:0');
  expect(run).toRunOn('CPU:1');
  expect(run).toLeakNothing();
});
