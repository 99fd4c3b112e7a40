// The layers that ONNX Runtime's optimizer and model builder put in transformers.
import {
  checkShape,
  formatSpec,
  invalid,
  sizeOf,
  StatusError,
  type Operand,
  type Tensor,
} from '../../../../sdk/index.js';
import * as ops from '../../../../sdk/ops/index.js';
import type { Call, Result, Rules } from '../call.js';
import { count, reshapeTo } from '../value.js';
import { attendInStages, likeFirst, rotate, withHeads } from './attention.js';
import { normalizeRows } from './normalization.js';
import { castTo, ofForm, padOrCrop, plus, rowsOf, scalarOf, widened } from './shared.js';

const positions = ({ ctx }: Call, length: number): Tensor => ops.range(ctx, 0, length, 1, 'int32');
const scaleOf = (node: Call, query: Tensor): number => node.attr('scale', 0) || query.shape[3] ** -0.5;

/** As `rowsOf`, but a negative index fails too. */
const lookUp = (table: Tensor, indices: Tensor): Tensor =>
  rowsOf(table, ops.where(ops.less(indices, 0), table.shape[0], indices));

/** What to add to the scores for padding. The mask has a flag for each key, or each example's end and then perhaps its start. */
function paddingOf(node: Call, given: Tensor, query: Tensor, keys: number): Tensor {
  const [[batch], { shape }] = [query.shape, given];
  let seen: Tensor;
  if (shape.length === 1 && [batch, 2 * batch].includes(shape[0])) {
    const [end, start = 0]: Operand[] = ops.split(reshapeTo(given, [shape[0], 1, 1, 1]), shape[0] / batch);
    seen = ops.logicalAnd(ops.less(positions(node, keys), end), ops.greaterEqual(positions(node, keys), start));
  } else if (shape.length === 2 || shape.length === 3) {
    seen = reshapeTo(ops.greater(given, 0), [shape[0], 1, shape.length === 3 ? shape[1] : 1, shape.at(-1)!]);
  } else {
    throw new StatusError(
      'UNIMPLEMENTED',
      `a mask of ${formatSpec(given)} is not supported. Give one of [batch, keys].`,
    );
  }
  return ops.where(seen, scalarOf(query, 0), node.attr('mask_filter_value', -10_000));
}

/** Gives the result, and the keys and values with those of the `past` before them. @param masks The inputs for padding and for a bias. */
function attend(
  node: Call,
  projected: readonly Tensor[],
  past: readonly Tensor[],
  masks: readonly [number, number],
): Tensor[] {
  const [query, ...added] = projected.map((x) => withHeads(x, () => node.count('num_heads')));
  const causal = node.flag('unidirectional');
  if (causal && added[0].shape[2] !== query.shape[2])
    throw new StatusError('UNIMPLEMENTED', 'unidirectional attention to another sequence is not supported.');
  const [keys, values] = added.map((x, i) => (past.length > 0 ? ops.concat([past[i], x], 2) : x));
  const padding = node.has(masks[0]) ? paddingOf(node, node.tensor(masks[0]), query, keys.shape[2]) : undefined;
  const mask = padding ? plus(node, padding, masks[1]) : node.optional(masks[1]);
  return [
    likeFirst(node, ops.attention(query, keys, values, { scale: scaleOf(node, query), causal, mask })),
    keys,
    values,
  ];
}

/** It has the projections inside. */
function attention(node: Call): Result[] {
  const all = plus(node, ops.matMul(node.tensor(0), node.tensor(1)), 2);
  const projected = ops.split(all, node.ints('qkv_hidden_sizes') ?? 3, 2);
  if (projected.length !== 3) throw invalid(`qkv_hidden_sizes has ${projected.length} sizes, but must have three.`);
  const [y, ...present] = attend(node, projected, node.has(4) ? ops.unstack(node.tensor(4)) : [], [3, 5]);
  return node.wants(1) ? [y, ops.stack(present)] : [y];
}

