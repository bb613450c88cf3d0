// What every generated kernel starts with. It includes nothing, since NVRTC comes without headers.

struct Half {
  unsigned short bits;
};
struct BFloat {
  unsigned short bits;
};
using Int = long long;
using Bits = unsigned long long;

enum class Use { kInput, kOutput, kScratch };

// The emulator in the tests brings these four itself.
#ifdef __CUDACC_RTC__
extern __shared__ __align__(16) char shared_memory[];

__device__ inline void observe(Use, const void*, Int, Int, int, bool) {}

__device__ inline float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline unsigned short float_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#endif

// How a type that is stored turns into the one that is computed in, and back.
template <class Stored, class Computed>
struct Cast {
  using Wide = Computed;
  __device__ static Wide widened(Stored x) { return x; }
  __device__ static Stored narrowed(Wide x) { return Stored(x); }
};

// clang-format off
template <class T> struct Format : Cast<T, T> {};
template <> struct Format<unsigned char> : Cast<unsigned char, Int> {};
template <> struct Format<signed char> : Cast<signed char, Int> {};
template <> struct Format<short> : Cast<short, Int> {};
template <> struct Format<int> : Cast<int, Int> {};
// clang-format on

template <>
struct Format<Half> {
  using Wide = float;
  __device__ static float widened(Half x) { return half_to_float(x.bits); }
  __device__ static Half narrowed(float x) { return {float_to_half(x)}; }
};

template <>
struct Format<BFloat> {
  using Wide = float;
  __device__ static float widened(BFloat x) { return __uint_as_float(unsigned(x.bits) << 16); }
  __device__ static BFloat narrowed(float x) {
    const unsigned bits = __float_as_uint(x), to_even = 0x7FFF + (bits >> 16 & 1);
    return {(unsigned short)(x == x ? (bits + to_even) >> 16 : 0x7FC0)};
  }
};

// Rounds or wraps a value to a type that is only stored.
template <class T>
__device__ inline typename Format<T>::Wide fitted(typename Format<T>::Wide x) {
  return Format<T>::widened(Format<T>::narrowed(x));
}

// The program checks the range apart, so here a number beyond it only must not be undefined.
template <class Real>
__device__ inline Int truncated(Real x) {
  return Real(-0x1p63) < x && x < Real(0x1p63) ? Int(x) : Int(1ULL << 63);
}

// All memory is reached through one of these. Only the emulator reads `count`.
template <class T, Use kUse>
struct Array {
  T* data;
  Int count;

  template <class Index>
  __device__ T raw(Index index) const {
    observe(kUse, data, index, count, sizeof(T), false);
    return data[index];
  }
  template <class Index>
  __device__ typename Format<T>::Wide load(Index index) const {
    return Format<T>::widened(raw(index));
  }
  template <class Index>
  __device__ void store(Index index, typename Format<T>::Wide value) const {
    observe(kUse, data, index, count, sizeof(T), true);
    data[index] = Format<T>::narrowed(value);
  }
};

// A tensor ends where its memory does, so its count is -1.
template <class T>
__device__ inline Array<T, Use::kInput> input(Int address) {
  return {(T*)address, -1};
}

template <class T>
__device__ inline Array<T, Use::kOutput> output(Int address) {
  return {(T*)address, -1};
}

template <class T>
__device__ inline Array<T, Use::kScratch> scratch(char* start, Int count) {
  return {(T*)start, count};
}

// Sixteen bytes of packed weights, which one thread moves in one instruction.
struct alignas(16) Chunk {
  unsigned words[4];
};

template <class T>
__device__ inline typename Format<T>::Wide element(const Chunk& chunk, int index) {
  if constexpr (sizeof(T) == 8) {
    return __hiloint2double(chunk.words[2 * index + 1], chunk.words[2 * index]);
  } else if constexpr (sizeof(T) == 4) {
    return __uint_as_float(chunk.words[index]);
  } else {
    return Format<T>::widened({(unsigned short)(chunk.words[index / 2] >> index % 2 * 16)});
  }
}

// The operations of a program. NaN and infinities go as in torch, and integers wrap around.
namespace op {

#define FUNCTION(name, result, ...)       \
  template <class T>                      \
  __device__ inline T name(__VA_ARGS__) { \
    return result;                        \
  }
#define ON_INTEGERS(name, result, ...) \
  __device__ inline Int name(__VA_ARGS__) { return result; }
#define COMPARISON(name, sign)            \
  template <class T>                      \
  __device__ inline bool name(T x, T y) { \
    return x sign y;                      \
  }
#define UNARY(name) FUNCTION(name, ::name(x), T x)
#define BINARY(name) FUNCTION(name, ::name(x, y), T x, T y)

// clang-format off
UNARY(sqrt) UNARY(floor) UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p) UNARY(log2) UNARY(log10)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(erf) UNARY(erfc)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh)
BINARY(pow) BINARY(fmod) BINARY(atan2) BINARY(copysign)
COMPARISON(lt, <) COMPARISON(le, <=) COMPARISON(eq, ==) COMPARISON(ne, !=)

FUNCTION(neg, -x, T x)
FUNCTION(abs, ::fabs(x), T x)
FUNCTION(round, ::rint(x), T x)
FUNCTION(sigmoid, 1 / (1 + ::exp(-x)), T x)
FUNCTION(add, x + y, T x, T y)
FUNCTION(sub, x - y, T x, T y)
FUNCTION(mul, x * y, T x, T y)
FUNCTION(div, x / y, T x, T y)
FUNCTION(maximum, x != x || x > y ? x : y, T x, T y)
FUNCTION(minimum, x != x || x < y ? x : y, T x, T y)
FUNCTION(bit_and, x & y, T x, T y)
FUNCTION(bit_or, x | y, T x, T y)
FUNCTION(bit_xor, x ^ y, T x, T y)
FUNCTION(sigmoid_backward, grad * (1 - y) * y, T grad, T y)
FUNCTION(tanh_backward, grad * (1 - y * y), T grad, T y)
FUNCTION(where, condition ? x : y, bool condition, T x, T y)
FUNCTION(fma, ::fma(x, y, sum), T x, T y, T sum)

ON_INTEGERS(add, Bits(x) + Bits(y), Int x, Int y)
ON_INTEGERS(sub, Bits(x) - Bits(y), Int x, Int y)
ON_INTEGERS(mul, Bits(x) * Bits(y), Int x, Int y)
ON_INTEGERS(fma, add(mul(x, y), sum), Int x, Int y, Int sum)
ON_INTEGERS(neg, 0 - Bits(x), Int x)
ON_INTEGERS(abs, x < 0 ? neg(x) : x, Int x)
// The program checks for a divisor of 0 apart.
ON_INTEGERS(div, y == 0 || y == -1 ? mul(x, y) : x / y, Int x, Int y)
ON_INTEGERS(fmod, y == 0 || y == -1 ? 0 : x % y, Int x, Int y)
__device__ inline bool abs(bool x) { return x; }
// clang-format on

}  // namespace op

// The value of the thread whose number differs in the bits of `mask`. All of a warp must call it.
template <class T>
__device__ inline T neighbours(T value, int mask) {
  return T(__shfl_xor_sync(0xFFFFFFFFu, +value, mask));
}
