// The larger model that is trained: a GPT with learned positions and a norm before each sublayer, by Adam.
import { adam } from 'tensoryard';
import { add, gather, matMul, mean, mul, reshape, rsqrt, softmax, sparseSoftmaxCrossEntropy } from 'tensoryard/ops';
import { split, square, sub, tanh, transpose } from 'tensoryard/ops';

const WEIGHTS_PER_BLOCK = 8;

/** The tanh form, from the ops of either library. */
export function geluOf({ add, mul, tanh }, x) {
  const inner = mul(Math.sqrt(2 / Math.PI), add(x, mul(0.044715, mul(mul(x, x), x))));
  return mul(mul(0.5, x), add(1, tanh(inner)));
}

export const gelu = (x) => geluOf({ add, mul, tanh }, x);

function layerNorm(x, gain, bias) {
  const centered = sub(x, mean(x, -1, { keepDims: true }));
  const variance = mean(square(centered), -1, { keepDims: true });
  return add(mul(mul(centered, rsqrt(add(variance, 1e-5))), gain), bias);
}

/** What is added to the scores, so that no token attends to a later one. */
function causalMask(ctx, length) {
  const values = new Float32Array(length * length);
  for (let row = 0; row < length; row++) values.fill(-1e9, row * length + row + 1, (row + 1) * length);
  return ctx.tensor(values, { shape: [length, length] });
}

/** `projected` has a row for each token: its query, its key and its value. */
function attention(projected, mask, heads) {
  const [length, width] = [mask.shape[0], projected.shape[1] / 3];
  const swap = (x) => transpose(x, [0, 2, 1, 3]);
  const [query, key, value] = split(projected, 3, 1).map((x) => swap(reshape(x, [-1, length, heads, width / heads])));
  const scores = mul(matMul(query, key, { transposeB: true }), (width / heads) ** -0.5);
  return reshape(swap(matMul(softmax(add(scores, mask)), value)), [-1, width]);
}

function lossOf([embedding, positions, head, ...blocks], tokens, next, mask, heads) {
  let x = reshape(add(gather(embedding, tokens), positions), [-1, embedding.shape[1]]);
  for (let i = 0; i < blocks.length; i += WEIGHTS_PER_BLOCK) {
    const [gain1, bias1, project, mix, gain2, bias2, up, down] = blocks.slice(i);
    x = add(x, matMul(attention(matMul(layerNorm(x, gain1, bias1), project), mask, heads), mix));
    x = add(x, matMul(gelu(matMul(layerNorm(x, gain2, bias2), up)), down));
  }
  return mean(sparseSoftmaxCrossEntropy(matMul(x, head), next));
}

/** `step` gives the loss before it. `held` is what must be disposed of afterwards. */
export function gptTrainer(ctx, [tokens, next, ...initial], { heads, learningRate }) {
  const variables = initial.map((tensor) => ctx.variable(tensor));
  initial.forEach((tensor) => tensor.dispose());
  const mask = causalMask(ctx, tokens.shape[1]);
  const optimizer = adam(variables, { learningRate });
  const compiled = ctx.fn((x, y) => optimizer.minimize(() => lossOf(variables, x, y, mask, heads)));
  return { step: () => compiled(tokens, next), held: [compiled, optimizer, mask, ...variables] };
}
