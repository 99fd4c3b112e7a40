// Scaled dot-product attention on `[batch, heads, length, depth]`, and its backward pass.
import { FLOAT_TYPES, widen, type DType } from '../../base/dtype.js';
import { formatShape, type Shape, type TensorSpec } from '../../base/shape.js';
import { invalid } from '../../base/status.js';
import { attr, type AttrsOf } from '../../contract/attrs.js';
import { defineOp, type OpInputs, type OpSample } from '../../contract/op.js';
import type { Tensor } from '../../contract/tensor.js';
import { callAll, STANDARD_PREFIX } from '../functions/call.js';
import * as ops from '../index.js';
import { convert, sumTo } from './shared/elementwise.js';
import { lowerTriangle } from './shared/picks.js';
import { sample, tensorOf, values } from './shared/samples.js';
import { checkShapeIs, input } from './shared/signature.js';

const KEEP = { keepDims: true };
const NAMES = ['query', 'key', 'value'];
/** A list of one mask, or of none. */
const MASK = { name: 'mask', type: 'Tmask', count: 'N' };
const ATTRS = {
  T: attr.type(FLOAT_TYPES),
  Tmask: attr.type([...FLOAT_TYPES, 'bool'], 'float32'),
  N: attr.int(0, 0),
  scale: attr.float(),
  // The last query lines up with the last key, as when earlier keys come from a cache.
  causal: attr.bool(false),
};
type AttentionAttrs = AttrsOf<typeof ATTRS>;

/** Checks a call, and gives the shape of the attention's result. */
function resultShape(inputs: readonly TensorSpec[], mask: TensorSpec | undefined, { N, scale }: AttentionAttrs): Shape {
  const [q, k, v] = inputs.map(({ shape }) => shape);
  const refuse = (remedy: string): never => {
    throw invalid(`the query, key and value have shapes ${[q, k, v].map(formatShape).join(', ')}. ${remedy}.`);
  };
  if ([q, k, v].some(({ length }) => length !== 4)) refuse('Give [batch, heads, length, depth] for each');
  if (q[0] !== k[0] || q[3] !== k[3]) refuse('Give the query and the key one batch and one depth');
  if ([0, 1, 2].some((axis) => k[axis] !== v[axis]))
    refuse('Give the key and the value the same batch, heads and length');
  if (q[1] !== k[1] && q[1] % k[1] !== 0) refuse("Give the query a multiple of the key's heads");
  if (N > 1) throw invalid(`${N} masks were given. Combine them into one.`);
  if (!Number.isFinite(scale)) throw invalid(`scale is ${scale}. Give a finite number.`);
  const scores = q.with(3, k[2]);
  if (
    mask?.shape.some(
      (length, axis, { length: rank }) => rank > 4 || (length !== 1 && length !== scores.at(axis - rank)),
    )
  )
    throw invalid(
      `the mask has shape ${formatShape(mask.shape)}. Give one that broadcasts to [batch, heads, queries, keys], here ${formatShape(scores)}.`,
    );
  return q.with(3, v[3]);
}

/** Puts the query heads that share a key head one below another, so that keys and values are never repeated. */
function stacked(x: Tensor, key: Tensor): Tensor {
  const [[batch, heads, length, depth], shared] = [x.shape, key.shape[1]];
  return heads === shared ? x : ops.reshape(x, [batch, shared, (heads / shared) * length, depth]);
}

/** Each head of `x` times the matrix of its key head in `y`. */
function byHead(x: Tensor, y: Tensor, transposeB = false): Tensor {
  const product = ops.matMul(stacked(x, y), y, { transposeB });
  return x.shape[1] === y.shape[1] ? product : ops.reshape(product, x.shape.with(3, product.shape[3]));
}

/**
 * The softmax of the scores. A query that may see no key is let see them all, which keeps NaN out, and `blank` zeroes its
 * row of a result. Such queries are found in the mask, which is usually far smaller than the scores.
 */
function weightsOf(query: Tensor, key: Tensor, mask: Tensor | undefined, { scale, causal }: AttentionAttrs) {
  const scores = byHead(ops.mul(query, scale), key, true);
  const [queries, keys] = scores.shape.slice(2);
  const isAdditive = mask !== undefined && mask.dtype !== 'bool';
  let seen = mask && isAdditive ? ops.notEqual(mask, -Infinity) : mask;
  if (causal && queries > 1) {
    const earlier = lowerTriangle(query.context, scores.shape, keys - queries);
    seen = seen ? ops.logicalAnd(seen, earlier) : earlier;
  }
  const biased = isAdditive ? ops.add(scores, convert(mask, query.dtype)) : scores;
  const seesAny = seen && (mask || queries > keys) && (seen.shape.length > 0 ? ops.any(seen, -1, KEEP) : seen);
  const hidden = seesAny ? ops.where(seesAny, ops.fill(query.context, [], -Infinity, query.dtype), 0) : -Infinity;
  return {
    weights: ops.softmax(seen ? ops.where(seen, biased, hidden) : biased),
    blank: (x: Tensor) => (seesAny ? ops.where(seesAny, x, 0) : x),
  };
}

