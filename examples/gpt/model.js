// A GPT with learned positions and a norm before each sublayer. Nothing here knows which devices it runs on.
import * as T from 'tensoryard/ops';

/** `create(role, shape)` makes each variable. A matrix `expands` to heads or hidden units, or `contracts` from them. */
export function createWeights({ vocabulary, context, width, layers }, create) {
  const norm = () => ({ scale: create('scale', [width]), bias: create('bias', [width]) });
  const expand = (units = width) => create('expands', [width, units]);
  const block = () => ({
    norm1: norm(),
    query: expand(),
    key: expand(),
    value: expand(),
    mix: create('contracts', [width, width]),
    norm2: norm(),
    up: expand(4 * width),
    down: create('contracts', [4 * width, width]),
  });
  const [tokens, positions] = [vocabulary, context].map((rows) => create('table', [rows, width]));
  return { tokens, positions, blocks: Array.from({ length: layers }, block), norm: norm() };
}

const normalize = (x, { scale, bias }) => T.layerNorm(x, scale, bias);

/** One block, on `[batch, length, width]`. `attend` gets queries, keys and values by head. */
export function blockOf(x, weights, heads, attend, drop = (y) => y) {
  const [batch, length, width] = x.shape;
  const swap = (y) => T.transpose(y, [0, 2, 1, 3]);
  const normal = normalize(x, weights.norm1);
  const project = (matrix) => swap(T.reshape(T.matMul(normal, matrix), [batch, length, heads, width / heads]));
  const attended = attend(project(weights.query), project(weights.key), project(weights.value));
  const mixed = T.add(x, drop(T.matMul(T.reshape(swap(attended), x.shape), weights.mix), 0));
  return T.add(mixed, drop(T.matMul(T.gelu(T.matMul(normalize(mixed, weights.norm2), weights.up)), weights.down), 1));
}

function logitsOf(weights, heads, tokens, positions, attendIn, dropIn) {
  const embedded = T.add(T.gather(weights.tokens, tokens), T.gather(weights.positions, positions));
  const x = weights.blocks.reduce((y, block, i) => blockOf(y, block, heads, attendIn(i), dropIn?.(i)), embedded);
  return T.matMul(normalize(x, weights.norm), weights.tokens, { transposeB: true });
}

/** The mean loss of predicting `next` from `tokens`, both `[batch, length]`. `seed` is an int32 pair. */
export function lossOf(weights, { heads, dropout }, tokens, next, seed) {
  const dropIn = (block) => (x, place) =>
    dropout > 0 ? T.dropout(x, dropout, T.add(seed, [0, 2 * block + place])) : x;
  const causal = (q, k, v) => T.attention(q, k, v, { causal: true });
  const positions = T.range(tokens.context, 0, tokens.shape[1]);
  const logits = logitsOf(weights, heads, tokens, positions, () => causal, dropIn);
  return T.mean(T.sparseSoftmaxCrossEntropy(logits, next));
}

/** Gives the logits after one token. Its position is a tensor, so one graph serves them all, and it updates the cache in place. */
export function createDecoder(ctx, weights, { heads, context, width }) {
  const slot = () => ctx.variable(T.zeros(ctx, [1, heads, context, width / heads]), { trainable: false });
  const cache = ctx.tidy(() => weights.blocks.map(() => [slot(), slot()]));
  const decode = (token, position) => {
    const mask = T.lessEqual(T.range(ctx, 0, context), position);
    const attendIn =
      (i) =>
      (q, ...added) => {
        cache[i].forEach((past, n) => past.assign(T.dynamicUpdateSlice(past, added[n], [0, 0, position, 0])));
        return T.attention(q, ...cache[i], { mask });
      };
    return T.reshape(logitsOf(weights, heads, T.reshape(token, [1, 1]), position, attendIn), [-1]);
  };
  return ctx.fn(decode, { donate: true });
}
