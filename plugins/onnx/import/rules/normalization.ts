// Normalisations.
import { checkShape, invalid, sizeOf, StatusError, type Tensor } from '../../../../sdk/index.js';
import * as ops from '../../../../sdk/ops/index.js';
import { type Call, type Result, type Rule, type Rules } from '../call.js';
import { count, reshapeTo } from '../value.js';
import { alongAxis, castTo, checkParts, padOrCrop, sliceAxis, widened } from './shared.js';
import { meanOf, sumOf } from './reductions.js';

const EPSILON = 1e-5;

function momentsOf(x: Tensor, axes: number[]): { mean: Tensor; centred: Tensor; variance: Tensor } {
  const mean = meanOf(x, axes);
  const centred = ops.sub(x, mean);
  return { mean, centred, variance: meanOf(ops.square(centred), axes) };
}

const inverseRoot = (variance: Tensor, epsilon: number): Tensor => ops.rsqrt(ops.add(variance, epsilon));

function standardized(x: Tensor, axes: number[], epsilon: number): Tensor {
  const { centred, variance } = momentsOf(x, axes);
  return ops.mul(centred, inverseRoot(variance, epsilon));
}

/** Layer or RMS norm over the axes from `axis` on. The inputs are the tensor, and an optional scale and bias that broadcast to it. */
export function normalizeRows(node: Call, axis: number, epsilon: number, centres: boolean): Tensor {
  const { shape, dtype } = node.value(0);
  const width = sizeOf(shape.slice(axis));
  const isRow = (input: number): boolean => {
    const given = node.has(input) ? node.value(input) : undefined;
    return (
      given?.dtype === dtype &&
      sizeOf(given.shape) === width &&
      sizeOf(given.shape.slice(axis - shape.length)) === width
    );
  };
  const isFused = [isRow(1), isRow(2) && (isRow(1) || !node.has(1))];
  const [scale, bias] = isFused.map((fused, i) => (fused ? reshapeTo(node.tensor(i + 1), [width]) : undefined));
  const [rows, filled] = [
    reshapeTo(node.tensor(0), [...shape.slice(0, axis), width]),
    (value: number) => ops.fill(node.ctx, [width], value, dtype),
  ];
  let y = reshapeTo(
    centres
      ? ops.layerNorm(rows, scale ?? filled(1), bias ?? filled(0), { epsilon })
      : ops.rmsNorm(rows, scale ?? filled(1), { epsilon }),
    shape,
  );
  if (node.has(1) && !scale) y = ops.mul(castTo(y, node.value(1).dtype), node.tensor(1));
  return node.has(2) && !bias ? ops.add(y, node.tensor(2)) : y;
}

function layerNorm(node: Call): Result[] {
  const [axis, epsilon] = [node.axis(-1), node.attr('epsilon', EPSILON)];
  const y = normalizeRows(node, axis, epsilon, true);
  if (!node.wants(1) && !node.wants(2)) return [y];
  const { mean, variance } = momentsOf(
    castTo(node.tensor(0), node.dtype('stash_type', 'float32')),
    count(node.value(0).rank).slice(axis),
  );
  return [y, mean, inverseRoot(variance, epsilon)];
}

const rmsNorm: Rule = (node) => normalizeRows(node, node.axis(-1), node.attr('epsilon', EPSILON), false);

/** `compute` of some inputs that have a value for each channel, as it broadcasts against input 0 in its stored order. */
function perChannel(
  node: Call,
  inputs: number[],
  compute: (...vectors: Tensor[]) => Tensor = (vector) => vector,
): Tensor {
  const { dtype, rank, order } = node.value(0);
  const axis = rank < 2 ? 0 : (order?.indexOf(1) ?? 1);
  return node.derive(
    inputs,
    (...vectors) => alongAxis(compute(...vectors.map((each) => castTo(each, dtype))), axis, rank),
    `${dtype} ${axis} ${rank}`,
  );
}

const scaledAndShifted = (node: Call, x: Tensor): Tensor =>
  ops.add(ops.mul(x, perChannel(node, [1])), perChannel(node, [2]));

