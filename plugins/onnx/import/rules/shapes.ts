// Ops that measure a tensor, give it another shape, or make one from a shape.
import {
  broadcastShapes,
  checkShape,
  formatShape,
  formatSpec,
  invalid,
  isFloat,
  normalizeAxis,
  sameShape,
  show,
  sizeOf,
  StatusError,
  type Shape,
  type ValueType,
} from '../../../../sdk/index.js';
import * as ops from '../../../../sdk/ops/index.js';
import { type Call, type Result, type Rule, type Rules } from '../call.js';
import { count, knownInts, ordersOfReshape, reshapeTo, Value } from '../value.js';
import { castTo, distinctAxes } from './shared.js';

/** The value under another shape, in its own order if it need not move for that. */
export function reshaped(node: Call, value: Value, shape: Shape): Value {
  if (sizeOf(shape) !== sizeOf(value.shape) || shape.some((length) => length < 0))
    throw invalid(`${formatSpec(value)} cannot take the shape ${formatShape(shape)}.`);
  if (sameShape(shape, value.shape)) return value;
  const orders = ordersOfReshape(value, shape);
  if (!orders) return new Value(reshapeTo(node.tensorOf(value), shape));
  const stored = orders.to.map((axis) => shape[axis]);
  return new Value(reshapeTo(node.tensorOf(value, orders.from), stored), orders.to);
}

function reshape(node: Call): Result {
  const value = node.value(0);
  const given = node.list(1, 'shape') ?? node.numbers(1);
  const shape = given.map((length, axis) =>
    length === 0 && !node.flag('allowzero') ? (value.shape[axis] ?? -2) : length,
  );
  const open = shape.indexOf(-1);
  const rest = open < 0 ? 0 : sizeOf(shape.toSpliced(open, 1));
  // An empty tensor with a length of 0 copied keeps what its other axes hold.
  const long = (lengths: Shape): number => sizeOf(lengths.filter((length) => length > 0));
  const length = rest === 0 ? long(value.shape) / long(shape) : sizeOf(value.shape) / rest;
  return reshaped(node, value, open >= 0 && Number.isInteger(length) ? shape.with(open, length) : shape);
}

function transposed(node: Call, value: Value, permutation: readonly number[]): Value {
  if (permutation.length !== value.rank)
    throw invalid(`perm is ${show(permutation)}, but the tensor is ${formatSpec(value)}.`);
  const axes = distinctAxes(permutation, value.rank);
  return new Value(
    node.tensorOf(value, value.order),
    (value.order ?? count(value.rank)).map((axis) => axes.indexOf(axis)),
  );
}

/** Splits a tensor's axes, reorders them and merges them again. */
function rearranged(node: Call, split: Shape, permutation: readonly number[], merged: Shape): Value {
  const moved = transposed(node, reshaped(node, node.value(0), checkShape(split, 'the blocks')), permutation);
  return reshaped(node, moved, merged);
}

function imageOf(node: Call): [...Shape] {
  const { shape } = node.value(0);
  if (shape.length === 4) return [...shape, node.attr('blocksize')];
  throw invalid(`the input has shape ${formatShape(shape)}, but must have four axes.`);
}

function range(node: Call): Result {
  const { dtype } = node.value(0);
  const [start, limit, step] = [0, 1, 2].map((input) => node.number(input));
  if (step === 0) throw invalid('delta is 0.');
  const length = Math.max(0, Math.ceil((limit - start) / step));
  if (!isFloat(dtype)) return ops.range(node.ctx, start, length === 0 ? start : limit, step, dtype);
  const wide = dtype === 'float64' ? dtype : 'float32';
  return castTo(ops.add(ops.mul(ops.range(node.ctx, 0, length, 1, wide), step), start), dtype);
}

function random(draw: typeof ops.randomNormal, like: boolean): Rule {
  return (node) => {
    const dtype = node.dtype('dtype', like ? (node.value(0).dtype as ValueType) : 'float32');
    const shape = like ? node.value(0).shape : (node.ints('shape') ?? []);
    const x = draw(node.ctx, Int32Array.from(checkShape(shape, 'the shape')), {
      seed: node.runner.seed(),
      dtype: dtype as 'float32',
    });
    const [offset, scale] =
      draw === ops.randomNormal
        ? [node.attr('mean', 0), node.attr('scale', 1)]
        : [node.attr('low', 0), node.attr('high', 1) - node.attr('low', 0)];
    return ops.add(ops.mul(x, scale), offset);
  };
}

const shapeAt = (node: Call, input: number): Int32Array =>
  Int32Array.from(checkShape(node.numbers(input), 'the shape'));

