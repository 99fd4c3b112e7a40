// Attention and rotary embeddings.
import { checkShape, formatShape, invalid, type Tensor } from '../../../../sdk/index.js';
import * as ops from '../../../../sdk/ops/index.js';
import { type Call, type Result, type Rules } from '../call.js';
import { count, reshapeTo, type Order } from '../value.js';
import { alongAxis, castTo, indicesOf, padOrCrop, scalarOf, sliceAxis, takeAlong, widened } from './shared.js';

const SWAPPED: Order = [0, 2, 1, 3];

/** An input as `[batch, heads, length, depth]`. One of three axes has its heads side by side in the last. */
function withHeads(node: Call, input: number, heads: string): Tensor {
  const { shape, rank } = node.value(input);
  if (rank === 4) return node.tensor(input);
  if (rank !== 3) throw invalid(`input ${input} has shape ${formatShape(shape)}, but must have three or four axes.`);
  const split = checkShape([shape[0], shape[1], node.attr(heads), shape[2] / node.attr(heads)], 'the heads');
  return ops.transpose(reshapeTo(node.tensor(input), split), SWAPPED);
}

/** A result in the form that the first input has. */
function likeFirst(node: Call, y: Tensor): Tensor {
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
  const query = withHeads(node, 0, 'q_num_heads');
  const [keys, values] = [1, 2].map((input) => {
    const added = withHeads(node, input, 'kv_num_heads');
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
  const shared = count(query.shape[1]).map((head) => Math.floor((head * keys.shape[1]) / query.shape[1]));
  const scores = ops.mul(ops.matMul(query, takeAlong(keys, 1, shared), { transposeB: true }), scale);
  const capped = cap > 0 ? ops.mul(ops.tanh(ops.div(scores, cap)), cap) : scores;
  const mask = maskOf(node, query, keys.shape[2], past);
  const masked = mask ? ops.add(capped, mask) : capped;
  const weights = ops.softmax(masked);
  const stage = [scores, capped, masked, weights][node.attr('qk_matmul_output_mode', 0)];
  return [likeFirst(node, ops.matMul(weights, takeAlong(values, 1, shared))), keys, values, stage];
}

function rotaryEmbedding(node: Call): Result {
  const x = withHeads(node, 0, 'num_heads');
  const turned = node.attr('rotary_embedding_dim', 0) || x.shape[3];
  const [cos, sin] = [1, 2].map((input) => {
    const table = node.tensor(input);
    const rows = node.has(3) ? ops.gather(table, indicesOf(node.tensor(3), table.shape[0])) : table;
    return ops.expandDims(sliceAxis(rows, 2, 0, turned / 2), 1);
  });
  const [leading, axis] = [x.shape.slice(0, 3), node.flag('interleaved') ? 4 : 3];
  const [a, b] = ops.unstack(
    reshapeTo(sliceAxis(x, 3, 0, turned), [...leading, turned / 2].toSpliced(axis, 0, 2)),
    axis,
  );
  const y = reshapeTo(
    ops.stack([ops.sub(ops.mul(a, cos), ops.mul(b, sin)), ops.add(ops.mul(a, sin), ops.mul(b, cos))], axis),
    [...leading, turned],
  );
  return likeFirst(node, turned === x.shape[3] ? y : ops.concat([y, sliceAxis(x, 3, turned, x.shape[3] - turned)], 3));
}

export const ATTENTION: Rules = { Attention: widened(attention), RotaryEmbedding: widened(rotaryEmbedding) };
