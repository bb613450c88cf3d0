// x W^T + b for one thread's slice of each gate of a weight matrix.
#pragma once

#include "matmul.h"

namespace cudnnrnn::cpu::RNN_TARGET {

enum class WeightAccess {
  kInPlace,       // so few rows that packing would cost more than the product
  kPanelByPanel,  // used once, so each panel is packed, used while in cache, and dropped
  kPacked,
};

inline WeightAccess choose_access(int64_t total_rows, bool used_once) {
  constexpr int64_t kMostRowsInPlace = 4;
  if (total_rows <= kMostRowsInPlace) return WeightAccess::kInPlace;
  return used_once ? WeightAccess::kPanelByPanel : WeightAccess::kPacked;
}

template <class T>
class Linear {
 public:
  // Result rows hold `units` of the first gate, then of the second, and so on.
  Linear(Carver& memory, int gates, Range units, int64_t depth, WeightAccess access,
         int64_t usual_rows)
      : gates_(gates),
        units_(units),
        width_(gates * units.size()),
        depth_(depth),
        access_(access),
        layout_(width_, usual_rows),
        weight_rows_(memory.take<const T*>(round_up(width_, kLanes<T>))),
        bias_(memory.take<T>(width_)),
        panels_(memory.take<T>(depth * packed_columns())) {}

  // `gate_rows` is the height of each gate in `matrix` and `bias`. The bias may be null.
  void set_weights(const T* matrix, const T* bias, int64_t gate_rows) {
    for (int gate = 0; gate < gates_; ++gate) {
      const int64_t first = gate * gate_rows + units_.begin, column = gate * units_.size();
      for (int64_t i = 0; i < units_.size(); ++i) {
        weight_rows_[column + i] = matrix + (first + i) * depth_;
      }
      if (bias) copy_row(bias + first, units_.size(), bias_ + column);
    }
    if (!bias) std::fill_n(bias_, width_, T{0});
    // The lanes past the last column are computed and dropped; any real row will do for them.
    std::fill(weight_rows_ + width_, weight_rows_ + round_up(width_, kLanes<T>), matrix);

    if (access_ != WeightAccess::kPacked) return;
    for (int64_t p = 0; p < layout_.count(); ++p) {
      pack_panel(layout_.columns(p), panels_ + layout_.columns(p).begin * depth_);
    }
  }

  void apply(const T* const* inputs, int64_t count, T* const* results) {
    if (access_ == WeightAccess::kInPlace) return apply_in_place(inputs, count, results);
    backwards_ = !backwards_;  // start with the panels that are still in cache
    for (int64_t i = 0; i < layout_.count(); ++i) {
      const Range columns = layout_.columns(backwards_ ? layout_.count() - 1 - i : i);
      T* panel = panels_;
      if (access_ == WeightAccess::kPacked) {
        panel += columns.begin * depth_;
      } else {
        pack_panel(columns, panel);
      }
      multiply_panel<T>({inputs, count}, panel, depth_, columns, {results, false, bias_});
    }
  }

 private:
  static constexpr int kWidth = kLanes<T>;

  int64_t packed_columns() const {
    if (access_ == WeightAccess::kInPlace) return 0;
    return access_ == WeightAccess::kPacked ? round_up(width_, kWidth) : kMostTileVectors * kWidth;
  }

  void pack_panel(Range columns, T* panel) const {
    const int64_t stride = round_up(columns.size(), kWidth);
    for (int64_t column = 0; column < stride; column += kWidth) {
      const T* const* rows = weight_rows_ + columns.begin + column;
      for_each_vector<T>(depth_, [&](int64_t k, auto extent) RNN_INLINE_LAMBDA {
        Vec<T> square[kWidth];
        RNN_UNROLL
        for (int i = 0; i < kWidth; ++i) square[i] = load(rows[i] + k, extent);
        transpose(square);
        T* to = panel + k * stride + column;
        RNN_UNROLL
        for (int i = 0; i < kWidth; ++i) {
          if (i < lanes_in<T>(extent)) store(to + i * stride, square[i]);
        }
      });
    }
  }

  // One dot product per lane.
  RNN_INLINE Vec<T> dot_products(const T* const* rows, const T* input) const {
    constexpr int kTogether = std::min(kWidth, 8);
    Vec<T> sums[kWidth];
    RNN_UNROLL
    for (int first = 0; first < kWidth; first += kTogether) {
      RNN_UNROLL
      for (int i = 0; i < kTogether; ++i) sums[first + i] = Vec<T>{};
      for_each_vector<T>(depth_, [&](int64_t k, auto extent) RNN_INLINE_LAMBDA {
        const Vec<T> x = load(input + k, extent);
        RNN_UNROLL
        for (int i = 0; i < kTogether; ++i)
          sums[first + i] += x * load(rows[first + i] + k, extent);
      });
    }
    return sum_each(sums);
  }

  void apply_in_place(const T* const* inputs, int64_t count, T* const* results) const {
    for_each_vector<T>(width_, [&](int64_t column, auto extent) RNN_INLINE_LAMBDA {
      for (int64_t i = 0; i < count; ++i) {
        const Vec<T> products = dot_products(weight_rows_ + column, inputs[i]);
        store(results[i] + column, products + load(bias_ + column, extent), extent);
      }
    });
  }

  int gates_;
  Range units_;
  int64_t width_, depth_;
  WeightAccess access_;
  PanelLayout<T> layout_;
  const T** weight_rows_;
  T *bias_, *panels_;
  bool backwards_ = false;
};

}  // namespace cudnnrnn::cpu::RNN_TARGET
