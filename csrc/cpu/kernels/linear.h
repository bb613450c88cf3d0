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
        row_offsets_(memory.take<int64_t>(round_up(width_, kLanes<T>))),
        bias_(memory.take<T>(width_)),
        panels_(memory.take<T>(depth * packed_columns())) {}

  // `gate_rows` is the height of each gate in `matrix` and `bias`. The bias may be null.
  void set_weights(const T* matrix, bool bfloat16, const T* bias, int64_t gate_rows) {
    matrix_ = matrix;
    bfloat16_ = bfloat16;
    for (int gate = 0; gate < gates_; ++gate) {
      const int64_t first = gate * gate_rows + units_.begin, column = gate * units_.size();
      for (int64_t i = 0, count = units_.size(), depth = depth_, *to = row_offsets_ + column;
           i < count; ++i) {
        to[i] = (first + i) * depth;
      }
      if (bias) copy_row(bias + first, units_.size(), bias_ + column);
    }
    if (!bias) std::fill_n(bias_, width_, T{0});
    // The lanes past the last column are computed and dropped; any real row will do for them.
    std::fill(row_offsets_ + width_, row_offsets_ + round_up(width_, kLanes<T>), 0);

    if (access_ != WeightAccess::kPacked) return;
    for (int64_t p = 0; p < layout_.count(); ++p) {
      pack_panel(layout_.columns(p), panels_ + layout_.columns(p).begin * depth_);
    }
  }

  void apply(const T* const* inputs, int64_t count, T* const* results) {
    if (access_ == WeightAccess::kInPlace) {
      return as_stored(matrix_, bfloat16_,
                       [&](const auto* matrix) { apply_in_place(matrix, inputs, count, results); });
    }
    layout_.sweep(count, [&](Range columns) {
      T* panel = panels_;
      if (access_ == WeightAccess::kPacked) {
        panel += columns.begin * depth_;
      } else {
        pack_panel(columns, panel);
      }
      multiply_panel<T>({inputs, count}, panel, depth_, columns, {results, false, bias_});
    });
  }

 private:
  static constexpr int kWidth = kLanes<T>;

  int64_t packed_columns() const {
    if (access_ == WeightAccess::kInPlace) return 0;
    return access_ == WeightAccess::kPacked ? round_up(width_, kWidth) : kMostTileVectors * kWidth;
  }

  void pack_panel(Range columns, T* panel) const {
    as_stored(matrix_, bfloat16_, [&](const auto* matrix) { pack_panel(matrix, columns, panel); });
  }

  template <class Stored>
  void pack_panel(const Stored* matrix, Range columns, T* panel) const {
    const int64_t stride = round_up(columns.size(), kWidth);
    for (int64_t column = 0; column < stride; column += kWidth) {
      const int64_t* rows = row_offsets_ + columns.begin + column;
      for_each_vector<T>(depth_, [&](int64_t k, auto extent) RNN_INLINE_LAMBDA {
        Vec<T> square[kWidth];
        RNN_UNROLL
        for (int i = 0; i < kWidth; ++i) square[i] = load(matrix + rows[i] + k, extent);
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
  template <class Stored>
  RNN_INLINE Vec<T> dot_products(const Stored* matrix, const int64_t* rows, const T* input) const {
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
          sums[first + i] += x * load(matrix + rows[first + i] + k, extent);
      });
    }
    return sum_each(sums);
  }

  template <class Stored>
  void apply_in_place(const Stored* matrix, const T* const* inputs, int64_t count,
                      T* const* results) const {
    for_each_vector<T>(width_, [&](int64_t column, auto extent) RNN_INLINE_LAMBDA {
      for (int64_t i = 0; i < count; ++i) {
        const Vec<T> products = dot_products(matrix, row_offsets_ + column, inputs[i]);
        store(results[i] + column, products + load(bias_ + column, extent), extent);
      }
    });
  }

  int gates_;
  Range units_;
  int64_t width_, depth_;
  WeightAccess access_;
  PanelLayout<T> layout_;
  const T* matrix_ = nullptr;
  bool bfloat16_ = false;
  int64_t* row_offsets_;
  T *bias_, *panels_;
};

}  // namespace cudnnrnn::cpu::RNN_TARGET
