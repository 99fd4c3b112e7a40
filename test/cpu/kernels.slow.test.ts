// The CPU device's fast kernels against the reference kernels, on large calls.
import { describe, expect, test } from 'vitest';
import { LARGE_CALLS } from './kernels/calls.js';
import { ints, scalar, streamFrom, tensorOf } from './kernels/draw.js';
import { referenceOf, runOn } from './kernels/reference.js';
import { threaded, check, testRandomCalls } from './compare.js';

describe('large random calls', () =>
  testRandomCalls([...LARGE_CALLS, 'DynamicSlice', 'DynamicUpdateSlice', 'StatelessRandomSlice'], {
    large: true,
    numRuns: 2,
  }));

function noise(...shape: number[]) {
  const next = streamFrom(shape.length + shape[0]);
  return tensorOf('float32', shape, () => (next() - 0.5) / 2);
}

describe('calls that pass a block in every direction', () => {
  const flips = [false, true].flatMap((a) => [false, true].map((b) => ({ transpose_a: a, transpose_b: b })));
  test.each(flips)('MatMul with %o', async (attrs) => {
    for (const [rows, depth, columns] of [
      [70, 259, 263],
      [7, 3100, 13],
      [1, 2100, 131],
      [131, 2100, 1],
    ]) {
      const a = attrs.transpose_a ? noise(depth, rows) : noise(rows, depth);
      const b = attrs.transpose_b ? noise(columns, depth) : noise(depth, columns);
      await check({ name: 'MatMul', inputs: [a, b], attrs });
    }
  });

  test.each(flips)('batches of small matrices with %o', async ({ transpose_a: adj_x, transpose_b: adj_y }) => {
    for (const [aBatch, bBatch, rows, depth, columns] of [
      [20_001, 20_001, 4, 4, 4],
      [17, 17, 8, 7, 5],
      [1, 33, 3, 5, 7],
      [19, 1, 2, 1, 3],
      [16, 16, 1, 8, 1],
    ]) {
      const a = adj_x ? noise(aBatch, depth, rows) : noise(aBatch, rows, depth);
      const b = adj_y ? noise(bBatch, columns, depth) : noise(bBatch, depth, columns);
      await check({ name: 'BatchMatMulV2', inputs: [a, b], attrs: { adj_x, adj_y } });
    }
  });

  test.each([
    { image: [1, 5, 6, 31], filters: 261 },
    { image: [3, 27, 29, 30], filters: 5 },
  ])('convolutions of $image with $filters filters', async ({ image, filters }) => {
    const filter = [3, 3, image[3], filters];
    const [x, w, dy] = [image, filter, image.with(3, filters)].map((shape) => noise(...shape));
    const attrs = { strides: [1, 1, 1, 1], padding: 'SAME' };
    await check({ name: 'Conv2D', inputs: [x, w], attrs });
    await check({ name: 'Conv2DBackpropInput', inputs: [ints(image), w, dy], attrs });
    await check({ name: 'Conv2DBackpropFilter', inputs: [x, ints(filter), dy], attrs });
  });
});

describe('long sums keep their accuracy', () => {
  test.each([{ shape: [5_000_000] }, { shape: [1_500_000, 3] }])('Sum down $shape', ({ shape }) =>
    check({ name: 'Sum', inputs: [tensorOf('float32', shape, () => 0.1), scalar(0)] }),
  );

  test('Softmax of one large logit and a long tail', () =>
    check({ name: 'Softmax', inputs: [tensorOf('float32', [200_000], (i) => (i === 0 ? 17 : 0))] }));
});

describe('a bad index is refused as the reference kernel refuses it', () => {
  const cases = [
    ...[5, -1].map((bad) => ({ dtype: 'int32' as const, bad })),
    ...[5, -1, 2 ** 32, -(2 ** 32)].map((bad) => ({ dtype: 'int64' as const, bad })),
  ];
  test.each(cases)('$dtype $bad', async ({ dtype, bad }) => {
    const rows = 100_000;
    const [x, indices] = [noise(rows, 5), tensorOf(dtype, [rows], (i) => (i % 30_000 === 29_999 ? bad : i % 5))];
    const segmentSum = { name: 'UnsortedSegmentSum', inputs: [x, indices, scalar(5)] };
    const refused = [
      { name: 'GatherV2', inputs: [noise(5, 8), indices, scalar(0)] },
      { name: 'SparseSoftmaxCrossEntropyWithLogits', inputs: [x, indices] },
      ...(bad > 0 ? [segmentSum] : []),
    ];
    for (const call of refused) {
      const { code, message } = await (async () => referenceOf(call))().catch((error) => error);
      expect(code).toBe('INVALID_ARGUMENT');
      await expect(runOn(threaded, call)).rejects.toMatchObject({ code, message: expect.stringContaining(message) });
    }
  });

  test('but a negative segment id only drops its slice, however wide it is', () => {
    const ids = tensorOf('int64', [4], (i) => [1, -(2 ** 32), -1, 1 - 2 ** 32][i]);
    return check({ name: 'UnsortedSegmentSum', inputs: [noise(4, 5), ids, scalar(2)] });
  });
});
