// Placement tests for a program that uses eight GPUs, on a machine that has none. Run: npx vitest run placement
import { createContext } from 'tensoryard';
import { matMul, ones, relu } from 'tensoryard/ops';
import { addFakeDevices, record } from 'tensoryard/testing';
import 'tensoryard/testing/vitest';
import { afterEach, beforeEach, expect, test } from 'vitest';

/** The program under test: a model with one layer on each device. */
function pipeline(ctx, devices) {
  const layers = devices.map((device) => ctx.device(device, () => ones(ctx, [4, 4])));
  const forward = (x, weights) => ctx.device(weights.device, () => relu(matMul(x, weights)));
  return (x) => ctx.tidy(() => layers.reduce(forward, x));
}

let ctx;
beforeEach(async () => {
  ctx = await createContext();
});
afterEach(() => ctx.close());

test('each layer runs on its own GPU, and only activations move', async () => {
  const gpus = await addFakeDevices(ctx, { type: 'GPU', count: 8 });
  const model = pipeline(ctx, gpus);
  const x = ctx.tensor([[1, 0, 0, 0]], { device: 'GPU:0' });

  const run = record(ctx, () => model(x));

  expect(run).toRunOn('GPU');
  expect(run.value).toBeOnDevice('GPU:7');
  expect(run.bytesCopied).toBe(7 * 16);
  expect(run).toLeakNothing();
  expect(await run.value.array()).toEqual([Array(4).fill(4 ** 7)]);
});

test('on one GPU nothing is copied', async () => {
  const [gpu] = await addFakeDevices(ctx, { delayMs: 1 });
  const model = pipeline(ctx, [gpu, gpu]);
  const x = ctx.tensor([[1, 0, 0, 0]], { device: gpu });

  const run = await record(ctx, () => ctx.tidy(() => model(x).array()));

  expect(run).toMakeNoCopies();
  expect(run).toLeakNothing();
});

test('a missing kernel shows as a fallback', async () => {
  const model = pipeline(ctx, await addFakeDevices(ctx, { supports: ['Fill', 'MatMul'] }));

  const run = record(ctx, () => model([[1, 0, 0, 0]]));

  expect(run).toRunOn('GPU:0', { op: 'MatMul' });
  expect(run).toRunOn('CPU:0', { op: 'Relu' });
  expect(run.fallbacks.map(({ op }) => op)).toEqual(['Relu']);
});

test('a failure names the GPU that it came from', async () => {
  const gpus = await addFakeDevices(ctx, { count: 8 });
  const model = pipeline(ctx, gpus);
  gpus[5].failNext();

  await expect(model([[1, 0, 0, 0]]).data()).rejects.toMatchObject({ op: 'MatMul', device: gpus[5].name });
});

test('a GPU that is too small for its layer says so', async () => {
  const gpus = await addFakeDevices(ctx, { memoryLimit: 32 });

  expect(() => pipeline(ctx, gpus)).toThrow(expect.objectContaining({ code: 'RESOURCE_EXHAUSTED' }));
});
