// The smaller model that is trained: an MLP of 784-512-512-10 on a batch of 256, by plain SGD.
import { sgd } from 'tensoryard';
import { biasAdd, matMul, mean, relu, softmaxCrossEntropy } from 'tensoryard/ops';
import { sample } from './measure.js';

const BATCH = 256;
const WIDTHS = [784, 512, 512, 10];
const CLASSES = WIDTHS.at(-1);
export const LEARNING_RATE = 0.01;

const oneHot = new Float32Array(BATCH * CLASSES).map((_, i) => +(i % CLASSES === Math.floor(i / CLASSES) % CLASSES));

/** The images, the labels, and each layer's weights and biases. */
export const INPUTS = [
  sample([BATCH, WIDTHS[0]], 1, 2),
  { shape: [BATCH, CLASSES], values: oneHot },
  ...WIDTHS.slice(1).flatMap((width, i) => [
    sample([WIDTHS[i], width], 2 + i, Math.sqrt(24 / WIDTHS[i])),
    sample([width], 5 + i, 0.1),
  ]),
];

/** `step` gives the loss before it. `held` is what must be disposed of afterwards. */
export function mlpTrainer(ctx, [images, labels, ...initial]) {
  const variables = initial.map((tensor) => ctx.variable(tensor));
  initial.forEach((tensor) => tensor.dispose());
  const [w1, b1, w2, b2, w3, b3] = variables;
  const optimizer = sgd(variables, { learningRate: LEARNING_RATE });
  const compiled = ctx.fn((x, y) =>
    optimizer.minimize(() => {
      const hidden = relu(biasAdd(matMul(relu(biasAdd(matMul(x, w1), b1)), w2), b2));
      return mean(softmaxCrossEntropy(biasAdd(matMul(hidden, w3), b3), y));
    }),
  );
  return { step: () => compiled(images, labels), held: [compiled, optimizer, ...variables] };
}

export function trainingStep(ctx) {
  const tensors = INPUTS.map(({ values, shape }) => ctx.tensor(values, { shape }));
  return mlpTrainer(ctx, tensors).step;
}
