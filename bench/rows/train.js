// One step of training. Each side must give the same loss at its second step, which depends on every gradient.
import { assertClose, atMost, defaultSide, each, eachIn, measure } from '../measure.js';
import { INPUTS, LEARNING_RATE, trainingStep } from '../model.js';
import { pytorch, SPIN_MS, tensorflow } from '../outside.js';
import { jaxjs, tfjs } from '../peers.js';
import { nativeContext, portableContext } from '../sides.js';

const TOLERANCE = 1e-5;

async function ourSide(ctx, expected) {
  if (!ctx) return undefined;
  const step = trainingStep(ctx);
  step().dispose();
  assertClose(await step().data(), expected, TOLERANCE);
  return eachIn(ctx, step);
}

async function jaxSide(expected) {
  const { numpy: np, nn, jit, valueAndGrad, blockUntilReady } = await jaxjs();
  const [images, labels, ...initial] = INPUTS.map(({ values, shape }) => np.array(values, { shape }));
  const lossOf = ([w1, b1, w2, b2, w3, b3], x, y) => {
    const hidden = nn.relu(np.matmul(nn.relu(np.matmul(x, w1).add(b1)), w2).add(b2));
    return nn
      .logSoftmax(np.matmul(hidden, w3).add(b3))
      .mul(y)
      .sum()
      .mul(-1 / INPUTS[0].shape[0]);
  };
  const update = jit((weights, x, y) => {
    const [loss, gradients] = valueAndGrad(lossOf)(
      weights.map(({ ref }) => ref),
      x,
      y,
    );
    return [loss, ...weights.map((weight, i) => weight.sub(gradients[i].mul(LEARNING_RATE)))];
  });
  let weights = initial;
  const step = async () => {
    let loss;
    [loss, ...weights] = await blockUntilReady(update(weights, images.ref, labels.ref));
    return loss.data();
  };
  await step();
  assertClose(await step(), expected, TOLERANCE);
  return each(step);
}

/**
 * Also gives the loss that the others must match. The gradient is written out with explicit transposes, because the
 * backend's products with a transposed operand, which its own gradients use, are many times slower.
 */
async function tfjsSide() {
  const tf = await tfjs('wasm');
  const [x, y, ...initial] = INPUTS.map(({ values, shape }) => tf.tensor(values, shape));
  const layers = [0, 2, 4].map((i) => initial.slice(i, i + 2).map((tensor) => tf.variable(tensor)));
  const descend = (variable, gradient) => variable.assign(tf.sub(variable, tf.mul(gradient, LEARNING_RATE)));
  function step() {
    const outputs = [x];
    for (const [i, [b, bias]] of layers.entries())
      outputs.push(tf.fused.matMul({ a: outputs[i], b, bias, activation: i < 2 ? 'relu' : 'linear' }));
    const loss = tf.losses.softmaxCrossEntropy(y, outputs[3]);
    let upstream = tf.div(tf.sub(tf.softmax(outputs[3]), y), x.shape[0]);
    for (const [i, [weights, bias]] of [...layers.entries()].reverse()) {
      const dy = upstream;
      if (i > 0) upstream = tf.mul(tf.matMul(dy, tf.transpose(weights)), tf.step(outputs[i]));
      descend(weights, tf.matMul(tf.transpose(outputs[i]), dy));
      descend(bias, tf.sum(dy, 0));
    }
    return loss.dataSync();
  }
  tf.tidy(step);
  return [each(() => tf.tidy(step)), tf.tidy(step)];
}

export async function train(options) {
  const [peer, expected] = await tfjsSide();
  const task = { inputs: INPUTS, expected, tolerance: TOLERANCE };
  const figures = await measure(
    {
      native: await ourSide(await nativeContext(), expected),
      portable: await ourSide(await portableContext(), expected),
      'jax-js': await jaxSide(expected),
      'tfjs-wasm': peer,
      TensorFlow: await tensorflow(options, 'train', task),
      PyTorch: await pytorch('mlp', { ...task, options: { learningRate: LEARNING_RATE }, calls: 2 }),
    },
    { turnMs: 120, pauseMs: SPIN_MS },
  );
  const targets = [
    atMost(figures, 'portable', 1 / 2.2, 'jax-js'),
    atMost(figures, 'native', 1 / 4, 'jax-js'),
    ...['TensorFlow', 'PyTorch'].map((other) => atMost(figures, defaultSide(figures), 1, other)),
  ];
  return { figures, targets };
}
