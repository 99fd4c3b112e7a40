// Reduces the rows that share an id by any associative function, where the SDK's own op only sums.
import type { Operand, Tensor } from '../../sdk/index.js';
import * as ops from '../../sdk/ops/index.js';

export type Combine = (earlier: Tensor, later: Tensor) => Tensor;

/** One value for each row of `x`, shaped to broadcast against it. */
export const byRow = (values: Tensor, x: Tensor): Tensor =>
  ops.reshape(
    values,
    x.shape.map((n, i) => (i === 0 ? n : 1)),
  );

/** Moves the rows of `x` by `distance` places towards the end, and fills the gap. */
function shift(x: Tensor, distance: number, value?: number): Tensor {
  const paddings = x.shape.map((_, i) => [i === 0 ? distance : 0, 0]);
  return ops.slice(
    ops.pad(x, paddings, value),
    x.shape.map(() => 0),
    x.shape,
  );
}

/**
 * Sorts the rows by id, scans each run of them, and takes the runs' ends. Negative ids are dropped.
 * @param x Has at least one row.
 * @param empty Broadcasts to the result, and gives the segments that have no rows.
 */
export function reduceSegments(combine: Combine, x: Tensor, rowIds: Tensor, segments: number, empty: Operand): Tensor {
  const [length] = x.shape;
  const { values: ids, indices: order } = ops.topK(rowIds, length);
  let scanned = ops.gather(x, order);
  // Each step doubles the span that a row covers.
  for (let span = 1; span < length; span *= 2) {
    const isSameRun = byRow(ops.equal(shift(ids, span, -1), ids), scanned);
    scanned = ops.where(isSameRun, combine(shift(scanned, span), scanned), scanned);
  }
  const sizes = ops.unsortedSegmentSum(ops.ones(x.context, [length], 'int32'), ids, segments);
  const ends = ops.gather(scanned, ops.maximum(ops.sub(ops.cumsum(sizes, 0, { reverse: true }), 1), 0));
  return ops.where(byRow(ops.greater(sizes, 0), ends), ends, empty);
}
