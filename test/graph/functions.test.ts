// Signatures, arguments and results, captured tensors, nesting, and the mistakes that tracing invites.
import type { Tensor } from 'tensoryard';
import * as ops from 'tensoryard/ops';
import { describe, expect, test, vi } from 'vitest';
import { expectNoLeaks, expectReject, expectTensor, expectThrow, keepBusy, open, poisoned } from '../support/core.js';
import { addAcme } from '../support/core-devices.js';
import { expectAsEager, opsOf } from './support.js';

describe('signatures', () => {
  test('new values reuse the graph; a new shape, dtype, device or scope does not', async () => {
    const ctx = await open();
    const body = vi.fn((x: Tensor) => ops.neg(x));
    const f = ctx.fn(body);
    const calls = [
      () => f(ctx.tensor([1, 2])),
      () => f(ctx.tensor([[1, 2]])),
      () => f(ctx.tensor([1, 2], { dtype: 'float64' })),
      () => f(ctx.tensor([1, 2], { device: 'CPU:1' })),
      () => ctx.device('CPU:2', () => f(ctx.tensor([1, 2], { device: 'CPU:0' }))),
    ];
    calls.forEach((call, i) => expect([call().dataSync().length, f.traces]).toEqual([2, i + 1]));
    await expectTensor(f(ctx.tensor([3, 4])), 'CPU:0', [-3, -4]);
    await expectTensor(calls[3](), 'CPU:1', [-1, -2]);
    await expectTensor(calls[4](), 'CPU:2', [-1, -2]);
    expect([f.traces, body.mock.calls.length]).toEqual([5, 5]);
  });

  test('JavaScript values are told apart by type and value, and functions and instances by identity', async () => {
    const ctx = await open({ onWarning() {} });
    const f = ctx.fn((value: unknown) => value, { maxGraphs: 64 });
    const primitives = [1, '1', 1n, 0, -0, NaN, true, 'true', null, undefined, Symbol('a'), Symbol('a')];
    const structures = [[], {}, [1], [[1]], ['a', 'b'], ['a","b'], { a: 1 }, { b: 1 }];
    const values = [...primitives, ...structures, () => 1, () => 1, new Date(0), new Date(0)];
    for (const value of [...values, ...values]) expect(f(value)).toEqual(value);
    expect(f.traces).toBe(values.length);
  });

  test('one tensor given twice is not taken for two', async () => {
    const ctx = await open();
    const [a, b] = [ctx.tensor([5, 7]), ctx.tensor([1, 2])];
    await expectAsEager(ctx, ops.sub, [a, a], [a, b], [b, b], [b, a]);
  });

  test('two views of one storage are two arguments', async () => {
    const ctx = await open();
    const [a, b] = [ctx.tensor([5, 7]), ctx.tensor([1, 2])];
    await expectAsEager(ctx, ops.sub, [a, ops.reshape(a, [2, 1])], [a, ops.reshape(b, [2, 1])]);
  });

  test('the values of small integer arguments are not fixed by the first call', async () => {
    const ctx = await open();
    const int = (values: number[]) => ctx.tensor(values, { dtype: 'int32' });
    await expectAsEager(ctx, (n: Tensor) => ops.add(ops.mul(n, 2), ops.shape(n)), [int([1, 2])], [int([8, 9])]);
  });

  test('the cache is bounded, and drops the graph used longest ago along with its constants', async () => {
    const ctx = await open();
    const f = ctx.fn((x: Tensor, n: number) => ops.add(x, [n, n]), { maxGraphs: 2 });
    const x = ctx.tensor([1, 2]);
    const tracesAfter = (n: number) => (f(x, n).dispose(), f.traces);
    expect([1, 2].map(tracesAfter)).toEqual([1, 2]);
    const { tensors } = ctx.memory();
    expect([1, 3, 1, 2, 1].map(tracesAfter)).toEqual([2, 3, 3, 4, 4]);
    expect(ctx.memory().tensors).toBe(tensors);
  });

  test('tracing on every call draws one warning', async () => {
    const onWarning = vi.fn();
    const ctx = await open({ onWarning });
    const f = ctx.fn(function scale(n: number) {
      return ops.mul(ctx.tensor(1), n);
    });
    for (let n = 0; n < 40; n++) f(n);
    expect(onWarning.mock.calls).toEqual([[expect.stringContaining('traced scale')]]);
  });

  test('after dispose, queued calls finish and the next one traces again', async () => {
    const ctx = await open();
    const f = ctx.fn((x: Tensor) => ops.mean(ops.add(x, 1)));
    await ctx.tidy(async () => {
      const x = keepBusy(ctx, 'CPU:0');
      const queued = f(x);
      f.dispose();
      expect([await queued.array(), await f(x).array(), f.traces]).toEqual([513, 513, 2]);
    });
    f[Symbol.dispose]();
    await expectNoLeaks(ctx);
  });

  test('a device that is replaced under its name gets a new graph', async () => {
    const ctx = await open();
    const f = ctx.fn((x: Tensor) => ctx.device('ACME:0', () => ops.mul(x, 3)).to('CPU:0'));
    for (let round = 0; round < 2; round++) {
      const seen = await addAcme(ctx);
      expect(await ctx.tidy(() => f(ctx.tensor([round])).array())).toEqual([3 * round]);
      await ctx.unregister('ACME:0');
      expect([seen.calls.includes('Mul'), seen.faults]).toEqual([true, []]);
    }
  });
});

