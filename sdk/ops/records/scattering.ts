// Gathers and scatters by coordinates, and counts of values.
import { INDEX_TYPES } from '../../base/dtype.js';
import { formatShape, sizeOf, stridesOf, type Shape, type TensorSpec } from '../../base/shape.js';
import { invalid } from '../../base/status.js';
import { attr, type Attrs } from '../../contract/attrs.js';
import { defineOp } from '../../contract/op.js';
import type { Tensor } from '../../contract/tensor.js';
import * as ops from '../index.js';
import { elementsOf, indexTable } from './shared/elements.js';
import { int, ints, sample, tensorOf, values } from './shared/samples.js';
import {
  checkShapeIs,
  countOf,
  hostInput,
  input,
  likeFirstInput,
  NUMBER_AND_BOOL_TYPES,
  shapeFrom,
  SIGNED_TYPES,
} from './shared/signature.js';

const INDICES = input('indices', 'Tindices');
const INDEXING = {
  Tindices: attr.type(INDEX_TYPES),
  // IGNORE reads zeros and writes nothing for an index that is out of range. The others fail the op, on every device.
  bad_indices_policy: attr.oneOf(['', 'DEFAULT', 'ERROR', 'IGNORE'], ''),
};
const ignores = (attrs: Attrs) => attrs.bad_indices_policy === 'IGNORE';
const sampleIndices = () => tensorOf('int32', [3, 2], [1, 3, 0, 2, 1, 3]);

/** The shape of the slices of `shape` that `indices` name, with coordinates along their last axis. */
function slicesShape(indices: TensorSpec, shape: Shape): Shape {
  const depth = indices.shape.at(-1) ?? Infinity;
  if (depth <= shape.length) return [...indices.shape.slice(0, -1), ...shape.slice(depth)];
  throw invalid(
    `indices has shape ${formatShape(indices.shape)}. Give a last axis of at most ${shape.length} coordinates.`,
  );
}

/**
 * `shape` as a table with one row for each slice, and the row that each index names. One that is out of range gets a
 * row that fails a gather or a segment sum, or if it is ignored -1, which a segment sum drops.
 */
function rowsOf(indices: Tensor, shape: Shape, attrs: Attrs): [rows: Tensor, table: Shape] {
  const named = shape.slice(0, indices.shape.at(-1));
  // Each coordinate is checked, or one that is too large would pass for a place in the next row.
  const inRange = ops.all(ops.logicalAnd(ops.greaterEqual(indices, 0), ops.less(indices, named)), -1);
  const rows = ops.where(inRange, ops.sum(ops.mul(indices, stridesOf(named)), -1), ignores(attrs) ? -1 : sizeOf(named));
  return [rows, [sizeOf(named), ...shape.slice(named.length)]];
}

const gatherNd = defineOp({
  name: 'GatherNd',
  inputs: [input('params', 'Tparams'), INDICES],
  attrs: { Tparams: attr.type(), ...INDEXING },
  composite: true,
  infer: ({ inputs: [x, indices] }) => [{ dtype: x.dtype, shape: slicesShape(indices, x.shape) }],
  decompose({ inputs: [x, indices], attrs, outputs: [{ dtype, shape }] }) {
    const [rows, table] = rowsOf(indices, x.shape, attrs);
    if (!ignores(attrs)) return [ops.gather(ops.reshape(x, table), rows)];
    if (table[0] === 0) return [ops.zeros(x.context, shape, dtype)];
    const isBad = ops.reshape(
      ops.less(rows, 0),
      shape.map((_, axis) => rows.shape[axis] ?? 1),
    );
    const slices = ops.gather(ops.reshape(x, table), ops.maximum(rows, 0));
    return [ops.where(isBad, ops.zeros(x.context, [], dtype), slices)];
  },
  samples: (dtype) => [
    sample([values(dtype, [2, 4, 5]), sampleIndices()]),
    sample([values(dtype, [4, 3]), sampleIndices()], { bad_indices_policy: 'IGNORE' }),
  ],
});

const scatterNd = defineOp({
  name: 'ScatterNd',
  inputs: [INDICES, input('updates'), hostInput('shape', 'Tindices')],
  attrs: { T: attr.type(NUMBER_AND_BOOL_TYPES), ...INDEXING },
  composite: true,
  infer({ inputs: [indices, updates, given] }) {
    const shape = shapeFrom(given, 'shape');
    checkShapeIs(updates, slicesShape(indices, shape), 'updates');
    return [{ dtype: updates.dtype, shape }];
  },
  decompose({ inputs: [indices, updates], attrs, outputs: [{ dtype, shape }] }) {
    const [rows, [count]] = rowsOf(indices, shape, attrs);
    const sum = (x: Tensor) => ops.reshape(ops.unsortedSegmentSum(x, rows, count), shape);
    return [dtype === 'bool' ? ops.cast(sum(ops.cast(updates, 'int32')), dtype) : sum(updates)];
  },
  samples: (dtype) => [sample([sampleIndices(), values(dtype, [3, 5]), ints(2, 4, 5)])],
});

