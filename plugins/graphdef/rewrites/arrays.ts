// Ops that pick, pad and rearrange elements.
import {
  broadcastShapes,
  formatShape,
  invalid,
  show,
  StatusError,
  stridesOf,
  type Attrs,
  type Shape,
  type Tensor,
} from '../../../sdk/index.js';
import * as ops from '../../../sdk/ops/index.js';
import { count, merged, UNEVEN, type Rewrite, type Rewrites } from './rewrite.js';
import { segmentMax } from './segments.js';

const pairsOf = (flat: number[]): number[][] => count(flat.length / 2).map((i) => flat.slice(2 * i, 2 * i + 2));

function vector({ context, dtype }: Tensor, values: readonly number[], type: unknown = dtype): Tensor {
  return context.tensor(values, { dtype: type as 'int32' });
}

/** Whether an index that is out of range is skipped. By default it fails the op, as on TensorFlow's CPU. */
function ignoresBadIndices({ bad_indices_policy: policy = '' }: Attrs): boolean {
  if (['', 'DEFAULT', 'ERROR', 'IGNORE'].includes(policy as string)) return policy === 'IGNORE';
  throw invalid(`its bad_indices_policy is ${show(policy)}. Give DEFAULT, ERROR or IGNORE.`);
}

/**
 * For coordinates along the last axis of `indices`: their offsets, and `shape` with the axes that they index merged.
 * One that is out of range gets an offset that fails a gather or a segment op, or else -1, which a segment op drops.
 */
function flatIndices(indices: Tensor, shape: Shape, attrs: Attrs): { offsets: Tensor; rows: number; rest: Shape } {
  const depth = indices.shape.at(-1) ?? Infinity;
  if (depth > shape.length) {
    throw invalid(
      `its indices have shape ${formatShape(indices.shape)}. Give them a last axis of at most ${shape.length} coordinates.`,
    );
  }
  const leading = shape.slice(0, depth);
  if (leading.includes(-1)) throw invalid(UNEVEN);
  const inRange = ops.all(ops.logicalAnd(ops.greaterEqual(indices, 0), ops.less(indices, leading)), -1);
  // A coordinate that is out of range must not pass for a place in the next row.
  const outside = ignoresBadIndices(attrs) ? -1 : merged(leading);
  const offsets = ops.where(inRange, ops.sum(ops.mul(indices, stridesOf(leading)), -1), outside);
  return { offsets, rows: merged(leading), rest: shape.slice(leading.length) };
}

const gatherNd: Rewrite = ([x, indices], attrs, { ctx }) => {
  const { offsets, rows, rest } = flatIndices(indices, x.shape, attrs);
  const table = ops.reshape(x, [rows, ...rest]);
  if (!ignoresBadIndices(attrs)) return ops.gather(table, offsets);
  const isBad = rest.reduce((mask) => ops.expandDims(mask, -1), ops.less(offsets, 0));
  const zero = x.dtype === 'string' ? ctx.tensor('') : ops.zeros(ctx, [], x.dtype);
  return ops.where(isBad, zero, ops.gather(table, ops.maximum(offsets, 0)));
};

function scatter(indices: Tensor, updates: Tensor, shape: Shape, attrs: Attrs): Tensor {
  if (updates.dtype === 'bool') return ops.cast(scatter(indices, ops.cast(updates, 'int32'), shape, attrs), 'bool');
  const { offsets, rows } = flatIndices(indices, shape, attrs);
  return ops.reshape(ops.unsortedSegmentSum(updates, offsets, rows), shape);
}

/** Of several updates to one place, the last counts. */
const scatterUpdate: Rewrite = ([x, indices, updates], attrs, { ctx }) => {
  const { offsets, rows, rest } = flatIndices(indices, x.shape, attrs);
  const length = merged(offsets.shape);
  if (length < 0) throw invalid(UNEVEN);
  const last = segmentMax(ops.range(ctx, 0, length), ops.reshape(offsets, [length]), rows);
  const choices = ops.concat([ops.reshape(updates, [length, ...rest]), ops.reshape(x, [rows, ...rest])], 0);
  return ops.reshape(
    ops.gather(choices, ops.where(ops.less(last, 0), ops.range(ctx, length, length + rows), last)),
    x.shape,
  );
};

