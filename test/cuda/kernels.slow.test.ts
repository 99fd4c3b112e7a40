// The CUDA kernels, cuBLAS and cuDNN against the records' reference kernels.
import { testNarrowTypes } from '../gpu/narrow-tests.js';
import { describe } from 'vitest';
import { CALLS, LARGE_CALLS } from '../cpu/kernels/calls.js';
import { testRandomCalls, testTiles, testValues } from '../gpu/kernel-tests.js';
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
  describe('on narrow dtypes', () => testNarrowTypes(fixture, { has64Bits: true }));
});

testWithNvrtc();
