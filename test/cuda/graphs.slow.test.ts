// Traced functions on a CUDA device: compiled together, and replayed as CUDA graphs.
import fc from 'fast-check';
import type { Tensor } from 'tensoryard';
import * as ops from 'tensoryard/ops';
import { describe, expect, test } from 'vitest';
import { programs, randomIntegers, run, toleranceFor } from '../graph/random-programs.js';
import { mismatch } from '../oracle/recorded.js';
import { expectReject, seededRandom } from '../support/core.js';
import { runs } from '../support/soak.js';
import { figuresOf, growthOf, sharedGpu } from './devices.js';
import { HAS_CUDA, ON_CARD, testWithNvrtc } from './support.js';

/** Enough for a capture and some replays. */
const CALLS = 5;

describe.runIf(HAS_CUDA)('random traced programs', () => {
  const fixture = sharedGpu();

  test.each([
    { name: 'tiny tensors', size: { min: 1, max: 9 }, count: ON_CARD ? 40 : 8 },
    {
      name: 'tensors of many blocks',
      size: ON_CARD ? { min: 130, max: 500 } : { min: 30, max: 60 },
      count: ON_CARD ? 10 : 2,
    },
  ])("give the CPU's results on $name", { timeout: 600_000 }, ({ size, count }) => {
    const { ctx, gpu } = fixture;
    const { totalReplays } = figuresOf(ctx, gpu);
    const property = fc.property(programs(size), (program) => {
      const wanted = run(ctx, ['CPU:0'], program, false, undefined, CALLS);
      const got = ctx.device(gpu, () => run(ctx, [gpu.name], program, true, undefined, CALLS));
      expect(got.flatMap((each, i) => mismatch(each, wanted[i], toleranceFor(program)) ?? [])).toEqual([]);
      expect(ctx.memory().tensors).toBe(0);
    });
    fc.assert(property, { ...runs(count), endOnFailure: true });
    expect(figuresOf(ctx, gpu).totalReplays).toBeGreaterThan(totalReplays);
  });
});

