// sigmoid and tanh to a few units in the last place, relative accuracy near 0 included.
#pragma once

#include "simd.h"

namespace cudnnrnn::cpu::RNN_TARGET {

template <class T>
struct ExpConstants;

template <>
struct ExpConstants<float> {
  using Bits = uint32_t;
  // The high part has so few digits that its product with any exponent is exact.
  static constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f;
  // (e^r - 1 - r) / r^2 on |r| <= ln(2) / 2, highest power first: a least-squares fit on
  // Chebyshev nodes, weighted for the relative error of e^r - 1.
  static constexpr float kSeries[] = {0.00138580997f, 0.00836674031f, 0.0416675992f, 0.16666542f,
                                      0.49999997f};
  static constexpr float kOverflow = 89, kNegligible = 20;
};

template <>
struct ExpConstants<double> {
  using Bits = uint64_t;
  static constexpr double kLn2High = 0x1.62e42feep-1, kLn2Low = 0x1.a39ef35793c76p-33;
  // Taylor's series, 1/13! ... 1/2!.
  static constexpr double kSeries[] = {1. / 6227020800, 1. / 479001600, 1. / 39916800, 1. / 3628800,
                                       1. / 362880,     1. / 40320,     1. / 5040,     1. / 720,
                                       1. / 120,        1. / 24,        1. / 6,        1. / 2};
  static constexpr double kOverflow = 710, kNegligible = 40;
};

// e^x = scale * e^rest * 2^shift, with |rest| <= ln(2) / 2. At kOverflow the scale is infinite.
template <class V>
struct ReducedExp {
  V scale, rest;
};

template <class V>
RNN_INLINE ReducedExp<V> reduce_exp(V x, V shift = V{}) {
  using T = Scalar<V>;
  using Constants = ExpConstants<T>;
  using Limits = std::numeric_limits<T>;
  constexpr int kMantissaBits = Limits::digits - 1;
  // Adding this rounds to an integer and leaves it, biased as an exponent, in the lowest bits.
  constexpr T kRounder = T(1.5) * T(uint64_t{1} << kMantissaBits) + (Limits::max_exponent - 1);

  const V rounded = x * T(1.4426950408889634) + kRounder;
  const V exponent = rounded - kRounder;
  return {(V)((Vec<typename Constants::Bits>)(rounded - shift) << kMantissaBits),
          x - exponent * Constants::kLn2High - exponent * Constants::kLn2Low};
}

// e^x = scale * (1 + fraction) * 2^shift.
template <class V>
struct SplitExp {
  V scale, fraction;
};

template <class V>
RNN_INLINE SplitExp<V> split_exp(V x, V shift = V{}) {
  using Constants = ExpConstants<Scalar<V>>;
  const auto [scale, r] = reduce_exp(x, shift);
  V series = splat(Constants::kSeries[0]);
  constexpr int kTerms = std::size(Constants::kSeries);
  RNN_UNROLL
  for (int i = 1; i < kTerms; ++i) series = series * r + Constants::kSeries[i];
  return {scale, series * (r * r) + r};
}

// In float32 it takes e^r as Pade's (even + odd) / (even - odd), with even = 1 + r^2 / 10 and
// odd = r / 2 + r^3 / 120. That division merges with its own, and far fewer steps wait in line.
// The same would double tanh's error.
template <class V>
RNN_INLINE V sigmoid(V x) {
  using Constants = ExpConstants<Scalar<V>>;
  const V power = at_most(at_least(-x, -Constants::kNegligible), Constants::kOverflow);
  if constexpr (std::is_same_v<Scalar<V>, float>) {
    const auto [scale, r] = reduce_exp(power);
    const V square = r * r, even = square * 0.1f + 1, odd_by_r = square * (1.f / 120) + 0.5f;
    const V below = even - r * odd_by_r;
    return below / (scale * (even + r * odd_by_r) + below);
  } else {
    const auto e = split_exp(power);
    return 1 / (e.scale * (1 + e.fraction) + 1);
  }
}

template <class V>
RNN_INLINE V tanh(V x) {
  using Constants = ExpConstants<Scalar<V>>;
  const auto e =
      split_exp(at_most(at_least(x + x, -Constants::kNegligible), Constants::kNegligible));
  const V expm1 = e.scale * e.fraction + (e.scale - 1);
  return expm1 / (expm1 + 2);
}

}  // namespace cudnnrnn::cpu::RNN_TARGET