describe('arguments and results', () => {
  test('may nest in arrays and objects, among other values', async () => {
    const ctx = await open();
    const f = ({ pair: [a, b], by }: { pair: Tensor[]; by: number }, label: string) => ({
      label,
      sums: [ops.add(a, b), { scaled: ops.mul(a, by) }],
      nothing: null,
    });
    const pair = [ctx.tensor([1, 2]), ctx.tensor(3)];
    await expectAsEager(ctx, f, [{ pair, by: 2 }, 'a'], [{ pair: pair.toReversed(), by: 3 }, 'b']);
  });

  test('each result is a new handle, even an argument, a captured tensor or a repeat', async () => {
    const ctx = await open();
    const [x, captured] = [ctx.tensor([1, 2]), ctx.tensor(7)];
    const f = ctx.fn((x: Tensor) => [x, captured, ...Array<Tensor>(2).fill(ops.neg(x)), ops.reshape(x, [2, 1])]);
    for (let call = 0; call < 2; call++) {
      const values: unknown[] = [];
      for (using result of f(x)) values.push(await result.array());
      expect(values).toEqual([[1, 2], 7, [-1, -2], [-1, -2], [[1], [2]]]);
    }
    for (const each of [x, captured, f]) each.dispose();
    await expectNoLeaks(ctx);
  });

  test('a result does not change when the function runs again', async () => {
    const ctx = await open();
    const f = ctx.fn((x: Tensor) => ops.cumsum(ops.neg(x)));
    const results = [1, 2, 3].map((n) => f(ctx.tensor([n, n])));
    expect(await Promise.all(results.map((result) => result.array()))).toEqual([1, 2, 3].map((n) => [-n, -2 * n]));
  });

  test('strings, int64, booleans and empty tensors pass through', async () => {
    const ctx = await open();
    const f = (x: Tensor) => [ops.concat([x, x]), ops.equal(x, x), ops.size(x)];
    const samples = [['a', 'b'], [2n ** 60n], [true, false], []].map((values): [Tensor] => [ctx.tensor(values)]);
    await expectAsEager(ctx, f, ...samples);
  });

  test('a graph keeps what it captured, and outlives the tidy that it was traced in', async () => {
    const ctx = await open();
    let captured: Tensor;
    const f = ctx.fn((x: Tensor) => ops.add(ops.mul(x, captured), ctx.tensor([10, 20])));
    ctx.tidy(() => {
      captured = ctx.tensor([2, 3], { device: 'CPU:1' });
      f(ctx.tensor(1));
    });
    expect(await ctx.tidy(() => f(ctx.tensor(2)).array())).toEqual([14, 26]);
    f.dispose();
    await expectNoLeaks(ctx);
  });

  test('an array used as an operand is read when the function is traced', async () => {
    const ctx = await open();
    const [offsets, axes] = [Float32Array.of(1, 2), Int32Array.of(0)];
    const f = ctx.fn((x: Tensor) => ops.sum(ops.add(x, offsets), axes));
    const x = ops.ones(ctx, [512, 2]);
    f.graph(x);
    offsets.fill(9);
    axes.fill(1);
    expect(await f(x).array()).toEqual([1024, 1536]);
  });

  test('shapes and arithmetic on them may decide shapes', async () => {
    const ctx = await open();
    const f = (x: Tensor) => [ops.reshape(x, ops.reverse(ops.shape(x), [0])), ops.ones(ctx, ops.mul(ops.shape(x), 2))];
    await expectAsEager(ctx, f, [ctx.tensor([[1, 2, 3]])]);
  });

  test('a random seed may be an argument', async () => {
    const ctx = await open();
    const seeds = [1, 2].map((n): [Tensor] => [ctx.tensor([n, 0], { dtype: 'int32' })]);
    await expectAsEager(ctx, (seed: Tensor) => ops.randomNormal(ctx, [5], { seed }), ...seeds);
  });
});

