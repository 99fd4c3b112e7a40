// Code that the SDK calls, and that comes back into it, rejects unheard, or makes tensors of its own.
import { setImmediate as turn } from 'node:timers/promises';
import { API_VERSION, defineDevice, definePlugin, LIMITS, wrapDevice, type Context, type Tensor } from 'tensoryard';
import { loggingDevice } from 'tensoryard/devices/logging';
import { workerDevice } from 'tensoryard/devices/worker';
import { abs, neg } from 'tensoryard/ops';
import { assert, describe, expect, onTestFinished, test, vi } from 'vitest';
import { expectNoLeaks, expectReject, expectTensor, expectThrow, open } from '../support/core.js';

const fail = (message: string) => async (): Promise<never> => {
  throw new Error(message);
};

const addPlain = (ctx: Context, members: object) =>
  ctx.register(defineDevice({ name: 'A:0', copyIn: ({ data }) => data, copyOut: (data) => data, ...members }));

async function openWithWarnings() {
  const warnings: string[] = [];
  return { ctx: await open({ onWarning: (message) => void warnings.push(message) }), warnings };
}

describe('endless re-entry', () => {
  const ENDLESS = ['RESOURCE_EXHAUSTED', `over ${LIMITS.hookDepth} deep`] as const;
  const again = (ctx: Context, op: any) => ctx.device('W:0', () => ctx.execute(op.name, op.inputs, op.attrs));

  test.each<[string, (ctx: Context) => object]>([
    ['runs its op in its own scope', (ctx) => ({ execute: (op) => again(ctx, op) })],
    ['sends its op to itself', () => ({ execute: (op, _, host) => host.execute(op.name, op.inputs, op.attrs, 'W:0') })],
    ['copies onto itself', () => ({ onCopy: (_, tensor, host) => host.copy(tensor, 'W:0') })],
    [
      'catches the error and tries again',
      (ctx) => ({
        execute(op) {
          try {
            return again(ctx, op);
          } catch {
            return again(ctx, op);
          }
        },
      }),
    ],
  ])('of a wrapper that %s is refused, and leaks nothing', async (_, members) => {
    const ctx = await open();
    await ctx.register(wrapDevice({ name: 'W:0', ...members(ctx) }));
    expectThrow(() => ctx.tidy(() => ctx.device('W:0', () => neg(ctx.tensor(1)))), ...ENDLESS);
    await ctx.tidy(() => expectTensor(neg(ctx.tensor(1)), 'CPU:0', -1));
    await expectNoLeaks(ctx);
  });

  test('of an asynchronous wrapper ends too, and sync tells', async () => {
    const ctx = await open();
    await ctx.register(wrapDevice({ name: 'W:0', execute: async (op) => (await null, again(ctx, op)) }));
    ctx.device('W:0', () => neg(ctx.tensor(1)));
    await turn();
    await expectReject(ctx.sync(), ...ENDLESS);
  });

  test('of a kernel fails the op, with a short message', async () => {
    const ctx = await open();
    await addPlain(ctx, { kernels: { Neg: { run: () => ctx.tidy(() => [neg(x).dataSync()]) } } });
    const x: Tensor = ctx.tensor([1], { device: 'A:0' });
    const { message } = await expectReject((async () => neg(x).data())(), ...ENDLESS);
    expect(message.length).toBeLessThan(500);
  });

  test('of supports, and of release, ends', async () => {
    const ctx = await open();
    const supports = () => ctx.explain('Neg', [x]).by === 'kernel';
    const release = () => ctx.tensor([1], { device: 'A:0' }).dispose();
    await addPlain(ctx, { kernels: { Neg: { supports, run: () => [] } }, release });
    const x: Tensor = ctx.tensor([1], { device: 'A:0' });
    expectThrow(() => neg(x), ...ENDLESS);
    x.dispose();
    await expectReject(ctx.sync(), ...ENDLESS);
  });

  test('of observers is a warning, however many ops each runs', async () => {
    const { ctx, warnings } = await openWithWarnings();
    const x = ctx.tensor(1);
    const stops = [0, 1].map(() => ctx.observe(() => ctx.tidy(() => void [neg(x), abs(x)])));
    const y = neg(x);
    for (const stop of stops) stop();
    await expectTensor(y, 'CPU:0', -1);
    expect(warnings[0]).toContain(ENDLESS[1]);
    expect(ctx.memory().tensors).toBe(2);
  });

  test.each([1, 2])('of an asynchronous observer that runs %i ops ends in a warning', async (ops) => {
    const { ctx, warnings } = await openWithWarnings();
    const x = ctx.tensor(1);
    const heard: string[] = [];
    ctx.observe(async ({ op }) => {
      heard.push(op);
      await null;
      for (let i = 0; i < ops && op === 'Neg'; i++) neg(x).dispose();
    });
    neg(x);
    await turn();
    abs(x);
    expect(warnings).toEqual(Array(ops).fill(expect.stringContaining('come back to it')));
    expect(heard.at(-1)).toBe('Abs');
  });

  test('of onWarning is refused', async () => {
    const copy = (): Tensor => ctx.device('CPU:1', () => neg(x));
    const ctx = await open({ copyPolicy: 'warn', onWarning: copy });
    const x = ctx.tensor(1);
    expectThrow(copy, ...ENDLESS);
  });

  test.each(['at once', 'after an await'])('is told from re-entry %s that ends', async (when) => {
    const ctx = await open();
    let left = 100;
    const step = (op, next) => (left-- > 0 && again(ctx, op), next(op));
    const execute = when === 'at once' ? step : async (op, next) => (await null, step(op, next));
    await ctx.register(wrapDevice({ name: 'W:0', execute }));
    expect(await ctx.device('W:0', () => neg(ctx.tensor(1))).array()).toBe(-1);
    await turn();
    await ctx.sync();
    expect(left).toBe(-1);
  });
});

