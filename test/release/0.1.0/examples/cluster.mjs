// Fits a linear model across the tasks of a TensorFlow cluster.
//   node examples/cluster.mjs host:port,host:port   on servers that are running, whose other client it evicts
//   node examples/cluster.mjs                       on two of its own, by the Python in TENSORYARD_TF_PYTHON
import { createContext, sgd } from 'tensoryard';
import { dataParallelStep, parallelDevice } from 'tensoryard/devices/parallel';
import { connectCluster, startLocalCluster } from 'tensoryard/devices/remote';
import { matMul, randomNormal, squaredDifference, zeros } from 'tensoryard/ops';

const [addresses] = process.argv.slice(2);
const local = addresses ? undefined : await startLocalCluster();
const ctx = await createContext();
const cluster = await connectCluster(ctx, local?.spec ?? { worker: addresses.split(',') });
for (const { name, address } of cluster.tasks) console.log(`${name} is at ${address}`);

const mesh = await ctx.register(parallelDevice({ components: cluster.devices }));
const weights = ctx.variable(mesh.replicate(zeros(ctx, [2, 1])));
// Each task gets its share of a step as a registered function, and the tasks all-reduce the gradients among themselves.
const step = ctx.fn(
  dataParallelStep(mesh, {
    loss: (x, y) => squaredDifference(matMul(x, weights), y),
    variables: [weights],
    optimizer: sgd([weights], { learningRate: 0.2 }),
  }),
);

const inputs = randomNormal(ctx, [256, 2], { seed: 1 });
const targets = matMul(inputs, [[2], [-3]]);
for (let i = 1; i <= 30; i++) {
  const loss = step(inputs, targets);
  if (i % 10 === 0) console.log(`step ${i}: loss ${(await loss.array()).toExponential(1)}`);
  loss.dispose();
}
const learned = await mesh.unpack(weights.read())[0].data();
console.log(`weights: ${Array.from(learned, (weight) => weight.toFixed(2)).join(', ')}`);

await ctx.close();
await local?.stop();
