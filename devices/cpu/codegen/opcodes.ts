// The numbers of the instructions that templates may use, from the WebAssembly specification's index of instructions.

/** The number of the first instruction, the prefix of the names, and names that are numbered one after another. */
type Run = readonly [first: number, prefix: string, names: string];

const INTEGER_ORDER = 'eq ne lt_s lt_u gt_s gt_u le_s le_u ge_s ge_u';
const FLOAT_ORDER = 'eq ne lt gt le ge';
const FLOAT_ARITHMETIC = 'sqrt add sub mul div min max pmin pmax';

const SCALAR: readonly Run[] = [
  [0x0d, '', 'br_if'],
  [0x10, '', 'call'],
  [0x1b, '', 'select'],
  [0x20, 'local.', 'get set'],
  [0x28, 'i32.', 'load'],
  [0x2d, 'i32.', 'load8_u'],
  [0x36, 'i32.', 'store'],
  [0x37, 'i64.', 'store'],
  [0x41, 'i32.', 'const'],
  [0x46, 'i32.', INTEGER_ORDER],
  [0x67, 'i32.', 'clz ctz popcnt add sub mul div_s div_u rem_s rem_u and or xor shl shr_s shr_u'],
  [0xad, 'i64.', 'extend_i32_u'],
  [0xb2, 'f32.', 'convert_i32_s convert_i32_u convert_i64_s convert_i64_u demote_f64'],
  [0xbb, 'f64.', 'promote_f32'],
];

const VECTOR: readonly Run[] = [
  [0x00, 'v128.', 'load'],
  [0x07, 'v128.', 'load8_splat load16_splat load32_splat load64_splat store const'],
  [0x0d, 'i8x16.', 'shuffle swizzle splat'],
  [0x11, '', 'i32x4.splat i64x2.splat f32x4.splat f64x2.splat'],
  [0x1f, '', 'f32x4.extract_lane f32x4.replace_lane f64x2.extract_lane f64x2.replace_lane'],
  [0x23, 'i8x16.', INTEGER_ORDER],
  [0x2d, 'i16x8.', 'eq'],
  [0x37, 'i32x4.', INTEGER_ORDER],
  [0x41, 'f32x4.', FLOAT_ORDER],
  [0x47, 'f64x2.', FLOAT_ORDER],
  [0x4d, 'v128.', 'not and andnot or xor bitselect any_true'],
  [0x58, 'v128.', 'store8_lane store16_lane store32_lane store64_lane'],
  [0x5e, '', 'f32x4.demote_f64x2_zero f64x2.promote_low_f32x4'],
  [0x64, 'i8x16.', 'bitmask'],
  [0x67, 'f32x4.', 'ceil floor trunc nearest'],
  [0x6e, 'i8x16.', 'add'],
  [0x74, '', 'f64x2.ceil f64x2.floor i8x16.min_s i8x16.min_u i8x16.max_s i8x16.max_u f64x2.trunc'],
  [0x87, 'i16x8.', 'extend_low_i8x16_s extend_high_i8x16_s extend_low_i8x16_u extend_high_i8x16_u shl shr_s'],
  [0x94, 'f64x2.', 'nearest'],
  [0xa0, 'i32x4.', 'abs neg'],
  [0xa7, 'i32x4.', 'extend_low_i16x8_s extend_high_i16x8_s'],
  [0xa9, 'i32x4.', 'extend_low_i16x8_u extend_high_i16x8_u shl shr_s shr_u add'],
  [0xb1, 'i32x4.', 'sub'],
  [0xb5, 'i32x4.', 'mul min_s min_u max_s max_u'],
  [0xc7, 'i64x2.', 'extend_low_i32x4_s'],
  [0xde, 'i64x2.', 'extmul_low_i32x4_u extmul_high_i32x4_u'],
  [0xe0, 'f32x4.', 'abs neg'],
  [0xe3, 'f32x4.', FLOAT_ARITHMETIC],
  [0xec, 'f64x2.', 'abs neg'],
  [0xef, 'f64x2.', FLOAT_ARITHMETIC],
  [0xf8, 'i32x4.', 'trunc_sat_f32x4_s'],
  [0xfa, '', 'f32x4.convert_i32x4_s f32x4.convert_i32x4_u i32x4.trunc_sat_f64x2_s_zero'],
  [0xfe, 'f64x2.', 'convert_low_i32x4_s convert_low_i32x4_u'],
  [0x105, 'f32x4.', 'relaxed_madd'],
  [0x107, 'f64x2.', 'relaxed_madd'],
];

/** Added to the number of a vector instruction, which is written after a prefix. */
export const VECTOR_PAGE = 0x1000;

export const OPCODES = new Map<string, number>();

function addOpcodes(runs: readonly Run[], page: number): void {
  for (const [first, prefix, names] of runs) {
    names.split(' ').forEach((name, place) => OPCODES.set(prefix + name, page + first + place));
  }
}

addOpcodes(SCALAR, 0);
addOpcodes(VECTOR, VECTOR_PAGE);
