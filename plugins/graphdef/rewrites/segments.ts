// Running products, and reductions over the rows that share an id.
import { invalid, type DType, type Tensor } from '../../../sdk/index.js';
import * as ops from '../../../sdk/ops/index.js';
import { count, merged, scalarLike, UNEVEN, type Rewrite, type Rewrites } from './rewrite.js';

type Combine = (earlier: Tensor, later: Tensor) => Tensor;
/** Reduces the rows of `x` into `segments` rows. */
type Reduce = (x: Tensor, ids: Tensor, segments: number) => Tensor;

/** The lowest and the highest finite value. */
const RANGES: Partial<Record<DType, readonly (number | bigint)[]>> = {
  float32: [-3.4028234663852886e38, 3.4028234663852886e38],
  float64: [-Number.MAX_VALUE, Number.MAX_VALUE],
  int32: [-(2 ** 31), 2 ** 31 - 1],
  int64: [-(2n ** 63n), 2n ** 63n - 1n],
  uint8: [0, 255],
};

/** One value for each row of `x`, shaped to broadcast against it. */
const byRow = (values: Tensor, x: Tensor): Tensor =>
  ops.reshape(
    values,
    x.shape.map((n, i) => (i === 0 ? n : 1)),
  );

/** Moves `x` by `distance` places towards the end of `axis`, and fills the gap. */
function shift(x: Tensor, axis: number, distance: number, value: number): Tensor {
  const paddings = x.shape.map((_, i) => [i === axis ? distance : 0, 0]);
  return ops.slice(
    ops.pad(x, paddings, value),
    x.shape.map(() => 0),
    x.shape,
  );
}

/** A scan in which each step doubles the span that an element covers. */
function scan(x: Tensor, axis: number, step: (sofar: Tensor, span: number) => Tensor): Tensor {
  if (x.shape[axis] < 0) throw invalid(UNEVEN);
  for (let span = 1; span < x.shape[axis]; span *= 2) x = step(x, span);
  return x;
}

const cumprod: Rewrite = ([x], { exclusive, reverse }, { ints }) => {
  const axis = count(x.shape.length).at(ints(1)[0]);
  if (axis === undefined) throw invalid(`its input has no axis ${ints(1)[0]}.`);
  const turn = (y: Tensor): Tensor => (reverse ? ops.reverse(y, [axis]) : y);
  const start = exclusive ? shift(turn(x), axis, 1, 1) : turn(x);
  return turn(scan(start, axis, (y, span) => ops.mul(shift(y, axis, span, 1), y)));
};

const sum: Reduce = (x, ids, segments) => ops.unsortedSegmentSum(x, ids, segments);

function average(divisor: (size: Tensor) => Tensor): Reduce {
  return (x, ids, segments) => {
    const totals = sum(x, ids, segments);
    const sizes = sum(ops.cast(ops.onesLike(ids), x.dtype), ids, segments);
    return ops.div(totals, byRow(divisor(ops.maximum(sizes, 1)), totals));
  };
}

/** Sorts the rows by id, scans each run of them, and takes the runs' ends. Negative ids are dropped. */
function reduceBy(combine: Combine, emptyOf: (dtype: DType) => number | bigint): Reduce {
  return (x, nested, segments) => {
    const [length, rest] = [merged(nested.shape), x.shape.slice(nested.shape.length)];
    if (length < 0) throw invalid(UNEVEN);
    const empty = scalarLike(x, emptyOf(x.dtype));
    if (length === 0) return ops.broadcastTo(empty, [segments, ...rest]);
    const { values: ids, indices: order } = ops.topK(ops.reshape(nested, [length]), length);
    const scanned = scan(ops.gather(ops.reshape(x, [length, ...rest]), order), 0, (y, span) =>
      ops.where(byRow(ops.equal(shift(ids, 0, span, -1), ids), y), combine(shift(y, 0, span, 0), y), y),
    );
    const sizes = sum(ops.ones(x.context, [length], 'int32'), ids, segments);
    const ends = ops.gather(scanned, ops.maximum(ops.sub(ops.cumsum(sizes, 0, { reverse: true }), 1), 0));
    return ops.where(byRow(ops.greater(sizes, 0), ends), ends, empty);
  };
}

const mean = average((size) => size);
const product = reduceBy(ops.mul, () => 1);
export const segmentMax = reduceBy(ops.maximum, (dtype) => RANGES[dtype]![0]);

function unsorted(reduce: Reduce): Rewrite {
  return ([x, ids], _, { ints }) => reduce(x, ids, ints(2)[0]);
}

/** The last id gives the number of segments. */
function segmentsIn(ids: readonly number[]): number {
  if (ids.every((id, i) => id >= (i === 0 ? 0 : ids[i - 1]))) return (ids.at(-1) ?? -1) + 1;
  throw invalid('its segment ids are negative or not sorted. Sort them, or use an unsorted segment op.');
}

function sorted(reduce: Reduce): Rewrite {
  return ([x, ids], _, { ints }) => reduce(x, ids, segmentsIn(ints(1)));
}

function sparse(reduce: Reduce): Rewrite {
  return ([x, rows, ids], _, { ints }) => reduce(ops.gather(x, rows), ids, segmentsIn(ints(2)));
}

const bincount: Rewrite = ([x, , weights], { binary_output }, { ctx, ints }) => {
  const [[bins], rows] = [ints(1), x.shape.length === 2 ? x.shape[0] : 1];
  if (rows < 0) throw invalid(UNEVEN);
  const firsts = ops.cast(ops.mul(ops.range(ctx, 0, rows), bins), x.dtype);
  const offsets = x.shape.length === 2 ? ops.add(x, byRow(firsts, x)) : x;
  const ids = ops.where(ops.logicalAnd(ops.greaterEqual(x, 0), ops.less(x, bins)), offsets, -1);
  const isWeighted = !binary_output && merged(weights.shape) !== 0;
  const totals = sum(isWeighted ? weights : ops.cast(ops.onesLike(x), weights.dtype), ids, rows * bins);
  return ops.reshape(binary_output ? ops.minimum(totals, 1) : totals, x.shape.length === 2 ? [rows, bins] : [bins]);
};

export const SEGMENTS: Rewrites = {
  Cumprod: cumprod,
  SegmentSum: sorted(sum),
  SegmentMean: sorted(mean),
  SegmentProd: sorted(product),
  SegmentMax: sorted(reduceBy(ops.maximum, () => 0)),
  SegmentMin: sorted(reduceBy(ops.minimum, () => 0)),
  UnsortedSegmentProd: unsorted(product),
  UnsortedSegmentMax: unsorted(segmentMax),
  UnsortedSegmentMin: unsorted(reduceBy(ops.minimum, (dtype) => RANGES[dtype]![1])),
  SparseSegmentSum: sparse(sum),
  SparseSegmentMean: sparse(mean),
  SparseSegmentSqrtN: sparse(average(ops.sqrt)),
  DenseBincount: bincount,
};
