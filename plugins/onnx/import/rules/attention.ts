// Attention and rotary embeddings.
import { checkShape, formatShape, invalid, type Tensor } from '../../../../sdk/index.js';
import * as ops from '../../../../sdk/ops/index.js';
import { type Call, type Result, type Rules } from '../call.js';
import { count, reshapeTo, type Order } from '../value.js';
import { alongAxis, castTo, padOrCrop, rowsOf, scalarOf, sliceAxis, takeAlong, widened } from './shared.js';

const SWAPPED: Order = [0, 2, 1, 3];

/** `[batch, heads, length, depth]`. A tensor of three axes has its `heads` side by side in the last. */
export function withHeads(x: Tensor, heads: () => number): Tensor {
  const { shape } = x;
  if (shape.length === 4) return x;
  if (shape.length !== 3) throw invalid(`an input has shape ${formatShape(shape)}, but must have three or four axes.`);
  return ops.transpose(
    reshapeTo(x, checkShape([shape[0], shape[1], heads(), shape[2] / heads()], 'the heads')),
    SWAPPED,
  );
}

const inputWithHeads = (node: Call, input: number, heads: string): Tensor =>
  withHeads(node.tensor(input), () => node.attr(heads));

/** A result in the form that the first input has. */
export function likeFirst(node: Call, y: Tensor): Tensor {
  const [batch, heads, length, depth] = y.shape;
  return node.value(0).rank === 4 ? y : reshapeTo(ops.transpose(y, SWAPPED), [batch, length, heads * depth]);
}

/** All that hides a key, as one mask to add to the scores. @param past With a causal mask, the keys before the first query. */
function maskOf(node: Call, query: Tensor, keys: number, past: number | undefined): Tensor | undefined {
  const positions = (length: number): Tensor => ops.range(node.ctx, 0, length, 1, 'int32');
  const given = node.optional(3);
  const masks = [
    given &&
      padOrCrop(
        given,
        given.shape.map((length, axis) => [0, axis === given.shape.length - 1 && length > 1 ? keys - length : 0]),
        given.dtype === 'bool' ? false : -Infinity,
      ),
    past === undefined
      ? undefined
      : ops.lessEqual(positions(keys), ops.add(ops.expandDims(positions(query.shape[2]), 1), past)),
    node.has(6) ? ops.less(positions(keys), alongAxis(ops.cast(node.tensor(6), 'int32'), 0, 4)) : undefined,
  ].flatMap((mask) =>
    !mask ? [] : mask.dtype === 'bool' ? ops.where(mask, scalarOf(query, 0), -Infinity) : castTo(mask, query.dtype),
  );
  return masks.length > 0 ? masks.reduce((a, b) => ops.add(a, b)) : undefined;
}

function attention(node: Call): Result[] {
  const query = inputWithHeads(node, 0, 'q_num_heads');
  const [keys, values] = [1, 2].map((input) => {
    const added = inputWithHeads(node, input, 'kv_num_heads');
    return node.has(input + 3) ? ops.concat([node.tensor(input + 3), added], 2) : added;
  });
  const [scale, cap] = [node.attr('scale', query.shape[3] ** -0.5), node.attr('softcap', 0)];
  const past = node.flag('is_causal') ? (node.has(4) ? node.value(4).shape[2] : 0) : undefined;
  if (cap <= 0 && !node.wants(3)) {
    // Ours lines up the last query with the last key.
    const causal = past === keys.shape[2] - query.shape[2];
    const y = ops.attention(query, keys, values, {
      scale,
      causal,
      mask: maskOf(node, query, keys.shape[2], causal ? undefined : past),
    });
    return [likeFirst(node, y), keys, values];
  }
  const [y, ...stages] = attendInStages(query, keys, values, scale, cap, maskOf(node, query, keys.shape[2], past));
  return [likeFirst(node, y), keys, values, stages[node.attr('qk_matmul_output_mode', 0)]];
}

/** The result, and then the scores as they are, capped, masked and as weights. @param cap 0 for none. */
export function attendInStages(
  query: Tensor,
  keys: Tensor,
  values: Tensor,
  scale: number,
  cap: number,
  mask: Tensor | undefined,
): Tensor[] {
  const shared = count(query.shape[1]).map((head) => Math.floor((head * keys.shape[1]) / query.shape[1]));
  const scores = ops.mul(ops.matMul(query, takeAlong(keys, 1, shared), { transposeB: true }), scale);
  const capped = cap > 0 ? ops.mul(ops.tanh(ops.div(scores, cap)), cap) : scores;
  const masked = mask ? ops.add(capped, mask) : capped;
  const weights = ops.softmax(masked);
  return [ops.matMul(weights, takeAlong(values, 1, shared)), scores, capped, masked, weights];
}

/** Turns the first `turned` elements of each head in pairs. @param angles Their cosines and sines, as `[batch, length, pairs]`. */
export function rotate(x: Tensor, angles: readonly Tensor[], turned: number, isInterleaved: boolean): Tensor {
  const [cos, sin] = angles.map((rows) => ops.expandDims(sliceAxis(rows, 2, 0, turned / 2), 1));
  const [leading, axis] = [x.shape.slice(0, 3), isInterleaved ? 4 : 3];
  const [a, b] = ops.unstack(
    reshapeTo(sliceAxis(x, 3, 0, turned), [...leading, turned / 2].toSpliced(axis, 0, 2)),
    axis,
  );
  const y = reshapeTo(
    ops.stack([ops.sub(ops.mul(a, cos), ops.mul(b, sin)), ops.add(ops.mul(a, sin), ops.mul(b, cos))], axis),
    [...leading, turned],
  );
  return turned === x.shape[3] ? y : ops.concat([y, sliceAxis(x, 3, turned, x.shape[3] - turned)], 3);
}

function rotaryEmbedding(node: Call): Result {
  const x = inputWithHeads(node, 0, 'num_heads');
  const angles = [1, 2].map((input) => (node.has(3) ? rowsOf(node.tensor(input), node.tensor(3)) : node.tensor(input)));
  return likeFirst(
    node,
    rotate(x, angles, node.attr('rotary_embedding_dim', 0) || x.shape[3], node.flag('interleaved')),
  );
}

export const ATTENTION: Rules = { Attention: widened(attention), RotaryEmbedding: widened(rotaryEmbedding) };
