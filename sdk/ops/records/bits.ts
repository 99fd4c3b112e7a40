// Bitwise ops, shifts and Bitcast. Their decompositions use arithmetic alone, on int32 or int64 words that wrap.
import {
  bytesPerElement,
  copyOf,
  DTYPES,
  INTEGER_TYPES,
  isFloat,
  NUMBER_TYPES,
  viewOf,
  widen,
  withNarrow,
  type DType,
  type NumericData,
  type ValueType,
} from '../../base/dtype.js';
import { toHostTensor } from '../../base/literal.js';
import { formatShape, sizeOf } from '../../base/shape.js';
import { invalid } from '../../base/status.js';
import { attr } from '../../contract/attrs.js';
import type { Context } from '../../contract/context.js';
import { defineOp } from '../../contract/op.js';
import type { Tensor } from '../../contract/tensor.js';
import * as ops from '../index.js';
import { binaryOp, convert, hasMinus, mapElements, unaryOp } from './shared/elementwise.js';
import { ints, positives, sample, values } from './shared/samples.js';
import { input, stopsGradients } from './shared/signature.js';
import { lowBits, power, shiftDown, widthOf } from './shared/words.js';

const wordFor = (...dtypes: DType[]): DType => (dtypes.some((dtype) => widthOf(dtype) > 32) ? 'int64' : 'int32');
/** `2 ** (i * step)` for each `i` below `count`, as `word` holds them. */
const powers = (word: DType, count: number, step = 1) => Array.from({ length: count }, (_, i) => power(word, i * step));

/** @param decompose Gets words, and the number of bits that they stand for. */
function wordOp<Name extends string>(
  name: Name,
  compute: (x: number, y: number, width: number) => number,
  decompose: (x: Tensor, y: Tensor, width: number) => Tensor,
  domain = values,
) {
  const types = withNarrow(INTEGER_TYPES);
  const record = binaryOp(name, {
    types,
    decompose(x, y) {
      const word = wordFor(x.dtype);
      return convert(decompose(convert(x, word), convert(y, word), widthOf(x.dtype)), x.dtype);
    },
    domains: [values, domain],
  });
  return defineOp({
    ...record,
    handlesNarrow: true,
    reference({ inputs, outputs: [output] }) {
      const width = widthOf(output.dtype);
      return mapElements(inputs, output, (x, y) => compute(x, y, width));
    },
  });
}

/** Spreads the bits along a new axis: multiplying moves each one into the sign. */
function bitwiseOp<Name extends string>(
  name: Name,
  compute: (x: number, y: number) => number,
  combine: (x: Tensor, y: Tensor) => Tensor,
) {
  return wordOp(name, compute, (x, y, width) => {
    const lifts = powers(x.dtype, widthOf(x.dtype)).reverse().slice(0, width);
    const [a, b] = [x, y].map((word) => ops.less(ops.mul(ops.expandDims(word, -1), lifts), 0));
    return ops.sum(ops.mul(ops.cast(combine(a, b), x.dtype), powers(x.dtype, width)), -1);
  });
}

/** As in TensorFlow, a shift is by no less than 0 and no more than the width less 1. */
function clampShift(by: number, width: number): number {
  const clamped = Math.min(Math.max(Number(by), 0), width - 1);
  return width > 32 ? (BigInt(clamped) as unknown as number) : clamped;
}

const powerOf = (by: Tensor, most: number) =>
  ops.gather(
    ops.constant(by.context, toHostTensor(powers(by.dtype, most + 1), by.dtype as ValueType)),
    ops.clipByValue(by, 0, most),
  );

/** How a float is laid out, and the power of two that each stored exponent stands for. */
function layoutOf(context: Context, dtype: DType) {
  const fraction = -Math.log2(DTYPES[dtype as ValueType].epsilon!);
  const highest = 2 ** (widthOf(dtype) - 1 - fraction) - 1;
  const scales = Array.from({ length: highest + 1 }, (_, e) =>
    e < highest ? 2 ** (Math.max(e, 1) - (highest >> 1)) : Infinity,
  );
  return {
    unit: 2 ** fraction,
    highest,
    scales: ops.constant(context, toHostTensor(scales, widen(dtype) as ValueType)),
  };
}

/** The bits of floats. Arithmetic cannot tell one NaN from another, so each gives the usual one. */
function floatToBits(given: Tensor, word: DType): Tensor {
  const x = convert(given, widen(given.dtype));
  const [size, { unit, highest, scales }] = [ops.abs(x), layoutOf(x.context, given.dtype)];
  let exponent = ops.zeros(x.context, [], word);
  for (let step = (highest + 1) / 2; step >= 1; step /= 2) {
    const higher = ops.add(exponent, step);
    exponent = ops.where(ops.less(size, ops.gather(scales, higher)), exponent, higher);
  }
  const significand = ops.where(ops.isFinite(x), ops.div(size, ops.gather(scales, exponent)), 1);
  const digits = ops.cast(ops.mul(ops.where(ops.isNaN(x), 1.5, significand), unit), word);
  const bits = ops.add(ops.mul(ops.maximum(ops.sub(exponent, 1), 0), unit), digits);
  return ops.where(hasMinus(x), ops.add(bits, power(word, widthOf(given.dtype) - 1)), bits);
}

