import { createContext, type Tensor } from 'tensoryard';
import { workerDevice } from 'tensoryard/devices/worker';
import { add, neg } from 'tensoryard/ops';
import { assertConforms, checkDevice, record } from 'tensoryard/testing';
import 'tensoryard/testing/vitest';
import { expect, test } from 'vitest';
import createPlugin, { createDevice } from '../src/index.js';

test('the device conforms', async () => {
  assertConforms(await checkDevice(createDevice));
});

test('it writes over a donated tensor, where a second copy would not fit', async () => {
  await using ctx = await createContext({ plugins: [createPlugin({ memoryBytes: 1_000_000 })] });
  const increment = ctx.fn((x: Tensor) => add(x, 1.5), { donate: [0] });

  const y = increment(ctx.tensor(new Float32Array(300_000), { dtype: 'bfloat16', device: '__TYPE__:0' }));

  expect(new Set<unknown>(await y.data())).toEqual(new Set([1.5]));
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
