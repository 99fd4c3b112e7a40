// Ops that move elements and compute nothing, so their dtypes stay as they are.
import { intsOf, normalizeAxis, resolveGather, resolveStridedSlice, type OpSpec } from '../../../sdk/index.js';
import type { Rule, Rules } from './rule.js';
import { isEmpty, isKnownTo, type Shaped, type Value, type Writer } from './writer.js';

const axisOf = ({ inputs }: OpSpec, at: number, rank: number): number => normalizeAxis(intsOf(inputs[at])[0], rank);

/** In ONNX, an end of -1 is the last position, so one that lies before the first must be further out. */
function slice(w: Writer, x: Shaped, begin: readonly number[], lengths: readonly number[], steps: readonly number[]) {
  if (begin.every((_, axis) => lengths[axis] === x.shape[axis] && steps[axis] === 1)) return x;
  const ends = begin.map((first, axis) => {
    const end = first + (lengths[axis] - 1) * steps[axis] + Math.sign(steps[axis]);
    return end < 0 ? -x.shape[axis] - 1 : end;
  });
  return w.slice(x, begin, ends, steps);
}

function split(w: Writer, x: Shaped, axis: number, lengths: readonly number[]): Value[] {
  return w.addMany(
    'Split',
    [x, w.ints(lengths)],
    { axis },
    lengths.map(() => x.dtype),
  );
}

const splitting =
  (valueAt: number, axisAt: number): Rule =>
  (w, inputs, op) => {
    const axis = axisOf(op, axisAt, inputs[valueAt].shape.length);
    const lengths = op.outputs.map(({ shape }) => shape[axis]);
    return split(w, inputs[valueAt], axis, lengths);
  };

const pad: Rule = (w, [x, , given], { inputs, outputs: [{ shape }] }) => {
  const filler = given ?? w.scalar(0, x.dtype);
  if (isEmpty(x) || shape.length === 0) return shape.length === 0 ? x : w.expand(filler, shape);
  const amounts = intsOf(inputs[1]);
  const pads = w.ints([0, 1].flatMap((side) => shape.map((_, axis) => amounts[2 * axis + side])));
  return w.widened([x, filler], ([wide, value]) => w.add('Pad', [wide, pads, value]));
};

/** ONNX counts a negative index from the end. */
function checkedIndices(w: Writer, indices: Shaped, length: number): Shaped {
  if (isKnownTo(indices, (index) => index >= 0 && index < length)) return indices;
  const isBad = w.add('Or', [w.compare('Less', indices, 0), w.compare('Greater', indices, length - 1)]);
  return w.checked(indices, isBad, `an index is not in [0, ${length}). Keep indices within the axis.`);
}

export const MOVE_RULES: Rules = {
  Transpose: (w, [x], { inputs }) =>
    w.transpose(
      x,
      intsOf(inputs[1]).map((axis) => normalizeAxis(axis, x.shape.length)),
    ),
  BroadcastTo: (w, [x], { outputs }) => w.expand(x, outputs[0].shape),
  Tile: (w, [x], { inputs }) =>
    x.shape.length === 0 ? x : w.widened([x], ([wide]) => w.add('Tile', [wide, w.ints(intsOf(inputs[1]))])),
  Pad: pad,
  PadV2: pad,
  ConcatV2(w, inputs, op) {
    const parts = inputs.slice(0, -1).filter((x) => !isEmpty(x));
    return w.add('Concat', parts, { axis: axisOf(op, inputs.length - 1, parts[0].shape.length) });
  },
  Pack(w, inputs, { attrs, outputs: [{ shape }] }) {
    const axis = normalizeAxis(attrs.axis as number, shape.length);
    const parts = inputs.map((x) => w.reshape(x, shape.with(axis, 1)));
    return w.add('Concat', parts, { axis });
  },
  Split: splitting(1, 0),
  SplitV: splitting(0, 2),
  Unpack(w, [x], { attrs, outputs }) {
    const ones = outputs.map(() => 1);
    const parts = split(w, x, normalizeAxis(attrs.axis as number, x.shape.length), ones);
    return parts.map((part) => w.reshape(part, outputs[0].shape));
  },
  Slice(w, [x], { inputs, outputs: [{ shape }] }) {
    const steps = shape.map(() => 1);
    return slice(w, x, intsOf(inputs[1]), shape, steps);
  },
  StridedSlice(w, [x], { inputs, attrs }) {
    const [from, to, by] = inputs.slice(1).map(intsOf);
    const { begin, lengths, strides, shape } = resolveStridedSlice(x.shape, from, to, by, attrs);
    const steps = strides.map((step, axis) => (lengths[axis] > 1 ? step : 1));
    return w.reshape({ ...slice(w, x, begin, lengths, steps), shape: lengths }, shape);
  },
  ReverseV2(w, [x], { inputs }) {
    const axes = intsOf(inputs[1]).map((axis) => normalizeAxis(axis, x.shape.length));
    const steps = x.shape.map((_, axis) => (axes.includes(axis) ? -1 : 1));
    const begin = x.shape.map((length, axis) => (steps[axis] < 0 ? length - 1 : 0));
    return slice(w, x, begin, x.shape, steps);
  },
  GatherV2(w, [x, given], op) {
    const [axis, batchDims] = [axisOf(op, 2, x.shape.length), op.attrs.batch_dims as number];
    const { batch, outer, length, inner, count, shape } = resolveGather(x.shape, given.shape, axis, batchDims);
    const indices = checkedIndices(w, given, length);
    if (batchDims === 0) return w.add('Gather', [x, indices], { axis });
    const each = w.expand(w.reshape(indices, [batch, 1, count, 1]), [batch, outer, count, inner]);
    return w.reshape(w.add('GatherElements', [w.reshape(x, [batch, outer, length, inner]), each], { axis: 2 }), shape);
  },
};