function bitsToFloat(bits: Tensor, dtype: DType): Tensor {
  const [width, { unit, highest, scales }] = [widthOf(dtype), layoutOf(bits.context, dtype)];
  const isNegative = ops.less(ops.mul(bits, power(bits.dtype, widthOf(bits.dtype) - width)), 0);
  const magnitude = lowBits(ops.where(isNegative, ops.sub(bits, power(bits.dtype, width - 1)), bits), width);
  const exponent = ops.div(magnitude, unit);
  const digits = ops.sub(magnitude, ops.mul(ops.maximum(ops.sub(exponent, 1), 0), unit));
  const size = ops.mul(ops.mul(ops.cast(digits, scales.dtype), 1 / unit), ops.gather(scales, exponent));
  const isNaN = ops.greater(magnitude, BigInt(highest) * BigInt(unit));
  return convert(ops.where(isNaN, NaN, ops.where(isNegative, ops.neg(size), size)), dtype);
}

const BITCAST_TYPES = attr.type(NUMBER_TYPES);

/** A wide element becomes a last axis of narrow ones, least significant first, and the reverse. */
const bitcast = defineOp({
  name: 'Bitcast',
  sharding: ({ inputs: [x], outputs: [y] }) =>
    ['..._->...', '...->...', '...->..._'][y.shape.length - x.shape.length + 1],
  inputs: [input('input')],
  attrs: { T: BITCAST_TYPES, type: BITCAST_TYPES },
  composite: true,
  handlesNarrow: true,
  prefersFallback: true,
  infer({ inputs: [{ shape }], attrs: { T, type } }) {
    const ratio = bytesPerElement(T) / bytesPerElement(type);
    if (ratio >= 1) return [{ dtype: type, shape: ratio > 1 ? [...shape, ratio] : shape }];
    if (shape.at(-1) === 1 / ratio) return [{ dtype: type, shape: shape.slice(0, -1) }];
    throw invalid(
      `the input has shape ${formatShape(shape)}. To make ${type} from ${T}, give a last axis of ${1 / ratio}.`,
    );
  },
  reference({ inputs: [{ dtype, data }], outputs: [output] }) {
    const { buffer } = copyOf(dtype, data) as NumericData;
    return [viewOf(output.dtype, buffer, 0, sizeOf(output.shape))];
  },
  decompose({ inputs: [x], attrs: { T, type } }) {
    if (T === type) return [x];
    const [from, to, word] = [widthOf(T), widthOf(type), wordFor(T, type)];
    let bits = isFloat(T) ? floatToBits(x, word) : convert(x, word);
    if (from > to) bits = shiftDown(ops.expandDims(bits, -1), powers(word, from / to, to));
    if (from < to) bits = ops.sum(ops.mul(lowBits(bits, from), powers(word, to / from, from)), -1);
    return [isFloat(type) ? bitsToFloat(bits, type) : convert(bits, type)];
  },
  gradient: stopsGradients,
  // Only integers come of these, since arbitrary bits may be a NaN, or too small a float for some devices.
  samples(dtype) {
    const types = (['int32', 'uint8'] as const).map((type) =>
      sample([values(dtype, [3, Math.max(32 / widthOf(dtype), 1)])], { type }),
    );
    return dtype === 'int32' ? [...types, sample([ints(0x3fc00000, -0x3edb8000, 0)], { type: 'float32' })] : types;
  },
});

export const BIT_OPS = [
  bitwiseOp('BitwiseAnd', (x, y) => x & y, ops.logicalAnd),
  bitwiseOp('BitwiseOr', (x, y) => x | y, ops.logicalOr),
  bitwiseOp('BitwiseXor', (x, y) => x ^ y, ops.notEqual),
  unaryOp('Invert', {
    types: withNarrow(INTEGER_TYPES),
    decompose: (x) => ops.sub(x.dtype === 'uint8' ? 255 : -1, x),
  }),
  wordOp(
    'LeftShift',
    (x, y, width) => x << clampShift(y, width),
    (x, y, width) => ops.mul(x, powerOf(y, width - 1)),
    positives,
  ),
  wordOp(
    'RightShift',
    (x, y, width) => x >> clampShift(y, width),
    // The highest power of two is negative, so the last place is a step of its own.
    (x, y, width) => {
      const shifted = shiftDown(x, powerOf(y, width - 2));
      return ops.where(ops.less(y, width - 1), shifted, shiftDown(shifted, 2));
    },
    positives,
  ),
  bitcast,
];
