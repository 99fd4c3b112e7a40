import { createContext } from 'tensoryard';
import { workerDevice } from 'tensoryard/devices/worker';
import { neg, relu } from 'tensoryard/ops';
import { assertConforms, checkDevice, record } from 'tensoryard/testing';
import 'tensoryard/testing/vitest';
import { expect, test } from 'vitest';
import createPlugin, { createDevice } from '../src/index.js';

test('the device conforms', async () => {
  assertConforms(await checkDevice(createDevice));
});

test('its kernels run on it, without copies or leaks', async () => {
  await using ctx = await createContext({ plugins: [createPlugin()] });
  const x = ctx.tensor([1, -2, 3], { device: '__TYPE__:0' });

  const run = record(ctx, () => ctx.tidy(() => relu(neg(x))));

  expect(await run.value.array()).toEqual([0, 2, 0]);
  expect(run.value).toBeOnDevice('__TYPE__:0');
  expect(run).toRunOn('__TYPE__:0');
  expect(run).toMakeNoCopies();
  expect(run).toLeakNothing();
});

test('it runs unchanged on a thread of its own', async () => {
  await using ctx = await createContext();
  // vitest does not transform what a worker imports, so the thread loads TypeScript through this project's tsx.
  const module = new URL('../src/device.ts', import.meta.url);
  const device = await ctx.register(workerDevice({ module }));

  const run = record(ctx, () => neg(ctx.tensor([1, -2, 3], { device })));

  expect(await run.value.array()).toEqual([-1, 2, -3]);
  expect(run).toRunOn(device);
});