export const SHAPES: Rules = {
  Identity: (node) => (node.inputs[0] === undefined ? node.value(0) : node.inputs[0]),
  Shape: (node) => knownInts(node.value(0).shape.slice(node.attr('start', 0), node.attr('end', Infinity))),
  Size: (node) => knownInts([sizeOf(node.value(0).shape)], []),
  Reshape: reshape,
  Transpose: (node) => transposed(node, node.value(0), node.ints('perm') ?? count(node.value(0).rank).reverse()),
  Flatten(node) {
    const value = node.value(0);
    const axis = node.attr('axis', 1) === value.rank ? value.rank : node.axis(1);
    return reshaped(node, value, [sizeOf(value.shape.slice(0, axis)), sizeOf(value.shape.slice(axis))]);
  },
  Squeeze(node) {
    const value = node.value(0);
    const given = node.list(1, 'axes') ?? [];
    const axes = given.map((axis) => normalizeAxis(axis, value.rank));
    if (axes.some((axis) => value.shape[axis] !== 1))
      throw invalid(`the axes ${show(given)} of ${formatSpec(value)} do not all have length 1.`);
    return reshaped(
      node,
      value,
      value.shape.filter((length, axis) => (axes.length > 0 ? !axes.includes(axis) : length !== 1)),
    );
  },
  Unsqueeze(node) {
    const [value, given] = [node.value(0), node.list(1, 'axes') ?? node.numbers(1)];
    const [rank, lengths] = [value.rank + given.length, value.shape.values()];
    const axes = new Set(distinctAxes(given, rank));
    return reshaped(
      node,
      value,
      count(rank).map((axis) => (axes.has(axis) ? 1 : lengths.next().value!)),
    );
  },
  Expand(node) {
    const value = node.value(0);
    const shape = broadcastShapes(value.shape, [...shapeAt(node, 1)]);
    if (sizeOf(shape) === sizeOf(value.shape) && sizeOf(shape) > 0) return reshaped(node, value, shape);
    return ops.broadcastTo(node.tensor(0), Int32Array.from(shape));
  },
  Tile: (node) => ops.tile(node.tensor(0), shapeAt(node, 1)),
  ConstantOfShape(node) {
    const value = node.stored('value');
    return value
      ? ops.fill(node.ctx, shapeAt(node, 0), node.with([value]).literal(0)!, value.dtype)
      : ops.zeros(node.ctx, shapeAt(node, 0));
  },
  EyeLike(node) {
    const { shape, dtype } = node.value(0);
    if (shape.length !== 2) throw invalid(`the input has shape ${formatShape(shape)}, but must be a matrix.`);
    const [rows, columns] = shape.map((length) => ops.range(node.ctx, 0, length, 1, 'int32'));
    const diagonal = Math.max(-shape[0], Math.min(shape[1], node.attr('k', 0)));
    return castTo(
      ops.equal(ops.add(ops.expandDims(rows, 1), diagonal), columns),
      node.dtype('dtype', dtype as ValueType),
    );
  },
  Range: range,
  DepthToSpace(node) {
    const [n, c, h, w, side] = imageOf(node);
    const [depth, merged] = [c / side ** 2, [n, c / side ** 2, h * side, w * side]];
    return node.choice('mode', 'DCR', 'CRD') === 'DCR'
      ? rearranged(node, [n, side, side, depth, h, w], [0, 3, 4, 1, 5, 2], merged)
      : rearranged(node, [n, depth, side, side, h, w], [0, 1, 4, 2, 5, 3], merged);
  },
  SpaceToDepth(node) {
    const [n, c, h, w, side] = imageOf(node);
    return rearranged(
      node,
      [n, c, h / side, side, w / side, side],
      [0, 3, 5, 1, 2, 4],
      [n, c * side ** 2, h / side, w / side],
    );
  },
  Dropout(node) {
    const { shape } = node.value(0);
    if (node.number(2, 0) !== 0 && node.number(1, 0.5) !== 0)
      throw new StatusError(
        'UNIMPLEMENTED',
        'Dropout in training mode is not supported. Export the model for inference.',
      );
    return [
      node.value(0),
      node.wants(1) ? ops.ones(node.ctx, Int32Array.from(shape), node.opset < 10 ? node.value(0).dtype : 'bool') : null,
    ];
  },
  RandomNormal: random(ops.randomNormal, false),
  RandomNormalLike: random(ops.randomNormal, true),
  RandomUniform: random(ops.randomUniform, false),
  RandomUniformLike: random(ops.randomUniform, true),
};
