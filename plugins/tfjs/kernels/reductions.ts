// Reductions, scans and normalisations.
import type * as Core from '@tensorflow/tfjs-core';
import { sizeOf, type Tensor } from '../../../sdk/index.js';
import * as ops from '../../../sdk/ops/index.js';
import { castTo, decline, float, numeric, type Mapping, type Mappings } from './mapping.js';

function reduction(reduce: (x: Tensor, axes: number[], options: ops.ReduceOptions) => Tensor): Mapping {
  return ({ x }, attrs: Core.SumAttrs & Partial<Core.MaxAttrs>, { tf }) => {
    const axes = tf.util.parseAxisParam(attrs.reductionIndices ?? attrs.axis, x.shape as number[]);
    return reduce(x, axes, { keepDims: Boolean(attrs.keepDims) });
  };
}

/** Where ours give NaN or an infinity for no elements, TF.js's differ. */
function ofSome(x: Tensor): Tensor {
  return sizeOf(x.shape) > 0 ? x : decline('the input is empty');
}

function position(find: typeof ops.argMax): Mapping {
  return ({ x }, { axis }: Core.ArgMaxAttrs) => find(numeric(x), axis ?? 0, { dtype: 'int32' });
}

/** For each element, the sum of the channels within `radius` of it. */
function nearbySum(x: Tensor, radius: number): Tensor {
  const lines = ops.reshape(x, [1, -1, x.shape.at(-1)!, 1]);
  const sums = ops.conv2d(lines, ops.ones(x.context, [1, 2 * radius + 1, 1, 1]), { padding: 'SAME' });
  return ops.reshape(sums, x.shape);
}

export const REDUCTIONS: Mappings = {
  Sum: reduction((x, ...rest) => ops.sum(numeric(x), ...rest)),
  Prod: reduction((x, ...rest) => ops.prod(numeric(x), ...rest)),
  Mean: reduction((x, ...rest) => ops.mean(float(ofSome(x)), ...rest)),
  Max: reduction((x, ...rest) => castTo(ops.max(numeric(ofSome(x)), ...rest), x.dtype)),
  Min: reduction((x, ...rest) => castTo(ops.min(numeric(ofSome(x)), ...rest), x.dtype)),
  All: reduction(ops.all),
  Any: reduction(ops.any),
  ArgMax: position(ops.argMax),
  ArgMin: position(ops.argMin),
  Cumsum: ({ x }, { axis, exclusive, reverse }: Core.CumsumAttrs) =>
    ops.cumsum(numeric(x), axis, { exclusive, reverse }),
  Cumprod: ({ x }, { axis, exclusive, reverse }: Core.CumprodAttrs) =>
    ops.cumprod(numeric(x), axis, { exclusive, reverse }),
  TopK: ({ x }, { k }: Core.TopKAttrs, { ctx }) => ctx.execute('TopKV2', [x, k]),
  Softmax: ({ logits }, { dim }: Core.SoftmaxAttrs) => ops.softmax(logits, dim),
  LRN: ({ x }, { depthRadius: radius, bias, alpha, beta }: Core.LRNAttrs) =>
    ops.localResponseNorm(x, { radius, bias, alpha, beta }),
  LRNGrad({ x, y, dy }, attrs: Core.LRNGradAttrs) {
    const { depthRadius, bias, alpha, beta } = attrs;
    const norm = ops.add(ops.mul(nearbySum(ops.square(x), depthRadius), alpha), bias);
    const shared = nearbySum(ops.div(ops.mul(dy, y), norm), depthRadius);
    return ops.sub(ops.mul(dy, ops.pow(norm, -beta)), ops.mul(ops.mul(x, shared), 2 * alpha * beta));
  },
};
