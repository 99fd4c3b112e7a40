// WGSL functions that kernels share. WGSL lets a compiler assume that no value is NaN or infinite, and asks little of
// some built-in functions, so special values are told by their bits and those functions are computed here.
import { calledFunctions, SHARED_FUNCTIONS } from '../../../kit/index.js';

const polynomial = (x: string, coefficients: readonly number[]): string =>
  coefficients.map((c) => c.toExponential(9)).reduceRight((rest, c) => `${c} + ${x} * (${rest})`);
const factorial = (n: number): number => (n < 2 ? 1 : n * factorial(n - 1));
const series = (x: string, terms: number, term: (n: number) => number): string =>
  polynomial(
    x,
    Array.from({ length: terms }, (_, n) => term(n)),
  );

/** Abramowitz and Stegun's 7.1.26, within 1.5e-7. */
const ERF_TAIL = [0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429];

/** By name, each function's signature and body. A shader gets those that it calls. */
const FUNCTIONS: Readonly<Record<string, string>> = {
  ...SHARED_FUNCTIONS,
  // No compiler can rearrange arithmetic across it.
  opaque: '(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) | P.zero); }',
  is_nan: '(x: f32) -> bool { return magnitude(x) > 0x7f800000u; }',
  is_finite: '(x: f32) -> bool { return magnitude(x) < 0x7f800000u; }',
  // A constant of these bits would not compile.
  infinity: '() -> f32 { return bitcast<f32>(0x7f800000u | P.zero); }',
  not_a_number: '() -> f32 { return bitcast<f32>(0x7fc00000u | P.zero); }',
  with_sign: '(x: f32, like: f32) -> f32 { return bitcast<f32>(magnitude(x) | (bitcast<u32>(like) & 0x80000000u)); }',
  // Ordered as the floats are, with both zeros alike.
  rank_of: '(x: f32) -> i32 { return select(i32(magnitude(x)), -i32(magnitude(x)), bitcast<i32>(x) < 0); }',
  f_neg: '(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) ^ 0x80000000u); }',
  f_abs: '(x: f32) -> f32 { return bitcast<f32>(magnitude(x)); }',
  f_eq: '(x: f32, y: f32) -> bool { return (rank_of(x) == rank_of(y)) & !is_nan(x); }',
  f_ne: '(x: f32, y: f32) -> bool { return !f_eq(x, y); }',
  f_lt: '(x: f32, y: f32) -> bool { return (rank_of(x) < rank_of(y)) & !is_nan(x) & !is_nan(y); }',
  f_le: '(x: f32, y: f32) -> bool { return (rank_of(x) <= rank_of(y)) & !is_nan(x) & !is_nan(y); }',
  f_max: '(x: f32, y: f32) -> f32 { return select(x, y, f_lt(x, y) | is_nan(y)); }',
  f_min: '(x: f32, y: f32) -> f32 { return select(x, y, f_lt(y, x) | is_nan(y)); }',
  // WGSL's own conversion stops at 2 ** 31 - 128, and makes anything of NaN.
  saturated: '(x: f32) -> i32 { return select(select(i32(x), 0x7fffffff, rank_of(x) >= 0x4f000000), 0, is_nan(x)); }',
  ...Object.fromEntries(['floor', 'ceil', 'trunc'].map((op) => [`f_${op}`, `(x: f32) -> f32 { return ${op}(x); }`])),
  // Bits that a float32 may lack become one, so that rounding again, to 16 bits, is like rounding x itself.
  odd_single: `(x: i32) -> f32 {
    return f32(select(x, (x | 256) & ~255, (x & 255) != 0 && (x > 0xffffff || x < -0xffffff)));
  }`,
  f_mad: '(a: f32, b: f32, sum: f32) -> f32 { return sum + a * b; }',
  f_round: '(x: f32) -> f32 { return select(with_sign(round(x), x), x, magnitude(x) >= 0x4b000000u); }',
  f_sqrt: '(x: f32) -> f32 { return select(select(x, sqrt(x), is_finite(x)), not_a_number(), f_lt(x, 0.0)); }',
  f_exp: `(x: f32) -> f32 {
    let y = select(select(exp(x), 0.0, rank_of(x) < rank_of(-104.0)), infinity(), rank_of(x) > rank_of(88.72283));
    return select(y, x, is_nan(x));
  }`,
  plain_log: `(x: f32) -> f32 {
    let y = select(select(x, log(x), is_finite(x)), not_a_number(), bitcast<i32>(x) < 0);
    return select(y, f_neg(infinity()), magnitude(x) < 0x800000u);
  }`,
  f_expm1: `(x: f32) -> f32 {
    return select(f_exp(x) - 1.0, x * (${series('x', 9, (n) => 1 / factorial(n + 1))}), f_lt(f_abs(x), 0.5));
  }`,
  f_log1p: `(x: f32) -> f32 {
    let s = x / (2.0 + x);
    let z = s * s;
    return select(plain_log(1.0 + x), x * ((${series('z', 8, (n) => 2 / (2 * n + 1))}) / (2.0 + x)), f_lt(f_abs(x), 0.5));
  }`,
  // The built-in one is only held to an absolute error around 1.
  f_log: '(x: f32) -> f32 { return select(plain_log(x), f_log1p(x - 1.0), f_lt(0.75, x) & f_lt(x, 1.25)); }',
  f_tanh: `(x: f32) -> f32 {
    let grown = f_expm1(2.0 * f_abs(x));
    return with_sign(select(grown / (grown + 2.0), 1.0, f_lt(10.0, f_abs(x))), x);
  }`,
  f_erf: `(x: f32) -> f32 {
    let a = f_min(f_abs(x), 6.0);
    let z = a * a;
    let t = 1.0 / (1.0 + 0.3275911 * a);
    let near = a * (${series('z', 11, (n) => (2 * (-1) ** n) / Math.sqrt(Math.PI) / factorial(n) / (2 * n + 1))});
    return with_sign(select(1.0 - t * (${polynomial('t', ERF_TAIL)}) * f_exp(-z), near, f_lt(a, 1.0)), x);
  }`,
  upper_product: `(a: u32, b: u32) -> u32 {
    let middle = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
    let other = (a & 0xffffu) * (b >> 16u) + (middle & 0xffffu);
    return (a >> 16u) * (b >> 16u) + (middle >> 16u) + (other >> 16u);
  }`,
  // The sine of |x| plus some quarter turns. The mantissa times 64 bits of 2 / pi counts the quarter turns in |x|, in
  // integers, which no compiler may rearrange.
  wave: `(x: f32, quarters: u32) -> f32 {
    var r = f_abs(x);
    var quadrant = quarters;
    if (magnitude(x) > 0x3f490fdbu) {
      var bits = array(0u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u, 0xf534ddc0u, 0xdb629599u, 0x3c439041u);
      let first = (magnitude(x) >> 23u) - 120u;
      let word = first >> 5u;
      let window = (vec2u(bits[word], bits[word + 1u]) << vec2u(first & 31u))
        | ((vec2u(bits[word + 1u], bits[word + 2u]) >> vec2u(1u)) >> vec2u(31u - (first & 31u)));
      let mantissa = (magnitude(x) & 0x7fffffu) | 0x800000u;
      let upper = mantissa * window.x + upper_product(mantissa, window.y);
      let lower = mantissa * window.y;
      quadrant += (upper + 0x20000000u) >> 30u;
      r = (f32(bitcast<i32>((upper << 2u) | (lower >> 30u))) + f32(lower << 2u) * ${2 ** -32}) * ${Math.PI * 2 ** -33};
    }
    let z = r * r;
    let sine = r * (${series('z', 5, (n) => (-1) ** n / factorial(2 * n + 1))});
    let value = select(sine, ${series('z', 6, (n) => (-1) ** n / factorial(2 * n))}, (quadrant & 1u) != 0u);
    return select(not_a_number(), select(value, f_neg(value), (quadrant & 2u) != 0u), is_finite(x));
  }`,
  f_sin: '(x: f32) -> f32 { let y = wave(x, 0u); return select(y, f_neg(y), bitcast<i32>(x) < 0); }',
  f_cos: '(x: f32) -> f32 { return wave(x, 1u); }',
  // C's pow. Small whole exponents multiply, so that 3 ** 2 is 9.
  f_pow: `(x: f32, y: f32) -> f32 {
    if (magnitude(y) == 0u || f_eq(x, 1.0)) { return 1.0; }
    if (is_nan(x) || is_nan(y)) { return not_a_number(); }
    let a = f_abs(x);
    let isWhole = magnitude(y) >= 0x4b000000u || floor(y) == y;
    if (f_lt(x, 0.0) && is_finite(x) && !isWhole) { return not_a_number(); }
    var power = 1.0;
    if (magnitude(x) == 0u || !is_finite(x) || !is_finite(y)) {
      if (f_ne(a, 1.0)) { power = select(0.0, infinity(), f_lt(1.0, a) == f_lt(0.0, y)); }
    } else if (isWhole && abs(y) <= 16.0) {
      var base = a;
      for (var n = u32(abs(y)); n > 0u; n >>= 1u) {
        if ((n & 1u) != 0u) { power *= base; }
        base *= base;
      }
      if (y < 0.0) { power = 1.0 / power; }
    } else {
      power = f_exp(y * f_log(a));
    }
    return select(power, with_sign(power, x), isWhole && magnitude(y) < 0x4b800000u && (i32(y) & 1) != 0);
  }`,
  // Long division of the mantissas, which is exact however large the quotient.
  f_mod: `(x: f32, y: f32) -> f32 {
    if (!is_finite(x) || is_nan(y) || magnitude(y) < 0x800000u) { return not_a_number(); }
    var rest = x;
    if (magnitude(x) >= magnitude(y)) {
      let divisor = (magnitude(y) & 0x7fffffu) | 0x800000u;
      var left = ((magnitude(x) & 0x7fffffu) | 0x800000u) % divisor;
      for (var shifts = (magnitude(x) >> 23u) - (magnitude(y) >> 23u); shifts > 0u; shifts -= min(shifts, 8u)) {
        left = (left << min(shifts, 8u)) % divisor;
      }
      rest = with_sign(f32(left) * ${2 ** -23} * bitcast<f32>(magnitude(y) & 0x7f800000u), x);
    }
    return select(rest, rest + y, magnitude(rest) != 0u && f_lt(rest, 0.0) != f_lt(y, 0.0));
  }`,
  ...Object.fromEntries(
    Object.entries({ add: '+', sub: '-', mul: '*', div: '/' }).map(([op, sign]) => [
      `i_${op}`,
      `(x: i32, y: i32) -> i32 { return x ${sign} y; }`,
    ]),
  ),
  i_neg: '(x: i32) -> i32 { return -x; }',
  i_shift_left: '(x: i32, by: u32) -> i32 { return x << by; }',
  i_abs: '(x: i32) -> i32 { return abs(x); }',
  i_mad: '(a: i32, b: i32, sum: i32) -> i32 { return sum + a * b; }',
  i_floor_div: '(x: i32, y: i32) -> i32 { let q = x / y; return q - i32(q * y != x && (x < 0) != (y < 0)); }',
  i_mod: '(x: i32, y: i32) -> i32 { return x - i_floor_div(x, y) * y; }',
  i_pow: `(x: i32, y: i32) -> i32 {
    var power = 1i;
    var base = x;
    for (var n = y; n > 0; n >>= 1u) {
      if ((n & 1) != 0) { power *= base; }
      base *= base;
    }
    return power;
  }`,
};

/** `source`, with the functions that it calls and those that they call. */
export function withLibrary(source: string): string {
  return [source, ...calledFunctions(source, FUNCTIONS).map((name) => `fn ${name}${FUNCTIONS[name]}`)].join('\n');
}
