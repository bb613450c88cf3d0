// int8 weights with a scale for each row, times inputs that are rounded to 8 bits as they come.
//
// AVX2 multiplies unsigned by signed bytes and adds neighbouring products in 16 bits, where they
// could saturate. Rather than give up a bit of every input, a row's scale keeps the sum of each
// pair of its weights within 128. So every processor gets the same, exact integer sums.
#pragma once

#include "tiles.h"

namespace cudnnrnn::cpu::RNN_TARGET {

typedef uint8_t LaneBytes __attribute__((vector_size(RNN_VECTOR_BYTES / 4)));

// Each adds, to every lane of `sum`, the four products of that lane's bytes. kLeastByte is 0 where
// the input's bytes are unsigned.
struct PairedBytes {
  static constexpr int kLeastByte = 0, kSpareRegisters = RNN_VECTOR_BYTES == 32 ? 2 : 4;

  static RNN_INLINE void multiply_add(Vec<uint32_t>& sum, Vec<uint32_t> input,
                                      Vec<uint32_t> weights) {
#if RNN_VECTOR_BYTES == 32
    const __m256i pairs = _mm256_maddubs_epi16((__m256i)input, (__m256i)weights);
    sum += (Vec<uint32_t>)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
    asm("" : "+x"(sum));  // or GCC keeps two copies of every sum
#else
    const Vec<uint16_t> x = (Vec<uint16_t>)input;
    const auto even = (Vec<uint16_t>)((Vec<int16_t>)((Vec<uint16_t>)weights << 8) >> 8);
    const auto odd = (Vec<uint16_t>)((Vec<int16_t>)weights >> 8);
    const Vec<uint16_t> pairs = (x & 0xFF) * even + (x >> 8) * odd;
#if defined(__aarch64__)
    sum = (Vec<uint32_t>)vpadalq_s16((int32x4_t)sum, (int16x8_t)pairs);
#else
    const Vec<int32_t> low = (Vec<int32_t>)((Vec<uint32_t>)pairs << 16) >> 16;
    sum += (Vec<uint32_t>)(low + ((Vec<int32_t>)pairs >> 16));
#endif
#endif
  }
};

#if RNN_VECTOR_BYTES == 64
struct Vnni {
  static constexpr int kLeastByte = 0, kSpareRegisters = 0;

  static RNN_INLINE void multiply_add(Vec<uint32_t>& sum, Vec<uint32_t> input,
                                      Vec<uint32_t> weights) {
    // In assembly, so that the compiler cannot use VNNI in the trainable layers' kernels.
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(input), "v"(weights));
  }
};
#elif defined(__aarch64__)
struct DotProduct {
  static constexpr int kLeastByte = -128, kSpareRegisters = 0;

  static RNN_INLINE void multiply_add(Vec<uint32_t>& sum, Vec<uint32_t> input,
                                      Vec<uint32_t> weights) {
#ifdef __ARM_FEATURE_DOTPROD
    sum = (Vec<uint32_t>)vdotq_s32((int32x4_t)sum, (int8x16_t)input, (int8x16_t)weights);
#else
    // In assembly, so that the rest of the file needs no more than NEON.
    asm(".arch armv8.2-a+dotprod\n sdot %0.4s, %1.16b, %2.16b"
        : "+w"(sum)
        : "w"(input), "w"(weights));
#endif
  }
};
#endif

template <class Instructions>
struct Int8Format : Instructions {
  using Sum = Vec<uint32_t>;  // unsigned, since only the final value is sure to fit
  using Weights = Vec<uint32_t>;

  // Then, for each four inputs, four weights of each row.
  struct Header {
    float biases[kStripRows], scales[kStripRows];
    int32_t sums[kStripRows];  // of each row's weights
  };
  // Lies just before an input's bytes. A value is scale * (byte + offset).
  struct Rounding {
    float scale;
    int32_t offset;
  };

  static constexpr int64_t kElementBytes = 1, kMostDepth = 65536;  // 255 * 127 * that < 2^31
  static constexpr int64_t kHeaderBytes = sizeof(Header), kStepBytes = 4 * kStripRows;
  static constexpr int64_t kLongestRun = INT64_MAX;
  static constexpr int kMostVectors = 4;

  static int64_t steps(int64_t depth) { return ceil_div(depth, 4); }

