// Who frees the tensors that a wrapper or another custom device makes with op functions.
import { setImmediate as turn } from 'node:timers/promises';
import { defineDevice, grad, sgd, wrapDevice, type Context, type Tensor } from 'tensoryard';
import { dataParallelStep, parallelDevice } from 'tensoryard/devices/parallel';
import { abs, add, max, mean, mul, neg, round, sum } from 'tensoryard/ops';
import { describe, expect, test } from 'vitest';
import { expectNoLeaks, expectTensor, expectThrow, open } from '../support/core.js';

const rounding = (op, next) => next({ ...op, inputs: op.inputs.map((x) => round(mul(x, 1))) });
const wrap = (ctx: Context, members: object) => ctx.register(wrapDevice({ name: 'Q:0', ...members }));

describe("the caller's tidy", () => {
  test.each<[string, object]>([
    ['execute', { execute: rounding }],
    [
      'an asynchronous execute',
      {
        async execute(op, next) {
          const inputs = op.inputs.map((x) => round(x));
          await turn();
          return rounding({ ...op, inputs }, next);
        },
      },
    ],
    ['an execute that returns one', { execute: (op) => [neg(round(op.inputs[0]))] }],
    ['onCopy', { execute: rounding, onCopy: (_, x) => abs(x) }],
    ['a queued onCopy', { execute: async (op, next) => rounding(op, next), onCopy: (_, x) => abs(x) }],
    ['a compiled stretch', { execute: rounding, compile: (_, next) => (inputs) => next(inputs.map((x) => round(x))) }],
  ])('frees what %s makes', async (_, members) => {
    const ctx = await open();
    await wrap(ctx, members);
    const f = ctx.fn((y: Tensor) => neg(y));
    const results = ctx.tidy(() => [neg, f, neg].map((run) => run(ctx.tensor([1.2], { device: 'Q:0' }))));
    for (const y of results) {
      await ctx.tidy(() => expectTensor(y, 'Q:0', [-1]));
      y.dispose();
    }
    f.dispose();
    await expectNoLeaks(ctx);
  });

  test.each<[string, (ctx: Context) => Promise<{ name: string }>]>([
    ['a backward pass', (ctx) => wrap(ctx, { execute: rounding })],
    [
      'nested wrappers',
      async (ctx) => wrap(ctx, { name: 'R:0', over: await wrap(ctx, { execute: rounding }), execute: rounding }),
    ],
    [
      'the components of a group',
      async (ctx) =>
        ctx.register(parallelDevice({ components: [(await wrap(ctx, { execute: rounding })).name, 'CPU:1'] })),
    ],
  ])('reaches %s', async (_, register) => {
    const ctx = await open();
    const device = await register(ctx);
    const square = (x: Tensor) => mul(x, x);
    const traced = ctx.fn(square);
    ctx.tidy(() => ctx.device(device, () => void [square, traced].map((f) => grad(f)(ctx.tensor(3)))));
    traced.dispose();
    await expectNoLeaks(ctx);
  });

  test('frees what an op made before it threw', async () => {
    const ctx = await open();
    const execute = (op): never => {
      round(op.inputs[0]);
      throw new Error('no');
    };
    const device = await wrap(ctx, { execute });
    expectThrow(() => ctx.tidy(() => neg(ctx.tensor([1.2], { device }))), 'UNKNOWN', 'no');
    await expectNoLeaks(ctx);
  });

  test('frees them only at its end, and spares those that are kept or returned, and variables', async () => {
    const ctx = await open();
    const peaks: Tensor[] = [];
    let offset, calls;
    const execute = (op, next) => {
      offset ??= ctx.keep(ctx.tensor(10));
      (calls ??= ctx.variable(0)).assignAdd(1);
      peaks.push(abs(op.inputs[0]));
      return [add(next(op)[0], offset)];
    };
    const x = ctx.tensor(-1, { device: await wrap(ctx, { execute }) });
    ctx.tidy(() => {
      neg(neg(x));
      expect(peaks.map((peak) => peak.dataSync()[0])).toEqual([1, 11]);
      return peaks[1];
    });
    expect(peaks.map(({ disposed }) => disposed)).toEqual([true, false]);
    await expectTensor(neg(x), 'Q:0', 11);
    expect(await calls.read().array()).toBe(3);
  });
});

