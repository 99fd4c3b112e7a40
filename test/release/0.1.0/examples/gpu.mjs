// Fits a small network on a GPU. With fallback off, every op runs there; only the loss is read back.
import { createContext, sgd } from 'tensoryard';
import { webgpuDevice, webgpuStatus } from 'tensoryard/devices/webgpu';
import { add, matMul, mean, mul, randomNormal, sin, squaredDifference, tanh, zeros } from 'tensoryard/ops';

const { reason } = await webgpuStatus();
if (reason) {
  console.error(reason);
  process.exit(1);
}

const ctx = await createContext({ fallback: false });
const gpu = await ctx.register(webgpuDevice());
const { description, software } = await gpu.adapter();
console.log(`GPU:0 is ${description}${software ? ', which runs on the CPU' : ''}`);

await ctx.device(gpu, async () => {
  const normal = (shape, seed, scale = 1) => mul(randomNormal(ctx, shape, { seed: [seed, 0] }), scale);
  const x = normal([256, 1], 1);
  const y = sin(mul(x, 2));
  const variables = {
    first: ctx.variable(normal([1, 32], 2)),
    bias: ctx.variable(zeros(ctx, [32])),
    second: ctx.variable(normal([32, 1], 3, 0.1)),
  };
  const optimizer = sgd(variables, { learningRate: 0.05, momentum: 0.9 });
  const predict = () => matMul(tanh(add(matMul(x, variables.first), variables.bias)), variables.second);
  const step = ctx.fn(() => optimizer.minimize(() => mean(squaredDifference(predict(), y))));
  for (let i = 0; i <= 200; i++) {
    ctx.tidy(() => {
      const loss = step();
      if (i % 100 === 0) console.log(`step ${i}: loss ${loss.dataSync()[0].toFixed(4)}`);
    });
  }
});
await ctx.close();
