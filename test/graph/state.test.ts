// Variables, tapes and optimizers in traced functions, on each kind of device.
import { adam, customGradient, grad, sgd, type Context, type Tensor, type Variable } from 'tensoryard';
import { parallelDevice } from 'tensoryard/devices/parallel';
import * as ops from 'tensoryard/ops';
import { describe, expect, test } from 'vitest';
import { expectNoLeaks, expectTensor, expectThrow, open } from '../support/core.js';
import { HOMES, openHome } from './homes.js';
import { expectAsEager, knowGroups, opsOf, snapshot } from './support.js';

/** Runs a program twice, once with `trace` tracing and once with it doing nothing, and compares what it returns. */
async function expectSameProgram(
  home: string,
  program: (ctx: Context, trace: <F extends (...args: any[]) => unknown>(f: F) => F) => unknown,
): Promise<void> {
  const { ctx, device } = await openHome(home);
  const run = async (traces: boolean) => {
    const owned: Disposable[] = [];
    const trace = (f: any) => (traces ? owned[owned.push(ctx.fn(f)) - 1] : f);
    const seen = await ctx.tidy(() =>
      snapshot(
        ctx,
        ctx.device(device, () => program(ctx, trace)),
      ),
    );
    for (const each of owned) each[Symbol.dispose]();
    return seen;
  };
  const eager = await run(false);
  expect(await run(true)).toEqual(eager);
  await expectNoLeaks(ctx);
}

describe.each(Object.keys(HOMES))('on %s', (home) => {
  test('variables are read and written in program order', () =>
    expectSameProgram(home, (ctx, trace) => {
      using a = ctx.variable(ctx.tensor([1, 2]));
      using b = ctx.variable(ctx.tensor([10, 20]));
      const f = trace((x: Tensor) => {
        const before = a.read();
        a.assignAdd(x);
        const between = ops.mul(a, 2);
        a.assign(b);
        b.assign(before);
        b.assignSub(between);
        return [before, between, a.read(), b.read()];
      });
      const results = [f(ctx.tensor([1, 1])), f(ctx.tensor([2, 3]))];
      a.assign([7, 7]);
      return [results, f(ctx.tensor([0, 1])), a.read(), b.read()];
    }));

  test('a variable may be an argument, or be made inside on the first call', () =>
    expectSameProgram(home, (ctx, trace) => {
      using a = ctx.variable(ctx.tensor(1));
      using b = ctx.variable(ctx.tensor(2));
      let total: Variable | undefined;
      const f = trace((v: Variable, x: Tensor) => {
        total ??= ctx.variable(ops.mul(x, 100));
        v.assignAdd(x);
        total.assignAdd(v);
        return total.read();
      });
      const results = [a, a, b, a].map((v, i) => f(v, ctx.tensor(i + 1)));
      total!.dispose();
      return [results, a.read(), b.read()];
    }));

  test('a variable may live and die inside', () =>
    expectSameProgram(home, (ctx, trace) => {
      const f = trace((x: Tensor) => {
        using scratch = ctx.variable(x);
        scratch.assignAdd(x);
        return scratch.read();
      });
      return [f(ctx.tensor(1)), f(ctx.tensor(2))];
    }));

  test('a captured variable that has been disposed can be neither read nor written', async () => {
    const { ctx, device } = await openHome(home);
    const v = ctx.device(device, () => ctx.variable(ctx.tensor(1)));
    const calls = [ctx.fn(() => ops.neg(v)), ctx.fn(() => v.assign(2))];
    for (const call of calls) call();
    v.dispose();
    for (const call of calls) expectThrow(call, 'FAILED_PRECONDITION', 'disposed');
  });

  test('a tape around gives first derivatives, of a function that has a tape and updates of its own', () =>
    expectSameProgram(home, (ctx, trace) => {
      using weight = ctx.variable(ctx.tensor([2, 3]));
      const captured = ctx.tensor([5, 7]);
      const f = trace((x: Tensor) => {
        const slope = grad((y: Tensor) => ops.mul(ops.square(y), weight))(x);
        weight.assignAdd([1, 1]);
        return [ops.mul(ops.mul(slope, weight), captured), ops.argMax(x), x];
      });
      return [1, 2].map((n) => {
        const [x, tape] = [ctx.tensor([n, -n]), ctx.tape()];
        for (const source of [x, captured]) tape.watch(source);
        const [y, , same] = tape.record(() => f(f(x)[0]));
        return tape.gradient([y, same], [x, captured, weight]);
      });
    }));

  test('a tape inside gives first and second derivatives', () =>
    expectSameProgram(home, (ctx, trace) => {
      const cube = (x: Tensor) => ops.mul(ops.square(x), x);
      const f = trace((x: Tensor) => [grad(cube)(x), grad(grad(cube))(x)]);
      return [f(ctx.tensor([1, 2])), f(ctx.tensor([3, 4]))];
    }));

  test('a tape around reaches arguments, captured tensors and variables, to second order', () =>
    expectSameProgram(home, (ctx, trace) => {
      using weight = ctx.variable(ctx.tensor([2, 3]));
      const captured = ctx.tensor([5, 7]);
      const f = trace((x: Tensor) => ops.mul(ops.mul(ops.square(x), weight), captured));
      return [1, 2].map((n) => {
        const [x, outer, inner] = [ctx.tensor([n, -n]), ctx.tape(), ctx.tape()];
        for (const tape of [outer, inner]) for (const source of [x, captured, weight]) tape.watch(source);
        const first = outer.record(() => inner.gradient([inner.record(() => f(x))], [x, captured, weight]));
        return [first, outer.gradient([first[0]!], [x, captured, weight]), f(x)];
      });
    }));

  test.each([sgd, adam])('an optimizer follows its learning rate from step to step (%#)', (optimize) =>
    expectSameProgram(home, (ctx, trace) => {
      using weight = ctx.variable(ctx.tensor([[1], [-2]]));
      using optimizer = optimize([weight]);
      const step = trace((x: Tensor) => optimizer.minimize(() => ops.sum(ops.square(ops.matMul(x, weight)))));
      const losses = [0.125, 0, 0.5].map((rate, i) => {
        optimizer.learningRate = rate;
        return step(ctx.tensor([[i, 1]]));
      });
      return [losses, weight.read()];
    }),
  );
});