describe('outside any tidy', () => {
  const recorder = (peaks: Tensor[]) => (op, next) => {
    for (const x of op.inputs) if (x.dtype === 'float32') peaks.push(max(abs(x)));
    return next(op);
  };
  const loss = (x: Tensor) => sum(mul(x, x));

  test('a wrapper keeps the tensor that it has cached', async () => {
    const ctx = await open();
    let offset;
    const device = await wrap(ctx, { execute: (op, next) => [add(next(op)[0], (offset ??= ctx.tensor(10)))] });
    await expectTensor(neg(neg(ctx.tensor(1, { device }))), 'Q:0', 1);
  });

  test.each<[string, (x: Tensor, ctx: Context) => unknown]>([
    ['ops', loss],
    ['a traced function', (x, ctx) => ctx.fn(loss)(x)],
    [
      'a backward pass',
      (x, ctx) =>
        ((tape) => (
          tape.watch(x),
          tape.gradient(
            tape.record(() => loss(x)),
            x,
          )
        ))(ctx.tape()),
    ],
    ["a library's tidy", (x, ctx) => ctx.tidy(() => loss(x), { spareDevices: true })],
    ['grad', (x) => grad(loss)(x)],
    [
      'an optimizer',
      (x, ctx) => ((w) => sgd({ w }, { learningRate: 0.1 }).minimize(() => loss(w.read())))(ctx.variable(x)),
    ],
  ])('what a wrapper records during %s can be read later', async (_, run) => {
    const ctx = await open();
    const peaks: Tensor[] = [];
    const onCopy = (_, x) => peaks.push(max(abs(x)));
    run(ctx.tensor([1, -2], { device: await wrap(ctx, { execute: recorder(peaks), onCopy }) }), ctx);
    expect((await Promise.all(peaks.map((peak) => peak.array()))).slice(0, 3)).toEqual([2, 2, 2]);
  });

  test('and so can what it records during a data-parallel step', async () => {
    const ctx = await open();
    const peaks: Tensor[] = [];
    await wrap(ctx, { execute: recorder(peaks) });
    const mesh = await ctx.register(parallelDevice({ components: ['Q:0', 'CPU:1'] }));
    const w = ctx.variable(mesh.replicate(ctx.tensor(1)));
    const optimizer = sgd([w], { learningRate: 0.1 });
    dataParallelStep(mesh, { variables: [w], optimizer, loss: (x: Tensor) => mean(mul(x, w)) })([1, 2]);
    expect(new Set(peaks.map(({ disposed }) => disposed))).toEqual(new Set([false]));
  });

  test("a queued op's tensors do not fall to the tidy of whoever waits for it", async () => {
    const ctx = await open();
    const peaks: Tensor[] = [];
    const device = await wrap(ctx, { execute: async (op, next) => recorder(peaks)(op, next) });
    const y = neg(neg(neg(ctx.tensor(2, { device }))));
    await ctx.tidy(() => neg(y).ready());
    expect(peaks.map(({ disposed }) => disposed)).toEqual([false, false, false, true]);
  });
});

describe('a custom device that makes its payloads with op functions', () => {
  const table = new Map<number, Tensor>();
  test.each([
    ['shows', (inner: Tensor) => ({ inner }), ({ inner }) => inner, 0],
    ['hides', (inner: Tensor) => table.set(table.size, inner).size - 1, (key) => table.get(key), 2],
  ])('keeps the tensors that a payload %s', async (_, seal, inside, intermediates) => {
    const ctx = await open();
    const device = await ctx.register(
      defineDevice<unknown>({
        kind: 'custom',
        name: 'C:0',
        copyIn: ({ tensor }) => seal(tensor.to('CPU:0')),
        copyOut: (payload, _, host) => host.retain(inside(payload)),
        execute: ({ name, inputs }) => ctx.execute(name, [round(inside(inputs[0].payload))]).map(seal),
        release: (payload) => inside(payload).dispose(),
      }),
    );
    const y = ctx.tidy(() => neg(neg(ctx.tensor(1.2, { device }))));
    await expectTensor(y, 'C:0', 1);
    y.dispose();
    expect(ctx.memory().tensors).toBe(intermediates);
  });
});
