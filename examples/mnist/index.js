// Data-parallel training: each batch is sharded over devices, and their gradients are all-reduced.
import { sgd, shortName, StatusError } from 'tensoryard';
import { loggingDevice } from 'tensoryard/devices/logging';
import { dataParallelStep, parallelDevice, shardedInference } from 'tensoryard/devices/parallel';
import { argMax, sparseSoftmaxCrossEntropy } from 'tensoryard/ops';
import { Checkpoint } from './checkpoint.js';
import { batchOf, loadDigits, PIXELS, shuffled } from './data.js';
import { openDevices } from './devices.js';
import { StepLog } from './first-step.js';
import { MODELS } from './models.js';
import { readOptions } from './options.js';
import { Progress } from './progress.js';

const BATCH = 128;
const TEST_BATCH = 1000;
const LEARNING_RATE = 0.1;
const STEPS_PER_SAVE = 50;

// A StatusError says what went wrong and what to do, so its stack would only be noise.
process.on('uncaughtException', (error) => {
  console.error(error instanceof StatusError ? `${error.code}: ${error.message}` : error);
  process.exit(1);
});

const options = readOptions();
const [train, test] = [loadDigits('train'), loadDigits('t10k')];

const { ctx, components } = await openDevices(options);
const parallel = await ctx.register(parallelDevice({ components }));
const stepLog = new StepLog();
const logger = await ctx.register(loggingDevice({ over: parallel, sink: stepLog.sink }));

const model = ctx.device(parallel, () => MODELS[options.model](ctx));
const { variables } = model;
const optimizer = sgd(variables, { momentum: 0.9 });
// Traced and compiled: between all-reduces, each device gets its whole share of a step as one command.
const trainStep = ctx.fn(
  dataParallelStep(parallel, {
    loss: (images, labels) => sparseSoftmaxCrossEntropy(model.logits(images), labels),
    variables,
    optimizer,
  }),
);
const classify = ctx.fn(shardedInference(parallel, (images) => argMax(model.logits(images), 1)));

function tensorOf(images) {
  return ctx.tensor(images, { shape: [images.length / PIXELS, PIXELS] });
}

async function testAccuracy() {
  let correct = 0;
  for (let first = 0; first < test.count; first += TEST_BATCH) {
    const { images, labels } = batchOf(
      test,
      Array.from({ length: TEST_BATCH }, (_, i) => first + i),
    );
    const guesses = await ctx.tidy(() => classify(tensorOf(images)).data());
    correct += labels.filter((label, i) => label === guesses[i]).length;
  }
  return correct / test.count;
}

const stepsPerEpoch = Math.floor(train.count / BATCH);
const plannedSteps = model.epochs * stepsPerEpoch;
const steps = options.steps ?? plannedSteps;

// The batch and the learning rate depend only on the step's number, so a resumed run goes on as an unbroken one would.
async function trainFrom(first) {
  console.log(
    `Training the ${options.model} on ${components.map(shortName).join(', ')}. The first step runs through a logging device:`,
  );
  const progress = new Progress(steps);
  let order;
  let shown;
  for (let step = first; step < steps; step++) {
    const place = step % stepsPerEpoch;
    if (place === 0 || step === first) order = shuffled(train.count, Math.floor(step / stepsPerEpoch));
    // A short warm-up, then a straight line down to almost zero.
    optimizer.learningRate = LEARNING_RATE * Math.min((step + 1) / 20, Math.max(1 - step / plannedSteps, 0.01));
    const { images, labels } = batchOf(train, order.subarray(place * BATCH, (place + 1) * BATCH));
    const loss = ctx.tidy(() => {
      const [x, y] = [tensorOf(images), ctx.tensor(labels)];
      return ctx.device(step === first ? logger : parallel, () => trainStep(x, y)).array();
    });
    if (step === first) stepLog.summarise();
    // Waiting for the step before this one keeps the devices busy while the next batch is put together.
    await shown;
    shown = loss.then((value) => progress.update(step + 1, BATCH, value));
    if ((step + 1) % STEPS_PER_SAVE === 0 || step + 1 === steps) await checkpoint?.save(step + 1);
  }
  await shown;
  await ctx.sync();
  console.log(`trained for ${progress.seconds.toFixed(1)} s at ${progress.rate}`);
}

const checkpoint = options.checkpoint && new Checkpoint(ctx, options, variables, optimizer);
const done = checkpoint ? await checkpoint.resume() : 0;
if (done < steps) await trainFrom(done);
console.log(`test accuracy: ${(100 * (await testAccuracy())).toFixed(1)}%`);
await ctx.close();
