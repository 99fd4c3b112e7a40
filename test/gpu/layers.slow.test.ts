// Attention, the normalisations and subgroups, on a WebGPU device with the tiling of hardware.
import { fileURLToPath } from 'node:url';
import { describe, expect, test } from 'vitest';
import { scalar, tensorOf } from '../cpu/kernels/draw.js';
import { HAS_GPU } from '../support/gpu.js';
import { SOAK } from '../support/soak.js';
import { check } from './kernel-tests.js';
import { testLayers } from './layer-tests.js';
import { sharedGpu, TAMPERED } from './support.js';

const SCATTERED = {
  execArgv: ['--require', fileURLToPath(new URL('fixtures/scattered-subgroups.cjs', import.meta.url))],
};

describe.skipIf(!HAS_GPU)('on a WebGPU device', () =>
  testLayers(sharedGpu({ tiling: 'workgroup' }), { isWhole: SOAK > 1, has64Bits: false }),
);

describe.skipIf(!HAS_GPU).each([
  { adapter: 'subgroups', options: {}, usesThem: true },
  { adapter: 'no subgroups', options: TAMPERED, usesThem: false },
  { adapter: 'subgroups that are not neighbours', options: SCATTERED, usesThem: false },
])('an adapter with $adapter', ({ options, usesThem }) => {
  const fixture = sharedGpu({ tiling: 'workgroup', ...options });

  test('reduces rows', async () => {
    expect(Number(fixture.ctx.listDevices().at(-1)!.properties!.subgroupSize) > 1).toBe(usesThem);
    const x = tensorOf('float32', [5, 1100], (i) => Math.sin(i * i));
    await check(fixture, { name: 'Softmax', inputs: [x] });
    await check(fixture, { name: 'ArgMax', inputs: [x, scalar(1)], attrs: { output_type: 'int32' } });
  });
});
