// Ops that cut, join and pad along axes. Each works in the order that its input is stored in.
import { formatSpec, invalid, normalizeAxis, sameShape, show, sizeOf, type Tensor } from '../../../../sdk/index.js';
import * as ops from '../../../../sdk/ops/index.js';
import { type Call, type Result, type Rules } from '../call.js';
import { count, reshapeTo, Value } from '../value.js';
import { castTo, checkParts, distinctAxes, padOrCrop, takeAlong } from './shared.js';

function slice(node: Call): Result {
  const { x, at, wrap } = node.asStored(0);
  const [starts, ends] = [node.list(1, 'starts') ?? node.numbers(1), node.list(2, 'ends') ?? node.numbers(2)];
  const axes = distinctAxes(node.list(3, 'axes') ?? count(starts.length), x.shape.length);
  const steps = node.list(4, 'steps') ?? starts.map(() => 1);
  if ([ends, axes, steps].some(({ length }) => length !== starts.length) || steps.includes(0))
    throw invalid('starts, ends, axes and steps must be equally long, with no step of 0.');
  const [begin, size, strides] = [x.shape.map(() => 0), [...x.shape], x.shape.map(() => 1)];
  axes.map(at).forEach((axis, i) => {
    const [length, isBack] = [x.shape[axis], steps[i] < 0];
    const clamp = (position: number, least: number): number =>
      Math.min(Math.max(position < 0 ? position + length : position, least), length - +isBack);
    const start = clamp(starts[i], 0);
    // Some exporters write the largest integer for "to the end" in either direction, which ONNX Runtime accepts.
    const end = isBack && ends[i] >= 2 ** 31 - 1 ? -1 : clamp(ends[i], isBack ? -1 : 0);
    size[axis] = Math.max(0, Math.ceil((end - start) / steps[i]));
    begin[axis] = size[axis] > 0 ? start : 0;
    strides[axis] = size[axis] > 1 ? steps[i] : 1;
  });
  if (strides.every((stride) => stride === 1))
    return sameShape(size, x.shape) ? node.value(0) : wrap(ops.slice(x, begin, size));
  // An end of -1 would count from the back.
  const end = begin.map((start, axis) => start + (size[axis] - 1) * strides[axis] + Math.sign(strides[axis]));
  return wrap(
    ops.stridedSlice(
      x,
      begin,
      end.map((position, axis) => (position < 0 ? -x.shape[axis] - 1 : position)),
      strides,
    ),
  );
}

export function concat(node: Call, axis: number): Value {
  const values = node.inputs.map((_, i) => node.value(i));
  // Exporters join an empty vector to anything, as PyTorch allows.
  const kept = [...values.keys()].filter((i) => values[i].rank !== 1 || values[i].shape[0] > 0);
  if (kept.length < 2) return node.value(kept[0] ?? 0);
  const { rank } = values[kept[0]];
  if (kept.some((i) => values[i].rank !== rank))
    throw invalid(`it joins ${values.map(formatSpec).join(', ')}, which differ in rank.`);
  const order = values.find((value) => value.order)?.order;
  const position = normalizeAxis(axis, rank);
  return new Value(
    ops.concat(
      kept.map((i) => node.tensor(i, order)),
      order?.indexOf(position) ?? position,
    ),
    order,
  );
}

/** @param sizes The lengths of the parts, or that of each but the last. */
export function split(node: Call, sizes: number | readonly number[]): Value[] {
  const { x, at, wrap } = node.asStored(0);
  const axis = at(node.attr('axis', 0));
  const length = x.shape[axis];
  if (typeof sizes === 'number') checkParts(Math.ceil(length / sizes));
  const lengths =
    typeof sizes === 'number'
      ? count(Math.ceil(length / sizes)).map((i) => Math.min(sizes, length - i * sizes))
      : sizes;
  if (lengths.some((each) => each < 0)) throw invalid(`the parts' lengths ${show(lengths)} must not be negative.`);
  return lengths.length === 0 ? [] : ops.split(x, [...lengths], axis).map(wrap);
}

