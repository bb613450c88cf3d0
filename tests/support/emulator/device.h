// CUDA's built-in names, for the host. It includes no library's header, which would take longer to
// compile than a kernel does.
#pragma once

#include "emulator.h"

#define __global__
#define __device__
#define __launch_bounds__(...)
#define __syncthreads() emulate_block_barrier(__LINE__)
#define __syncwarp() emulate_warp_barrier(__LINE__)
#define __shfl_xor_sync(members, value, mask) shuffled(value, members, mask, __LINE__)
#define observe(use, ...) emulate_access(int(use), __VA_ARGS__)

template <class To, class From>
inline To same_bits(From from) {
  To to{};
  __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

template <class T>
inline T shuffled(T value, unsigned members, int mask, int line) {
  return same_bits<T>(emulate_shuffle(same_bits<unsigned long long>(value), members, mask, line));
}

inline int min(int a, int b) { return a < b ? a : b; }
inline float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
inline unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }
inline double __longlong_as_double(long long bits) { return same_bits<double>(bits); }
inline double __hiloint2double(unsigned high, unsigned low) {
  return same_bits<double>((unsigned long long)high << 32 | low);
}
inline float half_to_float(unsigned short bits) { return same_bits<_Float16>(bits); }
inline unsigned short float_to_half(float x) { return same_bits<unsigned short>(_Float16(x)); }

// The overloads have a namespace, lest they stand in for the C library's functions.
namespace overloads {
#define MATH(name, parameters, ...)                                                \
  inline float name parameters(float) { return __builtin_##name##f(__VA_ARGS__); } \
  inline double name parameters(double) { return __builtin_##name(__VA_ARGS__); }
#define ONE(T) (T x)
#define TWO(T) (T x, T y)
#define THREE(T) (T x, T y, T z)
// clang-format off
MATH(sqrt, ONE, x) MATH(floor, ONE, x) MATH(rint, ONE, x) MATH(fabs, ONE, x) MATH(exp, ONE, x)
MATH(expm1, ONE, x) MATH(log, ONE, x) MATH(log1p, ONE, x) MATH(log2, ONE, x) MATH(log10, ONE, x)
MATH(sin, ONE, x) MATH(cos, ONE, x) MATH(tan, ONE, x) MATH(asin, ONE, x) MATH(acos, ONE, x)
MATH(atan, ONE, x) MATH(erf, ONE, x) MATH(erfc, ONE, x) MATH(sinh, ONE, x) MATH(cosh, ONE, x)
MATH(tanh, ONE, x) MATH(asinh, ONE, x) MATH(acosh, ONE, x) MATH(pow, TWO, x, y)
MATH(fmod, TWO, x, y) MATH(atan2, TWO, x, y) MATH(copysign, TWO, x, y) MATH(fma, THREE, x, y, z)
// clang-format on
}  // namespace overloads
using namespace overloads;
