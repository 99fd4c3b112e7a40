// Gathers and scatters. Indices that the host has are checked at the call, as TF.js does; others fail the read.
import type * as Core from '@tensorflow/tfjs-core';
import { normalizeAxis, sizeOf, type Shape, type Tensor } from '../../../sdk/index.js';
import * as ops from '../../../sdk/ops/index.js';
import { isPlaceable } from '../backend/contents.js';
import { scalarOf } from './layout.js';
import { decline, float, type Mapping, type Mappings } from './mapping.js';

/** `limits` repeat along the indices. */
function checkKnown(indices: Int32Array | undefined, limits: Shape): void {
  if (indices?.some((index, i) => index < 0 || index >= limits[i % limits.length])) decline('an index is out of range');
}

/** The indices into `shape`, checked, with their coordinates along a last axis. A vector of them lacks that axis. */
function coordinates(indices: Tensor, known: Int32Array | undefined, shape: Shape): Tensor {
  const rows = indices.shape.length > 1 ? indices : ops.reshape(indices, [sizeOf(indices.shape), 1]);
  checkKnown(known, shape.slice(0, rows.shape.at(-1)));
  return rows;
}

const bincount: Mapping = ({ x, weights }, { size, binaryOutput }: Core.DenseBincountAttrs, { known }) => {
  checkKnown(known('x'), [Infinity]);
  if (binaryOutput && x.shape.length === 1) decline('it counts a vector as binary');
  // Bincount has no such attribute, and counts all of its input together.
  const flat = (y: Tensor): Tensor => (binaryOutput === undefined ? ops.reshape(y, [sizeOf(y.shape)]) : y);
  return ops.bincount(flat(x), size, { weights: flat(weights), binary: binaryOutput });
};

export const INDEXING: Mappings = {
  GatherV2({ x, indices }, { axis, batchDims }: Core.GatherV2Attrs, { known }) {
    checkKnown(known('indices'), [x.shape[normalizeAxis(axis, x.shape.length)]]);
    return ops.gather(x, indices, axis, { batchDims: batchDims ?? 0 });
  },
  GatherNd({ params, indices }, _, { known }) {
    checkKnown(known('indices'), params.shape.slice(0, indices.shape.at(-1)));
    return ops.gatherNd(params, indices);
  },
  ScatterNd: ({ indices, updates }, { shape }: Core.ScatterNdAttrs, { known }) =>
    ops.scatterNd(coordinates(indices, known('indices'), shape), updates, shape),
  TensorScatterUpdate: ({ tensor, indices, updates }, _, { known }) =>
    ops.scatterUpdate(tensor, coordinates(indices, known('indices'), tensor.shape), updates),
  SparseToDense({ sparseIndices, sparseValues, defaultValue }, { outputShape }: Core.SparseToDenseAttrs, { known }) {
    const indices = coordinates(sparseIndices, known('sparseIndices'), outputShape);
    const base = ops.broadcastTo(ops.reshape(defaultValue, []), outputShape);
    return ops.scatterUpdate(base, indices, ops.broadcastTo(sparseValues, [indices.shape[0]]));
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