function multiHeadAttention(node: Call): Result[] {
  if (!node.has(1) || !node.has(2) || node.value(0).rank !== 3)
    throw new StatusError('UNIMPLEMENTED', 'packed queries, keys and values are not supported. Give three inputs.');
  const given = count(3).map((input) => node.tensor(input));
  const widths = given.map(({ shape }) => (shape.length === 4 ? shape[1] * shape[3] : shape[2]));
  const biases = node.has(3) ? ops.split(node.tensor(3), widths) : undefined;
  // Keys and values that have their heads already are an earlier call's, which added their biases.
  const projected = given.map((x, i) => (biases && x.shape.length === 3 ? ops.add(x, biases[i]) : x));
  return attend(node, projected, node.has(6) || node.has(7) ? [node.tensor(6), node.tensor(7)] : [], [4, 5]);
}

/** @param tables The first of the two inputs that hold cosines and sines. @param places `[batch, length]`. */
function rotated(node: Call, x: Tensor, tables: number, places: Tensor, isInterleaved: boolean): Tensor {
  const angles = [tables, tables + 1].map((input) => lookUp(node.tensor(input), places));
  const [turned, stated] = [2 * node.value(tables).shape[1], node.attr('rotary_embedding_dim', 0)];
  if (stated === 0 || stated === turned) return rotate(x, angles, turned, isInterleaved);
  throw invalid(`rotary_embedding_dim is ${stated}, but the tables have angles for ${turned} elements.`);
}

/** `[1, length]`: the positions from the first element of `start` on. */
function placesFrom(node: Call, start: Tensor, length: number): Tensor {
  const first = ops.slice(reshapeTo(start, [1, sizeOf(start.shape)]), [0, 0], [1, 1]);
  return ops.add(first, castTo(positions(node, length), start.dtype));
}

function rotaryEmbedding(node: Call): Result {
  const heads = (): number => node.attr('num_heads', 0) || node.value(0).shape[2] / (2 * node.value(2).shape[1]);
  const x = withHeads(node.tensor(0), heads);
  const places = sizeOf(node.value(1).shape) === 1 ? placesFrom(node, node.tensor(1), x.shape[2]) : node.tensor(1);
  return likeFirst(node, rotated(node, x, 2, places, node.flag('interleaved')));
}

/**
 * A cache of `slots` entries: each example's first `before` old ones, the added ones, and zeros. An example whose entries
 * are not all there, or do not fit, fails the result.
 */
function extended(node: Call, old: Tensor | undefined, added: Tensor, before: Tensor, slots: number): Tensor {
  const [kept, length, slot] = [old?.shape[2] ?? 0, added.shape[2], positions(node, slots)];
  const blank = ops.zeros(node.ctx, added.shape.with(2, 1), added.dtype);
  const source = ops.where(ops.less(slot, before), slot, ops.add(ops.minimum(ops.sub(slot, before), length), kept));
  const fits = ops.equal(before, ops.clipByValue(before, 0, Math.min(kept, slots - length)));
  return ops.gather(ops.concat([...(old ? [old] : []), added, blank], 2), ops.where(fits, source, -1), 2, {
    batchDims: 1,
  });
}

