// Reductions, scans and softmax.
import { isFloat, normalizeAxis, sizeOf, type Tensor } from '../../../../sdk/index.js';
import * as ops from '../../../../sdk/ops/index.js';
import { type Call, type Result, type Rule, type Rules } from '../call.js';
import { count, reshapeTo, Value, withLast } from '../value.js';
import { widened } from './shared.js';
import { reshaped } from './shapes.js';

type Reduce = (x: Tensor, axes: number[]) => Tensor;

const KEEP = { keepDims: true };
const plain =
  (reduction: typeof ops.sum, ofBools = reduction): Reduce =>
  (x, axes) =>
    axes.length === 0 ? x : (x.dtype === 'bool' ? ofBools : reduction)(x, axes, KEEP);
export const [sumOf, meanOf, maxOf] = [plain(ops.sum), plain(ops.mean), plain(ops.max, ops.any)];

/** Integers are computed as floats, and truncated. */
const inFloats =
  (reduce: Reduce): Reduce =>
  (x, axes) =>
    isFloat(x.dtype) ? reduce(x, axes) : ops.cast(reduce(ops.cast(x, 'float64'), axes), x.dtype);

function logSumExp(x: Tensor, axes: number[]): Tensor {
  const largest = ops.stopGradient(maxOf(x, axes));
  const shift = ops.where(ops.isFinite(largest), largest, 0);
  return ops.add(ops.log(sumOf(ops.exp(ops.sub(x, shift)), axes)), shift);
}

/** The result of a reduction that has kept its axes, without them unless `keepdims` is set. */
function withoutAxes(node: Call, result: Value, axes: readonly number[]): Value {
  return node.flag('keepdims', true)
    ? result
    : reshaped(
        node,
        result,
        result.shape.filter((_, axis) => !axes.includes(axis)),
      );
}

function reduction(reduce: Reduce): Rule {
  return widened((node) => {
    const { x, at, wrap } = node.asStored(0);
    const given = node.list(1, 'axes') ?? [];
    const all = node.flag('noop_with_empty_axes') ? [] : count(x.shape.length);
    const axes = given.length > 0 ? [...new Set(given.map((axis) => normalizeAxis(axis, x.shape.length)))] : all;
    return withoutAxes(node, wrap(reduce(x, axes.map(at))), axes);
  });
}

function globalPool(reduce: (x: Tensor, axes: number[], node: Call) => Tensor): Rule {
  return widened((node) => {
    const { x, at, wrap } = node.asStored(0);
    return wrap(reduce(x, count(x.shape.length).slice(2).map(at), node));
  });
}

function argument(find: typeof ops.argMax): Rule {
  return (node) => {
    const [{ x, at, wrap }, axis] = [node.asStored(0), node.axis(0)];
    const found = node.flag('select_last_index')
      ? ops.sub(x.shape[at(axis)] - 1, find(ops.reverse(x, [at(axis)]), at(axis), { dtype: 'int32' }))
      : find(x, at(axis), { dtype: 'int32' });
    return withoutAxes(node, wrap(ops.cast(ops.expandDims(found, at(axis)), 'int64')), [axis]);
  };
}

/** Before opset 13 a row is all the axes from `axis` on. */
function alongRows(compute: (x: Tensor) => Tensor): Rule {
  return (node) => {
    const { shape, rank, order: stored } = node.value(0);
    const axis = node.axis(node.opset < 13 ? Math.min(1, rank - 1) : -1);
    if (node.opset < 13 && axis < rank - 1)
      return reshapeTo(compute(reshapeTo(node.tensor(0), [...shape.slice(0, axis), sizeOf(shape.slice(axis))])), shape);
    const order = [...(stored ?? count(rank)).filter((other) => other !== axis), axis];
    return new Value(compute(node.tensor(0, order)), order);
  };
}

function scan(compute: typeof ops.cumsum): Rule {
  return (node) => {
    const { x, at, wrap } = node.asStored(0);
    return wrap(compute(x, at(node.number(1)), { exclusive: node.flag('exclusive'), reverse: node.flag('reverse') }));
  };
}

function topK(node: Call): Result[] {
  const order = withLast(node.value(0).rank, node.axis(-1));
  // It reverses the order of integers with no overflow.
  const flip = (x: Tensor): Tensor =>
    node.flag('largest', true) ? x : isFloat(x.dtype) ? ops.neg(x) : ops.bitwiseNot(x);
  const { values, indices } = ops.topK(flip(node.tensor(0, order)), node.has(1) ? node.number(1) : node.attr('k'));
  return [flip(values), ops.cast(indices, 'int64')].map((y) => new Value(y, order));
}

export const REDUCTIONS: Rules = {
  ReduceSum: reduction(sumOf),
  ReduceMean: reduction(meanOf),
  ReduceProd: reduction(plain(ops.prod)),
  ReduceMax: reduction(maxOf),
  ReduceMin: reduction(plain(ops.min, ops.all)),
  ReduceL1: reduction((x, axes) => sumOf(ops.abs(x), axes)),
  ReduceL2: reduction(inFloats((x, axes) => ops.sqrt(sumOf(ops.square(x), axes)))),
  ReduceSumSquare: reduction((x, axes) => sumOf(ops.square(x), axes)),
  ReduceLogSum: reduction(inFloats((x, axes) => ops.log(sumOf(x, axes)))),
  ReduceLogSumExp: reduction(inFloats(logSumExp)),
  GlobalAveragePool: globalPool(meanOf),
  GlobalMaxPool: globalPool(maxOf),
  GlobalLpPool: globalPool((x, axes, node) =>
    ops.pow(sumOf(ops.pow(ops.abs(x), node.attr('p', 2)), axes), 1 / node.attr('p', 2)),
  ),
  ArgMax: argument(ops.argMax),
  ArgMin: argument(ops.argMin),
  Softmax: alongRows((x) => ops.softmax(x)),
  LogSoftmax: alongRows((x) => ops.logSoftmax(x)),
  Hardmax: alongRows((x) => ops.oneHot(ops.argMax(x, -1, { dtype: 'int32' }), x.shape.at(-1)!, { dtype: x.dtype })),
  CumSum: scan(ops.cumsum),
  CumProd: scan(ops.cumprod),
  TopK: topK,
};
