// Functions that kernels call and that read the same in every language. Each printer adds the rest: the scalar IR's
// operations as `f_exp`, `i_add` and so on, and what these use.
import { NARROW_FUNCTIONS } from './narrow.js';

/** By name, as `Dispatch.functions` are written. */
export const SHARED_FUNCTIONS: Readonly<Record<string, string>> = {
  magnitude: '(x: f32) -> u32 { return bitcast<u32>(x) & 0x7fffffffu; }',
  ...NARROW_FUNCTIONS,
  // Integers of 64 bits, as (lower, upper).
  wide_add: `(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    return vec2<u32>(a.x + b.x, a.y + b.y + u32(a.x + b.x < a.x));
  }`,
  wide_neg: '(a: vec2<u32>) -> vec2<u32> { return wide_add(vec2<u32>(~a.x, ~a.y), vec2<u32>(1u, 0u)); }',
  wide_mean: `(sum: vec2<u32>, count: u32) -> i32 {
    let isNegative = bitcast<i32>(sum.y) < 0;
    var rest = select(sum, wide_neg(sum), isNegative);
    for (var bit = 0; bit < 32; bit++) {
      rest = vec2<u32>(rest.x << 1u, (rest.y << 1u) | (rest.x >> 31u));
      if (rest.y >= count) { rest = vec2<u32>(rest.x | 1u, rest.y - count); }
    }
    return bitcast<i32>(select(rest.x, 0u - rest.x, isNegative));
  }`,
  // Fixed point of 64 bits, in which the mantissa of a float as large as `largest` is shifted up by `lift`.
  exponent_of: '(bits: u32) -> u32 { return max(bits >> 23u, 1u); }',
  to_fixed: `(x: f32, largest: u32, lift: u32) -> vec2<u32> {
    let mantissa = (magnitude(x) & 0x7fffffu) | select(0u, 0x800000u, magnitude(x) >= 0x800000u);
    let shift = i32(lift + exponent_of(magnitude(x))) - i32(exponent_of(largest));
    var fixed = vec2<u32>(mantissa >> u32(min(max(-shift, 0), 31)), 0u);
    if (shift >= 32) { fixed = vec2<u32>(0u, mantissa << u32(shift - 32)); }
    else if (shift > 0) { fixed = vec2<u32>(mantissa << u32(shift), mantissa >> u32(32 - shift)); }
    return select(fixed, wide_neg(fixed), bitcast<i32>(x) < 0);
  }`,
  // The two factors are kept apart, since their product may be too small for a float.
  from_fixed: `(fixed: vec2<u32>, largest: u32, lift: u32) -> f32 {
    let size = select(fixed, wide_neg(fixed), bitcast<i32>(fixed.y) < 0);
    let share = (f32(size.y) * ${2 ** 32}.0f + f32(size.x)) * bitcast<f32>((104u - lift) << 23u);
    let x = opaque(share) * bitcast<f32>(exponent_of(largest) << 23u);
    return bitcast<f32>(bitcast<u32>(x) | (fixed.y & 0x80000000u));
  }`,
  // Philox 4x32-10.
  philox: `(counter: vec4<u32>, keyA: u32, keyB: u32) -> vec4<u32> {
    var block = counter;
    for (var turn = 0u; turn < 10u; turn++) {
      block = vec4<u32>(
        upper_product(block.z, 0xcd9e8d57u) ^ block.y ^ (keyA + turn * 0x9e3779b9u), block.z * 0xcd9e8d57u,
        upper_product(block.x, 0xd2511f53u) ^ block.w ^ (keyB + turn * 0xbb67ae85u), block.x * 0xd2511f53u);
    }
    return block;
  }`,
};

/** The names in `library` that `source` calls, directly or not, each after those that it calls. */
export function calledFunctions(source: string, library: Readonly<Record<string, string>>): string[] {
  const [seen, ordered] = [new Set<string>(), [] as string[]];
  const visit = (text: string): void => {
    for (const [, name] of text.matchAll(/(\w+)\(/g)) {
      if (seen.has(name) || !Object.hasOwn(library, name)) continue;
      seen.add(name);
      visit(library[name]);
      ordered.push(name);
    }
  };
  visit(source);
  return ordered;
}
