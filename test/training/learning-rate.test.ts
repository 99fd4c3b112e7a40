// A traced function follows an optimizer's learning rate as eager code does.
import { sgd, type Tensor } from 'tensoryard';
import { mul, square } from 'tensoryard/ops';
import { expect, test } from 'vitest';
import { expectFailure, openContext, openMesh, partsOf } from '../parallel/support.js';

test('a function that reads the number is traced again when it changes, and only then', async () => {
  const ctx = await openContext();
  const [x, optimizer] = [ctx.tensor(2, { dtype: 'float64' }), sgd(ctx.variable(1))];
  const inner = ctx.fn(() => mul(x, optimizer.learningRate));
  const f = ctx.fn(() => [inner(), mul(x, 1 - optimizer.learningRate)]);
  for (const rate of [0.25, 0.25, 0.5, 0.5, 0]) {
    optimizer.learningRate = rate;
    expect(await Promise.all(f().map((y) => y.array()))).toEqual([2 * rate, 2 - 2 * rate]);
  }
  expect(f.traces).toBe(3);
});

test('learningRateFor follows a schedule with one trace, on a parallel device too', async () => {
  const { ctx, mesh } = await openMesh();
  const w = ctx.variable(mesh.replicate(8));
  const optimizer = sgd(w);
  const decay = () => w.assignSub(mul(w, optimizer.learningRateFor(w)));
  const traced = ctx.fn(decay);
  for (const [i, rate] of [0.5, 0.25, 0.5].entries()) {
    optimizer.learningRate = rate;
    (i === 2 ? decay : traced)();
  }
  expect([await partsOf(mesh, w), traced.traces]).toEqual([[1.5, 1.5], 1]);
  await expectFailure(() => optimizer.learningRateFor(1 as never), 'INVALID_ARGUMENT', 'a float variable');
});

test('an assignment inside a traced function happens on every call, and not for graph()', async () => {
  const ctx = await openContext();
  const run = async (wrap: <F extends (...args: never[]) => Tensor>(f: F) => F) => {
    const w = ctx.variable(1);
    const optimizer = sgd(w, { learningRate: 0.125 });
    const descend = () => optimizer.minimize(() => square(w));
    const given = wrap((rate: number) => (descend(), (optimizer.learningRate = rate), descend()));
    const halving = wrap(() => ((optimizer.learningRate /= 2), descend()));
    for (const rate of [0.25, 0.0625, 0.25]) for (const f of [given, halving, halving]) f(rate);
    return [await w.read().array(), optimizer.learningRate];
  };
  const [value, rate] = await run((f) => f);
  expect(await run((f) => ctx.fn(f) as never)).toEqual([expect.closeTo(value as number, 6), rate]);
  const optimizer = sgd(ctx.variable(1), { learningRate: 1 });
  ctx.fn(() => void (optimizer.learningRate = 2)).graph();
  expect(optimizer.learningRate).toBe(1);
});
