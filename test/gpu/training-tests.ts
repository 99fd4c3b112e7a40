// The MNIST models and a transformer's block train on a GPU with nothing leaving the device.
import { sgd, type Context, type Explanation, type Tensor } from 'tensoryard';
import * as ops from 'tensoryard/ops';
import { expect, test } from 'vitest';
import { MODELS } from '../../examples/mnist/models.js';

const flatten = (step: Explanation): Explanation[] => [step, ...step.children.flatMap(flatten)];

export function testTraining(fixture: { ctx: Context; gpu: { name: string } }, compiledSteps = 2): void {
  /** The losses of two eager steps and some compiled ones, and then the guesses. */
  function train(name: string, device: string) {
    const { ctx } = fixture;
    return ctx.device(device, () => {
      const { variables, logits } = MODELS[name](ctx);
      const images = ops.randomUniform(ctx, [12, 784], { seed: 1 });
      const labels = ops.cast(ops.mul(ops.randomUniform(ctx, [12], { seed: 2 }), 10), 'int32');
      const optimizer = sgd(variables, { learningRate: 0.002, momentum: 0.9 });
      const step = () => optimizer.minimize(() => ops.mean(ops.sparseSoftmaxCrossEntropy(logits(images), labels)));
      const compiled = ctx.fn(step);
      return [
        step(),
        step(),
        ...Array.from({ length: compiledSteps }, () => compiled()),
        ops.argMax(logits(images), 1),
      ];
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

  test('a block of a transformer trains in bfloat16 as on a CPU, and is sampled from', () => {
    const { ctx, gpu } = fixture;
    const [got, wanted] = [gpu.name, 'CPU:0'].map((device) =>
      ctx.device(device, () => {
        const half = (x: Tensor) => ops.cast(x, 'bfloat16');
        const [x, w] = [
          [1, 2, 6, 8],
          [8, 8],
        ].map((shape, seed) => ops.randomNormal(ctx, shape, { seed }));
        const [weights, scale] = [ctx.variable(ops.mul(w, 0.3)), ctx.variable(ops.ones(ctx, [8]))];
        const logits = () => {
          const h = ops.matMul(half(ops.layerNorm(x, scale, scale)), half(weights));
          const mixed = ops.dropout(ops.gelu(ops.attention(h, h, ops.silu(h), { causal: true })), 0.25, 7);
          return ops.rmsNorm(ops.cast(mixed, 'float32'), scale);
        };
        const optimizer = sgd([weights, scale], { learningRate: 0.1 });
        const labels = ops.zeros(ctx, [1, 2, 6], 'int32');
        using step = ctx.fn(() => optimizer.minimize(() => ops.mean(ops.sparseSoftmaxCrossEntropy(logits(), labels))), {
          donate: true,
        });
        const losses = Array.from({ length: 4 }, () => step());
        return { losses: [...ops.stack(losses).dataSync()] as number[], picks: ops.categorical(x, 3, 5).dataSync() };
      }),
    );
    expect(got).toEqual({ losses: wanted.losses.map((loss) => expect.closeTo(loss, 2)), picks: wanted.picks });
    expect(got.losses[3]).toBeLessThan(got.losses[0]);
  });
}
