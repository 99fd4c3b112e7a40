// Ops that pick, pad and rearrange elements.
import { broadcastShapes, invalid, StatusError, type Shape, type Tensor } from '../../../sdk/index.js';
import * as ops from '../../../sdk/ops/index.js';
import { count, UNEVEN, widened, type Rewrite, type Rewrites } from './rewrite.js';

function vector({ context, dtype }: Tensor, values: readonly number[], type: unknown = dtype): Tensor {
  return context.tensor(values, { dtype: type as 'int32' });
}

/** Combines a tensor with its updates, scattered onto zeros. */
function scatterInto(combine: typeof ops.add): Rewrite {
  return ([x, indices, updates], { bad_indices_policy: policy }) => {
    const shape = ops.shape(x, { dtype: indices.dtype as 'int32' });
    return combine(x, ops.scatterNd(indices, updates, shape, { badIndices: (policy || undefined) as 'IGNORE' }));
  };
}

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
  TensorScatterAdd: widened(scatterInto(ops.add)),
  TensorScatterSub: widened(scatterInto(ops.sub)),
  ReverseSequence: reverseSequence,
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