test('a variable is read once and written once, however often it is used', async () => {
  const ctx = await open();
  const counter = ctx.variable(ctx.tensor(0));
  const f = ctx.fn(() => [1, 2, 3].forEach((n) => counter.assignAdd(n)));
  expect(opsOf(f.graph())).toEqual(['ReadVariableOp', 'AddV2+AddV2+AddV2', 'AssignVariableOp']);
  expect(await counter.read().array()).toBe(0);
  f();
  f();
  expect(await counter.read().array()).toBe(12);
});

test('a trace that makes a variable serves one call', async () => {
  const ctx = await open();
  const f = ctx.fn((x: Tensor) => ctx.variable(x, { device: 'CPU:1' }));
  const [a, b] = [f(ctx.tensor(1)), f(ctx.tensor(2))];
  await expectTensor(a.read(), 'CPU:1', 1);
  await expectTensor(b.read(), 'CPU:1', 2);
  expect(f.traces).toBe(2);
});

test('a variable made while only asking for the graph has its value after the first call', async () => {
  const ctx = await open();
  let total: Variable | undefined;
  const f = ctx.fn((x: Tensor) => (total ??= ctx.variable(ctx.tensor(10))).assignAdd(x));
  f.graph(ctx.tensor(1));
  f(ctx.tensor(1));
  f(ctx.tensor(2));
  expect(await total!.read().array()).toBe(13);
});

