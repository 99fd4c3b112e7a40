// The C++ that kernels share. NVRTC has no headers, so nothing here needs one.

/** Makes the statements of a plan mean in C++ what they mean in WGSL. */
export const PRELUDE = `#define let const auto
#define var auto
#define FN __device__ __forceinline__
#define workgroupBarrier __syncthreads
namespace ty {
typedef float f32;
typedef double f64;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
template <class T> struct alignas(2 * sizeof(T)) vec2 {
  T x, y;
  vec2() = default;
  FN vec2(T x, T y) : x(x), y(y) {}
};
template <class T> struct alignas(sizeof(T) < 4 ? 4 : 16) vec4 {
  T x, y, z, w;
  vec4() = default;
  FN vec4(T x, T y, T z, T w) : x(x), y(y), z(z), w(w) {}
  FN vec4 operator+(vec4 b) const { return vec4(x + b.x, y + b.y, z + b.z, w + b.w); }
};
template <class T, int N> struct array {
  T items[N];
  template <class... Items> FN array(Items... given) : items{T(given)...} {}
  FN T operator[](u32 i) const { return items[i]; }
};
template <class To, class From> FN To bitcast(From x) { union { From from; To to; } both; both.from = x; return both.to; }
template <class T, class U> FN T select(T no, U yes, bool condition) { return condition ? T(yes) : no; }
template <class T> FN T min(T x, T y) { return y < x ? y : x; }
template <class T> FN T max(T x, T y) { return x < y ? y : x; }
}`;

/** `T` is the type of the operands. */
const generic = (returns: string, parameters: string, body: string) => (name: string) =>
  `template <class T> FN ${returns} ${name}(${parameters}) { ${body} }`;
const unary = (value: string, returns = 'T') => generic(returns, 'T x', `return ${value};`);
const binary = (value: string, returns = 'T') => generic(returns, 'T x, T y', `return ${value};`);

/** One of C's functions, for both float types. */
const fromC =
  (original: string, parameters = ['x']) =>
  (name: string) =>
    [
      ['f32', `${original}f`],
      ['f64', original],
    ]
      .map(
        ([type, call]) =>
          `FN ${type} ${name}(${parameters.map((each) => `${type} ${each}`).join(', ')}) { return ${call}(${parameters.join(', ')}); }`,
      )
      .join('\n');

const SAME_IN_C = ['floor', 'ceil', 'trunc', 'sqrt', 'exp', 'expm1', 'log', 'log1p', 'tanh', 'erf', 'sin', 'cos'];

const DEFINITIONS: Readonly<Record<string, (name: string) => string>> = {
  ...Object.fromEntries(SAME_IN_C.map((op) => [`f_${op}`, fromC(op)])),
  f_abs: fromC('fabs'),
  f_round: fromC('rint'),
  f_pow: fromC('pow', ['x', 'y']),
  f_mad: fromC('fma', ['a', 'b', 'sum']),
  f_remainder: fromC('fmod', ['x', 'y']),
  f_neg: unary('-x'),
  f_eq: binary('x == y', 'bool'),
  f_ne: binary('x != y', 'bool'),
  f_lt: binary('x < y', 'bool'),
  f_le: binary('x <= y', 'bool'),
  // C's fmin and fmax ignore a NaN.
  f_max: binary('x < y || y != y ? y : x'),
  f_min: binary('y < x || y != y ? y : x'),
  f_mod: generic(
    'T',
    'T x, T y',
    'T rest = f_remainder(x, y); return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;',
  ),
  is_nan: unary('x != x', 'bool'),
  is_finite: unary('f_abs(x) < infinity()', 'bool'),
  infinity: (name) => `FN f32 ${name}() { return bitcast<f32>(0x7f800000u); }`,
  opaque: unary('x'),
  // Ordered as the floats are, with both zeros alike.
  rank_of: (name) =>
    [32, 64]
      .map(
        (bits) =>
          `FN i${bits} ${name}(f${bits} x) { let size = bitcast<i${bits}>(x) & i${bits}(u${bits}(-1) >> 1); return x < 0 ? -size : size; }`,
      )
      .join('\n'),
  saturated: unary(
    'x != x ? 0 : x >= T(2147483647.0) ? 0x7fffffff : x <= T(-2147483648.0) ? -0x7fffffff - 1 : i32(x)',
    'i32',
  ),
  wrapped: generic(
    'i64',
    'T x',
    `if (f_abs(x) < T(0x1p63)) { return i64(x); }
    let size = is_finite(x) ? u64(f_remainder(f_abs(x), T(0x1p64))) : u64(0);
    return i64(x < 0 ? 0 - size : size);`,
  ),

  // Rounds to odd, so that rounding again, to 16 bits, is like rounding x itself. An i64 first loses what f64 may lack.
  odd_single: (name) => `FN f32 ${name}(f64 x) {
      let near = f32(x);
      return f64(near) == x || x != x ? near : bitcast<f32>((bitcast<u32>(near) - u32(f_abs(f64(near)) > f_abs(x))) | 1u);
    }
    FN f32 ${name}(i64 x) { return ${name}(f64(f_abs(f64(x)) < 0x1p53 || (x & 2047) == 0 ? x : (x | 2048) & ~2047ll)); }
    FN f32 ${name}(i32 x) { return ${name}(f64(x)); }`,

  i_add: binary('T(u64(x) + u64(y))'),
  i_sub: binary('T(u64(x) - u64(y))'),
  i_mul: binary('T(u64(x) * u64(y))'),
  i_mad: generic('T', 'T a, T b, T sum', 'return i_add(sum, i_mul(a, b));'),
  i_neg: unary('T(0 - u64(x))'),
  i_shift_left: generic('T', 'T x, u32 by', 'return T(u64(x) << by);'),
  i_abs: unary('x < 0 ? i_neg(x) : x'),
  // A divisor of 0 fails its op, whose values then do not matter.
  i_div: generic('T', 'decltype(T()) x, T y', 'return y == 0 ? T() : i64(y) == -1 ? i_neg(x) : T(x / y);'),
  i_floor_div: generic(
    'T',
    'T x, T y',
    'T q = i_div(x, y); return i_sub(q, T(i_mul(q, y) != x && (x < 0) != (y < 0)));',
  ),
  i_mod: binary('i_sub(x, i_mul(i_floor_div(x, y), y))'),
  i_pow: generic(
    'T',
    'T x, T y',
    `T power = 1;
    for (; y > 0; y >>= 1, x = i_mul(x, x)) { if (y & 1) { power = i_mul(power, x); } }
    return power;`,
  ),
  upper_product: (name) => `FN u32 ${name}(u32 a, u32 b) { return u32((u64(a) * b) >> 32); }`,

  subgroupShuffleXor: (
    name,
  ) => `${generic('T', 'T x, u32 mask', 'return T(__shfl_xor_sync(0xffffffffu, +x, mask));')(name)}
    ${generic('vec2<T>', 'vec2<T> x, u32 mask', `return vec2<T>(${name}(x.x, mask), ${name}(x.y, mask));`)(name)}`,
};

/** By name, each function's whole definition. A program gets those that it calls. */
export const FUNCTIONS: Readonly<Record<string, string>> = Object.fromEntries(
  Object.entries(DEFINITIONS).map(([name, define]) => [name, define(name)]),
);
