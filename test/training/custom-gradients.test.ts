// What a custom gradient's forward takes from its surroundings gets no silent zero.
import { customGradient, defineOp, grad, sgd, type Context, type Tensor, type Variable } from 'tensoryard';
import { add, exp, mul, round, sigmoid, softplus, stopGradient, zerosLike } from 'tensoryard/ops';
import { fakeDevice } from 'tensoryard/testing';
import { describe, expect, test } from 'vitest';
import { expectFailure, openContext } from '../parallel/support.js';

type Value = Tensor | Variable;
type Layer = (x: Value) => Tensor;

const scaledBy = (w: Value, scale: Layer = (x) => mul(x, w)): Layer =>
  customGradient((x: Tensor) => ({ value: scale(x), gradient: ([dy]) => [mul(dy, w)] }));
const expectRefusal = (work: () => unknown) => expectFailure(work, 'INVALID_ARGUMENT', 'from its surroundings');

const LAYERS: Record<string, (ctx: Context, w: Value) => Layer> = {
  directly: (_, w) => scaledBy(w),
  'inside a traced function': (ctx, w) => ctx.fn(scaledBy(w)),
  'through a traced function': (ctx, w) =>
    scaledBy(
      w,
      ctx.fn((x) => mul(x, w)),
    ),
  "as a traced function's argument": (ctx, w) => scaledBy(w, (x) => ctx.fn(mul)(x, w)),
  'through another custom gradient': (_, w) => scaledBy(w, scaledBy(w)),
};

describe.each(['variable', 'tensor'] as const)('a captured %s', (kind) => {
  test.each(Object.keys(LAYERS))('used %s is refused only when its gradient is asked for', async (name) => {
    const ctx = await openContext();
    const [w, x] = [ctx[kind](2), ctx.tensor(3)];
    const layer = LAYERS[name](ctx, w);
    for (let round = 0; round < 2; round++) {
      using tape = ctx.tape({ persistent: true });
      tape.watch(w, x);
      const y = tape.record(() => add(layer(x), w));
      expect(await tape.gradient(y, x)!.array()).toBe(2);
      await expectRefusal(() => tape.gradient(y, w));
    }
    await expectRefusal(() => ctx.fn(() => grad(() => layer(x))(w))());
    await expectRefusal(() => grad(() => grad(() => layer(x))(w))(x));
    // The gradient function's own use of it is differentiated as any other.
    expect(await grad(() => grad(layer)(x))(w).array()).toBe(1);
  });

  test('may be an input as well, be stopped, or give only its shape', async () => {
    const ctx = await openContext();
    const [w, x] = [ctx[kind](2.25), ctx.tensor(3)];
    const passed = () => ctx.customGradient([w], () => ({ value: round(w), gradient: ([dy]) => [mul(dy, 5)] }));
    const stopped = scaledBy(w, (x) => add(mul(x, stopGradient(w)), zerosLike(w)));
    const f = () => add(passed(), stopped(x));
    for (const g of [f, ctx.fn(f)]) expect(await grad(g)(w).array()).toBe(5);
  });
});

test('a capture that is computed outside, or returned as it is, is refused with nothing changed or leaked', async () => {
  const ctx = await openContext();
  const [w, x] = [ctx.variable(2), ctx.tensor(3)];
  const optimizer = sgd(w);
  const before = ctx.memory();
  await expectRefusal(() => optimizer.minimize(() => scaledBy(exp(w))(x)));
  await expectRefusal(() => optimizer.minimize((value = w.read()) => scaledBy(w, () => value)(x)));
  expect([ctx.memory(), await w.read().array()]).toEqual([before, 2]);
});

test('a second derivative goes through what forward has saved', async () => {
  const ctx = await openContext();
  const smooth = customGradient((x: Tensor) => ({
    value: softplus(x),
    save: [sigmoid(x)],
    gradient: ([dy], { saved }) => [mul(dy, saved[0])],
  }));
  const x = ctx.tensor(0);
  const before = ctx.memory().tensors;
  expect(await grad(grad(smooth))(x).array()).toBeCloseTo(0.25);
  expect(ctx.memory().tensors).toBe(before + 1);
});

test('an async forward or gradient is refused, and its rejection ends nothing', async () => {
  const ctx = await openContext();
  const x = ctx.tensor(1);
  const reject = (() => Promise.reject(new Error('late'))) as never;
  const record = defineOp({
    name: 'Hasty',
    inputs: [{ name: 'x', type: 'float32' }],
    attrs: {},
    infer: ({ inputs: [{ dtype, shape }] }) => [{ dtype, shape }],
    reference: ({ inputs: [{ data }] }) => [data],
    gradient: reject,
  });
  await ctx.register(fakeDevice({ ops: [record] }));
  const mistakes: [(x: Value) => Tensor, string][] = [
    [customGradient(reject), 'without awaiting'],
    [customGradient((x: Tensor) => ({ value: x, gradient: reject })), 'must return an array'],
    [(x) => ctx.execute('Hasty', [x])[0], 'gradient of Hasty returned an unawaited promise'],
  ];
  for (const [f, words] of mistakes) await expectFailure(() => grad(f)(x), 'INVALID_ARGUMENT', words);
});