function batchNorm(node: Call): Result[] {
  const { x, at, wrap } = node.asStored(0);
  const epsilon = node.attr('epsilon', EPSILON);
  if (!node.flag('spatial', true))
    throw new StatusError('UNIMPLEMENTED', 'spatial = 0 is not supported. Convert the model to opset 9 or later.');
  if (!node.flag('training_mode')) {
    const factor = (scale: Tensor, variance: Tensor): Tensor => ops.mul(scale, inverseRoot(variance, epsilon));
    const shift = perChannel(node, [1, 2, 3, 4], (scale, bias, mean, variance) =>
      ops.sub(bias, ops.mul(mean, factor(scale, variance))),
    );
    return [wrap(ops.add(ops.mul(x, perChannel(node, [1, 4], factor)), shift))];
  }
  const { mean, centred, variance } = momentsOf(x, count(x.shape.length).toSpliced(1, 1).map(at));
  const momentum = node.attr('momentum', 0.9);
  const running = [mean, variance].map((now, i) => {
    const before = node.tensor(3 + i);
    return ops.add(
      ops.mul(before, momentum),
      ops.mul(castTo(reshapeTo(now, before.shape), before.dtype), 1 - momentum),
    );
  });
  return [wrap(scaledAndShifted(node, ops.mul(centred, inverseRoot(variance, epsilon)))), ...running];
}

/** @param isPerChannel Otherwise the scale and the bias have a value for each group. */
export function groupNorm(node: Call, groups: number, isPerChannel: boolean): Result {
  const { x, at, wrap } = node.asStored(0);
  const axis = at(1);
  const grouped = reshapeTo(x, checkShape(x.shape.toSpliced(axis, 1, groups, x.shape[axis] / groups), 'the groups'));
  const batchAxis = at(0) + +(at(0) > axis);
  const y = standardized(
    grouped,
    count(grouped.shape.length).filter((each) => each !== axis && each !== batchAxis),
    node.attr('epsilon', EPSILON),
  );
  if (isPerChannel) return wrap(scaledAndShifted(node, reshapeTo(y, x.shape)));
  const [scale, bias] = [1, 2].map((input) => alongAxis(node.tensor(input), axis, grouped.shape.length));
  return wrap(reshapeTo(ops.add(ops.mul(y, scale), bias), x.shape));
}

function localResponse(node: Call): Result {
  const { x, at, wrap } = node.asStored(0);
  const [size, axis] = [node.attr('size'), at(1)];
  const channels = x.shape[axis];
  const [before, after] = [Math.floor((size - 1) / 2), Math.ceil((size - 1) / 2)].map((reach) =>
    Math.min(reach, channels),
  );
  checkParts(before + after + 1);
  const squares = padOrCrop(
    ops.square(x),
    x.shape.map((_, i) => (i === axis ? [before, after] : [0, 0])),
  );
  const sums = ops.addN(count(before + after + 1).map((start) => sliceAxis(squares, axis, start, channels)));
  return wrap(
    ops.div(
      x,
      ops.pow(ops.add(ops.mul(sums, node.attr('alpha', 1e-4) / size), node.attr('bias', 1)), node.attr('beta', 0.75)),
    ),
  );
}

export const NORMALIZATION: Rules = {
  LayerNormalization: layerNorm,
  RMSNormalization: rmsNorm,
  // ONNX Runtime's name for it, which it puts in ONNX's own domain.
  SimplifiedLayerNormalization: rmsNorm,
  BatchNormalization: widened(batchNorm),
  GroupNormalization: widened((node) => groupNorm(node, node.attr('num_groups'), node.opset >= 21)),
  InstanceNormalization: widened((node) => {
    const { x, at, wrap } = node.asStored(0);
    return wrap(
      scaledAndShifted(node, standardized(x, count(x.shape.length).slice(2).map(at), node.attr('epsilon', EPSILON))),
    );
  }),
  MeanVarianceNormalization: widened((node) => {
    const { x, at, wrap } = node.asStored(0);
    const { centred, variance } = momentsOf(x, (node.ints('axes') ?? [0, 2, 3]).map(at));
    return wrap(ops.div(centred, ops.add(ops.sqrt(variance), 1e-9)));
  }),
  LpNormalization: widened((node) => {
    const { x, at, wrap } = node.asStored(0);
    const [axes, p] = [[at(node.attr('axis', -1))], node.attr('p', 2)];
    if (p !== 1 && p !== 2) throw invalid(`p is ${p}, but must be 1 or 2.`);
    return wrap(ops.divNoNan(x, p === 1 ? sumOf(ops.abs(x), axes) : ops.sqrt(sumOf(ops.square(x), axes))));
  }),
  LRN: widened(localResponse),
};
