// The larger model that is trained: a GPT with learned positions and a norm before each sublayer, by Adam.
import { adam } from 'tensoryard';
import { add, attention, gather, gelu, layerNorm, matMul, mean, mul, reshape } from 'tensoryard/ops';
import { sparseSoftmaxCrossEntropy, split, tanh, transpose } from 'tensoryard/ops';

const WEIGHTS_PER_BLOCK = 8;

/** The tanh form, from the ops of either library. */
export function geluOf({ add, mul, tanh }, x) {
  const inner = mul(Math.sqrt(2 / Math.PI), add(x, mul(0.044715, mul(mul(x, x), x))));
  return mul(mul(0.5, x), add(1, tanh(inner)));
}

export const spelledGelu = (x) => geluOf({ add, mul, tanh }, x);

/** `projected` has a row for each token: its query, its key and its value. */
function selfAttention(projected, length, heads) {
  const width = projected.shape[1] / 3;
  const swap = (x) => transpose(x, [0, 2, 1, 3]);
  const [query, key, value] = split(projected, 3, 1).map((x) => swap(reshape(x, [-1, length, heads, width / heads])));
  return reshape(swap(attention(query, key, value, { causal: true })), [-1, width]);
}

export function lossOf([embedding, positions, head, ...blocks], tokens, next, heads) {
  let x = reshape(add(gather(embedding, tokens), positions), [-1, embedding.shape[1]]);
  for (let i = 0; i < blocks.length; i += WEIGHTS_PER_BLOCK) {
    const [gain1, bias1, project, mix, gain2, bias2, up, down] = blocks.slice(i);
    x = add(x, matMul(selfAttention(matMul(layerNorm(x, gain1, bias1), project), tokens.shape[1], heads), mix));
    x = add(x, matMul(gelu(matMul(layerNorm(x, gain2, bias2), up), { approximate: true }), down));
  }
  return mean(sparseSoftmaxCrossEntropy(matMul(x, head), reshape(next, [-1])));
}

/** `step` gives the loss before it. `held` is what must be disposed of afterwards. */
export function gptTrainer(ctx, [tokens, next, ...initial], { heads, learningRate }) {
  const variables = initial.map((tensor) => ctx.variable(tensor));
  initial.forEach((tensor) => tensor.dispose());

  const optimizer = adam(variables, { learningRate });
  const compiled = ctx.fn((x, y) => optimizer.minimize(() => lossOf(variables, x, y, heads)), { donate: true });
  return { step: () => compiled(tokens, next), held: [compiled, optimizer, ...variables] };
}
