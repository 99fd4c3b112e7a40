// The CPU device's fast kernels against the records' reference kernels, on random calls.
import { describe, expect, test } from 'vitest';
import { CALLS, COMPOSITE_CALLS } from './kernels/calls.js';
import { tensorOf } from './kernels/draw.js';
import { referenceOf } from './kernels/reference.js';
import { check, testRandomCalls } from './compare.js';

describe('small random calls', () =>
  testRandomCalls(Object.keys({ ...CALLS, ...COMPOSITE_CALLS }), { large: false, numRuns: 40 }));

test.each(['float32', 'float64'] as const)(
  'a %s that int32 cannot hold is cast as the reference casts it',
  async (dtype) => {
    const extremes = [1e30, -1e30, 2 ** 31, 3e9, Infinity, -Infinity, NaN, 300.5, -1.5];
    const inputs = [tensorOf(dtype, [extremes.length], (i) => extremes[i])];
    const [max, min] = [2 ** 31 - 1, -(2 ** 31)];
    const [{ data }] = referenceOf({ name: 'Cast', inputs, attrs: { DstT: 'int32' } });
    expect([...data]).toEqual([max, min, max, max, max, min, 0, 300, -1]);
    for (const DstT of ['int32', 'uint8']) await check({ name: 'Cast', inputs, attrs: { DstT } });
  },
);
