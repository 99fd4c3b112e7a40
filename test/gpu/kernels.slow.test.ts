// The WGSL kernels against the records' reference kernels.
import { testNarrowTypes } from './narrow-tests.js';
import type { HostTensor } from 'tensoryard/sdk';
import { describe } from 'vitest';
import { LARGE_CALLS } from '../cpu/kernels/calls.js';
import { tensorOf, type Call } from '../cpu/kernels/draw.js';
import { HAS_GPU } from '../support/gpu.js';
import { SOAK } from '../support/soak.js';
import { testRandomCalls, testTiles, testValues } from './kernel-tests.js';
import { sharedGpu } from './support.js';

const NARROWED = { float64: 'float32', int64: 'int32', uint8: 'int32' } as const;

/** The same call in the dtypes that the device stores. */
function narrowed(call: Call): Call {
  const narrow = (x: HostTensor) =>
    x.dtype in NARROWED ? tensorOf(NARROWED[x.dtype], x.shape, (i) => Number(x.data[i])) : x;
  const attrs = Object.entries(call.attrs ?? {}).map(([key, value]) => [key, NARROWED[value as string] ?? value]);
  return { ...call, inputs: call.inputs.map(narrow), attrs: Object.fromEntries(attrs) };
}

describe.skipIf(!HAS_GPU)('WebGPU kernels', () => {
  const fixture = sharedGpu({}, { fallback: false });
  describe('on small random calls', () => testRandomCalls(fixture, LARGE_CALLS, false, SOAK, narrowed));
  if (SOAK > 1)
    describe('on large random calls', () => testRandomCalls(fixture, LARGE_CALLS, true, Math.ceil(SOAK / 8), narrowed));
  testValues(fixture);
});

describe.skipIf(!HAS_GPU).each(['register', 'workgroup'] as const)('WebGPU kernels with %s tiles', (tiling) => {
  const fixture = sharedGpu({ tiling }, { fallback: false });
  testTiles(fixture);
  describe('on narrow dtypes', () => testNarrowTypes(fixture));

  const TILED = ['MatMul', 'BatchMatMulV2', 'Conv2D', 'Conv2DBackpropInput', 'Conv2DBackpropFilter', 'Transpose'];
  if (SOAK > 1) describe('on small random calls', () => testRandomCalls(fixture, TILED, false, SOAK, narrowed));
  if (SOAK > 1)
    describe('on large random calls', () => testRandomCalls(fixture, TILED, true, Math.ceil(SOAK / 8), narrowed));
});
