import { inspect } from 'node:util';
import { threadId } from 'node:worker_threads';
import { processDevice, processLock, workerDevice } from 'tensoryard/devices/worker';
import { abs, exp, floor, leakyRelu, matMul, neg, reshape } from 'tensoryard/ops';
import { profiler } from 'tensoryard/plugins/profiler';
import { describe, expect, it } from 'vitest';
import acme from './fixtures/acme.mjs';
import { node, outputOf, project } from '../support/processes.js';
import queued from './fixtures/queued.mjs';
import { ACME, CODE, failure, open, plugin, sharedCounters } from './support';
import { QUEUED, inWorker } from './in-worker.js';

describe('workerDevice', () => {
  it.each([false, true])(
    'runs a long chain in order and reads it blocking (asynchronous driver: %s)',
    async (isAsync) => {
      const { x, device } = await inWorker({ async: isAsync });
      let y = neg(x);
      for (let i = 0; i < (isAsync ? 50 : 5000); i++) {
        using old = y;
        y = neg(old);
      }
      expect([y.device, ...y.dataSync()]).toEqual([device.name, -1, -2]);
    },
  );

  it("keeps the module's name unless given one, and offers its methods", async () => {
    const { ctx, device } = await inWorker();
    const second = await ctx.register(workerDevice({ module: ACME.href, name: 'ACME:1' }));
    expect([device.name, second.name].map((name) => name.slice(-6))).toEqual(['ACME:0', 'ACME:1']);
    expect(new Set([threadId, await device.threadId(), await second.threadId()]).size).toBe(3);
    expect(await device.double(4)).toBe(8);
    expect((await failure(() => device.double(() => 1))).code).toBe('INVALID_ARGUMENT');
  });

  it("falls back as the device would in place, with the device's own reasons", async () => {
    const { ctx, device, x } = await inWorker({ declineScalars: true });
    const whyNot = (op, input) => ctx.explain(op, [input]).declined?.why;
    expect(whyNot('Neg', x)).toBeUndefined();
    expect(whyNot('Neg', ctx.tensor(1, { device }))).toMatch(/scalars are too small/);
    expect(whyNot('Neg', ctx.tensor([1], { device, dtype: 'float64' }))).toMatch(/takes float32/);
    expect(neg(exp(x)).dataSync()[0]).toBeCloseTo(-Math.E);
  });

  it('carries every value unchanged, as data and as attributes, small or large', async () => {
    const { ctx, device, x } = await inWorker();
    const specials = [-0, NaN, Infinity, -Infinity, 5e-324];
    const large = Float32Array.from({ length: 100_000 }, (_, i) => i);
    for (const data of [
      Float64Array.from(specials),
      BigInt64Array.of(-(2n ** 63n), 2n ** 63n - 1n),
      ['', '\ud800é'],
      large,
      new Float32Array(0),
    ]) {
      expect(ctx.tensor(data, { device }).dataSync()).toEqual(data);
    }
    expect(large.length).toBe(100_000);
    for (const alpha of specials.slice(0, 4)) expect(leakyRelu(x, alpha).dataSync()[0]).toBe(alpha);
  });

  it('releases each payload once, shared ones too, and disposes once', async () => {
    const counters = sharedCounters();
    const { ctx, x } = await inWorker({ counters });
    const same = floor(x);
    neg(x).dispose();
    x.dispose();
    await ctx.sync();
    expect([counters[0], ...same.dataSync()]).toEqual([1, 1, 2]);
    await ctx.close();
    expect([...counters]).toEqual([2, 1]);
  });

  describe.each([
    ['in place', (options) => acme(options)],
    ['in a worker', (options) => workerDevice({ module: ACME, options })],
  ])('a faulty kernel %s', (_, make) => {
    it.each([
      ['throws', 'OUT_OF_RANGE', /Abs failed on ACME:0 \(run\): the board is too small/],
      ['throwsText', 'UNKNOWN', /ACME:0 \(run\).*'oops'/],
      ['twoOutputs', 'INTERNAL', /(run of ACME:0|ACME:0 \(run\)).*one item per output/],
      ['short', 'INTERNAL', /copyOut of ACME:0.*needs 2 elements.*Abs kernel/],
      ['wrongType', 'INTERNAL', /copyOut of ACME:0.*Float32Array.*Abs kernel/],
    ])('that %s gets an error naming it, and the device goes on', async (onAbs, code, message) => {
      const ctx = await open();
      const x = ctx.tensor([1, 2], { device: await ctx.register(make({ onAbs })) });
      const error = await failure(() => abs(x).dataSync());
      expect([error.code, error.op]).toEqual([code, 'Abs']);
      expect(error.message).toMatch(message);
      await ctx.sync();
      expect(await neg(x).array()).toEqual([-1, -2]);
    });

    it('poisons what follows, and is reported by one sync', async () => {
      const ctx = await open();
      const y = neg(abs(ctx.tensor([1], { device: await ctx.register(make({ onAbs: 'throws' })) })));
      const error = await failure(() => ctx.sync());
      await ctx.sync();
      expect(await failure(() => y.to('CPU:0').ready())).toBe(error);
      await ctx.sync();
    });
  });

  describe.each([
    ['in place', (options?) => queued(options)],
    ['in a worker', (options?) => workerDevice({ module: QUEUED, options })],
  ])('a device with its own queue %s', (_, make) => {
    it('has all its unread failures reported by the next sync, once each', async () => {
      const ctx = await open();
      const device = await ctx.register(make());
      const [first] = [1, 2, 3].map((n) => abs(ctx.tensor([n], { device })));
      expect((await failure(() => first.data())).message).toMatch(/fault 1/);
      expect((await failure(() => ctx.sync())).message.match(/fault \d/g)).toEqual(['fault 2', 'fault 3']);
      await ctx.sync();
    });

    it('has its caches cleared', async () => {
      const ctx = await open();
      const device = await ctx.register(make());
      await ctx.clearCaches();
      expect(await device.clears()).toBe(1);
    });

    it('is listed as lost when it says so between ops', async () => {
      const ctx = await open();
      const device = await ctx.register(make());
      await device.unplugSoon();
      await expect.poll(() => ctx.listDevices()[1].state, { timeout: 10_000 }).toBe('lost');
      expect((await failure(() => neg(ctx.tensor([1], { device })).data())).message).toMatch(/unplugged/);
    });
  });

  it('finds a package from the working directory as import does', async () => {
    const device = (name) => `({ name: '${name}:0', copyIn: ({ data }) => data, copyOut: (payload) => payload })`;
    const folder = project({
      'node_modules/dual/package.json': JSON.stringify({ exports: { require: './old.cjs', import: './new.mjs' } }),
      'node_modules/dual/old.cjs': `exports.default = () => ${device('OLD')};`,
      'node_modules/dual/new.mjs': `export default () => ${device('DUAL')};`,
      'node_modules/modern/package.json': JSON.stringify({ exports: { import: './new.mjs' } }),
      'node_modules/modern/new.mjs': `export default () => ${device('MODERN')};`,
      'main.mjs': `import { workerDevice } from 'tensoryard/devices/worker';
        for (const module of ['dual', 'modern']) console.log((await workerDevice({ module })).name);`,
    });
    expect(await outputOf(node(folder, 'main.mjs'))).toBe('DUAL:0\nMODERN:0\n');
  });

  it('is ended by close when it hangs', async () => {
    const { ctx, x } = await inWorker({ onAbs: 'spins' });
    const read = failure(() => abs(x).data());
    await ctx.close({ timeoutMs: 50 });
    expect((await read).code).toBe('CANCELLED');
  });

  it('is ended by close when ops are still queued, though nothing waits for them', async () => {
    const ctx = await open();
    const slow = (name, delayMs) =>
      ctx.register(workerDevice({ module: 'tensoryard/testing', export: 'fakeDevice', name, options: { delayMs } }));
    const [source, busy] = [await slow('SOURCE:0', 60_000), await slow('BUSY:0', 100)];
    const x = ctx.tensor([1], { device: busy });
    for (let i = 0; i < 500; i++) neg(x);
    neg(ctx.tensor([1], { device: source })).to(busy);
    await expect(ctx.close({ timeoutMs: 20 })).resolves.toBeUndefined();
  });

  it('loads TypeScript', async () => {
    const ctx = await open();
    const device = await ctx.register(workerDevice({ module: new URL('fixtures/typed.ts', import.meta.url) }));
    expect([...neg(ctx.tensor([1], { device })).dataSync()]).toEqual([-1]);
  });

  it.each([
    [{ module: './absent.mjs' }, 'NOT_FOUND', /absent.mjs cannot be loaded/],
    [{ module: ACME, options: { failFactory: true } }, 'PERMISSION_DENIED', /no licence/],
    [{ module: ACME, options: { failFactory: true }, caller: 'acme' }, 'PERMISSION_DENIED', /^acme: no licence/],
    [{ module: 'data:text/javascript,process.exit(2)', caller: 'acme' }, 'UNAVAILABLE', /^acme: ended its thread/],
    [{ module: ACME, options: { f() {} } }, 'INVALID_ARGUMENT', /plain data/],
    [{ module: ACME, execArgv: ['--no-such-flag'] }, 'INVALID_ARGUMENT', /execArgv/],
    [{ module: ACME, nmae: 'X:0' }, 'INVALID_ARGUMENT', /unknown option 'nmae'/],
    [{ module: 'tensoryard/devices/logging', export: 'loggingDevice' }, 'INVALID_ARGUMENT', /custom device/],
    [{ module: 'data:text/javascript,process.exit(2)' }, 'UNAVAILABLE', /ended its thread/],
    [{ module: ACME, name: 'CPU:0' }, 'ALREADY_EXISTS', /already registered/],
  ])('says why it cannot be registered (%#)', async (options, code, message) => {
    const ctx = await open();
    const error = await failure(() => ctx.register(workerDevice(options)));
    expect([error.code, ctx.listDevices().length]).toEqual([code, 1]);
    expect(error.message).toMatch(message);
  });

  it.each([workerDevice, processDevice])('runs a device that has threads of its own (%#)', async (isolate) => {
    const ctx = await open();
    const device = await ctx.register(
      isolate({ module: 'tensoryard/devices/cpu', export: 'cpuDevice', options: { name: 'CPU:1' } }),
    );
    const y = exp(ctx.tensor(new Float32Array(1 << 20), { device }));
    expect([y.device, y.dataSync().at(-1)]).toEqual([device.name, 1]);
    const square = reshape(y, [1024, 1024]);
    expect(matMul(square, square).dataSync().at(-1)).toBe(1024);
  });

  it("lets a device with threads run plugins' kernels its own way", async () => {
    const ctx = await open();
    await ctx.use(
      plugin(async (host) => {
        await host.registerOp({ module: CODE, export: 'scale' });
        await host.registerKernel({ op: 'Scale', deviceType: 'CPU', module: CODE, export: 'inPlace' });
        await host.registerKernel({ op: 'ReverseV2', deviceType: 'CPU', module: CODE, export: 'shouting' });
      }),
    );
    const device = await ctx.register(
      workerDevice({ module: 'tensoryard/devices/cpu', export: 'cpuDevice', options: { name: 'CPU:1' } }),
    );
    expect(await ctx.execute('Scale', [ctx.tensor([1, 2], { device })])[0].array()).toEqual([7, 7]);
    expect(
      await ctx.execute('ReverseV2', [ctx.tensor(['a'], { device }), ctx.tensor([0], { dtype: 'int32' })])[0].array(),
    ).toEqual(['A']);
  });
});

