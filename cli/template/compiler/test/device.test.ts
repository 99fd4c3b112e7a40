import { createContext, type Tensor } from 'tensoryard';
import { workerDevice } from 'tensoryard/devices/worker';
import { matMul, neg, relu } from 'tensoryard/ops';
import { assertConforms, checkDevice, record } from 'tensoryard/testing';
import 'tensoryard/testing/vitest';
import { expect, test } from 'vitest';
import createPlugin, { createDevice } from '../src/index.js';

test('the device conforms', async () => {
  assertConforms(await checkDevice(createDevice));
});

test.each([
  [2, undefined],
  [1, expect.stringContaining('at most 1 nodes')],
])('with maxNodes %i, a function of two ops gives its result on the device', async (maxNodes, declined) => {
  await using ctx = await createContext({ plugins: [createPlugin({ maxNodes })] });
  const weights = ctx.tensor([[1, -1]], { device: '__TYPE__:0' });
  const layer = ctx.fn((x: Tensor) => relu(matMul(x, weights)));
  const x = ctx.tensor([[3]], { device: '__TYPE__:0' });

  const run = record(ctx, () => layer(x));

  expect(await run.value.array()).toEqual([[3, 0]]);
  expect(run).toRunOn('__TYPE__:0');
  expect(layer.graph(x).pieces.map((piece) => 'graph' in piece && piece.declined)).toEqual([declined]);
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
