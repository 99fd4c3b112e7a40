// The part of CUDA C++ that generated kernels use, for g++. Like NVRTC, it includes no header. It is read once for each
// of a few thousand programs, so it has little but declarations.
#include "entry.h"

#define __global__
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
// One block runs at a time, so a static variable belongs to it.
#define __shared__ static
#define __syncthreads() standinBarrier(__LINE__)
#define __shfl_xor_sync(mask, value, laneMask) standinShuffled(mask, value, laneMask, __LINE__)

#define MATH(name, PARAMETERS)     \
  double name(PARAMETERS(double)); \
  float name##f(PARAMETERS(float));
#define ONE(T) T
#define TWO(T) T, T
#define THREE(T) T, T, T

extern "C" {
extern const standin::Index threadIdx, blockIdx;
void standinBarrier(int line);
unsigned long long standinShuffle(unsigned mask, unsigned long long bits, int laneMask, int line);
unsigned atomicAdd(unsigned *, unsigned), atomicMax(unsigned *, unsigned), atomicOr(unsigned *, unsigned);

MATH(fabs, ONE)
MATH(floor, ONE)
MATH(ceil, ONE)
MATH(trunc, ONE)
MATH(rint, ONE)
MATH(sqrt, ONE)
MATH(exp, ONE)
MATH(expm1, ONE)
MATH(log, ONE)
MATH(log1p, ONE)
MATH(sin, ONE)
MATH(cos, ONE)
MATH(tanh, ONE)
MATH(erf, ONE)
MATH(pow, TWO)
MATH(fmod, TWO)
MATH(fma, THREE)

// The linker's marks: where the module begins, and its variables with no initial value, which are the shared ones.
__attribute__((visibility("hidden"))) extern char __ehdr_start[], __bss_start[], _end[];
}

#undef MATH
#undef ONE
#undef TWO
#undef THREE

// CUDA has no shuffle of a struct, and promotes small integers.
template <class T>
__forceinline__ auto standinShuffled(unsigned mask, T given, int laneMask, int line) {
  union {
    unsigned long long bits;
    decltype(+given) value;
  } word = {0};
  word.value = given;
  word.bits = standinShuffle(mask, word.bits, laneMask, line);
  return word.value;
}

// The compiler appends one of these for each kernel.
#define STANDIN_ENTRY(kernel, Parameter, maxThreads)                                          \
  static void standinRun_##kernel(const void *parameter) { kernel(*(Parameter *)parameter); } \
  extern "C" __attribute__((visibility("default"))) const standin::Entry standin_##kernel = { \
      #kernel, standinRun_##kernel, sizeof(Parameter), maxThreads, __ehdr_start, __bss_start, _end};
