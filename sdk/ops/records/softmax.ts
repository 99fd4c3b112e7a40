// Softmax along the last axis, and the cross-entropy losses built on it.
import { FLOAT_TYPES, INDEX_TYPES } from '../../base/dtype.js';
import { broadcastShapes, formatShape, type Shape, type TensorSpec } from '../../base/shape.js';
import { invalid } from '../../base/status.js';
import { attr } from '../../contract/attrs.js';
import { defineOp, type OpInputs } from '../../contract/op.js';
import type { Tensor } from '../../contract/tensor.js';
import { accumulate, blank, elementsOf, stretched, type Elements } from './shared/elements.js';
import { sumTo } from './shared/elementwise.js';
import { positionsAlong } from './shared/picks.js';
import { int, ints, sample, tensorOf, values } from './shared/samples.js';
import { checkHasAxes, checkRank, checkShapeIs, indexType, input, likeFirstInput } from './shared/signature.js';
import * as ops from '../index.js';

const KEEP = { keepDims: true };
const T = attr.type(FLOAT_TYPES);

/** The log-softmax of each row, in double precision. */
function logProbabilities(logits: Elements, shape: Shape): Float64Array {
  const [result, classes] = [Float64Array.from(logits), shape.at(-1)!];
  for (let start = 0; start < result.length; start += classes) {
    const row = result.subarray(start, start + classes);
    const peak = row.reduce((a, b) => Math.max(a, b));
    const logTotal = Math.log(row.reduce((total, x) => total + Math.exp(x - peak), 0));
    for (let i = 0; i < classes; i++) row[i] = row[i] - peak - logTotal;
  }
  return result;
}

/** Logits with each row's largest at zero, so that exp cannot overflow. */
const shifted = (logits: Tensor) => ops.sub(logits, ops.max(logits, -1, KEEP));

const softmaxGradient = (dy: Tensor, y: Tensor) => ops.mul(y, ops.sub(dy, ops.sum(ops.mul(dy, y), -1, KEEP)));

const ROW_OP = {
  inputs: [input('logits')],
  attrs: { T },
  sharding: { axes: '..._->..._', piecewise: true },
  infer(op: OpInputs) {
    checkHasAxes(op.inputs[0], 1, 'logits');
    return likeFirstInput(op);
  },
  samples: (dtype: TensorSpec['dtype']) => [sample([values(dtype, [3, 7])]), sample([values(dtype, [2, 2, 5])])],
};

const softmax = defineOp({
  ...ROW_OP,
  name: 'Softmax',
  outputs: ['softmax'],
  reference: ({ inputs: [x] }) => [accumulate(x, (y) => y.set(logProbabilities(elementsOf(x), x.shape).map(Math.exp)))],
  decompose({ inputs: [x] }) {
    const weights = ops.exp(shifted(x));
    return [ops.div(weights, ops.sum(weights, -1, KEEP))];
  },
  gradient: ({ outputs: [y] }, [dy]) => [() => softmaxGradient(dy, y)],
});

const logSoftmax = defineOp({
  ...ROW_OP,
  name: 'LogSoftmax',
  outputs: ['logsoftmax'],
  reference: ({ inputs: [x] }) => [accumulate(x, (y) => y.set(logProbabilities(elementsOf(x), x.shape)))],
  decompose({ inputs }) {
    const x = shifted(inputs[0]);
    return [ops.sub(x, ops.log(ops.sum(ops.exp(x), -1, KEEP)))];
  },
  gradient: ({ outputs: [y] }, [dy]) => [() => ops.sub(dy, ops.mul(ops.exp(y), ops.sum(dy, -1, KEEP)))],
});

/** A loss for each row, and its gradient for the logits: the probabilities less the labels. */
function lossOutputs({ dtype }: TensorSpec, shape: Shape): TensorSpec[] {
  return [
    { dtype, shape: [shape[0]] },
    { dtype, shape },
  ];
}

/** The gradient through both outputs. The second has one only when a gradient is differentiated again. */
function logitsGradient(
  logits: Tensor,
  backprop: Tensor,
  [dLoss, dBackprop]: readonly Tensor[],
  arrived: readonly boolean[],
): Tensor {
  const throughLoss = ops.mul(ops.expandDims(dLoss, 1), backprop);
  return arrived[1] ? ops.add(throughLoss, softmaxGradient(dBackprop, ops.softmax(logits))) : throughLoss;
}

