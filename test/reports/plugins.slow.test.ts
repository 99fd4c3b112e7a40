// Failures that users of other libraries have met with registration, placement, lifetimes and writing a backend.
import { readFileSync } from 'node:fs';
import { setImmediate as nextTurn, setTimeout as sleep } from 'node:timers/promises';
import { API_VERSION, definePlugin, type Tensor } from 'tensoryard';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { exp, matMul, neg, relu, softmax } from 'tensoryard/ops';
import { addFakeDevices, assertNoLeaks, checkDevice, fakeDevice, record } from 'tensoryard/testing';
import { expect, test } from 'vitest';
import { addAcme, acmeDevice, randomDelay } from '../support/core-devices.js';
import { expectNoLeaks, expectReject, expectTensor, expectThrow, full, open } from '../support/core.js';
import tinyLogger from './fixtures/tiny-logger.mjs';

const gpuPlugin = (name: string, apiVersion = API_VERSION) =>
  definePlugin({ name, apiVersion, setup: (host) => host.registerDevice(fakeDevice()) });

test('a plugin for another API version is refused, naming both, and the other devices go on', async () => {
  const ctx = await open({ cpus: 1 });
  await expectReject(ctx.use(gpuPlugin('future', 41)), 'FAILED_PRECONDITION', 'version 41', `version ${API_VERSION}`);
  expect(ctx.listDevices()).toHaveLength(1);
  await expectTensor(neg(ctx.tensor(1)), 'CPU:0', -1);
});

test('a repeated plugin or device name is an error that leaves the first usable', async () => {
  const plugin = gpuPlugin('gpu');
  const ctx = await open({ plugins: [plugin] });
  const x = ctx.tensor(1, { device: 'GPU:0' });
  await expectReject(ctx.use(plugin), 'ALREADY_EXISTS', 'gpu');
  await expectReject(ctx.use(gpuPlugin('the same by another path')), 'ALREADY_EXISTS', 'GPU:0');
  await expectTensor(neg(x), 'GPU:0', -1);
});

test('after a fallback, one record has the requested device, the actual one, the reason and the bytes', async () => {
  const ctx = await open();
  const [gpu] = await addFakeDevices(ctx, { supports: [] });
  const x = ctx.tensor([0, 0, 0], { device: gpu });
  expect(record(ctx, () => ctx.device(gpu, () => exp(x))).ops).toMatchObject([
    { op: 'Exp', requested: gpu.name, actual: full('CPU:0'), reason: 'fallback', bytesCopied: 24 },
  ]);
});

test.each([
  ['dtype', 'float64', false, 'takes float32, not float64'],
  ['attribute', 'float32', true, 'it cannot transpose'],
] as const)(
  'a kernel that declines by %s falls back, or in strict mode says why',
  async (_, dtype, transposeA, why) => {
    const multiply = async (fallback: boolean) => {
      const ctx = await open({ fallback });
      const supports = ({ attrs }: any) => !attrs.transpose_a || 'it cannot transpose';
      await addAcme(ctx, { kernels: { MatMul: { dtypes: ['float32'], supports } } });
      const x = ctx.tensor([[3]], { dtype, device: 'ACME:0' });
      return () => record(ctx, () => matMul(x, x, { transposeA }));
    };
    const lenient = (await multiply(true))();
    expect(await lenient.value.array()).toEqual([[9]]);
    expect(lenient.fallbacks[0].declined!.why).toContain(why);
    expectThrow(await multiply(false), 'INVALID_ARGUMENT', 'ACME:0', why);
  },
);

test('a hundred interleaved tasks each keep their device across awaits and thrown errors', async () => {
  const ctx = await open();
  const gpus = await addFakeDevices(ctx, { count: 100 });
  const delay = randomDelay(7);
  const here = () => ctx.tidy(() => neg(ctx.tensor(1)).device);
  const task = async (k: number) => {
    const seen = [];
    for (let step = 0; step < 5; step++) {
      const failing = async () => Promise.reject(await delay());
      await ctx.device(gpus[(k + 1) % 100], failing).catch(() => undefined);
      await delay();
      seen.push(here());
    }
    return seen;
  };
  const seen = await Promise.all(gpus.map((gpu, k) => ctx.device(gpu, () => task(k))));
  expect(seen).toEqual(gpus.map(({ name }) => Array(5).fill(name)));
  expect(here()).toBe(full('CPU:0'));
});