describe('nested functions', () => {
  test('become part of the outer graph, and still work alone', async () => {
    const ctx = await open();
    const inner = ctx.fn((x: Tensor) => ops.square(x));
    const outer = ctx.fn((x: Tensor) => ops.neg(inner(inner(x))));
    const x = ctx.tensor([2]);
    expect([await inner(x).array(), await outer(x).array(), await inner(x).array()]).toEqual([[4], [-16], [4]]);
    expect(opsOf(outer.graph(x))).toEqual(['Square+Square+Neg']);
  });

  test('may recurse, and may be made inside another over its tensors', async () => {
    const ctx = await open();
    const power = ctx.fn((x: Tensor, n: number): Tensor => (n === 1 ? x : ops.mul(x, power(x, n - 1))));
    const f = (x: Tensor) => ctx.fn((y: Tensor) => ops.add(x, y))(power(x, 4));
    expect(await ctx.fn(f)(ctx.tensor(3)).array()).toBe(84);
  });

  test('a function of another context runs for real meanwhile', async () => {
    const [ctx, other] = [await open(), await open({ cpus: 1 })];
    const double = other.fn((x: Tensor) => ops.mul(x, 2));
    const f = ctx.fn((x: Tensor) => ops.add(x, double(other.tensor(4)).dataSync()[0] as number));
    expect(await f(ctx.tensor(1)).array()).toBe(9);
  });
});

