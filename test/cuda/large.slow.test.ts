// Random calls that fill many blocks. The stand-in is slow at these, so it takes them only in a soak.
import { describe } from 'vitest';
import { LARGE_CALLS } from '../cpu/kernels/calls.js';
import { testRandomCalls } from '../gpu/kernel-tests.js';
import { SOAK } from '../support/soak.js';
import { sharedGpu } from './devices.js';
import { HAS_CUDA, ON_CARD } from './support.js';

describe.runIf(ON_CARD || (HAS_CUDA && SOAK > 1))('CUDA kernels on large random calls', () => {
  testRandomCalls(sharedGpu({}, { fallback: false }), LARGE_CALLS, true, ON_CARD ? 2 * SOAK : Math.ceil(SOAK / 8));
});
