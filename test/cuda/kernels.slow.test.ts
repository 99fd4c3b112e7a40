// The CUDA kernels, cuBLAS and cuDNN against the records' reference kernels.
import type { HostTensor } from 'tensoryard';
import { describe, expect, test } from 'vitest';
import { CALLS, LARGE_CALLS } from '../cpu/kernels/calls.js';
import { scalar, streamFrom, tensorOf } from '../cpu/kernels/draw.js';
import { runOn } from '../cpu/kernels/reference.js';
import { check, testRandomCalls, testTiles, testValues } from '../gpu/kernel-tests.js';
import { testNarrowTypes } from '../gpu/narrow-tests.js';
import { SOAK } from '../support/soak.js';
import { sharedGpu } from './devices.js';
import { HAS_CUDA, ON_CARD, testWithNvrtc } from './support.js';

const LIBRARY_CALLS = ['MatMul', 'BatchMatMulV2', 'Conv2D', 'Conv2DBackpropInput', 'Conv2DBackpropFilter'];

describe.runIf(HAS_CUDA)('CUDA kernels', () => {
  const fixture = sharedGpu({}, { fallback: false });
  describe('on small random calls', () =>
    ON_CARD
      ? testRandomCalls(fixture, Object.keys(CALLS), false, 3 * SOAK)
      : testRandomCalls(fixture, LARGE_CALLS, false, SOAK));
  describe('on many small calls that libraries take', () => testRandomCalls(fixture, LIBRARY_CALLS, false, 12 * SOAK));
  testValues(fixture);
  testTiles(fixture);

  describe('sums of many segments', () => {
    const sumOf = (data: HostTensor, count: number, idOf: (row: number) => number) => ({
      name: 'UnsortedSegmentSum',
      inputs: [data, tensorOf('int32', [data.shape[0]], idOf), scalar(count)],
    });

    test.each(['float64', 'int64', 'uint8'] as const)(
      'of %s read each row a few times, and not once for each segment',
      (dtype) => {
        const next = streamFrom(3);
        // The int64 sums carry between their halves, and wrap.
        const valueOf = { float64: next, int64: () => Math.round((next() - 0.5) * 2 ** 63), uint8: () => 256 * next() };
        const data = tensorOf(dtype, [100_000, 2], valueOf[dtype]);
        return check(
          fixture,
          sumOf(data, 20_000, (row) => ((row * 7) % 20_001) - 1),
        );
      },
    );

    test('of float64 take every pair of special values', () => {
      const special = [0, -0, 1, -2.5, 1 / 3, 5e-324, -3e-310, 1e-200, 1.7e308, -1.7e308, Infinity, -Infinity, NaN];
      const pairs = special.flatMap((x) => special.flatMap((y) => [x, y]));
      const data = tensorOf('float64', [pairs.length], (i) => pairs[i]);
      return check(fixture, { ...sumOf(data, pairs.length / 2, (row) => row >> 1), exact: true });
    });

    test('of float64 keep what is left when large terms cancel, in any order of the rows', async () => {
      const terms = [2 ** 30, 1 / 3, -(2 ** 30)];
      const data = tensorOf('float64', [120], (row) => terms[(row + Math.floor(row / 3)) % 3]);
      const call = sumOf(data, 40, (row) => Math.floor(row / 3));
      const [sums] = await fixture.ctx.device(fixture.gpu, () => runOn(fixture.ctx, call));
      expect([...sums.data]).toEqual(Array(40).fill(1 / 3));
    });
  });
  describe('on narrow dtypes', () => testNarrowTypes(fixture, { has64Bits: true }));
});

testWithNvrtc();
