// The elementwise functions of a step program, on one vector. Truth values are 0 and 1. Each treats
// NaN, infinities and subnormal numbers as torch's function of the same name does.
#pragma once

#include "../../kernels/activations.h"

namespace cudnnrnn::cpu::RNN_TARGET::functions {

template <class V>
using Bits = Vec<typename ExpConstants<Scalar<V>>::Bits>;
template <class V>
using Limits = std::numeric_limits<Scalar<V>>;
template <class V>
inline constexpr bool kSingle = std::is_same_v<Scalar<V>, float>;
template <class V>
inline constexpr int kMantissaBits = Limits<V>::digits - 1;
// From here on, every number is whole.
template <class V>
inline constexpr Scalar<V> kWhole = uint64_t{1} << kMantissaBits<V>;

template <class V>
RNN_INLINE V all(double value) {
  return splat(Scalar<V>(value));
}

// Keeps a product from being fused with a sum. Backward recomputes some values and compares them
// with forward's, so they must not depend on which instructions were joined.
template <class V>
RNN_INLINE V rounded(V x) {
#if defined(__x86_64__)
  asm("" : "+v"(x));
#elif defined(__aarch64__)
  asm("" : "+w"(x));
#else
  asm("" : "+m"(x));
#endif
  return x;
}

template <class V, size_t kTerms>
RNN_INLINE V polynomial(V x, const double (&highest_first)[kTerms]) {
  V sum = all<V>(highest_first[0]);
  RNN_UNROLL
  for (size_t i = 1; i < kTerms; ++i) sum = sum * x + all<V>(highest_first[i]);
  return sum;
}

#define RNN_BY_LANE(name, call)                                   \
  template <class V>                                              \
  V name(V x, [[maybe_unused]] V y = V{}) {                       \
    for (int i = 0; i < kLanes<Scalar<V>>; ++i) x[i] = std::call; \
    return x;                                                     \
  }
RNN_BY_LANE(sin_by_lane, sin(x[i]))
RNN_BY_LANE(cos_by_lane, cos(x[i]))
RNN_BY_LANE(erf_by_lane, erf(x[i]))
RNN_BY_LANE(erfc, erfc(x[i]))
RNN_BY_LANE(tan, tan(x[i]))
RNN_BY_LANE(asin, asin(x[i]))
RNN_BY_LANE(acos, acos(x[i]))
RNN_BY_LANE(atan, atan(x[i]))
RNN_BY_LANE(asinh, asinh(x[i]))
RNN_BY_LANE(acosh, acosh(x[i]))
RNN_BY_LANE(log10, log10(x[i]))
RNN_BY_LANE(pow, pow(x[i], y[i]))
RNN_BY_LANE(fmod, fmod(x[i], y[i]))
RNN_BY_LANE(atan2, atan2(x[i], y[i]))
#undef RNN_BY_LANE

// clang-format off
template <class V> RNN_INLINE V copy(V x) { return x; }
template <class V> RNN_INLINE V neg(V x) { return -x; }
template <class V> RNN_INLINE V abs(V x) { return (V)((Bits<V>)x & ~(Bits<V>)(-V{})); }
template <class V> RNN_INLINE V add(V x, V y) { return x + y; }
template <class V> RNN_INLINE V sub(V x, V y) { return x - y; }
template <class V> RNN_INLINE V mul(V x, V y) { return x * y; }
template <class V> RNN_INLINE V div(V x, V y) { return x / y; }
template <class V> RNN_INLINE V muladd(V x, V y, V z) { return rounded(x * y) + z; }
template <class V> RNN_INLINE V submul(V x, V y, V z) { return (x - y) * z; }
template <class V> RNN_INLINE V maximum(V x, V y) { return x != x ? x : (x > y ? x : y); }
template <class V> RNN_INLINE V minimum(V x, V y) { return x != x ? x : (x < y ? x : y); }
template <class V> RNN_INLINE V lt(V x, V y) { return x < y ? all<V>(1) : V{}; }
template <class V> RNN_INLINE V le(V x, V y) { return x <= y ? all<V>(1) : V{}; }
template <class V> RNN_INLINE V eq(V x, V y) { return x == y ? all<V>(1) : V{}; }
template <class V> RNN_INLINE V ne(V x, V y) { return x != y ? all<V>(1) : V{}; }
template <class V> RNN_INLINE V where(V condition, V x, V y) { return condition != 0 ? x : y; }
template <class V> RNN_INLINE V sigmoid_backward(V grad, V y) { return grad * (1 - y) * y; }
template <class V> RNN_INLINE V tanh_backward(V grad, V y) { return grad * (1 - y * y); }
// clang-format on

using RNN_TARGET::sigmoid;
using RNN_TARGET::tanh;

template <class V>
RNN_INLINE V copysign(V x, V sign) {
  return (V)((Bits<V>)abs(x) | ((Bits<V>)sign & (Bits<V>)(-V{})));
}

template <class V>
RNN_INLINE V sqrt(V x) {
#if RNN_VECTOR_BYTES == 64
  if constexpr (kSingle<V>)
    return _mm512_maskz_sqrt_ps(0xFFFF, x);
  else
    return _mm512_maskz_sqrt_pd(0xFF, x);
#elif RNN_VECTOR_BYTES == 32
  if constexpr (kSingle<V>)
    return _mm256_sqrt_ps(x);
  else
    return _mm256_sqrt_pd(x);
#else
  for (int i = 0; i < kLanes<Scalar<V>>; ++i) x[i] = std::sqrt(x[i]);
  return x;
#endif
}

// To the even neighbour on a tie.
template <class V>
RNN_INLINE V round(V x) {
  return abs(x) < kWhole<V> ? copysign(abs(x) + kWhole<V> - kWhole<V>, x) : x;
}

template <class V>
RNN_INLINE V floor(V x) {
  const V nearest = round(x);
  return nearest > x ? nearest - 1 : nearest;
}

template <class V>
RNN_INLINE V exp(V x) {
  constexpr Scalar<V> kUnderflow = kSingle<V> ? -104 : -746;
  // Scaling in two stages reaches the numbers whose power of two is itself out of range.
  const auto e = split_exp(at_most(at_least(x, kUnderflow), ExpConstants<Scalar<V>>::kOverflow),
                           x < 0 ? all<V>(-64) : all<V>(64));
  const V rest = x < 0 ? (x < kUnderflow ? V{} : all<V>(0x1p-64)) : all<V>(0x1p64);
  return (e.scale * e.fraction + e.scale) * rest;
}

template <class V>
RNN_INLINE V expm1(V x) {
  constexpr Scalar<V> kNegligible = ExpConstants<Scalar<V>>::kNegligible;
  const auto e = split_exp(at_most(at_least(x, -kNegligible), kNegligible));
  return x > kNegligible ? exp(x) : e.scale * e.fraction + (e.scale - 1);
}

// Far out, these two square the function of x / 2, since that of x would overflow before they do.
template <class V>
RNN_INLINE V sinh(V x) {
  const auto distant = abs(x) > 80;
  const V t = expm1(distant ? abs(x) * 0.5f : abs(x));
  return copysign(distant ? t * 0.5f * t : (t + t / (t + 1)) * 0.5f, x);
}

template <class V>
RNN_INLINE V cosh(V x) {
  const auto distant = abs(x) > 80;
  const V t = exp(distant ? abs(x) * 0.5f : abs(x));
  return distant ? t * 0.5f * t : (t + 1 / t) * 0.5f;
}

// With x = m 2^e and m near 1, log(m) = 2 atanh((m - 1) / (m + 1)).
template <bool kBinary, class V>
RNN_INLINE V logarithm(V x) {
  using B = Bits<V>;
  const auto tiny = x < Limits<V>::min();
  const B bits = (B)(tiny ? x * all<V>(0x1p64) : x);
  const B biased = (bits + ((B)all<V>(1) - (B)all<V>(0.7071067811865476))) >> kMantissaBits<V>;
  const V m = (V)(bits - (biased << kMantissaBits<V>)+(B)all<V>(1));
  const V e = (V)(biased | (B)splat(kWhole<V>)) - (kWhole<V> + (Limits<V>::max_exponent - 1)) -
              (tiny ? all<V>(64) : V{});
  const V s = (m - 1) / (m + 1), square = s * s;
  const V series = kSingle<V> ? polynomial(square, {2. / 9, 2. / 7, 2. / 5, 2. / 3})
                              : polynomial(square, {2. / 21, 2. / 19, 2. / 17, 2. / 15, 2. / 13,
                                                    2. / 11, 2. / 9, 2. / 7, 2. / 5, 2. / 3});
  using Constants = ExpConstants<Scalar<V>>;
  const V finite =
      kBinary ? e + (s + s + s * square * series) * all<V>(1.4426950408889634)
              : e * Constants::kLn2High + (s + s + (s * square * series + e * Constants::kLn2Low));
  const V below = x == 0 ? -splat(Limits<V>::infinity()) : splat(Limits<V>::quiet_NaN());
  return x > 0 ? (x < Limits<V>::infinity() ? finite : x) : below;
}

// clang-format off
template <class V> RNN_INLINE V log(V x) { return logarithm<false>(x); }
template <class V> RNN_INLINE V log2(V x) { return logarithm<true>(x); }
// clang-format on

// The second term restores what rounding 1 + x lost.
template <class V>
RNN_INLINE V log1p(V x) {
  const V sum = 1 + x, lost = (x - (sum - 1)) / sum;
  return log(sum) + (lost == lost ? lost : V{});
}

// sin(x + kQuarters pi / 2), for float32 and |x| < 4096.
template <int kQuarters, class V>
RNN_INLINE V turned_sine(V x) {
  constexpr float kRounder = 0x1.8p23f;
  const V shifted = x * 0.63661977f + kRounder, turns = shifted - kRounder;
  // Pi / 2 in pieces so short that their products with `turns` are exact.
  const V r = x - turns * 0x1.92p0f - turns * 0x1.fb4p-12f - turns * 0x1.4442d2p-24f,
          square = r * r;
  const V sine = r + r * square * polynomial(square, {1. / 362880, -1. / 5040, 1. / 120, -1. / 6});
  const V cosine = polynomial(square, {-1. / 3628800, 1. / 40320, -1. / 720, 1. / 24, -0.5, 1});
  const Bits<V> quarter = (Bits<V>)shifted + kQuarters;
  return (V)((Bits<V>)((quarter & 1) != 0 ? cosine : sine) ^ ((quarter & 2) << 30));
}

// A lane's result never depends on its neighbours, which differ with the division among threads.
template <int kQuarters, class V>
RNN_INLINE V sine(V x) {
  const auto by_lane = [&]() RNN_INLINE_LAMBDA {
    return kQuarters ? cos_by_lane(x) : sin_by_lane(x);
  };
  if constexpr (kSingle<V>) {
    const auto large = abs(x) >= 4096;
    bool any = false;
    for (int i = 0; i < kLanes<float>; ++i) any |= large[i] != 0;
    const V fast = turned_sine<kQuarters>(x);
    return any ? (large ? by_lane() : fast) : fast;
  } else {
    return by_lane();
  }
}

// clang-format off
template <class V> RNN_INLINE V sin(V x) { return sine<0>(x); }
template <class V> RNN_INLINE V cos(V x) { return sine<1>(x); }
// clang-format on

// atanh(erf(x)) / x is nearly a parabola: a least-squares fit on [0, 4], weighted for the relative
// error of erf.
template <class V>
RNN_INLINE V erf(V x) {
  if constexpr (kSingle<V>) {
    x = at_most(at_least(x, -4.0f), 4.0f);
    return tanh(x *
                polynomial(x * x, {3.89399478e-09, 5.87113471e-08, -5.01196016e-06, 8.52105836e-05,
                                   -0.00061541326, -0.00019543345, 0.102770163, 1.12837921}));
  } else {
    return erf_by_lane(x);
  }
}

// To the nearest number of a narrower format, with kDigits digits and exponents as in
// numeric_limits.
template <int kDigits, int kLeastExponent, int kMostExponent, class V>
RNN_INLINE V narrowed(V x) {
  constexpr int kDropped = Limits<V>::digits - kDigits;
  if constexpr (kDropped == 0) {
    return x;
  } else {
    const Bits<V> one = Bits<V>{} + 1, bits = (Bits<V>)abs(x);
    const Bits<V> half_up = bits + ((one << (kDropped - 1)) - 1) + ((bits >> kDropped) & 1);
    const V normal = (V)(half_up >> kDropped << kDropped);
    const V least_normal = all<V>(__builtin_ldexp(1, kLeastExponent - 1));
    const V subnormal_rounder = all<V>(__builtin_ldexp(1, kLeastExponent - 1 + kDropped));
    const V finite =
        abs(x) < least_normal ? abs(x) + subnormal_rounder - subnormal_rounder : normal;
    const auto fits = finite * 0.5f < all<V>(__builtin_ldexp(1, kMostExponent - 1));
    return x == x ? copysign(fits ? finite : splat(Limits<V>::infinity()), x) : x;
  }
}

// clang-format off
template <class V> RNN_INLINE V to_float32(V x) { return narrowed<24, -125, 128>(x); }
template <class V> RNN_INLINE V to_float16(V x) { return narrowed<11, -13, 16>(x); }
template <class V> RNN_INLINE V to_bfloat16(V x) { return narrowed<8, -125, 128>(x); }
// clang-format on

}  // namespace cudnnrnn::cpu::RNN_TARGET::functions