/** Causal attention with a cache that either grows, or has a fixed size. Each example has a length of its own. */
function groupQueryAttention(node: Call): Result[] {
  const [heads, keyHeads, total] = [node.count('num_heads'), node.count('kv_num_heads'), node.number(6)];
  const [given, key, value] = node.has(1)
    ? [heads, keyHeads, keyHeads].map((each, input) => withHeads(node.tensor(input), () => each))
    : ops.split(
        withHeads(node.tensor(0), () => heads + 2 * keyHeads),
        [heads, keyHeads, keyHeads],
        1,
      );
  const [batch, , length] = given.shape;
  if (key.shape[2] !== length)
    throw new StatusError(
      'UNIMPLEMENTED',
      'keys that are shared with another layer are not supported. Give one for each query.',
    );
  const [slots] = checkShape([Math.max(total, node.has(3) ? node.value(3).shape[2] : 0)], 'the cache');
  if (total < length) throw invalid(`total_sequence_length is ${total}, but there are ${length} new tokens.`);
  const last = reshapeTo(node.tensor(5), [batch, 1]);
  // The examples of a first prompt all begin at 0, and the shorter ones are padded at the end.
  const before = total === length ? ops.minimum(last, 0) : ops.sub(last, length - 1);
  const places = ops.add(before, positions(node, length));
  const stated = node.optional(9);
  const angles = stated && total === length ? placesFrom(node, stated, length) : (stated ?? places);
  const turn = (x: Tensor): Tensor =>
    node.flag('do_rotary') ? rotated(node, x, 7, angles, node.flag('rotary_interleaved')) : x;
  const [query, keys, values] = [
    turn(given),
    extended(node, node.optional(3), turn(key), before, slots),
    extended(node, node.optional(4), value, before, slots),
  ];

  const [slot, window] = [positions(node, slots), node.attr('local_window_size', -1)];
  const byQuery = (x: Tensor): Tensor => reshapeTo(x, [batch, 1, length, 1]);
  const earlier = ops.lessEqual(slot, byQuery(ops.minimum(places, last)));
  const seen =
    window < 0 ? earlier : ops.logicalAnd(earlier, ops.less(ops.sub(byQuery(places), slot), Math.min(window, slots)));
  const bias = node.optional(10);
  if (bias && (bias.shape.length !== 4 || bias.shape[3] < total))
    throw invalid(`the bias is ${formatSpec(bias)}, but must be [batch, heads, queries, ${total}].`);
  // A bias need not reach the slots that are not in use.
  const whole =
    bias &&
    padOrCrop(bias, [
      [0, 0],
      [0, 0],
      [0, 0],
      [0, slots - bias.shape[3]],
    ]);
  const mask = ops.where(seen, whole ?? scalarOf(query, 0), -Infinity);
  const [scale, cap] = [scaleOf(node, query), node.attr('softcap', 0)];
  const y =
    cap > 0
      ? ops.where(ops.any(seen, -1, { keepDims: true }), attendInStages(query, keys, values, scale, cap, mask)[0], 0)
      : ops.attention(query, keys, values, { scale, mask });
  return [likeFirst(node, y), keys, values];
}

/** Gives the norm of the summed embeddings, each example's number of tokens, and that sum. */
function embeddings(node: Call): Result[] {
  const [batch, length] = node.value(0).shape;
  const places = node.optional(8) ?? positions(node, length);
  const placed = ops.add(lookUp(node.tensor(2), node.tensor(0)), lookUp(node.tensor(3), places));
  const sum = node.has(1) ? ops.add(placed, lookUp(node.tensor(4), node.tensor(1))) : placed;
  const tokens = node.has(7)
    ? ops.sum(ops.cast(ops.equal(node.tensor(7), 1), 'int32'), 1)
    : ops.zeros(node.ctx, [batch], 'int32');
  return [
    normalizeRows(node.with([sum, node.inputs[5], node.inputs[6]]), 2, node.attr('epsilon', 1e-12), true),
    tokens,
    sum,
  ];
}

const ATTENTION = ['num_heads', 'scale', 'unidirectional', 'mask_filter_value'];

export const TRANSFORMERS: Rules = {
  Attention: ofForm(
    {
      inputs: 6,
      outputs: 2,
      attributes: [...ATTENTION, 'qkv_hidden_sizes'],
      idle: { do_rotary: 0, rotary_embedding_dim: 0, past_present_share_buffer: 0 },
    },
    widened(attention),
  ),
  MultiHeadAttention: ofForm({ inputs: 8, outputs: 3, attributes: ATTENTION }, widened(multiHeadAttention)),
  GroupQueryAttention: ofForm(
    {
      inputs: 11,
      outputs: 3,
      attributes: [
        'num_heads',
        'kv_num_heads',
        'scale',
        'softcap',
        'local_window_size',
        'do_rotary',
        'rotary_interleaved',
        'qk_norm_epsilon',
      ],
      idle: {
        causal: 1,
        smooth_softmax: [0, -1],
        sliding_window_cache: 0,
        kv_cache_bit_width: 0,
        qk_output: 0,
        k_quant_type: 'NONE',
        v_quant_type: 'NONE',
      },
    },
    widened(groupQueryAttention),
  ),
  RotaryEmbedding: ofForm(
    {
      inputs: 4,
      outputs: 1,
      attributes: ['num_heads', 'rotary_embedding_dim', 'interleaved'],
      idle: { scale: 1, is_packed_batching: 0 },
    },
    widened(rotaryEmbedding),
  ),
  EmbedLayerNormalization: ofForm({ inputs: 9, outputs: 3, attributes: ['epsilon', 'mask_index_type'] }, embeddings),
};