/** Of several updates to one slice, the last counts. */
const scatterUpdate = defineOp({
  name: 'TensorScatterUpdate',
  inputs: [input('tensor'), INDICES, input('updates')],
  attrs: { T: attr.type(), ...INDEXING },
  composite: true,
  infer(op) {
    const [x, indices, updates] = op.inputs;
    checkShapeIs(updates, slicesShape(indices, x.shape), 'updates');
    return likeFirstInput(op);
  },
  // One pass, where the decomposition must sort.
  reference({ inputs: [x, indices, updates], attrs }) {
    const [result, from, depth] = [elementsOf(x).slice(), elementsOf(updates), indices.shape.at(-1)!];
    const width = sizeOf(x.shape.slice(depth));
    for (let i = 0, count = depth + width && sizeOf(indices.shape.slice(0, -1)); i < count; i++) {
      let row = 0;
      for (let axis = 0; axis < depth; axis++) {
        const index = Number(indices.data[i * depth + axis]);
        row = index >= 0 && index < x.shape[axis] ? row * x.shape[axis] + index : NaN;
      }
      if (row >= 0) for (let j = 0; j < width; j++) result[row * width + j] = from[i * width + j];
      else if (!ignores(attrs))
        throw invalid(`indices[${i}] is not a place in ${formatShape(x.shape)}. Keep indices within each axis.`);
    }
    return [result];
  },
  // With the updates reversed and then sorted by row, the one that counts is the first of each run.
  decompose({ inputs: [x, indices, updates], attrs }) {
    const [rows, table] = rowsOf(indices, x.shape, attrs);
    const count = sizeOf(rows.shape);
    if (count === 0) return [x];
    const { values: sorted, indices: order } = ops.topK(ops.reverse(ops.reshape(rows, [count])), count);
    const isFirst = ops.notEqual(sorted, ops.slice(ops.pad(sorted, [[1, 0]], -1), [0], [count]));
    // From 1, so that 0 means no update.
    const winners = ops.unsortedSegmentSum(ops.sub(count, order), ops.where(isFirst, sorted, -1), table[0]);
    const sources = ops.where(
      ops.equal(winners, 0),
      indexTable(table[0], (row) => count + row),
      ops.sub(winners, 1),
    );
    const choices = ops.concat([ops.reshape(updates, table.with(0, count)), ops.reshape(x, table)]);
    return [ops.reshape(ops.gather(choices, sources), x.shape)];
  },
  samples: (dtype) => [sample([values(dtype, [2, 4, 5]), sampleIndices(), values(dtype, [3, 5], 1)])],
});

const bincount = defineOp({
  name: 'DenseBincount',
  inputs: [input('input', 'Tidx'), hostInput('size', 'Tidx'), input('weights')],
  attrs: { T: attr.type(SIGNED_TYPES), Tidx: attr.type(INDEX_TYPES), binary_output: attr.bool(false) },
  composite: true,
  infer({ inputs: [{ shape }, size, weights] }) {
    if (shape.length < 1 || shape.length > 2)
      throw invalid(`input has shape ${formatShape(shape)}. Give a vector or a matrix.`);
    if (sizeOf(weights.shape) > 0) checkShapeIs(weights, shape, 'weights');
    return [{ dtype: weights.dtype, shape: shape.with(-1, countOf(size, 'size')) }];
  },
  // A segment sum drops negative ids and fails on large ones. Here it is the other way round.
  decompose({ inputs: [x, , weights], attrs: { binary_output: isBinary }, outputs: [{ dtype, shape }] }) {
    const [size, bins] = [shape.at(-1)!, sizeOf(shape)];
    const firsts = () => ops.expandDims(ops.mul(ops.range(x.context, 0, shape[0], 1, x.dtype), size), 1);
    const counted = ops.where(
      ops.less(x, size),
      shape.length > 1 && sizeOf(x.shape) > 0 ? ops.add(x, firsts()) : x,
      -1,
    );
    const amounts = isBinary || sizeOf(weights.shape) === 0 ? ops.ones(x.context, x.shape, dtype) : weights;
    const totals = ops.unsortedSegmentSum(amounts, ops.where(ops.less(x, 0), bins, counted), bins);
    return [ops.reshape(isBinary ? ops.minimum(totals, 1) : totals, shape)];
  },
  samples: (dtype) => [
    sample([ints(1, 4, 1, 0, 2), int(4), values(dtype, [5])]),
    sample([sampleIndices(), int(3), values(dtype, [0])], { binary_output: true }),
  ],
});

export const SCATTERING_OPS = [gatherNd, scatterNd, scatterUpdate, bincount];