describe('a worker device with more of the contract', () => {
  const COMPILING = new URL('fixtures/compiling.mjs', import.meta.url);
  const newCounters = () => new Int32Array(new SharedArrayBuffer(12));
  const traced = (x) => neg(floor(abs(neg(x))));

  async function compiling(options?, rest?) {
    const ctx = await open();
    const device: any = await ctx.register(workerDevice({ module: COMPILING, options, ...rest }));
    return { ctx, device, x: ctx.tensor([1.5, -2], { device }) };
  }

  it('gets each stretch once, prints its tensors and times itself', async () => {
    const { ctx, device, x } = await compiling();
    const f = ctx.fn(traced);
    for (let i = 0; i < 2; i++) expect(await f(x).array()).toEqual([-1, -2]);
    f.dispose();
    expect(await device.seen()).toMatchObject({ graphs: [['Neg', 'Abs'], ['Neg']], disposed: 2 });
    expect(inspect(x)).toContain('<2 on the board>');
    const profile = profiler();
    await ctx.use(profile);
    abs(x);
    await ctx.sync();
    expect(profile.rows().map(({ op }) => op)).toEqual(['own Abs']);
  });

  it('is not asked what the dispatching thread can answer', async () => {
    const { ctx, device, x } = await compiling({}, { supports: () => true, compiles: () => true });
    expect(await ctx.fn(traced)(x).array()).toEqual([-1, -2]);
    expect(await device.seen()).toMatchObject({ graphs: [['Neg', 'Abs', 'Floor', 'Neg']], asked: 0 });
  });

  it('runs the ops of a graph that it declines by its kernels', async () => {
    const { ctx, device, x } = await compiling({ refuses: true });
    const y = ctx.fn(traced)(x);
    expect([y.device, ...y.dataSync()]).toEqual([device.name, -1, -2]);
  });

  it.each(['close', 'hang', 'unplug', 'crash'])('drains once before its thread is stopped, on %s', async (cause) => {
    const counters = newCounters();
    const { ctx, device } = await compiling({ counters }, { timeoutMs: cause === 'hang' ? 1000 : 60_000 });
    if (cause !== 'close') await failure(() => device[cause]());
    await ctx.close();
    await expect.poll(() => counters[0]).toBe(1);
  });

  it.each(['', 'process.exit(0)', "throw new Error('fault')"])(
    'drains when the program ends with: %s',
    async (ending) => {
      const folder = project({
        'main.mjs': `import { workerDevice } from 'tensoryard/devices/worker';
        await workerDevice({ module: '${COMPILING}', options: { says: 'drained' } });
        ${ending}`,
      });
      expect((await node(folder, 'main.mjs')).stdout).toBe('drained');
    },
  );

  it('is opened and closed in turn with the others that have its lock', async () => {
    const counters = newCounters();
    const session = async () => (await compiling({ counters }, { lock: processLock('board') })).ctx.close();
    await Promise.all([session(), session(), session()]);
    expect([...counters]).toEqual([3, 0, 1]);
  });
});
