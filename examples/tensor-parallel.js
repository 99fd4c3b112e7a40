// A two-layer network whose weights are split across CPU devices, trained beside the same network on one device.
import { createContext, sgd } from 'tensoryard';
import { meshDevice } from 'tensoryard/devices/mesh';
import { div, matMul, mean, ones, mul, randomNormal, relu, squaredDifference } from 'tensoryard/ops';

const [BATCH, INPUTS, HIDDEN, OUTPUTS, STEPS] = [32, 64, 250, 8, 30];

const ctx = await createContext({ cpus: 3 });
const mesh = await ctx.register(meshDevice({ axes: { model: 3 }, devices: ['CPU:0', 'CPU:1', 'CPU:2'] }));

const x = randomNormal(ctx, [BATCH, INPUTS], { seed: 1 });
const y = randomNormal(ctx, [BATCH, OUTPUTS], { seed: 2 });
const gain = ones(ctx, [INPUTS]);
const up = div(randomNormal(ctx, [INPUTS, HIDDEN], { seed: 3 }), Math.sqrt(INPUTS));
const down = div(randomNormal(ctx, [HIDDEN, OUTPUTS], { seed: 4 }), Math.sqrt(HIDDEN));

// Each device owns some hidden units: those columns of `up` and those rows of `down`. All have the gain.
const split = {
  gain: ctx.variable(mesh.distribute(gain)),
  up: ctx.variable(mesh.distribute(up, [null, 'model'])),
  down: ctx.variable(mesh.distribute(down, ['model', null])),
};
const whole = { gain: ctx.variable(gain), up: ctx.variable(up), down: ctx.variable(down) };

// One model for both. On the mesh, the all-reduces follow from the layouts.
const lossOf = (weights) =>
  mean(squaredDifference(matMul(relu(matMul(mul(x, weights.gain), weights.up)), weights.down), y));

console.log(`Weights of the first layer: ${mesh.layoutOf(split.up)}`);
const trainers = [split, whole].map((weights) => {
  const optimizer = sgd(weights, { learningRate: 0.1 });
  return () => optimizer.minimize(() => lossOf(weights)).array();
});
for (let step = 0; step <= STEPS; step++) {
  const [onThree, onOne] = await ctx.tidy(() => Promise.all(trainers.map((train) => train())));
  if (step % 10 === 0) console.log(`step ${step}: loss ${onThree.toFixed(6)} split, ${onOne.toFixed(6)} on one device`);
}
await ctx.close();