describe.runIf(HAS_CUDA)('a replayed graph', () => {
  const fixture = sharedGpu({}, { fallback: false });
  const random = seededRandom(1);
  const matrix = (side = 20) => randomIntegers(fixture.ctx, [side, side], 'float32', random);
  const there = (x: Tensor) => x.to(fixture.gpu);
  const arrays = (tensors: Tensor[]) => Promise.all(tensors.map((x) => x.array()));
  const growth = (work: () => unknown) => growthOf(fixture.ctx, fixture.gpu, work);

  /** Three branches that meet. All its values are whole numbers. */
  function branches(x: Tensor, w: Tensor): Tensor[] {
    const image = (y: Tensor, shape: number[]) => ops.reshape(y, shape);
    const left = ops.relu(ops.matMul(ops.matMul(x, w), w));
    const middle = ops.reverse(ops.transpose(ops.sub(x, w)), [0]);
    const filter = image(ops.slice(w, [0, 0], [2, 2]), [2, 2, 1, 1]);
    const right = image(ops.conv2d(image(x, [1, ...x.shape, 1]), filter, { padding: 'SAME' }), [...x.shape]);
    return [ops.add(ops.matMul(middle, right), left), ops.sum(middle, 0)];
  }

  test('is right for new inputs, and leaves earlier results alone', async () => {
    const figures = await growth(async () => {
      using traced = fixture.ctx.fn(branches);
      const [w, xs] = [matrix(), Array.from({ length: 12 }, () => matrix())];
      const weights = there(w);
      const results = xs.map(there).flatMap((x) => traced(x, weights));
      expect(await arrays(results)).toEqual(await arrays(xs.flatMap((x) => branches(x, w))));
    });
    expect(figures).toMatchObject({ totalCompilations: 1, totalCaptures: 1, totalReplays: 10 });
  });

  test('is right when an input that had stayed in place moves, or has new values in the same place', async () => {
    const figures = await growth(async () => {
      using traced = fixture.ctx.fn(branches);
      const x = matrix();
      const given = there(x);
      const check = async (w: Tensor, weights: Tensor) =>
        expect(await arrays(traced(given, weights))).toEqual(await arrays(branches(x, w)));
      const w = matrix();
      const weights = there(w);
      for (let i = 0; i < 4; i++) await check(w, weights);
      weights.dispose();
      for (let i = 0; i < 4; i++) {
        const other = matrix();
        const moved = there(other);
        await check(other, moved);
        if (i === 0) moved.dispose();
      }
      await check(x, given);
    });
    expect(figures.totalReplays).toBeGreaterThan(4);
  });

  test('can be fed its own results, and update a variable', async () => {
    const { ctx, gpu } = fixture;
    const [start, w] = [matrix(), matrix()];
    const iterate = (device: string) =>
      ctx.device(device, () => {
        using total = ctx.variable(ops.zeros(ctx, [20]));
        using step = ctx.fn((x: Tensor) => {
          const [next, sums] = branches(x, w.to(device));
          total.assignAdd(sums);
          return ops.sub(ops.mod(next, 7), 3);
        });
        return [Array.from({ length: 10 }).reduce((x: Tensor) => step(x), start.to(device)), total.read()];
      });
    const figures = await growth(async () =>
      expect(await arrays(iterate(gpu.name))).toEqual(await arrays(iterate('CPU:0'))),
    );
    expect(figures.totalReplays).toBeGreaterThan(5);
  });

  test('is right among other graphs that need more memory, and after the caches are cleared', async () => {
    const figures = await growth(async () => {
      using traced = fixture.ctx.fn(branches);
      for (const [i, side] of [8, 8, 8, 8, 40, 8, 40, 40, 40, 8, 40, 8, 40, 8].entries()) {
        if (i === 11) await fixture.ctx.clearCaches();
        const [x, w] = [matrix(side), matrix(side)];
        expect(await arrays(traced(there(x), there(w)))).toEqual(await arrays(branches(x, w)));
      }
    });
    expect(figures.totalReplays).toBeGreaterThan(4);
  });

  test('leaves alone the tensors that have taken the memory in which it used to work', async () => {
    await fixture.ctx.clearCaches();
    await fixture.ctx.tidy(async () => {
      using traced = fixture.ctx.fn(branches);
      const [small, large] = [there(matrix(4)), there(matrix(200))];
      for (let call = 0; call < CALLS; call++) fixture.ctx.tidy(() => void traced(small, small));
      traced(large, large);
      const lengths = Array.from({ length: 200 }, (_, i) => Math.floor(2 ** (8 + i / 20)));
      const bystanders = lengths.map((length) => there(fixture.ctx.tensor(new Uint8Array(length).fill(7))));
      expect((await growth(() => traced(small, small))).totalReplays).toBe(1);
      expect(bystanders.findIndex((x) => (x.dataSync() as Uint8Array).some((value) => value !== 7))).toBe(-1);
    });
  });

  test('takes more inputs and gives more outputs than one launch copies', async () => {
    const rotate = (xs: Tensor[]) => xs.map((x) => ops.reverse(x, [0]));
    const figures = await growth(async () => {
      using traced = fixture.ctx.fn(rotate);
      for (let call = 0; call < CALLS; call++) {
        const xs = Array.from({ length: 200 }, (_, i) => fixture.ctx.tensor([call, i, -i]));
        expect(await arrays(traced(xs.map(there)))).toEqual(await arrays(rotate(xs)));
      }
    });
    expect(figures.totalReplays).toBeGreaterThan(0);
  });

  test('fails for the one call with a bad index, and for what follows from it', async () => {
    const figures = await growth(async () => {
      using pick = fixture.ctx.fn((x: Tensor, index: Tensor) => ops.gather(branches(x, x)[1], index));
      const x = matrix();
      const [given, sums] = [there(x), (await branches(x, x)[1].array()) as number[]];
      const picks = Array.from({ length: 20 }, (_, i) =>
        pick(given, there(fixture.ctx.tensor(i === 9 ? 20 : i, { dtype: 'int32' }))),
      );
      const follower = pick(given, ops.cast(picks[9], 'int32'));
      const error = await expectReject(picks[9].data(), 'INVALID_ARGUMENT', '20 is not in [0, 20)');
      expect(error.op).toBe('GatherV2');
      await expect(follower.data()).rejects.toBe(error);
      expect(await arrays(picks.toSpliced(9, 1))).toEqual(sums.toSpliced(9, 1));
      await fixture.ctx.sync();
    });
    expect(figures.totalReplays).toBeGreaterThan(15);
  });
});

testWithNvrtc();
