// Collectives that are large enough for a CPU device's threads to share.
import { NUMBER_TYPES } from 'tensoryard';
import * as ops from 'tensoryard/ops';
import { expect, test } from 'vitest';
import { expectFailure, openMesh, partsOf, randomTensor } from './support.js';
import { REDUCE, REDUCTIONS, wholeTensor } from './reductions.js';

test('large sums have the same bits on every component, run after run', async () => {
  const { ctx, mesh } = await openMesh(3);
  const rows = randomTensor(ctx, [3, 300_001], 1, 'float32');
  const [a, b, c] = ops.unstack(rows).map((row) => row.dataSync() as Float32Array);
  const expected = Buffer.from(a.map((value, i) => Math.fround(value + b[i]) + c[i]).buffer);
  const x = mesh.shard(rows);
  for (let run = 0; run < 5; run++) {
    for (const part of mesh.unpack(mesh.allReduce(x))) {
      expect(expected.equals(Buffer.from(((await part.data()) as Float32Array).buffer))).toBe(true);
    }
  }
});

test.each(REDUCTIONS)(
  'a large %s, which the CPU threads share, agrees with its op at the extremes too',
  async (reduction) => {
    const { ctx, mesh } = await openMesh(3);
    const EXTREMES = { float32: NaN, float64: -Infinity, int32: 2 ** 31 - 1, int64: 2n ** 60n + 1n, uint8: 255 } as any;
    for (const dtype of NUMBER_TYPES) {
      const extremes = ops.fill(ctx, [3, 2], EXTREMES[dtype], dtype);
      const whole = ops.concat([ops.tile(wholeTensor(ctx, [3, 101], dtype), [1, 700]), extremes], 1);
      const expected = await REDUCE[reduction](whole, 0).data();
      for (const part of mesh.unpack(mesh.allReduce(mesh.shard(whole), reduction))) {
        const actual = await part.data();
        expect(
          expected.findIndex((value: unknown, i: number) => !Object.is(value, actual[i])),
          dtype,
        ).toBe(-1);
      }
    }
  },
);

test("a failure on a CPU's threads reaches its peers in a large all-reduce, and the next one works", async () => {
  const { ctx, mesh } = await openMesh(3);
  const indices = (last: number) => Int32Array.from({ length: 500_000 }, (_, i) => (i === 499_999 ? last : 0));
  const totalWith = (last: number) =>
    mesh.allReduce(ops.gather(mesh.replicate([2]), mesh.pack([0, last, 0].map(indices))));
  for (const part of mesh.unpack(totalWith(9)))
    await expectFailure(() => part.data(), 'INVALID_ARGUMENT', /GatherV2.*CPU:1/);
  await expectFailure(() => (totalWith(9), ctx.sync()), 'INVALID_ARGUMENT', /GatherV2.*CPU:1/);
  const total = totalWith(0);
  expect([await partsOf(mesh, ops.min(total)), await partsOf(mesh, ops.max(total))]).toEqual([
    [6, 6, 6],
    [6, 6, 6],
  ]);
  await ctx.sync();
});
