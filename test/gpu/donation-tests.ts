// A GPU writes over donated inputs, and over nothing else.
import { adam, type Context, type Tensor } from 'tensoryard';
import * as ops from 'tensoryard/ops';
import { sizeOf, type DType } from 'tensoryard/sdk';
import { expect, test } from 'vitest';
import { expectReject } from '../support/core.js';

interface GpuFixture {
  ctx: Context;
  gpu: { name: string };
}

/** The device must have this `memoryLimit`. */
export const DONATION_LIMIT = 1 << 20;
/** So many bytes fit in it twice, but not three times. */
const LARGE = 400 << 10;

export function testDonation(fixture: GpuFixture): void {
  const onGpu = <T>(body: (ctx: Context) => Promise<T>) =>
    fixture.ctx.tidy(() => fixture.ctx.device(fixture.gpu, () => body(fixture.ctx)));
  const int32 = (values: number[]) => fixture.ctx.tensor(values, { dtype: 'int32' });
  const waves = (shape: number[], dtype: DType = 'float32') =>
    fixture.ctx.tensor(
      Array.from({ length: sizeOf(shape) }, (_, i) => Math.sin(i * i)),
      { shape, dtype },
    );
  const distinct = async (x: Tensor) => [...new Set((await x.data()) as Float32Array)];
  function variableOf(make: () => Tensor) {
    using initial = make();
    return fixture.ctx.variable(initial);
  }

  test.each([
    ['float32', LARGE / 4],
    ['bfloat16', LARGE / 2],
    ['float16', LARGE / 2 - 1],
  ] as const)('a variable of %s is updated where a copy of it would not fit, eagerly and traced', (dtype, length) =>
    onGpu(async (ctx) => {
      using total = variableOf(() => ops.ones(ctx, [length], dtype));
      using step = ctx.fn((by: Tensor) => void total.assign(ops.add(ops.mul(total, 2), by)), { donate: true });
      const ones = ops.ones(ctx, [length], dtype);
      total.assignAdd(ones);
      for (let i = 0; i < 3; i++) step(ones);
      total.assignSub(ones);
      expect(await distinct(total.read())).toEqual([22]);
    }),
  );

  test('a cache that fits only once takes a row for each token', () =>
    onGpu(async (ctx) => {
      const [rows, columns] = [150, 1024];
      using append = ctx.fn(
        (cache: Tensor, row: Tensor, at: Tensor) => {
          // The old cache is read before it is written over, and the new one afterwards.
          const before = ops.sum(cache);
          const next = ops.dynamicUpdateSlice(cache, row, at);
          return [next, ops.sub(ops.sum(next), before)];
        },
        { donate: [0] },
      );
      let cache = ops.zeros(ctx, [rows, columns]);
      const gains: Tensor[] = [];
      for (let token = 0; token < 8; token++)
        [cache, gains[token]] = append(cache, ops.fill(ctx, [1, columns], token + 1), int32([token, 0]));
      expect(await ops.stack(gains).array()).toEqual(gains.map((_, token) => (token + 1) * columns));
      expect(await ops.min(cache, 1).array()).toEqual(
        Array.from({ length: rows }, (_, row) => (row < 8 ? row + 1 : 0)),
      );
    }));

  test('a snapshot keeps its values', () =>
    onGpu(async (ctx) => {
      using total = variableOf(() => ops.zeros(ctx, [70]));
      const ones = ops.ones(ctx, [70]);
      using step = ctx.fn(() => void total.assignAdd(ones), { donate: true });
      const snapshots = Array.from({ length: 12 }, (_, i) => {
        if (i % 2) step();
        else total.assignAdd(ones);
        return i % 3 ? [] : total.read();
      });
      expect(await Promise.all([...snapshots.flat(), total.read()].map(distinct))).toEqual([[1], [4], [7], [10], [12]]);
    }));

  test.each<[string, (x: Tensor, y: Tensor) => Tensor[]]>([
    ['two results that each read both inputs', (x, y) => [ops.add(x, y), ops.sub(x, y)]],
    ['a later reader of the old value', (x, y) => [ops.add(x, 1), ops.matMul(x, y)]],
    ['a reader of the old value in another order', (x, y) => [ops.add(x, ops.transpose(x)), ops.mul(y, y)]],
    ['an input that is a result too', (x, y) => [ops.neg(x), x, ops.add(y, ops.sum(y, 1, { keepDims: true }))]],
    [
      'a chain of updates',
      (x, y) => {
        const corner = ops.slice(y, [0, 0], [3, 5]);
        const once = ops.dynamicUpdateSlice(ops.neg(x), corner, int32([1, 2]));
        return [ops.abs(ops.dynamicUpdateSlice(once, corner, int32([9, 7]))), ops.transpose(once)];
      },
    ],
  ])('gives the same results with %s', (_, f) =>
    onGpu(async (ctx) => {
      using plain = ctx.fn(f);
      using donating = ctx.fn(f, { donate: [0, 1] });
      const make = (): [Tensor, Tensor] => [waves([12, 12]), ops.add(waves([12, 12]), 1)];
      const arrays = (results: Tensor[]) => Promise.all(results.map((x) => x.array()));
      const wanted = await arrays(plain(...make()));
      for (let call = 0; call < 4; call++) expect(await arrays(donating(...make()))).toEqual(wanted);
      // Two handles to one buffer.
      const [x] = make();
      const twice = await arrays(plain(x, x));
      expect(await arrays(donating(x, ops.reshape(x, x.shape)))).toEqual(twice);
    }),
  );

  test('training gives the same bits as without donation', () =>
    onGpu(async (ctx) => {
      const [plain, donating] = [false, true].map((donate) => {
        const weights = [0, 1].map(() => variableOf(() => waves([16, 16])));
        const [x, optimizer] = [waves([8, 16]), adam(weights)];
        const loss = () => ops.mean(ops.square(weights.reduce<Tensor>((y, w) => ops.tanh(ops.matMul(y, w)), x)));
        using step = ctx.fn(() => optimizer.minimize(loss), { donate });
        return [...Array.from({ length: 8 }, () => step()), ...weights.map((w) => w.read())].map((y) => y.array());
      });
      expect(await Promise.all(donating)).toEqual(await Promise.all(plain));
    }));

  test('a late failure poisons what was written in place, and what follows from it', () =>
    onGpu(async (ctx) => {
      const table = ctx.tensor([1, 2]);
      using step = ctx.fn((x: Tensor, index: Tensor) => ops.add(x, ops.gather(table, index)), { donate: [0] });
      const good = step(ops.zeros(ctx, [70]), int32([1]));
      expect(await distinct(good)).toEqual([2]);
      const follower = step(step(good, int32([2])), int32([0]));
      await expectReject(follower.data(), 'INVALID_ARGUMENT', '2 is not in [0, 2)');
      await ctx.sync();
    }));
}
