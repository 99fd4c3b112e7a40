import { API_VERSION, createContext, definePlugin, grad } from 'tensoryard';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { workerDevice } from 'tensoryard/devices/worker';
import { neg } from 'tensoryard/ops';
import { describe, expect, it } from 'vitest';
import acme from './fixtures/acme.mjs';
import { scale } from './fixtures/code.mjs';
import { ACME, CODE, failure, open, plugin, sharedCounters } from './support';

describe('ctx.use', () => {
  it('adds devices, ops, file systems and observers', async () => {
    const seen: string[] = [];
    const files = { open() {}, create() {} };
    const everything = plugin((host) => {
      host.registerDevice(Promise.resolve(acme()));
      host.registerOp(scale);
      host.registerFileSystem('S3', files);
      host.observe(({ op, reason }) => seen.push(`${op} ${reason}`));
    });
    const ctx = await open({ plugins: [everything], defaultDevice: 'ACME:0' });
    const [y] = ctx.execute('Scale', [ctx.tensor([1, 2])], { by: 3 });
    expect([y.device, await y.array()]).toEqual([ctx.listDevices()[1].name, [3, 6]]);
    expect(seen).toEqual(['Const default', 'Scale fallback']);
    expect(ctx.fileSystem('s3')).toBe(files);
  });

  it('refuses another API version, naming both, without running setup', async () => {
    const ctx = await open();
    const error = await failure(() =>
      ctx.use(definePlugin({ name: 'future', apiVersion: 41, setup: () => expect.unreachable() })),
    );
    expect(error.message).toMatch(new RegExp(`future.*version 41.*version ${API_VERSION}`));
    expect(await neg(ctx.tensor(1)).array()).toBe(-1);
  });

  it.each([
    ['throws', () => Promise.reject(new Error('no driver')), /no driver/],
    ['throws a non-Error', () => Promise.reject(42), /42/],
    ['leaves a failing registration unawaited', (host) => void host.registerDevice(acme()), /already registered/],
    ['never ends', () => new Promise(() => {}), /did not end/],
  ])('leaves nothing registered when setup %s', async (_, fail, message) => {
    const ctx = await open({ timeoutMs: 200 });
    const counters = sharedCounters();
    const seen: unknown[] = [];
    const broken = plugin(async (host) => {
      await host.registerDevice({ ...acme({ counters }), ops: [{ ...scale, name: 'Brought' }] });
      await host.registerOp(scale);
      await host.registerKernel({ op: 'Neg', deviceType: 'CPU', run: () => [Float32Array.of(9)] });
      host.registerFileSystem('s3', { open() {}, create() {} });
      host.observe((event) => seen.push(event));
      await fail(host);
    });
    const error = await failure(() => ctx.use(broken));
    expect(error.message).toMatch(message);
    expect(error.message).toContain(`${broken.name} failed in setup`);
    expect([ctx.listDevices().length, counters[1], ctx.fileSystem('s3')]).toEqual([1, 1, undefined]);
    for (const op of ['Scale', 'Brought']) expect((await failure(() => ctx.execute(op, [1]))).code).toBe('NOT_FOUND');
    expect([await neg(ctx.tensor(1)).array(), seen]).toEqual([-1, []]);
    await ctx.use({ ...broken, setup: (host) => host.registerOp(scale) });
  });

  it('lets setup handle a failed registration itself', async () => {
    const ctx = await open();
    await ctx.use(
      plugin((host) => host.registerDevice({ ...acme(), name: 'CPU:0' }).catch(() => host.registerDevice(acme()))),
    );
    expect(ctx.listDevices().map(({ type }) => type)).toEqual(['CPU', 'ACME']);
  });

  it('refuses a second use, a late registration and malformed plugins', async () => {
    const ctx = await open();
    let kept;
    const once = plugin((host) => (kept = host));
    await ctx.use(once);
    expect((await failure(() => ctx.use(once))).code).toBe('ALREADY_EXISTS');
    expect((await failure(() => kept.registerOp(scale))).code).toBe('FAILED_PRECONDITION');
    expect((await failure(() => ctx.use((() => once) as any))).message).toContain('Call the factory');
    expect((await failure(() => ctx.use({ name: 'A:0', copyIn() {} } as any))).message).toContain('ctx.register');
    expect((await failure(() => createContext({ plugins: [{ name: 'x' } as any] }))).message).toContain(
      'apiVersion is missing',
    );
  });

  it.each([
    [{ ...scale, name: 'Neg' }, /already an op Neg/],
    [{ ...scale, infer: undefined }, /infer is missing/],
    [{ ...scale, inputs: [{ name: 'x', type: 'U' }] }, /input 0: type is 'U'/],
    [{ ...scale, attrs: { T: 'float32' } }, /attribute T/],
    [{ module: CODE, export: 'absent' }, /no export 'absent'/],
    [{ module: './no/such/file.mjs' }, /cannot be loaded/],
  ])('refuses a malformed op (%#)', async (op, message) => {
    const ctx = await open();
    expect((await failure(() => ctx.use(plugin((host) => host.registerOp(op))))).message).toMatch(message);
  });
});

describe('custom ops', () => {
  const forms = { function: scale, module: { module: CODE, export: 'scale' } };

  it.each(Object.entries(forms))(
    'given as a %s run and differentiate on CPU, worker and parallel devices',
    async (_, op) => {
      const ctx = await open({ cpus: 2, plugins: [plugin((host) => host.registerOp(op))] });
      await ctx.register(workerDevice({ module: ACME }));
      const parallel = await ctx.register(parallelDevice({ components: ['CPU:1', 'ACME:0'] }));
      const triple = (x) => ctx.execute('Scale', [x], { by: 3 })[0];
      for (const device of ['CPU:0', 'ACME:0']) {
        const x = ctx.tensor([1, 2], { device });
        expect([triple(x).device, ...triple(x).dataSync(), ...grad(triple)(x).dataSync()]).toEqual([
          x.device,
          3,
          6,
          3,
          3,
        ]);
      }
      expect(await parallel.gather(triple(parallel.shard([1, 2, 3]))).array()).toEqual([3, 6, 9]);
    },
  );

  it("given by module run on the device's thread", async () => {
    const ctx = await open({ plugins: [plugin((host) => host.registerOp({ module: CODE, export: 'whichThread' }))] });
    expect(ctx.execute('WhichThread', [[0]])[0].dataSync()[0]).toBeGreaterThan(0);
  });

  it('are checked for what infer and reference return', async () => {
    const ctx = await open();
    await ctx.use(
      plugin((host) => host.registerOp({ ...scale, name: 'BadShape', infer: () => [{ dtype: 'float32' }] })),
    );
    await ctx.use(plugin((host) => host.registerOp({ ...scale, name: 'BadData', reference: () => [[1]] })));
    expect((await failure(() => ctx.execute('BadShape', [1]))).message).toMatch(/BadShape.*infer returned/);
    expect((await failure(() => ctx.execute('BadData', [1])[0].data())).message).toMatch(
      /BadData.*must return \[a Float32Array/,
    );
  });
});
