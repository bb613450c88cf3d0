// Reductions down a nest's depth loop.
#pragma once

#include "elementwise.h"

namespace cudnnrnn::cpu::RNN_TARGET {
namespace folds {

// clang-format off
struct sum {
  static constexpr double kIdentity = 0;
  template <class V> static RNN_INLINE V join(V a, V b) { return a + b; }
};
// These two add up a term of two inputs.
struct dot : sum {
  template <class V> static RNN_INLINE V term(V a, V b) { return a * b; }
};
struct distance : sum {
  template <class V> static RNN_INLINE V term(V a, V b) { return (a - b) * (a - b); }
};
struct prod {
  static constexpr double kIdentity = 1;
  template <class V> static RNN_INLINE V join(V a, V b) { return a * b; }
};
struct amax {
  static constexpr double kIdentity = -std::numeric_limits<double>::infinity();
  template <class V> static RNN_INLINE V join(V a, V b) { return functions::maximum(b, a); }
};
struct amin {
  static constexpr double kIdentity = std::numeric_limits<double>::infinity();
  template <class V> static RNN_INLINE V join(V a, V b) { return functions::minimum(b, a); }
};
// clang-format on

}  // namespace folds

template <class T, class Fold, int kInputs, int kRepeated>
class Folder {
 public:
  static void along(const scan::Nest& nest, T* const* data, bool resumes) {
    constexpr int kMostVectors = 8;
    for (int64_t outer = 0; outer < nest.outer.size; ++outer) {
      const Lines lines = Lines::at(nest, data, outer);
      for (int64_t i = 0, left; (left = nest.inner.size - i) > 0;) {
        if (left >= kMostVectors * kWidth) {
          i += columns<kMostVectors>(nest, lines, i, Whole{}, resumes);
        } else if (left >= 4 * kWidth) {
          i += columns<4>(nest, lines, i, Whole{}, resumes);
        } else if (left == 2 * kWidth || left > 3 * kWidth) {
          i += columns<2>(nest, lines, i, Whole{}, resumes);
        } else if (left > 2 * kWidth) {
          i += columns<3>(nest, lines, i, Part{int(left - 2 * kWidth)}, resumes);
        } else if (left > kWidth) {
          i += columns<2>(nest, lines, i, Part{int(left - kWidth)}, resumes);
        } else {
          i += columns<1>(nest, lines, i, Part{int(left)}, resumes);
        }
      }
    }
  }

  static void across(const scan::Nest& nest, T* const* data, bool resumes) {
    const int64_t depth = nest.depth.size;
    for (int64_t outer = 0; outer < nest.outer.size; ++outer) {
      const Lines lines = Lines::at(nest, data, outer);
      V folded = identity();
      int64_t i = 0;
      while (i + 4 * kWidth <= depth) {
        V parts[4] = {identity(), identity(), identity(), identity()};
        const int64_t end = std::min(depth, i + 4 * kWidth * kLongestRun);
        for (; i + 4 * kWidth <= end; i += 4 * kWidth) {
          RNN_UNROLL
          for (int v = 0; v < 4; ++v)
            parts[v] = Fold::join(parts[v], lines.term(i + v * kWidth, Whole{}));
        }
        folded = Fold::join(
            folded, Fold::join(Fold::join(parts[0], parts[1]), Fold::join(parts[2], parts[3])));
      }
      for (; i + kWidth <= depth; i += kWidth) folded = Fold::join(folded, lines.term(i, Whole{}));
      if (i < depth) {
        const V term = lines.term(i, Part{int(depth - i)});
        folded = Fold::join(folded, lane_numbers(kLaneIndices) < T(depth - i) ? term : identity());
      }
      folded = join_lanes<kWidth / 2>(folded);
      *lines.result = resumes ? Fold::join(splat(*lines.result), folded)[0] : folded[0];
    }
  }

  static void scattered(const scan::Nest& nest, T* const* data, bool resumes) {
    for (int64_t outer = 0; outer < nest.outer.size; ++outer) {
      Lines lines = Lines::at(nest, data, outer);
      double folded = resumes ? *lines.result : Fold::kIdentity;
      for (int64_t left = nest.depth.size; left--; lines.advance(nest.depth)) {
        if constexpr (kInputs == 2) {
          folded = Fold::join(folded, Fold::term(double(*lines.a), double(*lines.b)));
        } else {
          folded = Fold::join(folded, double(*lines.a));
        }
      }
      *lines.result = folded;
    }
  }

