// 8-bit models. Their arithmetic is done in floats, between the same roundings, unless a result is an exact integer.
import {
  invalid,
  normalizeAxis,
  sizeOf,
  DTYPES,
  type DType,
  type Operand,
  type Tensor,
  type ValueType,
} from '../../../../sdk/index.js';
import * as ops from '../../../../sdk/ops/index.js';
import { type Call, type Result, type Rules } from '../call.js';
import { arrange, channelsLast, count, reshapeTo, Value } from '../value.js';
import { alongAxis, castTo, takeAlong } from './shared.js';
import { convolve } from './convolution.js';

/** The scale or the zero point in `input`, as it broadcasts against input 0 in its stored order. */
function parameter(node: Call, input: number, dtype: DType, axis: number): Operand {
  const [{ rank, order, shape }, given] = [node.value(0), node.value(input)];
  if (given.scalar !== undefined) return given.scalar;
  if (sizeOf(given.shape) === 1) return reshapeTo(castTo(node.tensor(input), dtype), []);
  const [at, block] = [normalizeAxis(axis, rank), node.attr('block_size', 0)];
  if (block <= 0) return alongAxis(castTo(node.tensor(input), dtype), order?.indexOf(at) ?? at, rank);
  return arrange(
    takeAlong(
      castTo(node.tensor(input), dtype),
      at,
      count(shape[at]).map((i) => Math.floor(i / block)),
    ),
    undefined,
    order,
  );
}

/** Whether it is left out, or known to be all zeros. */
function isZero(node: Call, input: number): boolean {
  return (
    !node.has(input) || (node.value(input).known !== undefined && node.numbers(input).every((value) => value === 0))
  );
}

/** The inputs are the floats, the scale and the zero point. */
export function quantize(node: Call, axis = node.attr('axis', 1)): Value {
  const { x, wrap } = node.asStored(0);
  const dtype = node.has(2) ? node.value(2).dtype : node.dtype('output_dtype', 'uint8');
  const range = DTYPES[dtype as ValueType].range;
  if (!range) throw invalid(`it cannot quantize to ${dtype}.`);
  const precision = node.dtype('precision', node.value(1).dtype as ValueType);
  const steps = ops.round(castTo(ops.div(castTo(x, precision), parameter(node, 1, precision, axis)), 'float32'));
  const shifted = isZero(node, 2) ? steps : ops.add(steps, parameter(node, 2, 'float32', axis));
  const [least, most] = range.map(Number);
  // A NaN takes the lowest step, as in ONNX Runtime.
  return wrap(ops.cast(ops.where(ops.greater(shifted, least), ops.minimum(shifted, most), least), dtype));
}

/** The inputs are the integers, the scale and the zero point. */
export function dequantize(node: Call, axis = node.attr('axis', 1)): Value {
  const { x, wrap } = node.asStored(0);
  const whole = ops.cast(x, 'float32');
  const centred = isZero(node, 2) ? whole : ops.sub(whole, parameter(node, 2, 'float32', axis));
  return wrap(
    castTo(
      ops.mul(centred, parameter(node, 1, 'float32', axis)),
      node.dtype('output_dtype', node.value(1).dtype as ValueType),
    ),
  );
}

export function quantizeDynamically(node: Call): Value[] {
  const { x } = node.asStored(0);
  const [low, high] = [ops.minimum(ops.min(x), 0), ops.maximum(ops.max(x), 0)];
  const scale = ops.where(ops.equal(low, high), 1, ops.div(ops.sub(high, low), 255));
  const zero = ops.cast(ops.round(ops.clipByValue(ops.div(ops.neg(low), scale), 0, 255)), 'uint8');
  return [quantize(node.with([node.value(0), scale, zero])), new Value(scale), new Value(zero)];
}

/** A vector has a value for each row of a first operand, or for each column of a second. */
const perLine = (parameter: Tensor, operand: number): Tensor =>
  operand === 0 && parameter.shape.length === 1 && parameter.shape[0] > 1 ? ops.expandDims(parameter, 1) : parameter;

/** The product of the first two inputs, less the zero points that follow them. */
export function integerProduct(
  node: Call,
  dtype: 'int32' | 'float32',
  options?: Parameters<typeof ops.matMul>[2],
): Tensor {
  const [a, b] = [0, 1].map((operand) => {
    if (isZero(node, operand + 2)) return ops.cast(node.tensor(operand), dtype);
    const isTurned = operand === 0 ? options?.transposeA : options?.transposeB;
    const centre = (x: Tensor, zero: Tensor, type: DType): Tensor =>
      ops.sub(ops.cast(x, type), perLine(ops.cast(zero, type), isTurned ? 1 - operand : operand));
    if (dtype === 'int32' || !node.value(operand).known)
      return centre(node.tensor(operand), node.tensor(operand + 2), dtype);
    // bfloat16 holds each difference exactly, and a product reads it where it lies.
    return ops.cast(
      node.derive([operand, operand + 2], (x, zero) => ops.cast(centre(x, zero, dtype), 'bfloat16')),
      dtype,
    );
  });
  return ops.matMul(a, b, options);
}

/** The convolution of the first two inputs, less the zero points that follow them. */
function integerConvolution(node: Call, dtype: DType): Tensor {
  const { x, wrap } = node.asStored(0);
  const centred = wrap(
    isZero(node, 2) ? ops.cast(x, dtype) : ops.sub(ops.cast(x, dtype), parameter(node, 2, dtype, 1)),
  );
  const centre = (weights: Tensor, zero?: Tensor): Tensor => {
    const whole = ops.cast(weights, dtype);
    return zero ? ops.sub(whole, alongAxis(ops.cast(zero, dtype), 0, weights.shape.length)) : whole;
  };
  return convolve(node.with([centred, ...node.inputs.slice(1)]), node.has(3) ? [1, 3] : [1], centre);
}

export const pick = (node: Call, ...inputs: number[]): Call => node.with(inputs.map((input) => node.inputs[input]));
const scaleOf = (node: Call, input: number): Tensor => castTo(node.tensor(input), 'float32');

/** Rounds floats by the scale and the zero point that begin at `input`. */
export function requantize(node: Call, y: Result, input: number): Value {
  return quantize(node.with([y, scaleOf(node, input), node.inputs[input + 1]]));
}

export const QUANTIZATION: Rules = {
  QuantizeLinear: (node) => quantize(node),
  DequantizeLinear: (node) => dequantize(node),
  DynamicQuantizeLinear: quantizeDynamically,
  MatMulInteger: (node) => integerProduct(node, 'int32'),
  ConvInteger(node) {
    const isExact = sizeOf(node.value(1).shape.slice(1)) * 255 * 255 <= 2 ** 24;
    return new Value(
      ops.cast(integerConvolution(node, isExact ? 'float32' : 'float64'), 'int32'),
      channelsLast(node.value(0).rank),
    );
  },
  QLinearMatMul(node) {
    const scale = ops.mul(perLine(scaleOf(node, 1), 0), scaleOf(node, 4));
    return requantize(node, ops.mul(integerProduct(pick(node, 0, 3, 2, 5), 'float32'), scale), 6);
  },
  QLinearConv(node) {
    const sums = integerConvolution(pick(node, 0, 3, 2, 5), 'float32');
    const biased = node.has(8) ? ops.add(sums, ops.cast(node.tensor(8), 'float32')) : sums;
    return requantize(
      node,
      new Value(ops.mul(biased, ops.mul(scaleOf(node, 1), scaleOf(node, 4))), channelsLast(node.value(0).rank)),
      6,
    );
  },
};