/** The gradient of the scores, with the weights and the upstream gradient that it came from. */
function scoreGradient([query, key, value, upstream, mask]: readonly Tensor[], attrs: AttentionAttrs) {
  const { weights, blank } = weightsOf(query, key, mask, attrs);
  const dy = blank(upstream);
  const dWeights = byHead(dy, value, true);
  return { weights, dy, dScores: ops.mul(weights, ops.sub(dWeights, ops.sum(ops.mul(dWeights, weights), -1, KEEP))) };
}

/** Batches and heads may be split, and queries too unless their position matters. */
function attentionRule({ inputs, attrs }: OpInputs<AttentionAttrs>, isBackward: boolean): string {
  const [queries, keys] = [attrs.causal ? 'bh__' : 'bhq_', 'bh__'];
  const mask = attrs.N > 0 ? [queries.slice(4 - inputs.at(-1)!.shape.length)] : [];
  const given = [queries, keys, keys, ...(isBackward ? [queries] : []), ...mask];
  return `${given.join()}->${given.slice(0, isBackward ? 3 : 1).join()}`;
}

function samples(dtype: DType, isBackward: boolean): OpSample[] {
  const call = (heads: number, queries: number, causal: boolean, ...mask: OpSample['inputs']) => {
    const shapes = [
      [2, heads, queries, 4],
      [2, 2, 3, 4],
      [2, 2, 3, 5],
      [2, heads, queries, 5],
    ];
    const inputs = shapes.slice(0, isBackward ? 4 : 3).map((shape, i) => values(dtype, shape, i % 3));
    return sample([...inputs, ...mask], { scale: 0.5, causal });
  };
  return [
    call(2, 3, false),
    call(4, 2, true),
    call(2, 3, false, tensorOf('bool', [3, 3], [1, 0, 1, 0, 0, 0, 0, 1, 1])),
    call(2, 4, true, values(dtype, [2, 1, 3])),
  ];
}

const attentionGrad = defineOp({
  name: 'AttentionGrad',
  sharding: (op) => attentionRule(op, true),
  inputs: [...[...NAMES, 'dy'].map((name) => input(name)), MASK],
  outputs: NAMES.map((name) => `d${name}`),
  attrs: ATTRS,
  composite: true,
  infer({ inputs, attrs }) {
    checkShapeIs(inputs[3], resultShape(inputs, inputs[4], attrs), 'dy');
    return inputs.slice(0, 3).map(({ dtype, shape }) => ({ dtype, shape }));
  },
  decompose({ inputs, attrs }) {
    const [[query, key], { weights, dy, dScores }] = [inputs, scoreGradient(inputs, attrs)];
    const overQueries = (x: Tensor, y: Tensor) => ops.matMul(stacked(x, key), stacked(y, key), { transposeA: true });
    return [
      ops.mul(byHead(dScores, key), attrs.scale),
      overQueries(dScores, ops.mul(query, attrs.scale)),
      overQueries(weights, dy),
    ];
  },
  samples: (dtype) => samples(dtype, true),
});

const attention = defineOp({
  name: 'Attention',
  sharding: (op) => attentionRule(op, false),
  inputs: [...NAMES.map((name) => input(name)), MASK],
  attrs: ATTRS,
  composite: true,
  infer: ({ inputs, attrs }) => [{ dtype: attrs.T, shape: resultShape(inputs, inputs[3], attrs) }],
  decompose({ inputs: [query, key, value, mask], attrs }) {
    const { weights, blank } = weightsOf(query, key, mask, attrs);
    return [blank(byHead(weights, value))];
  },
  gradient({ inputs, attrs }, [dy]) {
    const [operands, mask] = [inputs.toSpliced(3, 0, dy), inputs[3]];
    const gradients = callAll(`${STANDARD_PREFIX}AttentionGrad`, operands, attrs).map((gradient) => () => gradient);
    if (!mask || mask.dtype === 'bool') return gradients;
    const wide = () => operands.map((x) => convert(x, widen(x.dtype)));
    return [...gradients, () => convert(sumTo(scoreGradient(wide(), attrs).dScores, mask.shape), mask.dtype)];
  },
  samples: (dtype) => samples(dtype, false),
});

export const ATTENTION_OPS = [attention, attentionGrad];
