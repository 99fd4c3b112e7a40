// Models train on GPUs: alone, with nothing leaving the device, and under the parallel device.
import { describe, expect, test } from 'vitest';
import { HAS_GPU } from '../support/gpu.js';
import { node, outputOf, ROOT } from '../support/processes.js';
import { sharedGpu } from './support.js';
import { testTraining } from './training-tests.js';

describe.skipIf(!HAS_GPU)('on a WebGPU device', () => {
  const fixture = sharedGpu({}, { fallback: false });
  testTraining(fixture);

  test.each(['GPU:0,GPU:1', 'CPU:0,GPU:0'])('MNIST trains on %s', { timeout: 180_000 }, async (devices) => {
    const printed = await outputOf(node(ROOT, 'examples/mnist/index.js', '--devices', devices, '--steps', '25'));
    expect(printed).toContain(devices.replace(',', ', '));
    expect(Number(/test accuracy: ([\d.]+)%/.exec(printed)![1])).toBeGreaterThan(75);
  });

  test('the example fits its curve', async () => {
    const losses = [...(await outputOf(node(ROOT, 'examples/gpu.mjs'))).matchAll(/loss (\S+)/g)].map(([, loss]) =>
      Number(loss),
    );
    expect(losses.at(-1)).toBeLessThan(losses[0] / 10);
  });
});
