// Where a vector's rows lie among the stored strips.
//
// A *band* is the rows of one gate that the kernels take together: a strip, or where a vector is
// wider than that, the strips of two neighbouring groups of units. A *panel* is a run of bands.
#pragma once

#include "../../kernels/matmul.h"

namespace cudnnrnn::cpu::RNN_TARGET {

using frozen::kStripRows;
inline constexpr int kBandRows = std::max(kStripRows, kLanes<float>);
inline constexpr int kBandVectors = kBandRows / kLanes<float>;
static_assert(kSliceGrain % kBandRows == 0, "threads must divide a matrix between bands");

#if RNN_VECTOR_BYTES == 64

// Each takes two addresses, and more would not fit in registers.
inline constexpr int kMostPanelVectors = 4;

RNN_INLINE __m128i halves_at(const std::byte* bytes) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes));
}

// One strip's values, in half a vector.
template <class Stored>
RNN_INLINE __m256 read_strip(const std::byte* bytes) {
  if constexpr (std::is_same_v<Stored, float>) {
    return _mm256_loadu_ps(reinterpret_cast<const float*>(bytes));
  } else if constexpr (std::is_same_v<Stored, Float16>) {
    return _mm256_cvtph_ps(halves_at(bytes));
  } else {
    return widen_bfloat16(halves_at(bytes));
  }
}

RNN_INLINE Vec<float> join(__m256 low, __m256 high) {
  return _mm512_insertf32x8(_mm512_castps256_ps512(low), high, 1);
}

struct VectorRows {
  const std::byte *low, *high;

  // A value for each row, from this far into their strips.
  template <class Stored>
  RNN_INLINE Vec<float> read(int64_t offset) const {
    if constexpr (std::is_same_v<Stored, float>) {
      return join(read_strip<float>(low + offset), read_strip<float>(high + offset));
    } else {
      const __m256i both = _mm256_set_m128i(halves_at(high + offset), halves_at(low + offset));
      return load(reinterpret_cast<const Stored*>(&both), Whole{});
    }
  }
};

class Panel {
 public:
  Panel(const frozen::Product& product, int64_t stride, Range bands) {
    const int64_t gates = product.gates;
    int64_t gate = bands.begin % gates, strip = 2 * bands.begin - gate;
    for (int64_t v = 0; v < bands.size(); ++v) {
      // A last strip with no neighbour stands in for it, in the results' padding.
      const int64_t neighbour = strip + gates < product.strip_count ? strip + gates : strip;
      vectors_[v] = {product.strips + strip * stride, product.strips + neighbour * stride};
      ++strip;
      if (++gate == gates) gate = 0, strip += gates;
    }
  }

  RNN_INLINE VectorRows operator[](int v) const { return vectors_[v]; }

 private:
  VectorRows vectors_[kMostPanelVectors]{};
};

#else

inline constexpr int kMostPanelVectors = 8;

struct VectorRows {
  const std::byte* strip;
  int lane;

  template <class Stored>
  RNN_INLINE Vec<float> read(int64_t offset) const {
    return load(reinterpret_cast<const Stored*>(strip + offset) + lane, Whole{});
  }
};

class Panel {
 public:
  Panel(const frozen::Product& product, int64_t stride, Range bands)
      : first_(product.strips + bands.begin * stride), stride_(stride) {}

  RNN_INLINE VectorRows operator[](int v) const {
    return {first_ + v / kBandVectors * stride_, v % kBandVectors * kLanes<float>};
  }

 private:
  const std::byte* first_;
  int64_t stride_;
};

#endif

}  // namespace cudnnrnn::cpu::RNN_TARGET
