// The two models. Each makes its variables on the current device; equal seeds make equal replicas.
import { biasAdd, conv2d, matMul, maxPool, mul, randomNormal, relu, reshape, zeros } from 'tensoryard/ops';
import { PIXELS } from './data.js';

function layer(ctx, shape, seed) {
  const fanIn = shape.slice(0, -1).reduce((a, b) => a * b);
  return ctx.tidy(() => ({
    weights: ctx.variable(mul(randomNormal(ctx, shape, { seed: [seed, 0] }), Math.sqrt(2 / fanIn))),
    bias: ctx.variable(zeros(ctx, shape.slice(-1))),
  }));
}

const dense = (x, { weights, bias }) => biasAdd(matMul(x, weights), bias);

function convolveAndPool(x, { weights, bias }) {
  return relu(maxPool(biasAdd(conv2d(x, weights), bias), 2));
}

export const MODELS = {
  mlp(ctx) {
    const variables = { hidden: layer(ctx, [PIXELS, 256], 1), output: layer(ctx, [256, 10], 2) };
    return { variables, epochs: 3, logits: (images) => dense(relu(dense(images, variables.hidden)), variables.output) };
  },

  cnn(ctx) {
    const variables = {
      first: layer(ctx, [5, 5, 1, 8], 1),
      second: layer(ctx, [5, 5, 8, 16], 2),
      output: layer(ctx, [256, 10], 3),
    };
    const logits = (images) => {
      const features = convolveAndPool(
        convolveAndPool(reshape(images, [-1, 28, 28, 1]), variables.first),
        variables.second,
      );
      return dense(reshape(features, [-1, 256]), variables.output);
    };
    return { variables, epochs: 1, logits };
  },
};
