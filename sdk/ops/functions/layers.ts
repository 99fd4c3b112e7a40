// Matrix products, biases, normalization and losses.
import { isTensor, isVariable, type Operand, type Tensor } from '../../contract/tensor.js';
import { call, callAll, callComposite, contextOf, known, lengthAt, rankOf, seedOf, STANDARD_PREFIX } from './call.js';

export interface MatMulOptions {
  /** Swaps the last two axes of `a` first, at no cost. */
  readonly transposeA?: boolean;
  /** Swaps the last two axes of `b` first, at no cost. */
  readonly transposeB?: boolean;
}

/** The matrix product over the last two axes. Any axes before those broadcast. A vector counts as a row on the left and a column on the right, and the result lacks that axis. */
export function matMul(a: Operand, b: Operand, options?: MatMulOptions): Tensor {
  const { transposeA, transposeB } = known('matMul', options, 'transposeA', 'transposeB');
  if (rankOf(a) === 1 || rankOf(b) === 1) return withVectors(a, b, transposeA, transposeB);
  return rankOf(a) > 2 || rankOf(b) > 2
    ? call('BatchMatMulV2', [a, b], { adj_x: transposeA, adj_y: transposeB })
    : call('MatMul', [a, b], { transpose_a: transposeA, transpose_b: transposeB });
}

function withVectors(a: Operand, b: Operand, transposeA?: boolean, transposeB?: boolean): Tensor {
  const [isRow, isColumn] = [rankOf(a) === 1, rankOf(b) === 1];
  const asRow = (x: Operand) => (isTensor(x) || isVariable(x) ? call('ExpandDims', [x, 0]) : ([x] as Operand));
  return contextOf('MatMul', [a, b]).tidy(() => {
    const options = { transposeA: !isRow && transposeA, transposeB: isColumn || transposeB };
    const product = matMul(isRow ? asRow(a) : a, isColumn ? asRow(b) : b, options);
    return call('Squeeze', [product], { squeeze_dims: [...(isRow ? [-2] : []), ...(isColumn ? [-1] : [])] });
  });
}

/** The result of an equation that names none: any ellipsis, then the labels that occur once, sorted. */
function impliedResult(equation: string): string {
  const labels = equation.replace(/[., ]/g, '');
  const single = [...new Set(labels)].filter((label) => labels.indexOf(label) === labels.lastIndexOf(label));
  return (equation.includes('...') ? '...' : '') + single.sort().join('');
}

/**
 * Sums of products in Einstein's notation, such as `'bij,kj->bki'`. `...` stands for axes that broadcast. More than two
 * operands are multiplied from left to right. Without `->`, the result has the labels that occur once, in alphabetical
 * order with capitals first.
 */
export function einsum(equation: string, ...operands: Operand[]): Tensor {
  if (typeof equation === 'string' && !equation.includes('->')) equation += `->${impliedResult(equation)}`;
  const [left, result, extra] = typeof equation === 'string' ? equation.replaceAll(' ', '').split('->') : [''];
  const [a, b, ...others] = left.split(',');
  if (operands.length < 3 || others.length !== operands.length - 2 || result === undefined || extra !== undefined)
    return callComposite('Einsum', operands, { equation });
  const later = others.join() + result;
  const kept = [...new Set((a + b).match(/\.\.\.|./g))]
    .filter((label) => label === '...' || later.includes(label))
    .join('');
  const context = contextOf('Einsum', operands);
  const like = operands.find((operand) => isTensor(operand) || isVariable(operand))!;
  using first = context.execute(`${STANDARD_PREFIX}Einsum`, operands.slice(0, 2), {
    equation: `${a},${b}->${kept}`,
    T: like.dtype,
  })[0];
  return einsum(`${kept},${others.join()}->${result}`, first, ...operands.slice(2));
}

/** Adds the vector `bias` along the last axis, or along axis 1 for `NCHW`. */
export function biasAdd(x: Operand, bias: Operand, options?: { dataFormat?: 'NHWC' | 'NCHW' }): Tensor {
  return call('BiasAdd', [x, bias], { data_format: known('biasAdd', options, 'dataFormat').dataFormat });
}

export interface BatchNormOptions {
  readonly scale: Operand;
  readonly offset: Operand;
  /** The running mean. Training may leave it out, unless there is an `averageFactor`. */
  readonly mean?: Operand;
  /** The running variance; like `mean`. */
  readonly variance?: Operand;
  /** Added to the variance; 0.0001 by default. */
  readonly epsilon?: number;
  /** Normalizes by the statistics of this batch instead of the running ones. */
  readonly training?: boolean;
  /** In training, the weight of this batch in the statistics that are returned; 1 by default. */
  readonly averageFactor?: number;
}

