// A two-layer network whose weights are split across CPU devices, trained beside the same network on one device.
import { createContext, sgd } from 'tensoryard';
import { allReduce, parallelDevice } from 'tensoryard/devices/parallel';
import { div, matMul, mean, randomNormal, relu, squaredDifference } from 'tensoryard/ops';

const [BATCH, INPUTS, HIDDEN, OUTPUTS, STEPS] = [32, 64, 250, 8, 30];

const ctx = await createContext({ cpus: 3 });
const mesh = await ctx.register(parallelDevice({ components: ['CPU:0', 'CPU:1', 'CPU:2'] }));

const x = randomNormal(ctx, [BATCH, INPUTS], { seed: 1 });
const y = randomNormal(ctx, [BATCH, OUTPUTS], { seed: 2 });
const up = div(randomNormal(ctx, [INPUTS, HIDDEN], { seed: 3 }), Math.sqrt(INPUTS));
const down = div(randomNormal(ctx, [HIDDEN, OUTPUTS], { seed: 4 }), Math.sqrt(HIDDEN));

// Each component owns some hidden units: those columns of `up` and those rows of `down`.
const split = { up: ctx.variable(mesh.shard(up, 1)), down: ctx.variable(mesh.shard(down, 0)) };
const whole = { up: ctx.variable(up), down: ctx.variable(down) };
const network = (weights, input) => matMul(relu(matMul(input, weights.up)), weights.down);

function splitLoss() {
  // A component's output is the contribution of its own units, so the network's is their sum.
  const output = allReduce(network(split, mesh.replicate(x)));
  // Every component now has that sum. Taking one copy counts the loss once.
  return mean(squaredDifference(mesh.unpack(output)[0], y));
}

function wholeLoss() {
  return mean(squaredDifference(network(whole, x), y));
}

ctx.tidy(() => console.log(`Weights of the first layer: ${mesh.unpack(split.up).join(', ')}`));
const [splitOptimizer, wholeOptimizer] = [split, whole].map((weights) => sgd(weights, { learningRate: 0.1 }));
for (let step = 0; step <= STEPS; step++) {
  await ctx.tidy(async () => {
    const losses = [splitOptimizer.minimize(splitLoss), wholeOptimizer.minimize(wholeLoss)];
    const [onThree, onOne] = await Promise.all(losses.map((loss) => loss.array()));
    if (step % 10 === 0)
      console.log(`step ${step}: loss ${onThree.toFixed(6)} split, ${onOne.toFixed(6)} on one device`);
  });
}
await ctx.close();
