// What a program's tests do, for runners that give each file a realm of its own. `test` and `expect` are globals.
/* global test, expect, afterAll, beforeAll */
import { readFile } from 'node:fs/promises';
import { createContext, defineDevice, grad, sgd } from 'tensoryard';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { workerDevice } from 'tensoryard/devices/worker';
import { add, cast, exp, matMul, mul, neg, ones, slice, sum, transpose } from 'tensoryard/ops';
import { loadTensors, saveTensors } from 'tensoryard/plugins/checkpoint';
import { addFakeDevices, assertConforms, assertRunsOn, checkDevice, fakeDevice, record } from 'tensoryard/testing';

const codeOf = (promise) => promise.then(String, (error) => error.code);

export let ctx;
beforeAll(async () => void (ctx = await createContext({ cpus: 2, threads: 2 })));
afterAll(() => ctx.close());

test('ops on threads get their host inputs', async () => {
  const x = ctx.tensor(
    Float32Array.from({ length: 1e6 }, (_, i) => i % 1000),
    { shape: [1000, 1000] },
  );
  expect(await sum(ones(ctx, [1e6])).array()).toBe(1e6);
  expect(transpose(x).dataSync()[1000]).toBe(1);
  expect((await slice(x, [1, 2], [900, 900]).data())[0]).toBe(2);
  expect((await sum(x, [0]).to('CPU:1').data())[3]).toBe(3000);
  expect(
    await ctx
      .fn((y) => sum(slice(y, [0, 1], [1000, 2])))(x)
      .array(),
  ).toBe(3000);
  expect((await matMul(ones(ctx, [300, 300]), ones(ctx, [300, 300])).data())[7]).toBe(300);
});

test('a worker device gets values of every dtype, and attributes', async () => {
  const module = new URL('hosted.mjs', import.meta.url);
  const device = await ctx.register(workerDevice({ module, name: 'WORKER:0' }));
  for (const [dtype, values] of Object.entries({
    float32: [1.5, -0],
    float64: [1e-300, 2],
    int32: [-7, 8],
    uint8: [0, 255],
    bool: [true, false],
    string: ['a', '\ud800'],
  })) {
    expect(await ctx.tensor(values, { dtype, device }).array()).toEqual(values);
  }
  expect(await cast(ctx.tensor([5n, -6n], { device }), 'int32').array()).toEqual([5, -6]);
  expect(await sum(ctx.tensor([1, 2, 3, 4], { shape: [2, 2], device }), [1]).array()).toEqual([3, 7]);
});

test('training, on a parallel device too', async () => {
  const w = ctx.variable(3);
  const optimizer = sgd([w], { learningRate: 0.5 });
  optimizer.minimize(() => mul(w, w));
  expect(await w.read().array()).toBe(0);
  expect(await grad((x) => mul(x, x))(ctx.tensor(4)).array()).toBe(8);
  const both = await ctx.register(parallelDevice({ components: ['CPU:0', 'CPU:1'] }));
  const parts = both.unpack(add(both.pack([ctx.tensor(1), ctx.tensor(2)]), 1));
  expect(await Promise.all(parts.map((part) => part.array()))).toEqual([2, 3]);
});

test('checkpoints', async () => {
  await saveTensors(ctx, `${process.pid}.safetensors`, { x: ctx.tensor([1, 2]) });
  const loaded = await loadTensors(ctx, `${process.pid}.safetensors`);
  expect(await loaded.x.array()).toEqual([1, 2]);
  expect(await codeOf(loadTensors(ctx, 'absent.safetensors'))).toBe('NOT_FOUND');
});

test('tensors and contexts are disposable', async () => {
  const x = ctx.tensor(1);
  x[Symbol.dispose]();
  expect([typeof Symbol.dispose, x.disposed]).toEqual(['symbol', true]);
  const other = await createContext();
  await other[Symbol.asyncDispose]();
  expect(() => other.tensor(1)).toThrow('closed');
});

test("Node's own errors, signals and collections are known for what they are", async () => {
  const copyOut = () => readFile('absent');
  const device = await ctx.register(defineDevice({ name: 'FILE:0', copyIn: ({ data }) => data, copyOut }));
  await expect(ctx.tensor(1.5, { device }).data()).rejects.toThrow(/failed on FILE:0: ENOENT/);
  const [slow] = await addFakeDevices(ctx, { type: 'SLOW', delayMs: 60_000 });
  const signal = AbortSignal.timeout(1);
  expect(await codeOf(neg(ctx.tensor(1, { device: slow })).data({ signal }))).toBe('DEADLINE_EXCEEDED');
  await ctx.unregister(slow, { timeoutMs: 1 });
  const kept = ctx.tidy(() => structuredClone(new Map()).set('x', ctx.tensor(1)));
  expect(kept.get('x').disposed).toBe(false);
});

test('placement assertions, and the conformance kit', async () => {
  await addFakeDevices(ctx, { type: 'TPU' });
  const run = record(ctx, () => ctx.tidy(() => exp(ctx.tensor(0, { device: 'TPU:0' }))));
  assertRunsOn(run, 'TPU:0');
  expect(() => assertRunsOn(run, 'CPU:0')).toThrow('Exp ran on TPU:0');
  const report = await checkDevice(() => fakeDevice(), { only: ['op/Neg/float32', 'behaviour/release'] });
  assertConforms(report);
  expect(report.passed).toBeGreaterThan(1);
});
