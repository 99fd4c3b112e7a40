// Reductions over the rows that share an id.
import { DTYPES, invalid, type DType, type Tensor, type ValueType } from '../../../sdk/index.js';
import * as ops from '../../../sdk/ops/index.js';
import { byRow, reduceSegments, type Combine } from '../../importer/index.js';
import { merged, scalarLike, UNEVEN, widened, type Rewrite, type Rewrites } from './rewrite.js';

/** Reduces the rows of `x` into `segments` rows. */
type Reduce = (x: Tensor, ids: Tensor, segments: number) => Tensor;

const GREATEST_FLOATS: Partial<Record<DType, number>> = {
  float16: 65504,
  bfloat16: 3.3895313892515355e38,
  float32: 3.4028234663852886e38,
  float64: Number.MAX_VALUE,
};

/** The lowest and the highest finite value. */
function rangeOf(dtype: DType): readonly (number | bigint)[] {
  const greatest = GREATEST_FLOATS[dtype];
  return greatest ? [-greatest, greatest] : DTYPES[dtype as ValueType].range!;
}

const sum: Reduce = (x, ids, segments) => ops.unsortedSegmentSum(x, ids, segments);

function average(divisor: (size: Tensor) => Tensor): Reduce {
  return (x, ids, segments) => {
    const totals = sum(x, ids, segments);
    const sizes = sum(ops.cast(ops.onesLike(ids), x.dtype), ids, segments);
    return ops.div(totals, byRow(divisor(ops.maximum(sizes, 1)), totals));
  };
}

function reduceBy(combine: Combine, emptyOf: (dtype: DType) => number | bigint): Reduce {
  return (x, nested, segments) => {
    const [length, rest] = [merged(nested.shape), x.shape.slice(nested.shape.length)];
    if (length < 0) throw invalid(UNEVEN);
    const empty = scalarLike(x, emptyOf(x.dtype));
    if (length === 0) return ops.broadcastTo(empty, [segments, ...rest]);
    return reduceSegments(combine, ops.reshape(x, [length, ...rest]), ops.reshape(nested, [length]), segments, empty);
  };
}

const mean = average((size) => size);
const product = reduceBy(ops.mul, () => 1);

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

export const SEGMENTS: Rewrites = {
  SegmentSum: sorted(sum),
  SegmentMean: widened(sorted(mean)),
  SegmentProd: widened(sorted(product)),
  SegmentMax: sorted(reduceBy(ops.maximum, () => 0)),
  SegmentMin: sorted(reduceBy(ops.minimum, () => 0)),
  UnsortedSegmentProd: widened(unsorted(product)),
  UnsortedSegmentMax: unsorted(reduceBy(ops.maximum, (dtype) => rangeOf(dtype)[0])),
  UnsortedSegmentMin: unsorted(reduceBy(ops.minimum, (dtype) => rangeOf(dtype)[1])),
  SparseSegmentSum: sparse(sum),
  SparseSegmentMean: widened(sparse(mean)),
  SparseSegmentSqrtN: widened(sparse(average(ops.sqrt))),
};
