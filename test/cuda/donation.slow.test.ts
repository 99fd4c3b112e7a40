// Updates in place on a CUDA device: in replayed graphs, and beside copies to other devices.
import type { Tensor } from 'tensoryard';
import * as ops from 'tensoryard/ops';
import { describe, expect, test } from 'vitest';
import { DONATION_LIMIT, testDonation } from '../gpu/donation-tests.js';
import { open } from '../support/core.js';
import { addGpus, growthOf, SECOND_CARD, sharedGpu } from './devices.js';
import { HAS_CUDA, testWithNvrtc } from './support.js';

describe.runIf(HAS_CUDA)('donation', () => {
  const fixture = sharedGpu({ memoryLimit: DONATION_LIMIT }, { fallback: false });
  testDonation(fixture);

  // A replay that copied the cache would not fit.
  test('a replayed graph updates a cache where it is, and a new cache too', () =>
    fixture.ctx.device(fixture.gpu, async () => {
      const { ctx, gpu } = fixture;
      using grow = ctx.fn(
        (cache: Tensor, at: Tensor) => {
          const last = ops.reverse(ops.dynamicSlice(cache, ops.sub(at, 1), [1, 1024]), [1]);
          return ops.dynamicUpdateSlice(cache, ops.add(last, 1), at);
        },
        { donate: [0] },
      );
      for (const round of [0, 1]) {
        const figures = await growthOf(ctx, gpu, async () => {
          // It takes the first cache's place, so the second must lie elsewhere.
          if (round === 1) await ctx.clearCaches().then(() => ctx.device(gpu, () => ops.zeros(ctx, [20, 1024])));
          let cache = ctx.device(gpu, () => ops.zeros(ctx, [150, 1024]));
          for (let row = 1; row < 10; row++) cache = grow(cache, ctx.tensor([row, 0], { dtype: 'int32', device: gpu }));
          expect(((await ops.min(cache, 1).array()) as number[]).slice(0, 11)).toEqual([
            0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 0,
          ]);
        });
        expect(figures.totalReplays).toBeGreaterThan(5);
      }
    }));

  test('a copy to another device gets the values from before an update', async () => {
    const ctx = await open({ blas: false });
    const [first, second] = await addGpus(ctx, [0, SECOND_CARD]);
    const total = ctx.tidy(() => ctx.variable(ctx.tensor(new Float32Array(5000), { device: first })));
    const ones = ctx.device(first, () => ops.ones(ctx, [5000]));
    const copies = Array.from({ length: 30 }, () => {
      const copy = ctx.tidy(() => total.read().to(second));
      total.assignAdd(ones);
      return copy;
    });
    const values = await Promise.all(copies.map(async (copy) => [...new Set((await copy.data()) as Float32Array)]));
    expect(values).toEqual(copies.map((_, i) => [i]));
  });
});

testWithNvrtc();
