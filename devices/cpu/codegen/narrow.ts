// Converts between narrow dtypes and their wide ones. A narrow element has a 32-bit lane: its bits, or for int8 its value.
import type { DType } from '../../../sdk/index.js';
import { bitAnd, bitOr, bitXor, F32, I32, select } from './lanes.js';
import { op, type Body, type Code } from './wat.js';

interface Conversion {
  /** Both take a local. */
  widen(body: Body, narrow: Code): Code;
  narrow(body: Body, wide: Code): Code;
}

const shiftLeft = (x: Code, bits: number): Code => op('i32x4.shl', x, bits);
const shiftRight = (x: Code, bits: number): Code => op('i32x4.shr_u', x, bits);

/** `x >>> bits`, rounded to nearest even. */
function shiftRounding(x: Code, bits: number): Code {
  const isOdd = bitAnd(shiftRight(x, bits), I32.constant(1));
  return shiftRight(I32.add(I32.add(x, 2 ** (bits - 1) - 1), isOdd), bits);
}

function unlessNaN(x: Code, nan: number, bits: Code): Code {
  return select(F32.op('ne', x, x), I32.constant(nan), bits);
}

const LEAST_NORMAL = 2 ** -14;

/** No step has a subnormal operand or result, which some processors take a hundred cycles over. */
const float16: Conversion = {
  widen(body, bits) {
    const size = body.vector(bitAnd(bits, I32.constant(0x7fff)));
    // This moves the greatest exponent to float32's greatest, so infinities and NaN pass through the multiplication.
    const normal = body.vector(F32.mul(I32.add(shiftLeft(size, 13), 224 << 23), 2 ** -112));
    // A subnormal has been read with a leading 1. Taking that off gives a smaller number for those alone.
    const magnitude = F32.op('pmin', normal, F32.sub(F32.add(normal, normal), LEAST_NORMAL));
    return bitOr(magnitude, shiftLeft(bitXor(bits, size), 16));
  },
  narrow(body, x) {
    const size = body.vector(F32.op('abs', x));
    const normal = I32.op('min_s', shiftRounding(body.vector(I32.sub(size, 112 << 23)), 13), 0x7c00);
    // The last place of 0.5 is the least float16, so the addition does the rounding.
    const subnormal = I32.sub(F32.add(size, 0.5), F32.constant(0.5));
    const magnitude = select(F32.op('lt', size, LEAST_NORMAL), subnormal, normal);
    return unlessNaN(x, 0x7e00, bitOr(magnitude, shiftRight(bitXor(x, size), 16)));
  },
};

export const CONVERSIONS: Readonly<Partial<Record<DType, Conversion>>> = {
  float16,
  bfloat16: { widen: (_, bits) => shiftLeft(bits, 16), narrow: (_, x) => unlessNaN(x, 0x7fc0, shiftRounding(x, 16)) },
  int8: { widen: (_, value) => value, narrow: (_, x) => op('i32x4.shr_s', shiftLeft(x, 24), 24) },
};
