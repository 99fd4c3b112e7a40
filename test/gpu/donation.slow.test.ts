// Updates in place on a WebGPU device.
import type { Tensor } from 'tensoryard';
import * as ops from 'tensoryard/ops';
import { describe, expect, test } from 'vitest';
import { HAS_GPU } from '../support/gpu.js';
import { DONATION_LIMIT, testDonation } from './donation-tests.js';
import { sharedGpu } from './support.js';

describe.skipIf(!HAS_GPU).each(['register', 'workgroup'] as const)('donation with %s tiles', (tiling) => {
  const fixture = sharedGpu({ tiling, memoryLimit: DONATION_LIMIT }, { fallback: false });
  testDonation(fixture);

  test('a block is written by one dispatch, with a bind group that is kept', () =>
    fixture.ctx.tidy(async () => {
      const { ctx, gpu, figures } = fixture;
      const [row, at] = [ctx.tensor([[1, 2]], { device: gpu }), ctx.tensor([3, 0], { dtype: 'int32', device: gpu })];
      using update = ctx.fn((cache: Tensor) => ops.dynamicUpdateSlice(cache, row, at), { donate: [0] });
      const first = update(ctx.device(gpu, () => ops.zeros(ctx, [5, 2])));
      await first.ready();
      const before = figures();
      const last = update(update(first));
      expect(figures()).toMatchObject({
        totalDispatches: before.totalDispatches + 2,
        totalBindGroups: before.totalBindGroups,
        totalBuffers: before.totalBuffers,
      });
      expect([...last.dataSync()]).toEqual([0, 0, 0, 0, 0, 0, 1, 2, 0, 0]);
    }));
});
