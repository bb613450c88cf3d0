// The floating-point formats. A strip is its biases, then its rows' weights for each input in turn.
// All arithmetic is in float32.
#pragma once

#include "tiles.h"

namespace cudnnrnn::cpu::RNN_TARGET {

// These round to nearest, and return false for a finite value that would become infinite.
inline bool round_to(float value, float& stored) {
  stored = value;
  return true;
}

inline bool round_to(float value, BFloat16& stored) {
  const auto bits = std::bit_cast<uint32_t>(value);
  stored.bits = std::isnan(value) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  return (stored.bits & 0x7FFF) != 0x7F80 || std::isinf(value);
}

inline bool round_to(float value, Float16& stored) {
  const float size = std::fabs(value);
  uint32_t bits = std::isnan(value) ? 0x7E00 : 0x7C00;
  if (size < 65520) {
    // Subnormal numbers have the least exponent's spacing. Rounding up may carry into the exponent.
    const int exponent = size < 0x1p-14f ? -14 : std::ilogb(size);
    bits = ((exponent + 14) << 10) + std::lrint(std::ldexp(size, 10 - exponent));
  }
  stored.bits = std::signbit(value) << 15 | bits;
  return size < 65520 || !std::isfinite(value);
}

template <class Stored>
struct FloatFormat {
  using Sum = Vec<float>;
  using Weights = Vec<float>;
  static constexpr int64_t kElementBytes = sizeof(Stored), kMostDepth = INT64_MAX;
  static constexpr int64_t kHeaderBytes = kStripRows * sizeof(float);
  static constexpr int64_t kStepBytes = kStripRows * sizeof(Stored);
  static constexpr int64_t kLongestRun = frozen::kLongestFloatRun;
  static constexpr int kSpareRegisters = std::is_same_v<Stored, BFloat16>, kMostVectors = 8;

  static int64_t steps(int64_t depth) { return depth; }

  static bool pack(const frozen::StripSource& source, std::byte* strip) {
    std::memcpy(strip, source.biases, kHeaderBytes);
    Stored* weights = reinterpret_cast<Stored*>(strip + kHeaderBytes);
    for (int row = 0; row < kStripRows && source.rows[row]; ++row) {
      for (int64_t k = 0; k < source.depth; ++k) {
        if (!round_to(source.rows[row][k], weights[k * kStripRows + row])) return false;
      }
    }
    return true;
  }

  static void unpack(const std::byte* strip, int64_t rows, int64_t depth, float* biases,
                     float* matrix) {
    std::memcpy(biases, strip, rows * sizeof(float));
    const Stored* weights = reinterpret_cast<const Stored*>(strip + kHeaderBytes);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t k = 0; k < depth; ++k) {
        matrix[row * depth + k] = load(weights + k * kStripRows + row, Part{1})[0];
      }
    }
  }

  static void widen(const frozen::Product& product, Range bands, float* biases, float* panel) {
    const int64_t depth = product.depth, width = bands.size() * kBandRows;
    for (int64_t band = bands.begin; band < bands.end; ++band) {
      const Panel source(product, strip_bytes<FloatFormat>(depth), {band, band + 1});
      for (int v = 0; v < kBandVectors; ++v) {
        const VectorRows rows = source[v];
        const int64_t column = (band - bands.begin) * kBandRows + v * kLanes<float>;
        store(biases + column, rows.read<float>(0));
        for (int64_t k = 0; k < depth; ++k) {
          store(panel + k * width + column, weights(rows, kHeaderBytes + k * kStepBytes));
        }
      }
    }
  }

  static const void* operand(const float* input, int64_t, std::byte*) { return input; }

  static RNN_INLINE Weights weights(VectorRows rows, int64_t offset) {
    return rows.read<Stored>(offset);
  }
  static RNN_INLINE Vec<float> element(const void* operand, int64_t step) {
    return splat(static_cast<const float*>(operand)[step]);
  }
  static RNN_INLINE Sum start(VectorRows, const void*) { return Sum{}; }
  static RNN_INLINE void multiply_add(Sum& sum, Vec<float> element, Weights weights) {
#if RNN_VECTOR_BYTES == 32 && __GNUC__ >= 13
    // Newer GCCs do not fuse this in a tile of one sum, whose last bits would then differ.
    sum = fused(element, weights, sum);
#else
    sum += element * weights;
#endif
  }
  static RNN_INLINE Vec<float> finish(Sum sum, VectorRows, const void*, Vec<float> addend) {
    return sum + addend;
  }

#if RNN_VECTOR_BYTES == 64
  // The same sums, by half vectors: one row does not repay joining the strips' weights.
  template <int kVectors>
  static RNN_INLINE void sum_lone_row(const Panel& panel, const void* operand, Range steps,
                                      Sum (&sums)[kVectors]) {
    __m256 lows[kVectors]{}, highs[kVectors]{};
    for (int64_t step = steps.begin; step != steps.end; ++step) {
      const int64_t offset = kHeaderBytes + step * kStepBytes;
      const __m256 element = _mm256_set1_ps(static_cast<const float*>(operand)[step]);
      RNN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        lows[v] += element * read_strip<Stored>(panel[v].low + offset);
        highs[v] += element * read_strip<Stored>(panel[v].high + offset);
      }
    }
    RNN_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[v] = join(lows[v], highs[v]);
  }
#endif
};

}  // namespace cudnnrnn::cpu::RNN_TARGET
