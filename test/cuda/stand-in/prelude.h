// The part of CUDA C++ that generated kernels use, for g++. Like NVRTC, it includes no header.
#include "entry.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __grid_constant__
#define __align__(bytes) __attribute__((aligned(bytes)))
// One block runs at a time, so a static variable belongs to it.
#define __shared__ static

typedef decltype(sizeof 0) size_t;

extern "C" {
extern const standin::Index threadIdx, blockIdx, blockDim, gridDim;
void standinBarrier(int line);
unsigned long long standinShuffle(unsigned mask, unsigned long long bits, int laneMask, int line);
void *standinAligned(const void *address, size_t bytes);
}

#define __syncthreads() standinBarrier(__LINE__)
#define __shfl_xor_sync(mask, value, laneMask) standinShuffled(mask, value, laneMask, __LINE__)
#define __builtin_assume_aligned standinAligned

// CUDA has no shuffle of a struct, and promotes small integers.
template <class T> inline auto standinShuffled(unsigned mask, T given, int laneMask, int line) {
  union {
    unsigned long long bits;
    decltype(+given) value;
  } word = {0};
  word.value = given;
  word.bits = standinShuffle(mask, word.bits, laneMask, line);
  return word.value;
}

template <class T> inline T __ldg(const T *address) { return *address; }

// Threads take turns only at barriers and shuffles, so these are atomic.
#define ATOMIC(name, T, result)       \
  inline T name(T *address, T value) { \
    T old = *address;                 \
    *address = result;                \
    return old;                       \
  }
#define ATOMICS(T)                                   \
  ATOMIC(atomicAdd, T, old + value)                  \
  ATOMIC(atomicMax, T, old > value ? old : value)    \
  ATOMIC(atomicOr, T, old | value)
ATOMICS(int)
ATOMICS(unsigned)
ATOMICS(unsigned long long)
ATOMIC(atomicMax, long long, old > value ? old : value)
#undef ATOMICS
#undef ATOMIC

#define __float_as_uint(x) __builtin_bit_cast(unsigned, (float)(x))
#define __float_as_int(x) __builtin_bit_cast(int, (float)(x))
#define __uint_as_float(x) __builtin_bit_cast(float, (unsigned)(x))
#define __int_as_float(x) __builtin_bit_cast(float, (int)(x))
#define __double_as_longlong(x) __builtin_bit_cast(long long, (double)(x))
#define __longlong_as_double(x) __builtin_bit_cast(double, (long long)(x))

inline unsigned __umulhi(unsigned x, unsigned y) { return (unsigned long long)x * y >> 32; }

#define ROUNDED(name, operator)                                       \
  inline float __f##name##_rn(float x, float y) { return x operator y; } \
  inline double __d##name##_rn(double x, double y) { return x operator y; }
ROUNDED(add, +)
ROUNDED(sub, -)
ROUNDED(mul, *)
ROUNDED(div, /)
#undef ROUNDED

// C's functions, with the overloads for float that CUDA adds.
#define UNARY(name)                 \
  extern "C" double name(double);   \
  extern "C" float name##f(float);  \
  float name(float) __asm__(#name "f");
#define BINARY(name)                       \
  extern "C" double name(double, double);  \
  extern "C" float name##f(float, float);  \
  float name(float, float) __asm__(#name "f");
UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(round) UNARY(sqrt)
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log1p)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(tanh) UNARY(erf) UNARY(erfc)
BINARY(pow) BINARY(fmod) BINARY(fmax) BINARY(fmin) BINARY(copysign) BINARY(atan2)
#undef UNARY
#undef BINARY

extern "C" {
double fma(double, double, double);
float fmaf(float, float, float);
double ldexp(double, int);
float ldexpf(float, int);
}
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
#define isnan __builtin_isnan
#define isinf __builtin_isinf
#define isfinite __builtin_isfinite
#define signbit __builtin_signbit

#define EXTREMES(T)                                  \
  inline T min(T x, T y) { return x < y ? x : y; }   \
  inline T max(T x, T y) { return x > y ? x : y; }
EXTREMES(int)
EXTREMES(unsigned)
EXTREMES(long long)
EXTREMES(unsigned long long)
#undef EXTREMES

// The linker's marks: where the module begins, and its variables with no initial value, which are the shared ones.
extern "C" __attribute__((visibility("hidden"))) char __ehdr_start[], __bss_start[], _end[];

template <class Parameter> constexpr size_t standinSizeOf(void (*)(Parameter)) { return sizeof(Parameter); }
template <class Parameter> inline void standinCall(void (*kernel)(Parameter), const void *parameter) {
  kernel(*(const Parameter *)parameter);
}

// The compiler appends one of these for each kernel.
#define STANDIN_ENTRY(kernel, maxThreads)                                                      \
  extern "C" __attribute__((visibility("default"))) const standin::Entry standin_##kernel = { \
      #kernel,      [](const void *parameter) { standinCall(kernel, parameter); },            \
      standinSizeOf(kernel), maxThreads, __ehdr_start, __bss_start, _end};
