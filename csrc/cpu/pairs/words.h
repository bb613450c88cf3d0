// Words that each hold two bfloat16 numbers, which one instruction multiplies and adds in float32.
// They travel as floats, so that the usual panels and tiles can carry them.
#pragma once

#include "../kernels/matmul.h"

namespace cudnnrnn::cpu::RNN_TARGET {

struct PairedWords {
  static constexpr int kNumbers = 2;

  static RNN_INLINE Vec<float> multiply_add(Vec<float> sum, Vec<float> a, Vec<float> b) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
  }

  // Zeros follow the last of the line's `numbers`.
  template <class Extent>
  static RNN_INLINE Vec<float> along(const BFloat16* line, int64_t numbers, Extent) {
    return (Vec<float>)_mm512_maskz_loadu_epi16(first_lanes(numbers), line);
  }

  template <class Stored, class Extent>
  static RNN_INLINE Vec<float> along(const Stored* line, int64_t numbers, Extent) {
    if (numbers >= 2 * kWidth) return rounded(load(line, Whole{}), load(line + kWidth, Whole{}));
    const int count = static_cast<int>(numbers);
    if (count <= kWidth) return rounded(load(line, Part{count}), Vec<float>{});
    return rounded(load(line, Whole{}), load(line + kWidth, Part{count - kWidth}));
  }

  template <class Stored>
  static RNN_INLINE void across(const Stored* lines, int64_t stride, int64_t count, int64_t width,
                                float* to) {
    pair_rows(lines, count > 1 ? lines + stride : nullptr, width, to);
  }

  // Zeros stand in for a null `second`.
  template <class Stored>
  static RNN_INLINE void pair_rows(const Stored* first, const Stored* second, int64_t width,
                                   float* to) {
    for_each_vector<float>(width, [&](int64_t i, auto extent) RNN_INLINE_LAMBDA {
      const Vec<float> both =
          rounded(load(first + i, extent), second ? load(second + i, extent) : Vec<float>{});
      store(to + i, (Vec<float>)_mm512_permutexvar_epi16((__m512i)kAlternating, (__m512i)both),
            extent);
    });
  }

  static RNN_INLINE void round_row(const float* from, int64_t width, BFloat16* to) {
    for (int64_t i = 0; i < width; i += 2 * kWidth) {
      _mm512_mask_storeu_epi16(to + i, first_lanes(width - i),
                               (__m512i)along(from + i, width - i, Whole{}));
    }
  }

 private:
  static constexpr int kWidth = kLanes<float>;
  static constexpr Vec<uint16_t> kAlternating = {0,  16, 1,  17, 2,  18, 3,  19, 4,  20, 5,
                                                 21, 6,  22, 7,  23, 8,  24, 9,  25, 10, 26,
                                                 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};

  static RNN_INLINE __mmask32 first_lanes(int64_t count) {
    return count < 2 * kWidth ? (1u << count) - 1 : ~0u;
  }

  // To nearest, and to even at a tie.
  static RNN_INLINE Vec<float> rounded(Vec<float> lower, Vec<float> upper) {
    return (Vec<float>)_mm512_cvtne2ps_pbh(upper, lower);
  }
};

}  // namespace cudnnrnn::cpu::RNN_TARGET