test('overlapping async scopes free only their own tensors, also on rejection, and a started read completes', async () => {
  const ctx = await open();
  const [device] = await addFakeDevices(ctx, { delayMs: 10 });
  let [doomed, read] = [] as unknown as [Tensor, Promise<unknown>];
  const failing = ctx.tidy(async () => {
    await nextTurn();
    doomed = neg(ctx.tensor([1], { device }));
    read = doomed.array();
    throw new Error('the request failed');
  });
  await ctx.tidy(async () => {
    const mine = ctx.tensor([2], { device });
    await expect(failing).rejects.toThrow('the request failed');
    expect([doomed.disposed, mine.disposed]).toEqual([true, false]);
    await sleep(1);
    expect(await neg(mine).array()).toEqual([-2]);
  });
  expect(await read).toEqual([-1]);
  await expectNoLeaks(ctx);
});

test('a leak is reported with its shape, its device and the line that made it', async () => {
  const ctx = await open();
  const x = ctx.tensor([[1, 2]], { device: 'CPU:1' });
  const run = record(ctx, () => {
    const forgotten = exp(x);
    return neg(forgotten);
  });
  const lines = readFileSync(new URL(import.meta.url), 'utf8').split('\n');
  expect(run.leaks).toMatchObject([{ dtype: 'float32', shape: [1, 2], device: full('CPU:1') }]);
  const [, line] = /^at .*plugins\.slow\.test\.ts:(\d+)/.exec(run.leaks[0].site)!;
  expect(lines[Number(line) - 1]).toContain('const forgotten');
  expect(() => assertNoLeaks(run)).toThrow('float32[1,2] on CPU:1');
});

test('one call runs the kit on an outside device, which ends with no payload left', async () => {
  const made: ReturnType<typeof acmeDevice>[] = [];
  const factory = () => (made.push(acmeDevice({ runs: ['Mul'] })), made.at(-1)!.device);
  const report = await checkDevice(factory, { skip: { int64: 'no 64-bit registers' } });
  expect(report.failures).toEqual([]);
  expect(report.skips).toContainEqual({ id: 'op/Mul/int64/sample-0', reason: 'no 64-bit registers' });
  for (const { seen } of made) expect(seen).toMatchObject({ faults: [], live: new Set(), disposals: 1 });
});

test('the kit catches a bug seeded in an outside device', async () => {
  const factory = () => acmeDevice({ kernels: { Mul: { run: ({ inputs }) => [inputs[0].payload] } } }).device;
  const { failures } = await checkDevice(factory, { only: ['Neg', 'Mul'] });
  expect(new Set(failures.map(({ id }) => id.split('/')[1]))).toEqual(new Set(['Mul']));
});

test('a device with one kernel runs a whole model, and its fallbacks are listed', async () => {
  const ctx = await open();
  await addAcme(ctx, { runs: ['MatMul'] });
  const model = () => softmax(relu(matMul(ctx.tensor([[1, 2]]), ctx.tensor([1, -1, 0.5, 2], { shape: [2, 2] }))));
  const run = record(ctx, () => ctx.device('ACME:0', model));
  await expectTensor(run.value, 'ACME:0', await model().array());
  expect(run.fallbacks.map(({ op }) => op)).toEqual(['Relu', 'Softmax']);
});

test('a logging device takes under twenty lines, and also works over a parallel device', async () => {
  const source = readFileSync(new URL('./fixtures/tiny-logger.mjs', import.meta.url), 'utf8');
  expect(source.split('\n').length).toBeLessThan(20);
  const [ctx, lines] = [await open(), [] as string[]];
  const mesh = await ctx.register(parallelDevice({ components: ['CPU:1', 'CPU:2'] }));
  const logger = await ctx.register(tinyLogger({ over: mesh, log: (line: string) => lines.push(line) }));
  const packed = mesh.pack([[1], [2]]);
  const parts = mesh.unpack(ctx.device(logger, () => mesh.allReduce(neg(packed))));
  expect(await Promise.all(parts.map((part) => part.array()))).toEqual([[-3], [-3]]);
  expect(lines.slice(0, 2)).toEqual(['Neg(float32[1])', 'AllReduce(float32[1])']);
});
