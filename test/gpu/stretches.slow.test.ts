// What a traced stretch costs on a WebGPU device with the tiling of hardware.
import { adam, type Tensor } from 'tensoryard';
import * as ops from 'tensoryard/ops';
import { describe, expect, test } from 'vitest';
import { HAS_GPU } from '../support/gpu.js';
import { sharedGpu } from './support.js';

describe.skipIf(!HAS_GPU)('a traced stretch', () => {
  const fixture = sharedGpu({ tiling: 'workgroup' });
  const waves = (shape: number[], device: string, scale = 1) =>
    fixture.ctx.tensor(
      Float32Array.from({ length: shape.reduce((a, b) => a * b) }, (_, i) => scale * Math.sin(i * i)),
      { shape, device },
    );
  async function growthOf(figure: string, work: () => unknown): Promise<number> {
    const before = fixture.figures()[figure];
    await work();
    return fixture.figures()[figure] - before;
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
    const x = waves([5, columns], fixture.gpu.name);
    const traced = fixture.ctx.fn(layer);
    expect(await growthOf('totalDispatches', () => expectClose(traced(x), layer(x.to('CPU:0')), 5))).toBe(1);
  });

  test('trains as a CPU does, and soon makes no more bind groups or buffers', async () => {
    const [onGpu, onCpu] = [fixture.gpu.name, 'CPU:0'].map((device) => {
      const weights = [0.3, 0.2, 0.1].map((scale) => fixture.ctx.variable(waves([16, 16], device, scale)));
      const [x, optimizer] = [waves([8, 16], device), adam(weights)];
      const predict = () => weights.reduce<Tensor>((y, w) => ops.tanh(normalise(ops.matMul(y, w))), x);
      const step = fixture.ctx.fn(() => optimizer.minimize(() => ops.mean(ops.square(ops.sub(predict(), x)))));
      return () => fixture.ctx.device(device, step);
    });
    const train = async () => {
      for (let i = 0; i < 12; i++) {
        fixture.ctx.tidy(() => expectClose(onGpu(), onCpu(), 3));
        await fixture.ctx.sync();
      }
    };
    await train();
    await train();
    expect(await growthOf('totalBindGroups', train)).toBe(0);
    expect(await growthOf('totalBuffers', train)).toBe(0);
  });

  test('splits a dispatch that could outlast a watchdog', async () => {
    const { software } = await fixture.gpu.adapter();
    const [rows, depth] = software ? [1100, 2048] : [4100, 4096];
    const [a, b] = fixture.ctx.device(fixture.gpu, () => [
      ops.ones(fixture.ctx, [rows, depth]),
      ops.ones(fixture.ctx, [depth, rows]),
    ]);
    let product!: Tensor;
    expect(await growthOf('totalDispatches', () => (product = ops.matMul(a, b)))).toBe(2);
    expect([await ops.min(product).array(), await ops.max(product).array()]).toEqual([depth, depth]);
  });
});
