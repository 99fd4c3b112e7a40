// Gathers and scatters. Indices that the host has are checked at the call, as TF.js does; others fail the read.
import type * as Core from '@tensorflow/tfjs-core';
import { normalizeAxis, sizeOf, stridesOf, type Shape, type Tensor } from '../../../sdk/index.js';
import * as ops from '../../../sdk/ops/index.js';
import { isPlaceable } from '../backend/contents.js';
import { scalarOf } from './layout.js';
import { decline, float, type Mapping, type Mappings } from './mapping.js';

/** `limits` repeat along the indices. */
function checkKnown(indices: Int32Array | undefined, limits: Shape): void {
  if (indices?.some((index, i) => index < 0 || index >= limits[i % limits.length])) decline('an index is out of range');
}

/** Splits `shape` into the axes that the rows of `indices` name and the rest, and makes each row one number. */
function flattened(indices: Tensor, known: Int32Array | undefined, shape: Shape): [Tensor, number, Shape] {
  const depth = indices.shape.at(-1) ?? 1;
  const named = shape.slice(0, depth);
  checkKnown(known, named);
  const flat = ops.sum(ops.mul(ops.reshape(indices, [-1, depth]), stridesOf(named)), 1);
  return [flat, sizeOf(named), shape.slice(depth)];
}

/** Our segment sum drops negative ids and fails on large ones. This swaps the two. */
function countedIds(ids: Tensor, count: number): Tensor {
  return ops.where(ops.less(ids, 0), count, ops.where(ops.less(ids, count), ids, -1));
}

/**
 * `base` with the slices at `indices` replaced. The last update of a slice counts, which no sum gives, so the indices
 * are read and the result is gathered.
 */
function overwritten(base: Tensor, indices: Int32Array, depth: number, updates: Tensor): Tensor {
  const named = base.shape.slice(0, depth);
  checkKnown(indices, named);
  const [count, strides] = [sizeOf(named), stridesOf(named)];
  const sources = new Int32Array(count).map((_, row) => row);
  for (let update = 0; update * depth < indices.length; update++) {
    let row = 0;
    for (let axis = 0; axis < depth; axis++) row += indices[update * depth + axis] * strides[axis];
    sources[row] = count + (updates.shape.length > 0 ? update : 0);
  }
  const rows = [base, updates].map((x) => ops.reshape(x, [-1, sizeOf(base.shape.slice(depth))]));
  return ops.reshape(ops.gather(ops.concat(rows), sources), base.shape);
}

const depthOf = ({ shape }: Tensor): number => (shape.length > 1 ? shape.at(-1)! : 1);

const bincount: Mapping = ({ x, weights }, { size, binaryOutput }: Core.DenseBincountAttrs, { ctx, known }) => {
  checkKnown(known('x'), [Infinity]);
  const counts = sizeOf(weights.shape) > 0 && !binaryOutput ? weights : ops.ones(ctx, x.shape, weights.dtype);
  const count = (ids: Tensor, amounts: Tensor): Tensor => ops.unsortedSegmentSum(amounts, countedIds(ids, size), size);
  if (binaryOutput === undefined || x.shape.length === 1) {
    return binaryOutput ? decline('it counts a vector as binary') : count(x, counts);
  }
  const amounts = ops.unstack(counts);
  const rows = ops.stack(ops.unstack(x).map((ids, row) => count(ids, amounts[row])));
  return binaryOutput ? ops.minimum(rows, 1) : rows;
};

export const INDEXING: Mappings = {
  GatherV2({ x, indices }, { axis, batchDims }: Core.GatherV2Attrs, { known }) {
    checkKnown(known('indices'), [x.shape[normalizeAxis(axis, x.shape.length)]]);
    return ops.gather(x, indices, axis, { batchDims: batchDims ?? 0 });
  },
  GatherNd({ params, indices }, _, { known, tf }) {
    const [shape] = tf.backend_util.prepareAndValidate(params as never, indices as never);
    const [flat, count, rest] = flattened(indices, known('indices'), params.shape);
    return ops.reshape(ops.gather(ops.reshape(params, [count, sizeOf(rest)]), flat), shape);
  },
  ScatterNd({ indices, updates }, { shape }: Core.ScatterNdAttrs, { known }) {
    const rows = ops.reshape(indices, [-1, depthOf(indices)]);
    const [flat, count, rest] = flattened(rows, known('indices'), shape);
    const ids = ops.where(ops.less(flat, 0), count, flat);
    return ops.reshape(ops.unsortedSegmentSum(ops.reshape(updates, [-1, sizeOf(rest)]), ids, count), shape);
  },
  TensorScatterUpdate: ({ tensor, indices, updates }, _, { read }) =>
    overwritten(tensor, read('indices') as Int32Array, depthOf(indices), updates),
  SparseToDense({ sparseIndices, sparseValues, defaultValue }, { outputShape }: Core.SparseToDenseAttrs, { read }) {
    const base = ops.broadcastTo(ops.reshape(defaultValue, []), outputShape);
    return overwritten(base, read('sparseIndices') as Int32Array, depthOf(sparseIndices), sparseValues);
  },
  UnsortedSegmentSum({ x, segmentIds }, { numSegments }: Core.UnsortedSegmentSumAttrs) {
    if (segmentIds.shape.length !== 1) decline('the ids are not a vector');
    return ops.unsortedSegmentSum(float(x), ops.where(ops.less(segmentIds, numSegments), segmentIds, -1), numSegments);
  },
  OneHot({ indices }, { depth, onValue, offValue, dtype }: Core.OneHotAttrs) {
    if (!isPlaceable(dtype)) decline(`${dtype} tensors stay on the host`);
    return ops.oneHot(indices, depth, { on: scalarOf(dtype, onValue), off: scalarOf(dtype, offValue), dtype });
  },
  Bincount: bincount,
  DenseBincount: bincount,
};