/** Normalizes each channel of an NHWC batch. Gives the result, and the running statistics after this batch. */
export function batchNorm(x: Operand, given: BatchNormOptions): { y: Tensor; mean: Tensor; variance: Tensor } {
  const options = known(
    'batchNorm',
    given,
    'scale',
    'offset',
    'mean',
    'variance',
    'epsilon',
    'training',
    'averageFactor',
  );
  const inputs = [x, ...[options.scale, options.offset, options.mean, options.variance].map((vector) => vector ?? [])];
  const [y, mean, variance, ...reserved] = callAll('FusedBatchNormV3', inputs, {
    epsilon: options.epsilon,
    is_training: options.training ?? false,
    exponential_avg_factor: options.averageFactor,
  });
  for (const tensor of reserved) tensor.dispose();
  return { y, mean, variance };
}

function lossOf([loss, backprop]: Tensor[]): Tensor {
  backprop.dispose();
  return loss;
}

/** The loss of each row of `[..., classes]` logits, against rows of probabilities. A class with label 0 adds nothing, even at -Infinity. */
export function softmaxCrossEntropy(logits: Operand, labels: Operand): Tensor {
  if (Math.max(rankOf(logits), rankOf(labels)) !== 2) return callComposite('CrossEntropy', [logits, labels]);
  return lossOf(callAll('SoftmaxCrossEntropyWithLogits', [logits, labels]));
}

/** The loss of each row of `[..., classes]` logits, against one class index per row. A row labelled `ignoreLabel` has loss 0 and no gradient. */
export function sparseSoftmaxCrossEntropy(
  logits: Operand,
  labels: Operand,
  options?: { ignoreLabel?: number },
): Tensor {
  const { ignoreLabel } = known('sparseSoftmaxCrossEntropy', options, 'ignoreLabel');
  if (ignoreLabel === undefined && rankOf(logits) === 2)
    return lossOf(callAll('SparseSoftmaxCrossEntropyWithLogits', [logits, labels]));
  return callComposite('SparseCrossEntropy', [logits, labels], {
    ignored_labels: ignoreLabel === undefined ? [] : [ignoreLabel],
  });
}

export interface NormOptions {
  /** Added under the square root; 0.00001 by default. */
  readonly epsilon?: number;
}

/** Gives each row along the last axis mean 0 and variance 1, and then applies the vectors `scale` and `bias`. */
export const layerNorm = (x: Operand, scale: Operand, bias: Operand, options?: NormOptions): Tensor =>
  callComposite('LayerNorm', [x, scale, bias], known('layerNorm', options, 'epsilon'));
/** Divides each row along the last axis by its root mean square, and multiplies by the vector `scale`. */
export const rmsNorm = (x: Operand, scale: Operand, options?: NormOptions): Tensor =>
  callComposite('RmsNorm', [x, scale], known('rmsNorm', options, 'epsilon'));

/** Zeroes each element with probability `rate`, and divides the others by `1 - rate`. `seed` is as for `randomUniform`. */
export const dropout = (x: Operand, rate: number, seed: Operand): Tensor =>
  callComposite('Dropout', [x, seedOf('Dropout', seed)], { rate });

export interface AttentionOptions {
  /** Hides later keys. The last query lines up with the last key, so earlier keys may come from a cache. */
  readonly causal?: boolean;
  /** Broadcasts to `[batch, heads, queries, keys]`. Bools are true where a key is seen; floats are added to the scores. */
  readonly mask?: Operand;
  /** Multiplies the scores; `1 / sqrt(depth)` by default. */
  readonly scale?: number;
}

/**
 * `softmax(q kᵀ * scale) v`, on `[batch, heads, length, depth]`. `k` and `v` may have fewer heads, each shared by
 * neighbouring heads of `q`. A query that sees no key gives zeros.
 */
export function attention(q: Operand, k: Operand, v: Operand, options?: AttentionOptions): Tensor {
  const {
    causal,
    mask,
    scale = 1 / Math.sqrt(Math.max(lengthAt(q, 3) ?? 1, 1)),
  } = known('attention', options, 'causal', 'mask', 'scale');
  return callComposite('Attention', mask === undefined ? [q, k, v] : [q, k, v, mask], { causal, scale });
}

export interface LocalResponseOptions {
  /** How many channels on each side count; 5 by default. */
  readonly radius?: number;
  /** 1 by default. */
  readonly bias?: number;
  /** 1 by default. */
  readonly alpha?: number;
  /** 0.5 by default. */
  readonly beta?: number;
}

/** `x / (bias + alpha * s) ** beta` for images, where `s` is the sum of the squares of the nearby channels. */
export function localResponseNorm(x: Operand, options?: LocalResponseOptions): Tensor {
  const { radius, ...attrs } = known('localResponseNorm', options, 'radius', 'bias', 'alpha', 'beta');
  return callComposite('LRN', [x], { depth_radius: radius, ...attrs });
}