describe('mistakes', () => {
  const READS: Record<string, (x: Tensor) => unknown> = {
    'reading an argument': (x) => x.dataSync(),
    'reading a result': (x) => ops.neg(x).dataSync(),
    'reading a copy': (x) => x.to('CPU:1').dataSync(),
    'a shape from values': (x) => ops.reshape(x, ops.cast(x, 'int32')),
    'an op whose shape depends on values': (x) => ops.argWhere(x),
  };

  test.each(Object.keys(READS))('%s is refused while tracing, and nothing is left', async (name) => {
    const ctx = await open();
    ctx.tidy(() => {
      expectThrow(() => ctx.fn(READS[name])(ctx.tensor([1, 2])), 'FAILED_PRECONDITION', 'ctx.fn is tracing');
    });
    await expectNoLeaks(ctx);
  });

  test('a read that is not awaited rejects, and a captured tensor can be read', async () => {
    const ctx = await open();
    const captured = ctx.tensor(4);
    let read!: Promise<unknown>;
    const f = ctx.fn((x: Tensor) => ((read = x.array()), ops.mul(x, captured.dataSync()[0] as number)));
    const y = f(ctx.tensor(2));
    await expectReject(read, 'FAILED_PRECONDITION', 'ctx.fn is tracing');
    expect(await y.array()).toBe(8);
  });

  test('a tensor that escapes is of no use afterwards, in another trace either', async () => {
    const ctx = await open();
    let kept!: Tensor;
    let freed!: Tensor;
    const x = ctx.tensor([1]);
    ctx.fn((x: Tensor) => void ([kept, freed] = [ctx.keep(ops.neg(x)), ops.exp(x)]))(x);
    expectThrow(() => ops.neg(freed), 'FAILED_PRECONDITION', 'disposed');
    expectThrow(() => ops.neg(kept).dataSync(), 'FAILED_PRECONDITION', 'kept for later');
    expectThrow(() => ctx.fn((x: Tensor) => ops.add(x, kept))(x), 'FAILED_PRECONDITION', 'kept for later');
    expectThrow(() => ctx.fn(ops.neg)(kept).dataSync(), 'FAILED_PRECONDITION', 'kept for later');
  });

  test('an async function is refused, with no unhandled rejection', async () => {
    const ctx = await open();
    const f = ctx.fn(async (x: Tensor) => ops.mul(x, await ops.neg(x).array()));
    ctx.tidy(() => void expectThrow(() => f(ctx.tensor(1)), 'INVALID_ARGUMENT', 'promise'));
    await expectNoLeaks(ctx);
  });

  test('what the function throws reaches the caller, changes no variable, and is not remembered', async () => {
    const ctx = await open();
    const [x, total] = [ctx.tensor([1, 2]), ctx.tidy(() => ctx.variable(ctx.tensor([0, 0])))];
    const errors = [new RangeError('not yet')];
    const f = ctx.fn((x: Tensor) => {
      total.assignAdd(ops.mul(x, [2, 3]).to('CPU:1'));
      if (errors.length > 0) throw errors.pop();
    });
    expect(() => f(x)).toThrow(RangeError);
    f(x);
    expect(await ctx.tidy(() => total.read().array())).toEqual([2, 6]);
    for (const each of [x, total, f]) each.dispose();
    await expectNoLeaks(ctx);
  });

  test('a mistake in an op throws as it does outside, and may be caught inside', async () => {
    const ctx = await open();
    const x = ctx.tensor([1, 2]);
    const bad = (x: Tensor) => ops.add(x, [1, 2, 3]);
    const { message } = expectThrow(() => bad(x), 'INVALID_ARGUMENT');
    expectThrow(() => ctx.fn(bad)(x), 'INVALID_ARGUMENT', message);
    await expectAsEager(ctx, (x: Tensor) => (expectThrow(() => bad(x), 'INVALID_ARGUMENT'), ops.neg(x)), [x]);
  });

  test('bad arguments, results and options are named', async () => {
    const [ctx, other] = [await open(), await open({ cpus: 1 })];
    const f = ctx.fn((value: unknown) => value);
    const cycle: unknown[] = [];
    cycle.push(cycle);
    const gone = ctx.tensor(1);
    gone.dispose();
    expectThrow(() => f(new Float32Array(2)), 'INVALID_ARGUMENT', 'ctx.tensor');
    expectThrow(() => f(cycle), 'INVALID_ARGUMENT', 'inside itself');
    expectThrow(() => f(gone), 'FAILED_PRECONDITION', 'disposed');
    expectThrow(() => f(other.tensor(1)), 'INVALID_ARGUMENT', 'context');
    expectThrow(() => ctx.fn(() => new Map([['a', ctx.tensor(1)]]))(), 'INVALID_ARGUMENT', 'plain objects');
    expectThrow(() => ctx.fn(() => gone)(), 'FAILED_PRECONDITION', 'disposed');
    expectThrow(() => ctx.fn(() => f.graph(1))(), 'FAILED_PRECONDITION', 'being traced');
    expectThrow(() => ctx.fn(3 as never), 'INVALID_ARGUMENT', 'function');
    expectThrow(() => ctx.fn(f, { maxGraphs: 0 }), 'INVALID_ARGUMENT', 'maxGraphs');
    await ctx.close();
    expectThrow(() => f(1), 'FAILED_PRECONDITION', 'closed');
  });
});