function pad(node: Call): Result {
  const { x, at, wrap } = node.asStored(0);
  const amounts = node.list(1, 'pads') ?? node.numbers(1);
  const axes = distinctAxes(node.list(3, 'axes') ?? count(x.shape.length), x.shape.length);
  if (amounts.length !== 2 * axes.length)
    throw invalid(`pads is ${show(amounts)}, but must have two amounts for each of ${axes.length} axes.`);
  const pairs = x.shape.map(() => [0, 0]);
  axes.forEach((axis, i) => (pairs[at(axis)] = [amounts[i], amounts[i + axes.length]]));
  const mode = node.choice('mode', 'constant', 'reflect', 'edge', 'wrap');
  if (mode === 'constant') {
    const isGiven = node.has(2) && sizeOf(node.value(2).shape) > 0;
    return wrap(
      padOrCrop(
        x,
        pairs,
        isGiven ? (node.literal(2) ?? reshapeTo(node.tensor(2), [])) : node.attr('value', 0) || undefined,
      ),
    );
  }
  const cropped = padOrCrop(
    x,
    pairs.map((pair) => pair.map((amount) => Math.min(0, amount))),
  );
  const padded = pairs.reduce((y, pair, axis) => {
    const [before, after, length] = [...pair.map((amount) => Math.max(0, amount)), y.shape[axis]];
    if (before + after === 0) return y;
    if (length === 0) throw invalid(`an empty axis cannot be padded in mode ${mode}.`);
    const period = mode === 'wrap' ? length : Math.max(1, 2 * length - 2);
    const sourceOf = (position: number): number => {
      const phase = ((position % period) + period) % period;
      return mode === 'edge' ? Math.min(Math.max(position, 0), length - 1) : phase < length ? phase : period - phase;
    };
    return takeAlong(y, axis, count(before + length + after, -before).map(sourceOf));
  }, cropped);
  return wrap(padded);
}

/** Reverses the first `lengths[b]` steps of each member of a batch. */
export function reverseSequences(x: Tensor, lengths: Tensor, timeAxis: number): Tensor {
  const swap = (y: Tensor): Tensor => (timeAxis === 1 ? y : ops.transpose(y, [1, 0, ...count(y.shape.length - 2, 2)]));
  const steps = ops.range(x.context, 0, x.shape[timeAxis], 1, 'int32');
  const ends = ops.expandDims(castTo(lengths, 'int32'), 1);
  const sources = ops.where(ops.less(steps, ends), ops.sub(ops.sub(ends, 1), steps), steps);
  return swap(ops.gather(swap(x), sources, 1, { batchDims: 1 }));
}

export const SLICING: Rules = {
  Slice: slice,
  Concat: (node) => concat(node, node.attr('axis')),
  Split(node) {
    const [length, parts] = [node.value(0).shape[node.axis(0)], node.node.outputs.length];
    const each = Math.ceil(length / parts);
    return split(
      node,
      node.list(1, 'split') ?? count(parts).map((i) => Math.max(0, Math.min(each, length - i * each))),
    );
  },
  Pad: pad,
  CenterCropPad(node) {
    const { x, at, wrap } = node.asStored(0);
    const [lengths, pairs] = [node.numbers(1), x.shape.map(() => [0, 0])];
    distinctAxes(node.ints('axes') ?? count(x.shape.length), x.shape.length)
      .map(at)
      .forEach((axis, i) => {
        const change = lengths[i] - x.shape[axis];
        pairs[axis] = [Math.trunc(change / 2), change - Math.trunc(change / 2)];
      });
    return wrap(padOrCrop(x, pairs));
  },
  Trilu(node) {
    const x = node.tensor(0);
    const longest = Math.max(...x.shape);
    return (node.flag('upper', true) ? ops.triu : ops.tril)(
      x,
      Math.max(-longest, Math.min(longest, node.number(1, 0))),
    );
  },
  ReverseSequence: (node) => reverseSequences(node.tensor(0), node.tensor(1), node.attr('time_axis', 0)),
};