  static bool pack(const frozen::StripSource& source, std::byte* strip) {
    Header header{};
    std::copy_n(source.biases, kStripRows, header.biases);
    int8_t* weights = reinterpret_cast<int8_t*>(strip + kHeaderBytes);
    for (int row = 0; row < kStripRows && source.rows[row]; ++row) {
      const float* values = source.rows[row];
      // A pair's two roundings add at most 1.
      double largest = 0;
      for (int64_t k = 0; k < source.depth; ++k) {
        if (!std::isfinite(values[k])) return false;
        const double value = values[k], pair = k % 2 ? value + values[k - 1] : 0;
        largest = std::max({largest, std::fabs(value), std::fabs(pair)});
      }
      const float scale = std::max<float>(largest / 127, std::numeric_limits<float>::min());
      header.scales[row] = scale;
      for (int64_t k = 0; k < source.depth; ++k) {
        const auto weight = static_cast<int8_t>(std::lrint(values[k] / double{scale}));
        weights[k / 4 * kStepBytes + row * 4 + k % 4] = weight;
        header.sums[row] += weight;
      }
    }
    std::memcpy(strip, &header, sizeof header);
    return true;
  }

  // 256 even levels over the input's range, one of them at 0. An input with a value that is not
  // finite gets the scale NaN.
  static const void* operand(const float* input, int64_t depth, std::byte* scratch) {
    Vec<float> low{}, high{}, poison{};
    for_each_vector<float>(depth, [&](int64_t k, auto extent) RNN_INLINE_LAMBDA {
      const Vec<float> x = load(input + k, extent);
      low = smaller(low, x), high = larger(high, x), poison += x - x;
    });
    const float least =
        fold_lanes(low, [](auto a, auto b) RNN_INLINE_LAMBDA { return smaller(a, b); });
    const float most =
        fold_lanes(high, [](auto a, auto b) RNN_INLINE_LAMBDA { return larger(a, b); });
    const float zero_or_nan =
        fold_lanes(poison, [](auto a, auto b) RNN_INLINE_LAMBDA { return a + b; });
    const float scale = std::max(most * (1.f / 255) - least * (1.f / 255), 0x1p-100f);
    const float inverse = 1 / scale;

    // Adding this rounds to an integer, and leaves it in the lowest byte.
    constexpr float kRounder = 0x1.8p23f, kLeast = kRounder + Instructions::kLeastByte;
    const float zero = kLeast - least * inverse;
    std::byte* const bytes = scratch + 32;
    for_each_vector<float>(depth, [&](int64_t k, auto extent) RNN_INLINE_LAMBDA {
      const Vec<float> level = load(input + k, extent) * inverse + zero;
      store_lowest_bytes(bytes + k, at_most(at_least(level, kLeast), kLeast + 255));
    });
    const uint32_t offset = std::bit_cast<uint32_t>(kRounder) - std::bit_cast<uint32_t>(zero);
    new (bytes - sizeof(Rounding)) Rounding{scale + zero_or_nan, static_cast<int32_t>(offset)};
    return bytes;
  }

  static RNN_INLINE Weights weights(VectorRows rows, int64_t offset) {
    return (Weights)rows.read<float>(offset);
  }
  static RNN_INLINE Vec<uint32_t> element(const void* operand, int64_t step) {
    uint32_t four;
    std::memcpy(&four, static_cast<const std::byte*>(operand) + 4 * step, sizeof four);
    return four + Vec<uint32_t>{};
  }
  static RNN_INLINE Sum start(VectorRows rows, const void* operand) {
    const auto sums = (Sum)rows.read<float>(offsetof(Header, sums));
    return sums * static_cast<uint32_t>(rounding(operand).offset);
  }
  static RNN_INLINE Vec<float> finish(Sum sum, VectorRows rows, const void* operand,
                                      Vec<float> addend) {
#if RNN_VECTOR_BYTES == 64
    asm("" : "+v"(sum));  // or GCC keeps a signed copy of every sum in the loop
#endif
    const Vec<float> scales = rows.read<float>(offsetof(Header, scales));
    const Vec<float> product = __builtin_convertvector((Vec<int32_t>)sum, Vec<float>) * scales;
    return fused(product, splat(rounding(operand).scale), addend);
  }

 private:
  static RNN_INLINE const Rounding& rounding(const void* operand) {
    return static_cast<const Rounding*>(operand)[-1];
  }

  static RNN_INLINE void store_lowest_bytes(std::byte* to, Vec<float> lanes) {
#if RNN_VECTOR_BYTES == 64
    const __m128i bytes = _mm512_maskz_cvtepi32_epi8(0xFFFF, (__m512i)lanes);
#elif RNN_VECTOR_BYTES == 32
    const __m256i fours = _mm256_shuffle_epi8((__m256i)lanes, _mm256_set1_epi32(0x0C080400));
    const __m128i bytes =
        _mm_unpacklo_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256(fours, 1));
#else
    const auto bytes = __builtin_convertvector((Vec<uint32_t>)lanes, LaneBytes);
#endif
    std::memcpy(to, &bytes, kLanes<float>);
  }
};

}  // namespace cudnnrnn::cpu::RNN_TARGET
