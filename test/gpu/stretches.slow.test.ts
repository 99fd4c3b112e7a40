// What a traced stretch costs on a WebGPU device with the tiling of hardware.
import { adam, type Tensor } from 'tensoryard';
import * as ops from 'tensoryard/ops';
import { describe, expect, test } from 'vitest';
import { HAS_GPU } from '../support/gpu.js';
import { sharedGpu } from './support.js';

describe.skipIf(!HAS_GPU)('a traced stretch', () => {
  const rig = sharedGpu({ tiling: 'workgroup' });
  const waves = (shape: number[], device: string, scale = 1) =>
    rig.ctx.tensor(
      Float32Array.from({ length: shape.reduce((a, b) => a * b) }, (_, i) => scale * Math.sin(i * i)),
      { shape, device },
    );
  async function growthOf(figure: string, work: () => unknown): Promise<number> {
    const before = rig.figures()[figure];
    await work();
    return rig.figures()[figure] - before;
  }
  function normalise(x: Tensor): Tensor {
    const centred = ops.sub(x, ops.mean(x, -1, { keepDims: true }));
    return ops.mul(centred, ops.rsqrt(ops.add(ops.mean(ops.square(centred), -1, { keepDims: true }), 1e-5)));
  }
  const expectClose = (actual: Tensor, expected: Tensor, digits = 4) =>
    expect([...(actual.dataSync() as Float32Array)]).toEqual(
      [...(expected.dataSync() as Float32Array)].map((value) => expect.closeTo(value, digits)),
    );

  test.each([7, 64, 1028])('makes one kernel of a normalisation and a softmax over rows of %i', async (columns) => {
    const layer = (x: Tensor) => ops.softmax(ops.mul(normalise(x), 3));
    const x = waves([5, columns], rig.gpu.name);
    const traced = rig.ctx.fn(layer);
    expect(await growthOf('totalDispatches', () => expectClose(traced(x), layer(x.to('CPU:0')), 5))).toBe(1);
  });

  test('trains as a CPU does, and soon makes no more bind groups or buffers', async () => {
    const [onGpu, onCpu] = [rig.gpu.name, 'CPU:0'].map((device) => {
      const weights = [0.3, 0.2, 0.1].map((scale) => rig.ctx.variable(waves([16, 16], device, scale)));
      const [x, optimizer] = [waves([8, 16], device), adam(weights)];
      const predict = () => weights.reduce<Tensor>((y, w) => ops.tanh(normalise(ops.matMul(y, w))), x);
      const step = rig.ctx.fn(() => optimizer.minimize(() => ops.mean(ops.square(ops.sub(predict(), x)))));
      return () => rig.ctx.device(device, step);
    });
    const train = async () => {
      for (let i = 0; i < 12; i++) {
        rig.ctx.tidy(() => expectClose(onGpu(), onCpu(), 3));
        await rig.ctx.sync();
      }
    };
    await train();
    await train();
    expect(await growthOf('totalBindGroups', train)).toBe(0);
    expect(await growthOf('totalBuffers', train)).toBe(0);
  });

  test('splits a dispatch that could outlast a watchdog', async () => {
    const { software } = await rig.gpu.adapter();
    const [rows, depth] = software ? [1100, 2048] : [4100, 4096];
    const [a, b] = rig.ctx.device(rig.gpu, () => [ops.ones(rig.ctx, [rows, depth]), ops.ones(rig.ctx, [depth, rows])]);
    let product!: Tensor;
    expect(await growthOf('totalDispatches', () => (product = ops.matMul(a, b)))).toBe(2);
    expect([await ops.min(product).array(), await ops.max(product).array()]).toEqual([depth, depth]);
  });
});
