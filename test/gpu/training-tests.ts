// The MNIST models train on a GPU with nothing leaving the device.
import { sgd, type Context, type Explanation } from 'tensoryard';
import { argMax, cast, mean, mul, randomUniform, sparseSoftmaxCrossEntropy } from 'tensoryard/ops';
import { expect, test } from 'vitest';
import { MODELS } from '../../examples/mnist/models.js';

const flatten = (step: Explanation): Explanation[] => [step, ...step.children.flatMap(flatten)];

export function testTraining(fixture: { ctx: Context; gpu: { name: string } }, compiledSteps = 2): void {
  /** The losses of two eager steps and some compiled ones, and then the guesses. */
  function train(name: string, device: string) {
    const { ctx } = fixture;
    return ctx.device(device, () => {
      const { variables, logits } = MODELS[name](ctx);
      const images = randomUniform(ctx, [12, 784], { seed: 1 });
      const labels = cast(mul(randomUniform(ctx, [12], { seed: 2 }), 10), 'int32');
      const optimizer = sgd(variables, { learningRate: 0.002, momentum: 0.9 });
      const step = () => optimizer.minimize(() => mean(sparseSoftmaxCrossEntropy(logits(images), labels)));
      const compiled = ctx.fn(step);
      return [step(), step(), ...Array.from({ length: compiledSteps }, () => compiled()), argMax(logits(images), 1)];
    });
  }

  test.each(['mlp', 'cnn'])('the %s trains as on a CPU, with no fallback and no copy to the host', async (name) => {
    const { ctx, gpu } = fixture;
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
}