/** The log-softmax, with 0 for a class that both its logit and its label rule out. */
const countedLogs = (logits: Tensor, labels: Tensor) =>
  ops.where(ops.logicalAnd(ops.equal(labels, 0), ops.equal(logits, -Infinity)), 0, ops.logSoftmax(logits));

/** A class whose label is 0 adds nothing, even if its logit is -Infinity. TensorFlow gives NaN for that. */
const crossEntropy = defineOp({
  name: 'SoftmaxCrossEntropyWithLogits',
  sharding: { axes: '..._,..._->...,..._', piecewise: true },
  inputs: [input('features'), input('labels')],
  outputs: ['loss', 'backprop'],
  attrs: { T },
  infer({ inputs: [logits, labels] }) {
    const shape = broadcastShapes(logits.shape, labels.shape);
    if (shape.length !== 2)
      throw invalid(`the logits and labels broadcast to ${formatShape(shape)}. Give [batch, classes].`);
    return lossOutputs(logits, shape);
  },
  reference({ inputs, outputs }) {
    const { shape } = outputs[1];
    const [logs, labels] = [logProbabilities(stretched(inputs[0], shape), shape), stretched(inputs[1], shape)];
    return [
      accumulate(outputs[0], (loss) =>
        logs.forEach((log, i) => (loss[Math.floor(i / shape[1])] -= labels[i] === 0 ? 0 : labels[i] * log)),
      ),
      blank(outputs[1]).map((_, i) => Math.exp(logs[i]) - labels[i]),
    ];
  },
  decompose({ inputs: [logits, labels], outputs }) {
    const logs = ops.logSoftmax(ops.broadcastTo(logits, outputs[1].shape));
    const counted = ops.where(ops.equal(labels, 0), 0, logs);
    return [ops.neg(ops.sum(ops.mul(labels, counted), 1)), ops.sub(ops.exp(logs), labels)];
  },
  gradient({ inputs: [given, labels], outputs: [, backprop] }, upstream, arrived) {
    const logits = given.shape.at(-1) === backprop.shape[1] ? given : ops.broadcastTo(given, backprop.shape);
    const [dLoss, dBackprop] = upstream;
    return [
      () => sumTo(logitsGradient(logits, backprop, upstream, arrived), given.shape),
      () =>
        sumTo(
          ops.neg(ops.add(ops.mul(ops.expandDims(dLoss, 1), countedLogs(logits, labels)), dBackprop)),
          labels.shape,
        ),
    ];
  },
  samples: (dtype) => [
    sample([values(dtype, [2, 3]), tensorOf(dtype, [2, 3], [0, 1, 0, 0.25, 0.25, 0.5])]),
    sample([values(dtype, [3, 2]), tensorOf(dtype, [1, 2], [0.75, 0.25])]),
  ],
});

const sparseCrossEntropy = defineOp({
  name: 'SparseSoftmaxCrossEntropyWithLogits',
  sharding: { axes: 'b_,b->b,b_', piecewise: true },
  inputs: [input('features'), input('labels', 'Tlabels')],
  outputs: ['loss', 'backprop'],
  attrs: { T, Tlabels: attr.type(INDEX_TYPES, 'int64') },
  infer({ inputs: [logits, labels] }) {
    checkRank(logits, 2, 'the logits');
    checkShapeIs(labels, [logits.shape[0]], 'labels');
    if (logits.shape[1] === 0)
      throw invalid(`the logits have shape ${formatShape(logits.shape)}. Give at least one class.`);
    return lossOutputs(logits, logits.shape);
  },
  reference({ inputs: [logits, labels], outputs }) {
    const [logs, [batch, classes]] = [logProbabilities(elementsOf(logits), logits.shape), logits.shape];
    const loss = blank(outputs[0]);
    const backprop = accumulate(outputs[1], (differences) => {
      differences.set(logs.map(Math.exp));
      for (let row = 0; row < batch; row++) {
        const label = Number(labels.data[row]);
        if (label < 0 || label >= classes)
          throw invalid(`labels[${row}] is ${label}. Use a class from 0 to ${classes - 1}.`);
        loss[row] = -logs[row * classes + label];
        differences[row * classes + label] -= 1;
      }
    });
    return [loss, backprop];
  },
  // The gather fails on a label out of range, and never multiplies a masked logit by zero.
  decompose({ inputs: [logits, labels] }) {
    const logs = ops.logSoftmax(logits);
    const marks = ops.oneHot(labels, logits.shape[1], { dtype: logits.dtype });
    return [ops.neg(ops.gather(logs, labels, 1, { batchDims: 1 })), ops.sub(ops.exp(logs), marks)];
  },
  gradient: ({ inputs, outputs }, upstream, arrived) => [
    () => logitsGradient(inputs[0], outputs[1], upstream, arrived),
  ],
  samples: (dtype) => [sample([values(dtype, [3, 7]), ints(6, 0, 2)])],
});

