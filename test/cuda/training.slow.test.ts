// Models train on CUDA devices: alone, and under the parallel device.
import { describe, expect, test } from 'vitest';
import { testTraining } from '../gpu/training-tests.js';
import { outputOf } from '../support/processes.js';
import { figuresOf, nodeWith, sharedGpu } from './devices.js';
import { HAS_CUDA, ON_CARD, testWithNvrtc } from './support.js';

describe.runIf(HAS_CUDA)('on a CUDA device', () => {
  const fixture = sharedGpu({}, { fallback: false });
  testTraining(fixture, 4);

  test('those steps were replayed', () => {
    expect(figuresOf(fixture.ctx, fixture.gpu).totalReplays).toBeGreaterThan(0);
  });

  test.each(ON_CARD ? ['GPU:0,GPU:1', 'CPU:0,GPU:0'] : ['GPU:0,GPU:1'])(
    'MNIST trains on %s',
    { timeout: 300_000 },
    async (devices) => {
      const args = ['--gpu', 'cuda', '--devices', devices, '--steps', '25'];
      const printed = await outputOf(nodeWith({}, 'examples/mnist/index.js', ...args));
      expect(printed).toContain(devices.replace(',', ', '));
      expect(Number(/test accuracy: ([\d.]+)%/.exec(printed)![1])).toBeGreaterThan(75);
    },
  );

  test.runIf(ON_CARD).each(['data=2', 'model=2'])(
    'the GPT trains on a mesh of %s as on CPUs',
    { timeout: 300_000 },
    async (mesh) => {
      async function lossOn(devices: string): Promise<number> {
        const args = ['--gpu', 'cuda', '--devices', devices, '--mesh', mesh, '--steps', '5'];
        return Number(/5\/5 +loss ([\d.]+)/.exec(await outputOf(nodeWith({}, 'examples/gpt/index.js', ...args)))![1]);
      }
      expect(await lossOn('GPU:0,GPU:1')).toBeCloseTo(await lossOn('2'), 2);
    },
  );
});

testWithNvrtc();