 private:
  using V = Vec<T>;
  static constexpr int kWidth = kLanes<T>;
  static constexpr auto kLaneIndices = std::make_index_sequence<kWidth>{};
  static constexpr int64_t kLongestRun = 256;  // longer running sums lose accuracy

  struct Lines {
    T* result;
    const T *a, *b;

    static RNN_INLINE Lines at(const scan::Nest& nest, T* const* data, int64_t outer) {
      const int64_t* strides = nest.outer.strides;
      return {data[0] + outer * strides[0], data[1] + outer * strides[1],
              kInputs == 2 ? data[2] + outer * strides[2] : nullptr};
    }
    RNN_INLINE void advance(const scan::Loop& loop) {
      a += loop.strides[1];
      if constexpr (kInputs == 2) b += loop.strides[2];
    }
    template <class Extent>
    RNN_INLINE V term(int64_t i, Extent extent) const {
      if constexpr (kInputs == 2) {
        return Fold::term(read<kRepeated & 1>(a, i, extent), read<(kRepeated >> 1)>(b, i, extent));
      } else {
        return read<kRepeated & 1>(a, i, extent);
      }
    }
  };

  static RNN_INLINE V identity() { return splat(T(Fold::kIdentity)); }

  template <size_t... kLane>
  static RNN_INLINE V lane_numbers(std::index_sequence<kLane...>) {
    return V{T(kLane)...};
  }

  template <int kDistance, size_t... kLane>
  static RNN_INLINE V swapped(V v, std::index_sequence<kLane...>) {
#if defined(__clang__)
    return __builtin_shufflevector(v, v, (kLane ^ kDistance)...);
#else
    return __builtin_shuffle(v, decltype(v < v){(kLane ^ kDistance)...});
#endif
  }

  template <int kDistance>
  static RNN_INLINE V join_lanes(V v) {
    if constexpr (kDistance == 0) {
      return v;
    } else {
      return join_lanes<kDistance / 2>(Fold::join(v, swapped<kDistance>(v, kLaneIndices)));
    }
  }

  // Returns the columns that it covered.
  template <int kVectors, class Extent>
  static RNN_INLINE int64_t columns(const scan::Nest& nest, Lines lines, int64_t first, Extent last,
                                    bool resumes) {
    const auto each = [&](auto visit) RNN_INLINE_LAMBDA {
      RNN_UNROLL
      for (int v = 0; v < kVectors - 1; ++v) visit(v, first + v * kWidth, Whole{});
      visit(kVectors - 1, first + (kVectors - 1) * kWidth, last);
    };
    const scan::Loop depth = nest.depth;
    for (int64_t done = 0; done < depth.size; done += kLongestRun, resumes = true) {
      V folded[kVectors];
      each([&](int v, int64_t, auto) RNN_INLINE_LAMBDA { folded[v] = identity(); });
      for (int64_t left = std::min(kLongestRun, depth.size - done); left--; lines.advance(depth)) {
        each([&](int v, int64_t i, auto extent)
                 RNN_INLINE_LAMBDA { folded[v] = Fold::join(folded[v], lines.term(i, extent)); });
      }
      each([&](int v, int64_t i, auto extent) RNN_INLINE_LAMBDA {
        if (resumes) folded[v] = Fold::join(load(lines.result + i, extent), folded[v]);
        store(lines.result + i, folded[v], extent);
      });
    }
    return kVectors * kWidth;
  }
};

template <class T, class Fold, int kInputs, int kRepeated = 0>
NestKernel<T> fold_kernel(scan::Walk walk, int repeated) {
  if (walk == scan::Walk::kScattered) return Folder<T, Fold, kInputs, 0>::scattered;
  if constexpr (kRepeated + 1 < (1 << kInputs)) {
    if (repeated != kRepeated) return fold_kernel<T, Fold, kInputs, kRepeated + 1>(walk, repeated);
  }
  using Chosen = Folder<T, Fold, kInputs, kRepeated>;
  return walk == scan::Walk::kAlong ? Chosen::along : Chosen::across;
}

}  // namespace cudnnrnn::cpu::RNN_TARGET
