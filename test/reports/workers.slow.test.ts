// Failures that users of other libraries have met with threads, worker pools and serialisation.
import { setTimeout as sleep } from 'node:timers/promises';
import type { Context } from 'tensoryard';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { workerDevice } from 'tensoryard/devices/worker';
import { add, exp, neg, square } from 'tensoryard/ops';
import { expect, test } from 'vitest';
import { expectReject, expectTensor, full, open } from '../support/core.js';
import { node, outputOf, ROOT } from '../support/processes.js';
import createDevice from './fixtures/threaded.mjs';

const module = new URL('./fixtures/threaded.mjs', import.meta.url);
const addWorker = (ctx: Context, name: string, options = {}) => ctx.register(workerDevice({ name, module, options }));
const addFour = (ctx: Context, options = {}) =>
  Promise.all([0, 1, 2, 3].map((k) => addWorker(ctx, `ACME:${k}`, options)));

function script(body: string): Promise<string> {
  const start = `
    import { createContext } from 'tensoryard';
    import { workerDevice } from 'tensoryard/devices/worker';
    import * as ops from 'tensoryard/ops';
    const ctx = await createContext();
    const x = ctx.tensor([1], { device: await ctx.register(workerDevice({ module: '${module}' })) });`;
  return outputOf(node(ROOT, '--input-type=module', '--eval', start + body));
}

test("starting and closing one worker leaves another's tensors as they were", async () => {
  const ctx = await open();
  const x = neg(ctx.tensor([1, 2], { device: await addWorker(ctx, 'ACME:0') }));
  const other = await addWorker(ctx, 'ACME:1');
  await ctx.tensor([8, 9], { device: other }).ready();
  await ctx.unregister(other);
  await expectTensor(x, 'ACME:0', [-1, -2]);
});

test('four workers can be opened and closed twenty times', { timeout: 300_000 }, async () => {
  const ctx = await open();
  for (let round = 1; round <= 20; round++) {
    const devices = await addFour(ctx);
    const results = await ctx.tidy(() =>
      Promise.all(devices.map((device, k) => add(ctx.tensor(round, { device }), k).array())),
    );
    expect(results).toEqual([round, round + 1, round + 2, round + 3]);
    await Promise.all(devices.map((device) => ctx.unregister(device)));
  }
});

test('when a worker dies in an op, only its own calls reject', async () => {
  const ctx = await open();
  const inputs = (await addFour(ctx, { busyMs: 50 })).map((device) => ctx.tensor([1], { device }));
  const results = inputs.map((x, k) => neg(k === 2 ? exp(x) : x));
  await expectReject(results[2].data(), 'UNAVAILABLE', 'ACME:2');
  for (const k of [0, 1, 3]) await expectTensor(results[k], `ACME:${k}`, [-1]);
});

test('four components are inside an op at the same moment, on four threads', async () => {
  const ctx = await open();
  const meeting = new Int32Array(new SharedArrayBuffer(8)).fill(4, 1);
  const mesh = await ctx.register(parallelDevice({ components: await addFour(ctx, { meeting }) }));
  const seen = (await Promise.all(
    mesh.unpack(square(mesh.replicate([0, 0]))).map((part) => part.array()),
  )) as number[][];
  expect(seen.map(([, inside]) => inside)).toEqual([4, 4, 4, 4]);
  expect(new Set([0, ...seen.map(([thread]) => thread)]).size).toBe(5);
});

test('two instances of one device module are listed, and each can be aimed at', async () => {
  const ctx = await open({ cpus: 1 });
  for (const name of ['ACME:0', 'ACME:1']) await ctx.register(createDevice({ name }));
  expect(ctx.listDevices().map(({ name }) => name)).toEqual(['CPU:0', 'ACME:0', 'ACME:1'].map(full));
  const x = ctx.tensor([3]);
  for (const name of ['ACME:0', 'ACME:1'])
    await expectTensor(
      ctx.device(name, () => neg(x)),
      name,
      [-3],
    );
});

test('in a worker, an unchanged device gives the same result and leaves the main thread free', async () => {
  const ctx = await open();
  const ticksDuring = async (device: { name: string }) => {
    let ticks = 0;
    const timer = setInterval(() => ticks++, 5);
    const values = await neg(ctx.tensor([1, -2], { device })).array();
    clearInterval(timer);
    expect(values).toEqual([-1, 2]);
    return ticks;
  };
  expect(await ticksDuring(await ctx.register(createDevice({ busyMs: 100 })))).toBe(0);
  expect(await ticksDuring(await addWorker(ctx, 'ACME:1', { busyMs: 500 }))).toBeGreaterThan(5);
});

test("a tensor outlasts an idle spell, and after its worker is replaced it is lost rather than another's", async () => {
  const ctx = await open();
  const device = await addWorker(ctx, 'ACME:0');
  const old = ctx.tensor([1, 2], { device });
  await old.ready();
  await sleep(1200);
  expect(await old.array()).toEqual([1, 2]);
  await expectReject(exp(old).data(), 'UNAVAILABLE');
  await ctx.unregister(device);
  await expectTensor(ctx.tensor([7, 8], { device: await addWorker(ctx, 'ACME:0') }), 'ACME:0', [7, 8]);
  await expectReject(old.data(), 'UNAVAILABLE', 'ACME:0 is lost');
});

test("a worker device's timer, promise and log line complete between ops", async () => {
  const output = await script(`
    await ops.abs(x).ready();
    await new Promise((resolve) => setTimeout(resolve, 1000));
    console.log('ticks seen:', (await ops.abs(x).data())[0]);
    await ctx.close();`);
  // The second op's own tick may come before its result is printed.
  expect(output.replace('tick 2\n', '')).toBe('tick 1\nticks seen: 1\n');
});

test('a script that never closes its worker prints its result and ends by itself', async () => {
  expect(await script('console.log((await ops.neg(x).data())[0]);')).toBe('-1\n');
});

test("shared, offset, empty and pooled views upload correctly, and stay the caller's", async () => {
  const ctx = await open();
  const device = await addWorker(ctx, 'ACME:0');
  const shared = new Float32Array(new SharedArrayBuffer(16), 4, 3).fill(5);
  const views = [shared, Float32Array.of(1, 2, 3, 4).subarray(1, 3), new Float32Array(0), Buffer.from([7, 8, 9])];
  for (const view of [...views, new Float32Array(300_000).fill(2).subarray(7)]) {
    const before = [...view];
    expect([...(await ctx.tensor(view, { device }).data())]).toEqual(before);
    expect([...view]).toEqual(before);
  }
});

test('negative zero, NaN, infinities and 64-bit extremes cross threads as data and as attributes', async () => {
  const ctx = await open();
  const device = await addWorker(ctx, 'ACME:0');
  const floats = [-0, 0, NaN, Infinity, -Infinity, Number.MIN_VALUE, Number.MAX_VALUE];
  for (const data of [Float64Array.from(floats), BigInt64Array.of(2n ** 63n - 1n, -(2n ** 63n))]) {
    expect([...(await ctx.tensor(data, { device }).data())]).toEqual([...data]);
  }
  const x = ctx.tensor([1], { dtype: 'float64', device });
  for (const alpha of floats) expect((await ctx.execute('LeakyRelu', [x], { alpha })[0].data())[0]).toBe(alpha);
  // A host input travels with the attributes.
  const [low, high] = [2n ** 63n - 3n, 2n ** 63n - 1n];
  const [range] = ctx.device(device, () => ctx.execute('Range', [low, high, 1n]));
  await expectTensor(range, 'ACME:0', [low, low + 1n]);
});
