// A tape around a traced function gives eager's gradients, from graphs that are traced once.
import { customGradient, grad } from 'tensoryard';
import { loggingDevice } from 'tensoryard/devices/logging';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { argMax, matMul, mul, sqrt, square, stopGradient, sum, tanh } from 'tensoryard/ops';
import { expect, test } from 'vitest';
import { expectThrow, open } from '../support/core.js';

function gradients(ctx, run, sources, watched = sources) {
  return ctx.tidy(() => {
    const tape = ctx.tape();
    tape.watch(watched);
    return tape.gradient(tape.record(run), sources);
  });
}
const values = (tensors) =>
  tensors.map((tensor) => tensor && Array.from(tensor.dataSync(), (v: number) => +v.toFixed(4)));

test('arguments, variables and captured tensors get their gradients, from one trace', async () => {
  const ctx = await open();
  const [x, unused] = [ctx.tensor([[0.1, 0.2]], { device: 'CPU:1' }), ctx.tensor(1)];
  const [w, captured] = [ctx.variable([[1], [-2]]), ctx.tensor([3])];
  const f = (a) => {
    const h = tanh(matMul(a, w));
    return { losses: [mul(square(h), captured), mul(h, stopGradient(h)), a], best: argMax(a, 1) };
  };
  const before = ctx.memory();
  const traced = ctx.fn(f);
  for (let round = 0; round < 3; round++) {
    ctx.tidy(() => {
      const [got, want] = [traced, f].map((g) => gradients(ctx, () => g(x, unused).losses, [x, w, captured, unused]));
      expect(values(got)).toEqual(values(want));
      expect([got[0].device, got[3]]).toEqual([x.device, null]);
      w.assignAdd([[0.5], [0.5]]);
    });
  }
  expect(traced.traces).toBe(1);
  traced.dispose();
  expect(ctx.memory().tensors).toBe(before.tensors);
  for (const value of [x, unused, w, captured]) value.dispose();
  expect(ctx.memory().bytes).toBe(0);
});

test('a capture that a later tape watches gets its gradient', async () => {
  const ctx = await open();
  const [x, c] = [ctx.tensor(2), ctx.tensor(5)];
  const f = ctx.fn((a) => [mul(a, c), c]);
  expect(values(gradients(ctx, () => f(x), [x, c], [x]))).toEqual([[5], null]);
  expect(values(gradients(ctx, () => f(x), [x, c]))).toEqual([[5], [3]]);
});

test('the gradient uses values as they were read, and outlives the function', async () => {
  const ctx = await open();
  const v = ctx.variable(3);
  const f = ctx.fn(() => {
    const y = square(v);
    v.assignAdd(1);
    return y;
  });
  using tape = ctx.tape({ persistent: true });
  const y = tape.record(() => mul(f(), f()));
  f.dispose();
  v.assign(0);
  expect(values([tape.gradient(y, v), tape.gradient(y, v)])).toEqual([[168], [168]]);
});

test.each(['PARALLEL:0', 'LOG:0'])(
  'uneven shards and collectives on %s differentiate as they do eagerly',
  async (device) => {
    const ctx = await open();
    const mesh = await ctx.register(parallelDevice({ components: ['CPU:0', 'CPU:1'] }));
    await ctx.register(loggingDevice({ over: mesh, sink() {} }));
    const [x, w] = [ctx.tensor([1, 2, 3]), ctx.variable(mesh.replicate(2))];
    const f = (a) => mesh.allReduce(sum(square(mul(mesh.shard(a), w))));
    const [got, want] = [ctx.fn(f), f].map((g) => {
      const [dx, dw] = gradients(ctx, () => ctx.device(device, () => g(x)), [x, w]);
      return values([dx, ...mesh.unpack(dw)]);
    });
    expect(got).toEqual(want);
  },
);

test('second derivatives work if the outer tape saw the call, and are refused if it did not', async () => {
  const ctx = await open();
  const cube = ctx.fn((x) => mul(square(x), x));
  const x = ctx.tensor(2);
  expect(await grad(grad(cube))(x).array()).toBe(12);
  const [inner, outer] = [ctx.tape(), ctx.tape()];
  inner.watch(x);
  const y = inner.record(() => cube(x));
  expectThrow(() => outer.record(() => inner.gradient(y, x)), 'UNIMPLEMENTED', 'before that call');
});

test('a result that is no target adds nothing: no NaN, no zeros and no error', async () => {
  const ctx = await open();
  const [x, y] = [ctx.tensor([0, 4]), ctx.tensor(1)];
  const broken = customGradient((a) => ({ value: square(a), gradient: () => JSON.parse('{') }));
  const f = ctx.fn((a, b) => [mul(a, 2), sqrt(a), square(b), broken(a)]);
  expect(values(gradients(ctx, () => f(x, y)[0], [x, y]))).toEqual([[2, 2], null]);
  expect(values(gradients(ctx, () => f(x, y).slice(0, 3), [x, y]))).toEqual([[Infinity, 2.25], [2]]);
  expect(() => gradients(ctx, () => f(x, y), [x, y])).toThrow(/JSON/);
});

test('a tape from outside cannot be used inside', async () => {
  const ctx = await open();
  const tape = ctx.tape();
  for (const use of [(x) => tape.watch(x), (x) => tape.pause(() => x), (x) => tape.record(() => x)]) {
    expectThrow(() => ctx.fn(use)(ctx.tensor(3)), 'FAILED_PRECONDITION', 'around the call');
  }
});
