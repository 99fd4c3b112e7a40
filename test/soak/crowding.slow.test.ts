// More devices than cores, and more tensors than a device has room for.
import { totalmem } from 'node:os';
import fc from 'fast-check';
import { createContext, defineDevice, sgd, type Context, type DeviceRef, type Tensor } from 'tensoryard';
import { cpuDevice } from 'tensoryard/devices/cpu';
import { dataParallelStep, parallelDevice } from 'tensoryard/devices/parallel';
import { workerDevice } from 'tensoryard/devices/worker';
import * as ops from 'tensoryard/ops';
import { afterAll, beforeAll, describe, expect, test, vi } from 'vitest';
import { HAS_BLAS } from '../blas/support.js';
import { CALLS, LARGE_CALLS } from '../cpu/kernels/calls.js';
import { Draw } from '../cpu/kernels/draw.js';
import { difference, referenceOf, runOn } from '../cpu/kernels/reference.js';
import { HOMES } from '../graph/homes.js';
import { expectNoLeaks, expectThrow, open } from '../support/core.js';
import { runs, sized, SOAK } from '../support/soak.js';

vi.setConfig({ hookTimeout: 120_000 });

const module = new URL('../parallel/array-device.mjs', import.meta.url);

/** The losses of a small regression, with a last shard that is shorter than the others. */
async function losses(ctx: Context, components: DeviceRef[], steps: number): Promise<number[]> {
  const mesh = await ctx.register(parallelDevice({ name: `PARALLEL:${components.length}`, components }));
  return ctx.tidy(async () => {
    const x = ops.randomNormal(ctx, [1001, 96], { seed: [1, 0] });
    const y = ops.tanh(ops.slice(x, [0, 0], [1001, 48]));
    using weights = ctx.variable(mesh.replicate(ops.zeros(ctx, [96, 48])));
    const optimizer = sgd({ weights }, { learningRate: 2 });
    const loss = (a: Tensor, b: Tensor) => ops.mean(ops.squaredDifference(ops.matMul(a, weights), b), 1);
    const eager = dataParallelStep(mesh, { loss, variables: { weights }, optimizer });
    using traced = ctx.fn(eager);
    const found = await Promise.all(Array.from({ length: steps }, (_, i) => (i % 2 ? traced : eager)(x, y).array()));
    optimizer.dispose();
    return found as number[];
  });
}

test('16 components, a few of them workers, train as one device does', async () => {
  const ctx = await open({ cpus: 14, threads: 1 });
  const workers = [0, 1].map((k) => ctx.register(workerDevice({ name: `ARRAY:${k}`, module })));
  await Promise.all(workers);
  const [components, steps] = [ctx.listDevices(), sized(10, 300)];
  expect(components).toHaveLength(16);
  const alone = await losses(ctx, ['CPU:0'], steps);
  expect(alone.at(-1)).toBeLessThan(alone[0] / 2);
  expect(await losses(ctx, components, steps)).toEqual(alone.map((loss) => expect.closeTo(loss, 5)));
  await expectNoLeaks(ctx);
});

test('a device that is filled with tensors of any size, again and again, is usable after each time', async () => {
  const ctx = await open();
  await ctx.register(cpuDevice({ name: 'SMALL:0', threads: 2, memoryLimit: 16 << 20 }));
  const property = fc.asyncProperty(
    fc.array(fc.integer({ min: 1000, max: 400_000 }), { minLength: 1 }),
    async (sizes) => {
      const held: Tensor[] = [];
      const fill = (): void => {
        for (let i = 0; ; i++) held.push(ctx.device('SMALL:0', () => ops.fill(ctx, [sizes[i % sizes.length]], i)));
      };
      expectThrow(fill, 'RESOURCE_EXHAUSTED', 'SMALL:0', 'ctx.tidy');
      for (const [i, tensor] of held.entries()) {
        if (i % 97 === 0 || i === held.length - 1) expect(tensor.dataSync().every((value) => value === i)).toBe(true);
        tensor.dispose();
      }
      const whole = () => ctx.device('SMALL:0', () => ops.max(ops.ones(ctx, [(15 << 20) / 4]))).array();
      expect(await ctx.tidy(whole)).toBe(1);
      await expectNoLeaks(ctx);
    },
  );
  await fc.assert(property, { ...runs(5), examples: [[[9553, 378_071]]] });
});

test('a large tensor in the place of a slightly larger one leaves the difference free', async () => {
  const ctx = await open();
  await ctx.register(cpuDevice({ name: 'SMALL:0', threads: 1, memoryLimit: 64 << 20 }));
  const megabytes = (count: number) => ctx.device('SMALL:0', () => ops.ones(ctx, [count << 18]));
  megabytes(63).dispose();
  await ctx.sync();
  await Promise.all([megabytes(58).ready(), megabytes(4).ready()]);
  expect(ctx.memory().bytes).toBe(62 << 20);
});

test('scalars count against the limit, even beside a tensor that takes the place of a larger one', async () => {
  const ctx = await open();
  const small = await ctx.register(cpuDevice({ name: 'SMALL:0', threads: 1, memoryLimit: 1024 }));
  const floats = (length: number) => ctx.tensor(new Float32Array(length), { device: small });
  floats(256).dispose();
  [1, 1, 1, 1, 240].forEach(floats);
  expect(ctx.memory({ detail: true }).devices[small.name].detail).toMatchObject({ usedBytes: 1024, peakBytes: 1024 });
  expectThrow(() => floats(1), 'RESOURCE_EXHAUSTED');
});

