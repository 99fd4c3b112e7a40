// Data-parallel training: each batch is sharded over CPU devices, and their gradients are all-reduced.
import { createContext, sgd } from 'tensoryard';
import { loggingDevice } from 'tensoryard/devices/logging';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { argMax, div, sparseSoftmaxCrossEntropy, sum } from 'tensoryard/ops';
import { batchOf, loadDigits, PIXELS, shuffled } from './data.js';
import { MODELS } from './models.js';
import { readOptions } from './options.js';
import { Progress } from './progress.js';

const BATCH = 128;
const TEST_BATCH = 1000;
const LEARNING_RATE = 0.1;

const options = readOptions();
const [train, test] = [loadDigits('train'), loadDigits('t10k')];

const ctx = await createContext({ cpus: options.devices });
const parallel = await ctx.register(parallelDevice({ components: ctx.listDevices() }));
const logger = await ctx.register(loggingDevice({ over: parallel }));

const model = ctx.device(parallel, () => MODELS[options.model](ctx));
const variables = Object.values(model.variables).flatMap(Object.values);
const optimizer = sgd(variables, { momentum: 0.9 });

/** Queues one step on `device`, and returns its loss. */
function trainStep(device, { images, labels }) {
  return ctx.tidy(() => {
    const batch = ctx.tensor(images, { shape: [labels.length, PIXELS] });
    return ctx.device(device, () => {
      const [x, y] = [parallel.shard(batch), parallel.shard(labels)];
      const tape = ctx.tape();
      // Each component's share of the batch's mean loss, so that the shares add up to it.
      const share = tape.record(() => div(sum(sparseSoftmaxCrossEntropy(model.logits(x), y)), labels.length));
      const [loss, ...gradients] = parallel.allReduce([share, ...tape.gradient([share], variables)], 'sum');
      optimizer.apply(gradients);
      return parallel.unpack(loss)[0];
    });
  });
}

async function testAccuracy() {
  let correct = 0;
  for (let first = 0; first < test.count; first += TEST_BATCH) {
    const { images, labels } = batchOf(
      test,
      Array.from({ length: TEST_BATCH }, (_, i) => first + i),
    );
    const guesses = await ctx.tidy(() => {
      const x = parallel.shard(ctx.tensor(images, { shape: [TEST_BATCH, PIXELS] }));
      return parallel.gather(argMax(model.logits(x), 1)).data();
    });
    correct += labels.filter((label, i) => label === guesses[i]).length;
  }
  return correct / test.count;
}

const stepsPerEpoch = Math.floor(train.count / BATCH);
const steps = options.steps ?? model.epochs * stepsPerEpoch;
console.log(
  `Training the ${options.model} on ${options.devices} CPU device(s). The first step runs through a logging device:`,
);
const progress = new Progress(steps);
let order;
for (let step = 0; step < steps; step++) {
  const place = step % stepsPerEpoch;
  if (place === 0) order = shuffled(train.count, step / stepsPerEpoch);
  // A short warm-up, then a straight line down to zero.
  optimizer.learningRate = LEARNING_RATE * Math.min((step + 1) / 20, 1 - step / steps);
  const loss = trainStep(
    step === 0 ? logger : parallel,
    batchOf(train, order.subarray(place * BATCH, (place + 1) * BATCH)),
  );
  progress.update(step + 1, BATCH, await loss.array());
  loss.dispose();
}
await ctx.sync();
console.log(`trained for ${progress.seconds.toFixed(1)} s at ${progress.rate}`);
console.log(`test accuracy: ${(100 * (await testAccuracy())).toFixed(1)}%`);
await ctx.close();