test('a parallel variable may have parts of different lengths', async () => {
  const ctx = await open();
  const mesh = await ctx.register(parallelDevice({ components: ['CPU:1', 'CPU:2'] }));
  knowGroups(ctx, mesh);
  const v = ctx.variable(mesh.shard(ctx.tensor([1, 2, 3])));
  const f = ctx.fn((x: Tensor) => (v.assignAdd(mesh.shard(x)), mesh.gather(v)));
  expect(await f(ctx.tensor([1, 1, 1])).array()).toEqual([2, 3, 4]);
  expect(await f(ctx.tensor([1, 2, 3])).array()).toEqual([3, 5, 7]);
  v.assign(mesh.pack([[1], [2, 3]]));
  expectThrow(() => f(ctx.tensor([1, 1, 1])), 'FAILED_PRECONDITION', 'when the function was traced');
});

test('a part of a parallel variable may take its own values in another shape', async () => {
  const ctx = await open();
  const mesh = await ctx.register(parallelDevice({ components: ['CPU:1', 'CPU:2'] }));
  const v = ctx.variable(mesh.pack([[[1, 2]], [[3], [4]]]));
  ctx.fn(() => v.assign(mesh.pack(mesh.unpack(v).map((part) => ops.reshape(part, part.shape.toReversed())))))();
  expect(await Promise.all(mesh.unpack(v).map((part) => part.array()))).toEqual([[[1], [2]], [[3, 4]]]);
});

test('custom gradients and stopGradient hold inside and around', async () => {
  const ctx = await open();
  const straightThrough = customGradient((x: Tensor) => ({ value: ops.round(x), gradient: ([dy]) => [dy] }));
  const f = (x: Tensor) => ops.mul(straightThrough(x), ops.stopGradient(x));
  const x = ctx.tensor([1.25, 2.75]);
  await expectAsEager(ctx, grad(f), [x]);
  expect(await grad(ctx.fn(f))(x).array()).toEqual([1.25, 2.75]);
});

describe('a tape around a call agrees with plain ops', () => {
  type Case = (ctx: Context, trace: <F extends (...args: any[]) => unknown>(f: F) => F) => unknown;
  const gradientsOf = (ctx: Context, sources: Tensor[], f: () => Tensor) => {
    const tape = ctx.tape();
    for (const source of sources) tape.watch(source);
    return tape.gradient([tape.record(f)], sources);
  };

  test.each<[string, Case]>([
    [
      'when a tensor is both an argument and captured, and a result comes twice',
      (ctx, trace) => {
        const x = ctx.tensor([2, 3]);
        const f = trace((a: Tensor, b: Tensor) => Array<Tensor>(2).fill(ops.mul(ops.mul(a, b), x)));
        return [1, 2].map(() => gradientsOf(ctx, [x], () => ops.addN(f(x, x))));
      },
    ],
    [
      'when all that is watched is captured, or a view of it',
      (ctx, trace) => {
        const x = ctx.tensor([2, 3]);
        const f = trace(() => [x, ops.square(ops.reshape(x, [2, 1])), ops.neg(x.to('CPU:2'))]);
        return [1, 2].map(() => gradientsOf(ctx, [x], () => f().reduce((a, b) => ops.add(a, b))));
      },
    ],
    [
      'when the variable is made inside, and disposed before the gradient',
      (ctx, trace) => {
        let weight: Variable | undefined;
        const [x, tape] = [ctx.tensor(3), ctx.tape({ persistent: true })];
        const f = trace((x: Tensor) => ops.mul(ops.square((weight ??= ctx.variable(ctx.tensor(2)))), x));
        tape.watch(x);
        const y = tape.record(() => f(f(x)));
        const first = tape.gradient([y], [x, weight!]);
        weight!.dispose();
        const second = tape.gradient([y], [x]);
        tape.dispose();
        return [first, second];
      },
    ],
  ])('%s', (_, program) => expectSameProgram('a CPU device', program));
});
test('a variable made with a known value survives a trace that throws', async () => {
  const ctx = await open();
  let total: Variable | undefined;
  const f = ctx.fn((x: Tensor) => (total ??= ctx.variable(ctx.tensor([10, 20]))).assignAdd(x));
  expectThrow(() => f(ctx.tensor([1, 2, 3])), 'INVALID_ARGUMENT');
  f(ctx.tensor([1, 2]));
  expect(await total!.read().array()).toEqual([11, 22]);
});