const reverseSequence: Rewrite = ([x, given], { seq_dim, batch_dim = 0 }, { ctx }) => {
  const leading = [batch_dim, seq_dim] as number[];
  const axes = count(x.shape.length);
  const order = [...leading, ...axes.filter((axis) => !leading.includes(axis))];
  const [places, lengths] = [ops.range(ctx, 0, x.shape[leading[1]]), ops.expandDims(ops.cast(given, 'int32'), 1)];
  const sources = ops.where(ops.less(places, lengths), ops.sub(ops.sub(lengths, 1), places), places);
  return ops.transpose(
    ops.gather(ops.transpose(x, order), sources, 1, { batchDims: 1 }),
    axes.map((axis) => order.indexOf(axis)),
  );
};

const spaceToBatch: Rewrite = ([x], _, { ints }) => {
  const [block, paddings] = [ints(1), pairsOf(ints(2))];
  const rest = x.shape.slice(1 + block.length);
  const padded = ops.pad(x, [[0, 0], ...paddings, ...rest.map(() => [0, 0])]);
  const outer = block.map((size, i) => padded.shape[1 + i] / size);
  const split = ops.reshape(padded, [x.shape[0], ...block.flatMap((size, i) => [outer[i], size]), ...rest]);
  const order = [...block.map((_, i) => 2 * i + 2), 0, ...block.map((_, i) => 2 * i + 1)];
  const turned = ops.transpose(split, [...order, ...count(rest.length, order.length)]);
  return ops.reshape(turned, [merged([x.shape[0], ...block]), ...outer, ...rest]);
};

const batchToSpace: Rewrite = ([x], _, { ints }) => {
  const [block, crops] = [ints(1), pairsOf(ints(2))];
  const [outer, rest] = [x.shape.slice(1, 1 + block.length), x.shape.slice(1 + block.length)];
  const batch = x.shape[0] < 0 ? -1 : x.shape[0] / merged(block);
  const order = [block.length, ...block.flatMap((_, i) => [block.length + 1 + i, i])];
  const split = ops.reshape(x, [...block, batch, ...outer, ...rest]);
  const turned = ops.transpose(split, [...order, ...count(rest.length, order.length)]);
  const lengths = block.map((size, i) => size * outer[i]);
  const kept = lengths.map((length, i) => length - crops[i][0] - crops[i][1]);
  if (kept.some((length) => length < 0)) throw invalid('it crops more than there is.');
  return ops.slice(
    ops.reshape(turned, [batch, ...lengths, ...rest]),
    [0, ...crops.map(([before]) => before), ...rest.map(() => 0)],
    [-1, ...kept, ...rest],
  );
};

const mirrorPad: Rewrite = ([x], { mode }, { ints }) => {
  const edge = mode === 'REFLECT' ? 1 : 0;
  return pairsOf(ints(1)).reduce((y, [before, after], axis) => {
    const length = x.shape[axis];
    if (before === 0 && after === 0) return y;
    if (!(Math.min(before, after) >= 0 && Math.max(before, after) <= length - edge))
      throw invalid(`it pads an axis of length ${length} by ${before} and ${after}. Give 0 to ${length - edge}.`);
    const mirror = (i: number): number => (i < 0 ? edge - 1 - i : i < length ? i : 2 * length - 1 - edge - i);
    return ops.gather(y, Int32Array.from(count(before + length + after, -before), mirror), axis);
  }, x);
};

const bandPart: Rewrite = ([x], _, { ctx, ints }) => {
  const [[lower], [upper]] = [ints(1), ints(2)];
  const [rows, columns] = x.shape.slice(-2);
  const below = ops.sub(ops.expandDims(ops.range(ctx, 0, rows), 1), ops.range(ctx, 0, columns));
  const inBand = ops.logicalAnd(
    ops.lessEqual(below, lower < 0 ? rows : lower),
    ops.greaterEqual(below, upper < 0 ? -columns : -upper),
  );
  return ops.where(inBand, x, ops.zeros(ctx, [], x.dtype));
};

const roll: Rewrite = ([x], _, { ints }) => {
  const shifts = ints(1);
  return ints(2).reduce((y, axis, i) => {
    const length = x.shape.at(axis)!;
    if (length < 0) throw invalid(UNEVEN);
    const source = (place: number): number => (((place - shifts[i]) % length) + length) % length;
    return ops.gather(y, Int32Array.from(count(length), source), axis);
  }, x);
};

