// Matrix products, and the losses of a classifier.
import { invalid, sameShape, type Tensor } from '../../../../sdk/index.js';
import * as ops from '../../../../sdk/ops/index.js';
import { type Call, type Result, type Rules } from '../call.js';
import { Value, withLast } from '../value.js';
import { indicesOf, scalarOf, widened } from './shared.js';

/** `alpha` times the product of the first two inputs, either of which an attribute may transpose. */
export function scaledProduct(node: Call): Tensor {
  const product = ops.matMul(node.tensor(0), node.tensor(1), {
    transposeA: node.flag('transA'),
    transposeB: node.flag('transB'),
  });
  return node.attr('alpha', 1) === 1 ? product : ops.mul(product, node.attr('alpha'));
}

function gemm(node: Call): Result {
  if (node.value(0).rank !== 2 || node.value(1).rank !== 2) throw invalid('its first two inputs must be matrices.');
  const [product, beta] = [scaledProduct(node), node.attr('beta', 1)];
  if (!node.has(2) || beta === 0) return product;
  return ops.add(product, beta === 1 ? node.tensor(2) : ops.mul(node.tensor(2), beta));
}

/** A length of 1 broadcasts against the other axes of its label. */
function einsum(node: Call): Result {
  const equation = node.text('equation').replaceAll(' ', '');
  const [terms, operands] = [equation.split('->')[0].split(','), node.inputs.map((_, i) => node.tensor(i))];
  const labels = operands.map(({ shape }, i) => {
    const [front, back = ''] = terms.at(i)?.split('...') ?? [''];
    return shape.map(
      (_, axis) => front.at(axis) ?? (shape.length - axis <= back.length ? back.at(axis - shape.length) : undefined),
    );
  });
  const lengths = new Map<string | undefined, number>();
  operands.forEach(({ shape }, i) =>
    labels[i].forEach((label, axis) => label && shape[axis] !== 1 && lengths.set(label, shape[axis])),
  );
  const whole = operands.map((x, i) => {
    const shape = x.shape.map((length, axis) => (length === 1 ? (lengths.get(labels[i][axis]) ?? 1) : length));
    return sameShape(shape, x.shape) ? x : ops.broadcastTo(x, shape);
  });
  return ops.einsum(equation, ...whole);
}

/** @param logarithms Of the probabilities, with the classes last. */
function negativeLikelihood(node: Call, logarithms: Tensor): Tensor {
  const labels = node.tensor(1);
  const counts = node.node.attributes.has('ignore_index')
    ? ops.notEqual(labels, node.attr('ignore_index'))
    : ops.equal(labels, labels);
  const classes = indicesOf(ops.where(counts, labels, 0), logarithms.shape.at(-1)!);
  const picked = ops.gather(logarithms, classes, labels.shape.length, { batchDims: labels.shape.length });
  const weights = ops.where(counts, node.has(2) ? ops.gather(node.tensor(2), classes) : scalarOf(picked, 1), 0);
  const losses = ops.where(counts, ops.neg(ops.mul(picked, weights)), 0);
  const reduction = node.choice('reduction', 'mean', 'sum', 'none');
  return reduction === 'none'
    ? losses
    : reduction === 'sum'
      ? ops.sum(losses)
      : ops.div(ops.sum(losses), ops.sum(weights));
}

export const PRODUCTS: Rules = {
  MatMul: (node) => ops.matMul(node.tensor(0), node.tensor(1)),
  Gemm: gemm,
  Einsum: einsum,
  NegativeLogLikelihoodLoss: widened((node) =>
    negativeLikelihood(node, node.tensor(0, withLast(node.value(0).rank, 1))),
  ),
  SoftmaxCrossEntropyLoss: widened((node) => {
    const order = withLast(node.value(0).rank, 1);
    const logarithms = ops.logSoftmax(node.tensor(0, order));
    return [negativeLikelihood(node, logarithms), new Value(logarithms, order)];
  }),
};
