// Reductions, scans and products.
import { intsOf, isFloat, markAxes, normalizeAxis, sizeOf, type OpSpec, type Shape } from '../../../sdk/index.js';
import type { Rule, Rules } from './rule.js';
import { Declined, isKnownTo, type Shaped, type Value, type Writer } from './writer.js';

/** The engine may keep one running total, which in float32 drifts over more terms than this. */
const MAX_FLOAT32_TERMS = 2 ** 14;

interface Reduced {
  readonly axes: readonly number[];
  /** The elements that go into each result. */
  readonly count: number;
  /** The output's. */
  readonly shape: Shape;
  /** An ONNX reduction over those axes. */
  readonly by: (op: string, x: Value) => Value;
}

function reduction(write: (w: Writer, x: Shaped, reduced: Reduced) => Value): Rule {
  return (w, [x], { inputs, attrs, outputs: [{ shape }] }) => {
    const axes = markAxes(intsOf(inputs[1]), x.shape.length).flatMap((isMarked, axis) => (isMarked ? [axis] : []));
    const count = sizeOf(axes.map((axis) => x.shape[axis]));
    const by = (op: string, y: Value): Value => w.add(op, [y, w.ints(axes)], { keepdims: Number(attrs.keep_dims) });
    return count === 1 ? w.reshape(x, shape) : write(w, x, { axes, count, shape, by });
  };
}

/** A matrix with a row for each result. */
function asRows(w: Writer, x: Shaped, { axes, count, shape }: Reduced): Value {
  const others = [...x.shape.keys()].filter((axis) => !axes.includes(axis));
  return w.reshape(w.transpose(x, [...others, ...axes]), [sizeOf(shape), count]);
}

/** In int64. The engine's ReduceSum of integers neither wraps nor is exact, but its MatMul does and is. */
function integerSum(w: Writer, x: Shaped, reduced: Reduced): Value {
  const ones = w.expand(w.scalar(1, 'int64'), [reduced.count, 1]);
  return w.reshape(w.add('MatMul', [w.cast(asRows(w, x, reduced), 'int64'), ones]), reduced.shape);
}

const floatSum = (w: Writer, op: string, x: Value, { by, count }: Reduced): Value =>
  by(op, count > MAX_FLOAT32_TERMS ? w.cast(x, 'float64') : x);

/** The engine's ReduceMax and ReduceMin may pass over a NaN, and on int64 have compared the low halves as signed. */
const extreme = (which: 'Max' | 'Min'): Rule =>
  reduction((w, x, reduced) => {
    if (x.dtype === 'int64') {
      const rows = asRows(w, x, reduced);
      const best = w.add(`Arg${which}`, [rows], { axis: 1 }, 'int64');
      return w.reshape(w.add('GatherElements', [rows, best], { axis: 1 }), reduced.shape);
    }
    const result = reduced.by(`Reduce${which}`, x);
    if (!isFloat(x.dtype)) return result;
    const hasNaN = reduced.by('ReduceMax', w.cast(w.add('IsNaN', [x], {}, 'bool'), 'int32'));
    return w.where(w.cast(hasNaN, 'bool'), NaN, result);
  });

const axisOf = ({ inputs }: OpSpec): number => normalizeAxis(intsOf(inputs[1])[0], inputs[0].shape.length);

const position: Rule = (w, [x], op) =>
  w.add(op.name, [x.dtype === 'bool' ? w.cast(x, 'int32') : x], { axis: axisOf(op), keepdims: 0 }, 'int64');

const product =
  (...flags: string[]): Rule =>
  (w, inputs, { attrs, outputs: [{ dtype, shape }] }) => {
    // The engine would fold a factor before or after a MatMul into it, as a float32.
    if (dtype === 'float64') {
      const equation = `...${attrs[flags[0]] ? 'ki' : 'ik'},...${attrs[flags[1]] ? 'jk' : 'kj'}->...ij`;
      const ofFullRank = (x: Shaped): Value => w.reshape(x, [...shape.slice(x.shape.length).fill(1), ...x.shape]);
      return w.add('Einsum', inputs.map(ofFullRank), { equation });
    }
    const flipped = (x: Shaped, rank = x.shape.length): Value =>
      w.transpose(x, [...x.shape.slice(2).keys(), rank - 1, rank - 2]);
    return w.add(
      'MatMul',
      inputs.map((x, i) => (attrs[flags[i]] ? flipped(x) : x)),
    );
  };

export const REDUCTION_RULES: Rules = {
  Sum: reduction((w, x, reduced) =>
    isFloat(x.dtype) ? floatSum(w, 'ReduceSum', x, reduced) : integerSum(w, x, reduced),
  ),
  Mean: reduction((w, x, reduced) =>
    isFloat(x.dtype)
      ? floatSum(w, 'ReduceMean', x, reduced)
      : w.add('Div', [integerSum(w, x, reduced), w.scalar(reduced.count, 'int64')]),
  ),
  Prod: reduction((_, x, { by }) => {
    // The engine's product of integers does not wrap.
    if (!isFloat(x.dtype)) throw new Declined();
    return by('ReduceProd', x);
  }),
  Max: extreme('Max'),
  Min: extreme('Min'),
  Any: reduction((w, x, { by }) => by('ReduceMax', w.cast(x, 'int32'))),
  All: reduction((w, x, { by }) => by('ReduceMin', w.cast(x, 'int32'))),
  ArgMax: position,
  ArgMin: position,
  Cumsum: (w, [x], op) =>
    w.add('CumSum', [x, w.scalar(axisOf(op), 'int64')], {
      exclusive: Number(op.attrs.exclusive),
      reverse: Number(op.attrs.reverse),
    }),
  TopKV2(w, [x], { outputs: [{ shape }] }) {
    // A NaN would leave the engine's sort without an order.
    const keys = isFloat(x.dtype) ? w.where(w.add('IsNaN', [x], {}, 'bool'), Infinity, x) : x;
    const [, indices] = w.addMany('TopK', [keys, w.ints(shape.slice(-1))], {}, [x.dtype, 'int64']);
    return [w.add('GatherElements', [x, indices], { axis: -1 }), indices];
  },
  // The engine's ScatterND shares repeated indices between threads. Slices with negative ids go to one more segment.
  UnsortedSegmentSum(w, [x, given], { outputs: [{ shape }] }) {
    const [rows, count, inner] = [sizeOf(given.shape), shape[0], sizeOf(shape.slice(1))];
    const fault = `a segment id is not in [0, ${count}). Raise num_segments.`;
    const ids = isKnownTo(given, (id) => id < count)
      ? given
      : w.checked(given, w.compare('Greater', given, count - 1), fault);
    const targets = w.expand(w.reshape(w.where(w.compare('Less', ids, 0), count, ids), [rows, 1]), [rows, inner]);
    const zeros = w.expand(w.scalar(0, x.dtype), [count + 1, inner]);
    const sums = w.add('ScatterElements', [zeros, targets, w.reshape(x, [rows, inner])], { reduction: 'add' });
    return w.reshape(w.slice(sums, [0], [count]), shape);
  },
  MatMul: product('transpose_a', 'transpose_b'),
  BatchMatMulV2: product('adj_x', 'adj_y'),
};