// TensorFlow's losses take matrices alone. These two take any leading axes, and keep them apart.
const anyCrossEntropy = defineOp({
  name: 'CrossEntropy',
  sharding: { axes: '..._,..._->...', piecewise: true },
  inputs: [input('logits'), input('labels')],
  outputs: ['loss'],
  attrs: { T },
  composite: true,
  infer({ inputs: [logits, labels] }) {
    checkHasAxes(logits, 1, 'logits');
    return [{ dtype: logits.dtype, shape: broadcastShapes(logits.shape, labels.shape).slice(0, -1) }];
  },
  decompose({ inputs: [given, labels] }) {
    const logits =
      given.shape.at(-1) === 1 ? ops.broadcastTo(given, broadcastShapes(given.shape, labels.shape)) : given;
    return [ops.neg(ops.sum(ops.mul(labels, countedLogs(logits, labels)), -1))];
  },
  samples: (dtype) => [sample([values(dtype, [2, 2, 3]), tensorOf(dtype, [2, 3], [0, 1, 0, 0.25, 0.25, 0.5])])],
});

const isIgnored = (labels: Tensor, ignored: readonly number[]): Tensor | undefined =>
  ignored.length > 0
    ? ignored.map((label) => ops.equal(labels, label)).reduce((a, b) => ops.logicalOr(a, b))
    : undefined;
const zeroWhere = (condition: Tensor | undefined, x: Tensor) => (condition ? ops.where(condition, 0, x) : x);

const anySparseCrossEntropy = defineOp({
  name: 'SparseCrossEntropy',
  sharding: { axes: '..._,...->...', piecewise: true },
  inputs: [input('logits'), input('labels', 'Tlabels')],
  outputs: ['loss'],
  attrs: { T, Tlabels: indexType, ignored_labels: attr.ints([]) },
  composite: true,
  infer({ inputs: [logits, labels] }) {
    if (!logits.shape.at(-1))
      throw invalid(`the logits have shape ${formatShape(logits.shape)}. Give a last axis of at least one class.`);
    checkShapeIs(labels, logits.shape.slice(0, -1), 'labels');
    return [{ dtype: logits.dtype, shape: labels.shape }];
  },
  decompose({ inputs: [logits, labels], attrs }) {
    const [ignored, batchDims] = [isIgnored(labels, attrs.ignored_labels), labels.shape.length];
    const logs = ops.gather(ops.logSoftmax(logits), zeroWhere(ignored, labels), batchDims, { batchDims });
    return [zeroWhere(ignored, ops.neg(logs))];
  },
  gradient({ inputs: [logits, labels], attrs }, [dy]) {
    const [column, probabilities] = [ops.expandDims(labels, -1), ops.softmax(logits)];
    const ignored = isIgnored(column, attrs.ignored_labels);
    const classes = positionsAlong(logits.context, logits.shape, labels.shape.length);
    // The gather makes a label out of range fail the gradient, even if nothing reads the loss.
    const isLabel = ops.equal(ops.gather(classes, zeroWhere(ignored, column)), classes);
    const dx = ops.mul(ops.where(isLabel, ops.sub(probabilities, 1), probabilities), ops.expandDims(dy, -1));
    return [() => zeroWhere(ignored, dx)];
  },
  samples: (dtype) => [
    sample([values(dtype, [2, 2, 7]), tensorOf('int32', [2, 2], [6, -100, 2, 0])], { ignored_labels: [-100] }),
    sample([values(dtype, [5]), int(3)]),
  ],
});

export const SOFTMAX_OPS = [
  softmax,
  logSoftmax,
  crossEntropy,
  sparseCrossEntropy,
  anyCrossEntropy,
  anySparseCrossEntropy,
];