// The runner fails these on an unhandled rejection.
describe('a promise that rejects while nobody awaits it', () => {
  test.each<[string, (ctx: Context) => unknown]>([
    ['an observer', (ctx) => (ctx.observe(fail('late')), ctx.tensor(1))],
    ['a deallocator', (ctx) => ctx.adopt(new Float32Array(1), { deallocator: fail('late') })],
    [
      'pin',
      async (ctx) =>
        neg(ctx.tensor(1, { device: await ctx.register(wrapDevice({ name: 'W:0', pin: fail('late') as never })) })),
    ],
    ['memory', async (ctx) => (await addPlain(ctx, { memory: fail('late') }), ctx.memory({ detail: true }))],
    ['load', async (ctx) => ctx.tensor(1, { device: await addPlain(ctx, { load: fail('late') }) })],
    ['methods', (ctx) => expectReject(addPlain(ctx, { methods: fail('late') }), 'INVALID_ARGUMENT')],
  ])('is a warning from %s', async (_, provoke) => {
    const { ctx, warnings } = await openWithWarnings();
    await provoke(ctx);
    await turn();
    expect(warnings[0]).toContain('late');
  });

  const withKernel = (code: object) =>
    definePlugin({
      name: 'kernel',
      apiVersion: API_VERSION,
      setup: (host) => host.registerKernel({ op: 'Neg', deviceType: 'CPU', run: () => [Float32Array.of(7)], ...code }),
    });

  test.each<[string, (ctx: Context) => Promise<unknown>]>([
    ['release', async (ctx) => ctx.tensor(1, { device: await addPlain(ctx, { release: fail('late') }) }).dispose()],
    [
      'onCopy',
      async (ctx) => ctx.tensor(1, { device: await ctx.register(wrapDevice({ name: 'W:0', onCopy: fail('late') })) }),
    ],
    ['sink', async (ctx) => ctx.tensor(1, { device: await ctx.register(loggingDevice({ sink: fail('late') })) })],
    [
      'delete',
      async (ctx) => {
        await ctx.use(withKernel({ create: fail('unused'), delete: fail('late') }));
        neg(ctx.tensor([1]));
        await ctx.clearCaches();
      },
    ],
    [
      'compile',
      async (ctx) => {
        const run = () => [Float32Array.of(7)];
        const device = await addPlain(ctx, { execute: run, compile: () => ({ run, dispose: fail('late') }) });
        using f = ctx.fn((x: Tensor) => neg(x));
        f(ctx.tensor([1], { device }));
      },
    ],
  ])('waits for sync from %s', async (hook, provoke) => {
    const ctx = await open();
    await provoke(ctx);
    await turn();
    expect(await expectReject(ctx.sync(), 'UNKNOWN', 'late')).toMatchObject({ hook });
    await ctx.sync();
  });

  test('waits for sync from release on a worker device, which lives on', async () => {
    const ctx = await open();
    const module = new URL('fixtures/small-device.mjs', import.meta.url);
    const device = await ctx.register(workerDevice({ module, options: { releaseFails: true } }));
    ctx.tensor([1], { device }).dispose();
    await expectTensor(ctx.tensor([2], { device }), 'SMALL:0', [2]);
    await vi.waitFor(() => expectReject(ctx.sync(), 'UNKNOWN', 'release failed'), 20_000);
  });

  test('is refused from supports, and loses the device from a poll', async () => {
    const ctx = await open();
    const kernels = { Neg: { supports: fail('late'), run: () => [] } };
    const device: any = await addPlain(ctx, {
      kernels,
      methods: (host) => ({ watch: () => host.watch(fail('late')) }),
    });
    expectThrow(() => neg(ctx.tensor(1, { device })), 'INTERNAL', 'Answer at once');
    device.watch();
    await turn();
    expect(ctx.listDevices().at(-1)!.state).toBe('lost');
  });

  test("is refused from a wrapper's compile", async () => {
    const ctx = await open();
    const device = await ctx.register(wrapDevice({ name: 'W:0', compile: fail('late') as never }));
    const f = ctx.fn((x: Tensor) => neg(x));
    expectThrow(() => f(ctx.tensor(1, { device })), 'INTERNAL', 'Return a function');
    await turn();
  });

  test('is printed if onWarning throws it', async () => {
    const warn = vi.spyOn(console, 'warn').mockImplementation(() => undefined);
    onTestFinished(() => warn.mockRestore());
    const ctx = await open({ onWarning: (message) => assert.fail(message) });
    ctx.adopt(new Float32Array(1), { deallocator: fail('late') }).dispose();
    await turn();
    expect(String(warn.mock.calls)).toContain('A deallocator failed: late');
  });

  test('is printed from onWarning', async () => {
    const warn = vi.spyOn(console, 'warn').mockImplementation(() => undefined);
    onTestFinished(() => warn.mockRestore());
    const ctx = await open({ copyPolicy: 'warn', onWarning: fail('late') });
    const x = ctx.tensor(1);
    ctx.device('CPU:1', () => neg(x));
    await turn();
    expect(warn).toHaveBeenCalledExactlyOnceWith(expect.stringMatching(/so it is copied.*late/));
  });
});

test('the memory report leaves out the figures of a device whose thread has ended', async () => {
  const ctx = await open();
  const source = `export default () =>
    ({ name: 'T:0', copyIn: () => process.exit(1), copyOut: (x) => x, memory: () => ({ slots: 1 }) })`;
  const device = await ctx.register(workerDevice({ module: `data:text/javascript,${encodeURIComponent(source)}` }));
  expect(ctx.memory({ detail: true }).devices[device.name].detail).toEqual({ slots: 1 });
  await expectReject(ctx.tensor([1], { device }).ready(), 'UNAVAILABLE');
  expect(ctx.memory({ detail: true }).devices[device.name]).not.toHaveProperty('detail');
});
