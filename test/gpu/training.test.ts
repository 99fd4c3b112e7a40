// Models train on GPUs: alone, with nothing leaving the device, and under the parallel device.
import { sgd, type Explanation } from 'tensoryard';
import { argMax, cast, mean, mul, randomUniform, sparseSoftmaxCrossEntropy } from 'tensoryard/ops';
import { describe, expect, test } from 'vitest';
import { MODELS } from '../../examples/mnist/models.js';
import { HAS_GPU } from '../support/gpu.js';
import { node, outputOf, ROOT } from '../support/processes.js';
import { sharedGpu } from './support.js';

const flatten = (step: Explanation): Explanation[] => [step, ...step.children.flatMap(flatten)];

describe.skipIf(!HAS_GPU)('on a WebGPU device', () => {
  const rig = sharedGpu({}, { fallback: false });

  /** The losses of two eager steps and two compiled ones, and then the guesses. */
  function train(name: string, device: string) {
    const { ctx } = rig;
    return ctx.device(device, () => {
      const { variables, logits } = MODELS[name](ctx);
      const images = randomUniform(ctx, [12, 784], { seed: 1 });
      const labels = cast(mul(randomUniform(ctx, [12], { seed: 2 }), 10), 'int32');
      const optimizer = sgd(variables, { learningRate: 0.002, momentum: 0.9 });
      const step = () => optimizer.minimize(() => mean(sparseSoftmaxCrossEntropy(logits(images), labels)));
      const compiled = ctx.fn(step);
      return [step(), step(), compiled(), compiled(), argMax(logits(images), 1)];
    });
  }

  test.each(['mlp', 'cnn'])('the %s trains as on a CPU, with no fallback and no copy to the host', async (name) => {
    const { ctx, gpu } = rig;
    const steps: Explanation[] = [];
    const stop = ctx.observe((step) => steps.push(...flatten(step)));
    const results = train(name, gpu.name);
    await ctx.sync();
    stop();
    expect(steps.length).toBeGreaterThan(50);
    expect(
      steps.filter(({ device, copies }) => device !== gpu.name || copies.some(({ to }) => to !== gpu.name)),
    ).toEqual([]);
    const [got, wanted] = [results, train(name, 'CPU:0')].map((tensors) => tensors.flatMap((x) => [...x.dataSync()]));
    expect(got).toEqual(wanted.map((value) => expect.closeTo(value, 4)));
    expect(got[3]).toBeLessThan(got[0]);
  });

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