describe.each([2, 200_000])('failures that depend on data, with %i elements', (length) => {
  const ints = (value: number) => new Int32Array(length).fill(value);

  test('poison the results and name the op, and the next call is sound', async () => {
    const ctx = await open();
    const f = ctx.fn((x: Tensor, y: Tensor) => ops.max(ops.add(ops.floorDiv(ops.neg(x), y), 1)));
    const divide = (by: number) => ctx.tidy(() => f(ctx.tensor(ints(-6)), ctx.tensor(ints(by))).array());
    const error = await expectReject(divide(0), 'INVALID_ARGUMENT', 'FloorDiv', 'CPU:0');
    expect([error.op, error.message.includes('Call')]).toEqual(['FloorDiv', false]);
    expect([await divide(2), f.traces]).toEqual([4, 1]);
    f.dispose();
    await expectNoLeaks(ctx);
  });

  test('pass from a poisoned argument to the results and to a variable', async () => {
    const ctx = await open();
    const total = ctx.variable(ctx.tensor(ints(0)));
    const f = ctx.fn((x: Tensor) => (total.assignAdd(x), ops.neg(x)));
    await expectReject(f(poisoned(ctx, 'CPU:0', length)).data(), 'INVALID_ARGUMENT', 'FloorDiv');
    await expectReject(total.read().data(), 'INVALID_ARGUMENT', 'FloorDiv');
    total.assign(ints(1));
    f(ctx.tensor(ints(2)));
    expect(await ops.max(total).array()).toBe(3);
  });

  test('an Assert is checked on every call, and reported once each time', async () => {
    const ctx = await open();
    const f = ctx.fn((x: Tensor) => ops.assert(ops.all(ops.greater(x, 0)), ['must be positive']));
    for (let round = 0; round < 2; round++) {
      f(ctx.tensor(ints(1)));
      await ctx.sync();
      f(ctx.tensor(ints(0)));
      await expectReject(ctx.sync(), 'INVALID_ARGUMENT', 'must be positive');
    }
  });

  test('an Assert over numbers alone is checked too', async () => {
    const ctx = await open();
    const f = ctx.fn((x: Tensor) => ops.assert(ops.all(ops.greater(x, 0)), [ops.min(x)]));
    f(ctx.tensor(ints(-7)));
    const error = await expectReject(ctx.sync(), 'INVALID_ARGUMENT', '-7');
    expect(error.op).toBe('Assert');
  });

  test('a failure among constants poisons every call', async () => {
    const ctx = await open();
    const f = ctx.fn((x: Tensor) => ops.add(x, ops.floorDiv(ctx.tensor(ints(1)), 0)));
    for (let call = 0; call < 2; call++)
      await expectReject(f(ctx.tensor(ints(1))).data(), 'INVALID_ARGUMENT', 'FloorDiv');
  });

  test('so does a failure in shape arithmetic', async () => {
    const ctx = await open();
    const f = ctx.fn((x: Tensor) => ops.add(x, ops.floorDiv(ops.size(x), 0)));
    for (let call = 0; call < 2; call++)
      await expectReject(f(ctx.tensor(ints(1))).data(), 'INVALID_ARGUMENT', 'FloorDiv');
  });
});