describe('a loop that never awaits or disposes ends in RESOURCE_EXHAUSTED, and can then go on', () => {
  test.each(Object.keys(HOMES).filter((home) => !home.includes('asynchronous')))('on %s', async (home) => {
    const ctx = await open({ memoryLimit: 8 << 20 });
    const device = await HOMES[home](ctx);
    const variable = ctx.device(device, () => ctx.variable(new Float32Array(20_000).fill(1)));
    const start = ctx.device(device, () => variable.read());
    const forEver = (): void => {
      for (let x = start; ;) x = ops.neg(x);
    };
    const inScope = (work: () => unknown) => () => ctx.tidy(() => ctx.device(device, work));
    expectThrow(inScope(forEver), 'RESOURCE_EXHAUSTED', 'memoryLimit', 'ctx.tidy');
    await ctx.sync();
    inScope(() => {
      expectThrow(forEver, 'RESOURCE_EXHAUSTED');
      variable.dispose();
    })();
    await ctx.sync();
    await inScope(() => ops.neg(start).ready())();
    start.dispose();
    await expectNoLeaks(ctx);
  });

  test("by default, before the machine's memory is gone", async () => {
    const ctx = await open();
    const device = await ctx.register(
      defineDevice({ name: 'NULL:0', copyIn: () => ({}), copyOut: () => [], execute: () => [{}] }),
    );
    const forEver = (): void => {
      for (;;) ops.ones(ctx, [2 ** 24]);
    };
    expectThrow(() => ctx.device(device, forEver), 'RESOURCE_EXHAUSTED', 'memoryLimit');
    expect(ctx.memory().bytes).toBeLessThan(totalmem());
  });

  test('mirrors make way first', async () => {
    const ctx = await open({ memoryLimit: 1 << 20 });
    const x = ops.ones(ctx, [100_000]);
    for (const device of ['CPU:1', 'CPU:2', 'CPU:1']) {
      expect(await ctx.tidy(() => ctx.device(device, () => ops.sum(x)).array())).toBe(100_000);
    }
  });
});

describe('on a CPU device whose first 2 GiB are taken', () => {
  const GIB = 2 ** 30;
  let ctx: Context;
  let ballast: Tensor;
  beforeAll(async () => {
    ctx = await createContext({ cpus: 2, threads: 2, blas: HAS_BLAS && { everySize: true } });
    ballast = ops.fill(ctx, [GIB / 2 + 1024], 7);
    await ballast.ready();
  });
  afterAll(() => ctx.close());

  test.each(
    [
      { size: 'small', names: Object.keys(CALLS), count: 3 },
      { size: 'large', names: LARGE_CALLS, count: SOAK > 1 ? 0.2 : 0 },
    ].filter(({ count }) => count > 0),
  )('$size random calls of each kernel match the reference', async ({ size, names, count }) => {
    for (const name of names) {
      const property = fc.asyncProperty(fc.noBias(fc.gen()), async (generate) => {
        const call = { name, ...CALLS[name](new Draw(generate, size === 'large'), name) };
        const found = await runOn(ctx, call);
        referenceOf(call).forEach((want, i) =>
          expect(difference(found[i].data, want, call.exact), name).toBeUndefined(),
        );
      });
      await fc.assert(property, { ...runs(count), endOnFailure: true });
    }
  });

  test('threads, traced functions, copies and collectives work there', async () => {
    const mesh = await ctx.register(parallelDevice({ components: ['CPU:0', 'CPU:1'] }));
    using step = ctx.fn((x: Tensor) => mesh.allReduce(ops.relu(ops.add(ops.matMul(x, x), 1))));
    const extremes = await ctx.tidy(() => {
      const all = mesh.gather(step(mesh.replicate(ops.ones(ctx, [600, 600]))));
      return ops.stack([ops.min(all), ops.max(all)]).array();
    });
    expect(extremes).toEqual([1202, 1202]);
  });

  test('a tensor of over 2 GiB is sliced, gathered and reduced to its end', async () => {
    const [length] = ballast.shape;
    const found = await ctx.tidy(() => {
      const ends = [
        ops.slice(ballast, [length - 1], [1]),
        ops.gather(ballast, ctx.tensor([length - 1], { dtype: 'int32' })),
      ];
      return ops.concat([...ends, ops.min(ballast, 0, { keepDims: true })]).array();
    });
    expect(found).toEqual([7, 7, 7]);
  });

  if (SOAK === 1) return;
  test('it fills to 4 GiB, and is then usable again', async () => {
    const held: Tensor[] = [];
    for (const length of [2 ** 26, 2 ** 20, 2 ** 14]) {
      const fill = (): void => {
        for (;;) held.push(ops.fill(ctx, [length], held.length));
      };
      expectThrow(fill, 'RESOURCE_EXHAUSTED', 'CPU:0', 'ctx.tidy');
    }
    // The rest is the threads' scratch space.
    expect(ctx.memory().bytes).toBeGreaterThan(4 * GIB - (16 << 20));
    held.shift()!.dispose();
    for (const [i, tensor] of held.entries()) {
      expect(await ctx.tidy(() => ops.stack([ops.min(tensor), ops.max(tensor)]).array())).toEqual([i + 1, i + 1]);
    }
    for (const tensor of held) tensor.dispose();
    expect(await ctx.tidy(() => ops.max(ops.ones(ctx, [500_000_000])).array())).toBe(1);
  });
});
