// Gathers and scatters. An index that is out of range fails the result, as it does for our own ops.
import {
  formatShape,
  invalid,
  isFloat,
  normalizeAxis,
  sameShape,
  sizeOf,
  stridesOf,
  type Shape,
  type Tensor,
} from '../../../../sdk/index.js';
import * as ops from '../../../../sdk/ops/index.js';
import { reduceSegments } from '../../../importer/index.js';
import { type Call, type Result, type Rules } from '../call.js';
import { reshapeTo } from '../value.js';
import { alongAxis, indicesOf, sliceAxis } from './shared.js';
import { reshaped } from './shapes.js';

function gather(node: Call): Result {
  const [data, indices, axis] = [node.value(0), node.value(1), node.axis(0)];
  const length = data.shape[axis];
  const position = indices.scalar! < 0 ? indices.scalar! + length : indices.scalar!;
  if (position >= 0 && position < length) {
    const { x, at, wrap } = node.asStored(0);
    return reshaped(node, wrap(sliceAxis(x, at(axis), position, 1)), data.shape.toSpliced(axis, 1, ...indices.shape));
  }
  return ops.gather(
    node.tensor(0),
    node.derive([1], (given) => indicesOf(given, length), `${length}`),
    axis,
  );
}

/** For each index along `axis`, with the other coordinates those of its own place: its position among all the elements of `shape`. */
function flatPositions(node: Call, shape: Shape, axis: number): Tensor {
  const given = node.value(1).shape;
  if (given.length !== shape.length || given.some((length, i) => i !== axis && length > shape[i]))
    throw invalid(
      `the indices have shape ${formatShape(given)}, which does not fit in the data's ${formatShape(shape)}.`,
    );
  const strides = stridesOf(shape);
  const compute = (indices: Tensor): Tensor => {
    const along = indicesOf(indices, shape[axis]);
    const offsets = given.map((length, i) =>
      ops.mul(
        i === axis ? along : alongAxis(ops.range(indices.context, 0, length, 1, 'int32'), i, given.length),
        strides[i],
      ),
    );
    return ops.where(
      ops.less(along, shape[axis]),
      offsets.reduce((a, b) => ops.add(a, b)),
      sizeOf(shape),
    );
  };
  return node.derive([1], compute, shape.join());
}

/** For each row of coordinates, the number of the slice that it names. The first `batch` axes pair indices with data. */
function sliceNumbers(node: Call, shape: Shape, batch: number): { numbers: Tensor; table: Shape } {
  const given = node.value(1).shape;
  const depth = batch + (given.at(-1) ?? Infinity);
  if (
    batch < 0 ||
    batch >= given.length ||
    depth > shape.length ||
    !sameShape(given.slice(0, batch), shape.slice(0, batch))
  )
    throw invalid(
      `the indices have shape ${formatShape(given)}, which does not suit the data's ${formatShape(shape)}.`,
    );
  const [named, slices] = [shape.slice(batch, depth), sizeOf(shape.slice(0, depth))];
  const compute = (indices: Tensor): Tensor => {
    const coordinates = indicesOf(indices, named);
    const firsts = ops.mul(ops.range(indices.context, 0, sizeOf(given.slice(0, batch)), 1, 'int32'), sizeOf(named));
    const numbers = ops.add(
      ops.sum(ops.mul(coordinates, stridesOf(named)), -1),
      reshapeTo(
        firsts,
        given.slice(0, -1).map((length, i) => (i < batch ? length : 1)),
      ),
    );
    return ops.where(ops.all(ops.less(coordinates, named), -1), numbers, slices);
  };
  return { numbers: node.derive([1], compute, shape.join()), table: [slices, ...shape.slice(depth)] };
}

/** Combines each update with the row of `table` that its number names. */
function scatter(node: Call, table: Shape, numbers: Tensor): Tensor {
  const [data, rows] = [node.tensor(0), sizeOf(numbers.shape)];
  const [old, ids, updates] = [
    reshapeTo(data, table),
    reshapeTo(numbers, [rows]),
    reshapeTo(node.tensor(2), table.with(0, rows)),
  ];
  const reduction = node.choice('reduction', 'none', 'add', 'mul', 'max', 'min');
  if (reduction === 'none') return reshapeTo(ops.scatterUpdate(old, ops.expandDims(ids, 1), updates), data.shape);
  if (reduction === 'add') return reshapeTo(ops.add(old, ops.unsortedSegmentSum(updates, ids, table[0])), data.shape);
  if (rows === 0) return data;
  const combine = { mul: ops.mul, max: ops.maximum, min: ops.minimum }[reduction];
  const reduced = reduceSegments(combine, updates, ids, table[0], reduction === 'mul' ? 1 : old);
  return reshapeTo(combine(old, reduced), data.shape);
}

function scatterElements(node: Call, axis: number): Result {
  const { shape } = node.value(0);
  if (!sameShape(node.value(1).shape, node.value(2).shape))
    throw invalid('the indices and the updates must have one shape.');
  return scatter(node, [sizeOf(shape)], flatPositions(node, shape, axis));
}

function oneHot(node: Call): Result {
  const [indices, depth] = [node.tensor(0), Math.trunc(node.number(1))];
  const axis = normalizeAxis(node.attr('axis', -1), indices.shape.length + 1);
  const whole = indicesOf(
    isFloat(indices.dtype)
      ? ops.cast(ops.clipByValue(ops.cast(indices, 'float32'), -depth - 1, depth), 'int32')
      : indices,
    depth,
  );
  const classes = alongAxis(ops.range(node.ctx, 0, depth, 1, 'int32'), axis, indices.shape.length + 1);
  const [off, on] = ops.unstack(reshapeTo(node.tensor(2), [2]));
  return ops.where(ops.equal(ops.expandDims(whole, axis), classes), on, off);
}

/** Writes each member of a batch into a cache, from its own position on. */
function tensorScatter(node: Call): Result {
  const [cache, update, axis] = [node.value(0), node.value(1), node.axis(-2)];
  const steps = alongAxis(ops.range(node.ctx, 0, update.shape[axis], 1, 'int64'), axis, cache.rank);
  const placed = node.has(2) ? ops.add(steps, alongAxis(node.tensor(2), 0, cache.rank)) : steps;
  const wrapped =
    node.choice('mode', 'linear', 'circular') === 'circular' ? ops.mod(placed, cache.shape[axis]) : placed;
  return scatterElements(node.with([cache, ops.broadcastTo(wrapped, Int32Array.from(update.shape)), update]), axis);
}

export const INDEXING: Rules = {
  Gather: gather,
  GatherElements(node) {
    const data = node.tensor(0);
    return ops.gather(reshapeTo(data, [sizeOf(data.shape)]), flatPositions(node, data.shape, node.axis(0)));
  },
  GatherND(node) {
    const { numbers, table } = sliceNumbers(node, node.value(0).shape, node.attr('batch_dims', 0));
    return ops.gather(reshapeTo(node.tensor(0), table), numbers);
  },
  Scatter: (node) => scatterElements(node, node.axis(0)),
  ScatterElements: (node) => scatterElements(node, node.axis(0)),
  ScatterND(node) {
    const { numbers, table } = sliceNumbers(node, node.value(0).shape, 0);
    return scatter(node, table, numbers);
  },
  TensorScatter: tensorScatter,
  OneHot: oneHot,
};
