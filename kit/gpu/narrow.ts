// The narrow dtypes. Kernels hold an element as its bits in a `u32`, and convert with integer arithmetic, so they need no
// 16-bit type and round alike on every GPU.
import { isNarrow, type DType } from '../../sdk/index.js';

/** The number that an element stands for, in the wide dtype. */
export const decoded = (dtype: DType, x: string): string => (isNarrow(dtype) ? `decode_${dtype}(${x})` : x);

/** The element that is nearest to a number of the wide dtype. Integers wrap. */
export const encoded = (dtype: DType, x: string): string => (isNarrow(dtype) ? `encode_${dtype}(${x})` : x);

export const NARROW_FUNCTIONS: Readonly<Record<string, string>> = {
  // Ties go to even.
  shift_rounding: `(bits: u32, shift: u32) -> u32 {
    return (bits + (1u << (shift - 1u)) - 1u + ((bits >> shift) & 1u)) >> shift;
  }`,
  decode_bfloat16: '(bits: u32) -> f32 { return bitcast<f32>(bits << 16u); }',
  encode_bfloat16: `(x: f32) -> u32 {
    return select(shift_rounding(bitcast<u32>(x), 16u), 0x7fc0u, magnitude(x) > 0x7f800000u);
  }`,
  // The exponents' biases differ by 112. An infinity or a NaN needs that twice.
  decode_float16: `(bits: u32) -> f32 {
    let size = bits & 0x7fffu;
    let normal = (size << 13u) + (select(112u, 224u, size >= 0x7c00u) << 23u);
    let subnormal = bitcast<u32>(f32(size) * ${2 ** -24}f);
    return bitcast<f32>(select(normal, subnormal, size < 0x400u) | ((bits & 0x8000u) << 16u));
  }`,
  encode_float16: `(x: f32) -> u32 {
    let size = magnitude(x);
    let exponent = size >> 23u;
    let normal = min(shift_rounding(size - (112u << 23u), 13u), 0x7c00u);
    let subnormal = shift_rounding((size & 0x7fffffu) | 0x800000u, 126u - min(max(exponent, 101u), 112u));
    let bits = select(normal, subnormal, exponent <= 112u) | ((bitcast<u32>(x) >> 16u) & 0x8000u);
    return select(bits, 0x7e00u, size > 0x7f800000u);
  }`,
  decode_int8: '(bits: u32) -> i32 { return i32(bits ^ 0x80u) - 0x80; }',
  encode_int8: '(x: i32) -> u32 { return u32(x) & 0xffu; }',
};

/** The types in memory of the narrow dtypes, for a target's `types`. */
export const NARROW_ELEMENTS = { float16: 'u16', bfloat16: 'u16', int8: 'u8' } as const;