/** The first version of each of these ops has no `k`. */
function checkMainDiagonal(k: number[]): void {
  if (k.some((offset) => offset !== 0))
    throw new StatusError('UNIMPLEMENTED', 'only the main diagonal is supported. Give k = 0.');
}

/** Matrices with `diagonal` on their diagonals, and `rest` elsewhere. */
function withDiagonal(diagonal: Tensor, rest: Tensor, [rows, columns]: Shape): Tensor {
  const ctx = diagonal.context;
  const across = ops.range(ctx, 0, columns);
  const values = ops.expandDims(ops.gather(diagonal, ops.minimum(across, diagonal.shape.at(-1)! - 1), -1), -2);
  return ops.where(ops.equal(ops.expandDims(ops.range(ctx, 0, rows), 1), across), values, rest);
}

const diagonalMatrix: Rewrite = ([diagonal, k, , , padding], _, { ctx, ints }) => {
  checkMainDiagonal(k ? ints(1) : []);
  const lengths = [2, 3].map((i) => (k && ints(i)[0] >= 0 ? ints(i)[0] : diagonal.shape.at(-1)!));
  return withDiagonal(diagonal, padding ?? ops.zeros(ctx, [], diagonal.dtype), lengths);
};

const setDiagonal: Rewrite = ([x, diagonal, k], _, { ints }) => {
  checkMainDiagonal(k ? ints(2) : []);
  return withDiagonal(diagonal, x, x.shape.slice(-2));
};

const diagonalPart: Rewrite = ([x, k], _, { ints }) => {
  checkMainDiagonal(k ? ints(1) : []);
  const [rows, columns] = x.shape.slice(-2);
  const places = Int32Array.from(count(Math.min(rows, columns)), (i) => i * (columns + 1));
  return ops.gather(ops.reshape(x, [...x.shape.slice(0, -2), rows * columns]), places, -1);
};

export const ARRAYS: Rewrites = {
  Concat: ([axis, ...values]) => ops.concat(values, axis),
  Gather: ([x, indices]) => ops.gather(x, indices),
  TopK: ([x], { k, sorted }, { ctx }) => ctx.execute('TopKV2', [x, k as number], { sorted }),
  ShapeN: (inputs, { out_type }) => inputs.map((x) => ops.shape(x, { dtype: out_type as 'int32' })),
  // A vector of conditions chooses whole rows.
  Select: ([condition, x, y]) =>
    ops.where(
      condition.shape.length === 1 ? ops.reshape(condition, [-1, ...x.shape.slice(1).fill(1)]) : condition,
      x,
      y,
    ),
  GatherNd: gatherNd,
  ScatterNd: ([indices, updates], attrs, { ints }) => scatter(indices, updates, ints(2), attrs),
  TensorScatterAdd: ([x, indices, updates], attrs) => ops.add(x, scatter(indices, updates, x.shape, attrs)),
  TensorScatterSub: ([x, indices, updates], attrs) => ops.sub(x, scatter(indices, updates, x.shape, attrs)),
  TensorScatterUpdate: scatterUpdate,
  ReverseSequence: reverseSequence,
  SpaceToBatchND: spaceToBatch,
  BatchToSpaceND: batchToSpace,
  MirrorPad: mirrorPad,
  MatrixBandPart: bandPart,
  MatrixDiag: diagonalMatrix,
  MatrixDiagV3: diagonalMatrix,
  MatrixDiagPart: diagonalPart,
  MatrixDiagPartV3: diagonalPart,
  MatrixSetDiag: setDiagonal,
  MatrixSetDiagV3: setDiagonal,
  Roll: roll,

  BroadcastArgs: ([x], _, { ints }) => vector(x, broadcastShapes(ints(0), ints(1))),
  InvertPermutation([x], _, { ints }) {
    const places = new Map(ints(0).map((axis, place) => [axis, place]));
    const inverse = count(x.shape[0]).map((axis) => places.get(axis) ?? -1);
    if (inverse.includes(-1)) throw invalid('its input is no permutation.');
    return vector(x, inverse);
  },
  ListDiff([x], { out_idx = 'int32' }, { ints }) {
    const [values, unwanted] = [ints(0), new Set(ints(1))];
    const kept = count(values.length).filter((i) => !unwanted.has(values[i]));
    const places = vector(x, kept, out_idx);
    return [ops.gather(x, places), places];
  },
};
