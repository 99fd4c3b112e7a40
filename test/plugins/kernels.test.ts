import { setTimeout as sleep } from 'node:timers/promises';
import { StatusError } from 'tensoryard';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { workerDevice } from 'tensoryard/devices/worker';
import { fill, leakyRelu, matMul, neg, pow } from 'tensoryard/ops';
import { describe, expect, it } from 'vitest';
import acme from './fixtures/acme.mjs';
import { scale } from './fixtures/code.mjs';
import { ACME, CODE, failure, open, plugin, sharedCounters } from './support';

const add = (ctx, kernel) =>
  ctx.use(plugin((host) => host.registerKernel({ op: 'Neg', deviceType: 'CPU', ...kernel })));
const constant =
  (value) =>
  ({ inputs }) => [inputs[0].payload.map(() => value)];

describe('registered kernels', () => {
  it('K1: serve every device of their type, in their own context alone', async () => {
    const [ctx, other] = [await open({ cpus: 2 }), await open()];
    await ctx.register(acme());
    await add(ctx, { run: constant(9) });
    const on = (context, device) => neg(context.tensor(1, { device })).dataSync()[0];
    expect([on(ctx, 'CPU:0'), on(ctx, 'CPU:1'), on(ctx, 'ACME:0'), on(other, 'CPU:0')]).toEqual([9, 9, -1, -1]);
  });

  it('K2: create once per device and attribute set, and delete when the cache is cleared or the context closes', async () => {
    const ctx = await open({ cpus: 2 });
    const [created, deleted] = [[], []] as [string[], string[]];
    await add(ctx, {
      op: 'LeakyRelu',
      create: ({ device, attrs }) => created[created.push(`${device.slice(-1)}:${attrs.alpha}`) - 1],
      run: ({ inputs }, state) => [inputs[0].payload.map(() => created.indexOf(state))],
      delete: (state) => deleted.push(state),
    });
    const use = (device, alpha) => leakyRelu(ctx.tensor(0, { device }), alpha).dataSync()[0];
    expect([use('CPU:0', 1), use('CPU:0', 2), use('CPU:0', 1), use('CPU:1', 1)]).toEqual([0, 1, 0, 2]);
    await ctx.clearCaches();
    expect(deleted).toEqual(['0:1', '0:2', '1:1']);
    use('CPU:0', 1);
    await ctx.close();
    expect([created.length, deleted.length]).toEqual([4, 4]);
  });

  it('K3: are ignored for other dtypes and labels, and listed when none is left', async () => {
    const ctx = await open();
    await ctx.use(plugin((host) => host.registerOp({ ...scale, reference: undefined })));
    await add(ctx, { op: 'Scale', dtypes: ['float32'], run: constant(1) });
    await add(ctx, { op: 'Scale', label: 'exact', run: constant(2) });
    const run = (attrs) => ctx.execute('Scale', [0], attrs)[0].dataSync()[0];
    expect([run({}), run({ _kernel: 'exact' }), run({})]).toEqual([1, 2, 1]);
    for (const attrs of [{ T: 'float64' }, { _kernel: 'other' }]) {
      const error = await failure(() => run(attrs));
      expect(error.code).toBe('NOT_FOUND');
      expect(error.message).toMatch(/for CPU \(float32; priority 0\).*label 'exact'/);
    }
  });

  it('K4: the highest priority that accepts wins, and a tie is refused at registration', async () => {
    const ctx = await open();
    await add(ctx, { priority: -1, run: constant(5) });
    expect(await neg(ctx.tensor(1)).array()).toBe(-1);
    await add(ctx, { priority: 1, dtypes: ['float32'], run: constant(6) });
    await add(ctx, { priority: 1, dtypes: ['float64'], run: constant(7) });
    await add(ctx, { priority: 2, supports: ({ inputs }) => inputs[0].shape.length === 1, run: constant(8) });
    expect((await failure(() => add(ctx, { priority: 1, run: constant(0) }))).code).toBe('ALREADY_EXISTS');
    const results = [ctx.tensor(1), ctx.tensor(1, { dtype: 'float64' }), ctx.tensor([1])].map(
      (x) => neg(x).dataSync()[0],
    );
    expect(results).toEqual([6, 7, 8]);
  });

  it('K5: may come before their op, and a better one counts from the next call', async () => {
    const ctx = await open();
    await add(ctx, { op: 'Scale', run: constant(1) });
    await ctx.use(plugin((host) => host.registerOp(scale)));
    expect(await ctx.execute('Scale', [0])[0].array()).toBe(1);
    await add(ctx, { op: 'Scale', priority: 1, run: constant(2) });
    expect(await ctx.execute('Scale', [0])[0].array()).toBe(2);
  });

  it.each([
    ['its own code', () => Promise.reject(new StatusError('OUT_OF_RANGE', 'too big')), 'OUT_OF_RANGE'],
    ['a non-Error', () => Promise.reject('oops'), 'UNKNOWN'],
    ['no output', () => [], 'INTERNAL'],
    ['the wrong length', () => [new Float32Array(3)], 'INTERNAL'],
    ['the wrong dtype', () => [new Int32Array(1)], 'INTERNAL'],
  ])('K6: failing with %s poisons the output, naming the plugin and op', async (_, run, code) => {
    const ctx = await open();
    await add(ctx, { run });
    const y = neg(ctx.tensor(1));
    const error = await failure(() => y.data());
    expect([error.code, error.op]).toEqual([code, 'Neg']);
    expect(error.message).toMatch(/plugin plugin-\d+/);
    expect(ctx.memory().bytes).toBe(4);
  });

  it('K7: may be asynchronous, and may take arguments on the host', async () => {
    const ctx = await open();
    await ctx.register(acme());
    const run = async ({ inputs: [x, y] }) => (
      expect(y.payload).toBeUndefined(),
      sleep(2, [x.payload.map((v) => v ** y.value[0])])
    );
    for (const deviceType of ['CPU', 'ACME']) {
      await add(ctx, { op: 'Pow', deviceType, hostInputs: ['y'], run });
      expect(await pow(ctx.tensor([2, 3], { device: `${deviceType}:0` }), 2).array()).toEqual([4, 9]);
    }
  });

  it('given as functions wait for inputs that threads are computing, even under a blocking read', async () => {
    const ctx = await open();
    await add(ctx, { run: ({ inputs }) => [inputs[0].payload.map((v) => v + 1)] });
    const ones = fill(ctx, [300, 300], 1);
    expect(neg(matMul(ones, ones)).dataSync()[5]).toBe(301);
  });

  it("given by module run on each device's own thread, with their states", async () => {
    const ctx = await open({ cpus: 2 });
    const counters = sharedCounters();
    await ctx.register(workerDevice({ module: ACME }));
    for (const deviceType of ['CPU', 'ACME'])
      await add(ctx, { deviceType, module: CODE, export: 'threadKernel', options: { offset: 1000, counters } });
    const parallel = await ctx.register(parallelDevice({ components: ['CPU:0', 'CPU:1', 'ACME:0'] }));
    const threads = parallel.gather(neg(neg(parallel.replicate([0])))).dataSync();
    expect(new Set([1000, ...threads]).size).toBe(4);
    await ctx.clearCaches();
    expect([...counters]).toEqual([3, 3]);
    neg(parallel.replicate([0]));
    await ctx.close();
    expect([...counters]).toEqual([6, 6]);
  });

  it('given by module may fill their outputs in place, and fail with their own code', async () => {
    const ctx = await open();
    await add(ctx, { module: CODE, export: 'inPlace' });
    await add(ctx, { op: 'Abs', module: CODE, export: 'failing' });
    expect([...neg(ctx.tensor([1, 2])).dataSync()]).toEqual([7, 7]);
    const error = await failure(() => neg(ctx.execute('Abs', [1])[0]).dataSync());
    expect([error.code, error.op]).toEqual(['ABORTED', 'Abs']);
    expect(error.message).toMatch(/plugin plugin-\d+.*not today/);
  });

  it('given as functions also serve a device in a worker', async () => {
    const ctx = await open();
    await ctx.register(workerDevice({ module: ACME }));
    await add(ctx, { op: 'Square', deviceType: 'ACME', run: ({ inputs }) => [inputs[0].payload.map((v) => v * v)] });
    const x = ctx.tensor([3], { device: 'ACME:0' });
    expect([ctx.explain('Square', [x]).device, ...neg(ctx.execute('Square', [x])[0]).dataSync()]).toEqual([
      x.device,
      -9,
    ]);
  });
});

it('a kernel with the default priority also replaces the native BLAS', async () => {
  const ctx = await open();
  await add(ctx, { op: 'MatMul', run: constant(9) });
  const ones = fill(ctx, [256, 256], 1);
  expect(matMul(ones, ones).dataSync()[0]).toBe(9);
});
