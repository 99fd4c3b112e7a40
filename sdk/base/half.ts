// The bits of the 16-bit floats. Encoding rounds a double once, to nearest even.

const single = new Float32Array(1);
const word = new Uint32Array(single.buffer);

/** The bits of `x` as a float32, rounded to odd, so that rounding them again is like rounding `x` itself. */
function oddBits(x: number): number {
  single[0] = x;
  const rounded = single[0];
  if (rounded === x || x !== x) return word[0];
  return ((Math.abs(rounded) > Math.abs(x) ? word[0] - 1 : word[0]) | 1) >>> 0;
}

/** `bits >>> shift`, rounded to nearest even. */
function shiftRounding(bits: number, shift: number): number {
  return (bits + (1 << (shift - 1)) - 1 + ((bits >>> shift) & 1)) >>> shift;
}

export function encodeBfloat16(x: number): number {
  return x !== x ? 0x7fc0 : shiftRounding(oddBits(x), 16);
}

export function decodeBfloat16(bits: number): number {
  word[0] = bits << 16;
  return single[0];
}

export function encodeFloat16(x: number): number {
  if (x !== x) return 0x7e00;
  const bits = oddBits(x);
  const [sign, exponent, size] = [(bits >>> 16) & 0x8000, (bits >>> 23) & 0xff, bits & 0x7fffffff];
  if (exponent > 112) return sign | Math.min(shiftRounding(size - (112 << 23), 13), 0x7c00);
  return exponent < 102 ? sign : sign | shiftRounding((size & 0x7fffff) | 0x800000, 126 - exponent);
}

export function decodeFloat16(bits: number): number {
  const size = bits & 0x7fff;
  // In a float32's place, the exponent is 112 too small. Multiplying corrects that, for subnormals too.
  word[0] = size << 13;
  const value = size < 0x7c00 ? single[0] * 2 ** 112 : size === 0x7c00 ? Infinity : NaN;
  return bits & 0x8000 ? -value : value;
}

/** Folds the bits of an int64 that a double would drop into one, so that rounding again, to a smaller float, is still right. */
export function withStickyBit(x: bigint): bigint {
  return BigInt.asIntN(54, x) === x || (x & 2047n) === 0n ? x : (x | 2048n) & ~2047n;
}
