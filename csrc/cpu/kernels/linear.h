// x W^T + b for one thread's slice of each gate of a weight matrix, however that lies in memory.
#pragma once

#include "matmul.h"

namespace cudnnrnn::cpu::RNN_TARGET {

enum class WeightAccess {
  kInPlace,       // so few rows that packing would cost more than the product
  kPanelByPanel,  // used once, so each panel is packed, used while in cache, and dropped
  kPacked,
};

inline WeightAccess choose_access(int64_t total_rows, int64_t rows_at_once) {
  constexpr int64_t kMostRowsInPlace = 4;
  if (total_rows <= kMostRowsInPlace) return WeightAccess::kInPlace;
  return total_rows <= rows_at_once ? WeightAccess::kPanelByPanel : WeightAccess::kPacked;
}

// Result rows hold the units of the first gate, then of the second, and so on, and nothing more.
struct GateAfterGate {
  static constexpr bool kWritesPadding = false;
  static int64_t result_width(int gates, int64_t units) { return gates * units; }
  static int64_t adjacent_units(int64_t units) { return units; }  // of one gate, in a result
  static RNN_INLINE int64_t column(int, int64_t units, int gate, int64_t unit) {
    return gate * units + unit;
  }
};

template <class T, class Words = PlainWords<T>>
class Linear : public GateAfterGate {
 public:
  // It will be applied to `total_rows` in all, and to at most `usual_rows` at once.
  Linear(Carver& memory, int gates, Range units, int64_t depth, int64_t total_rows,
         int64_t usual_rows)
      : gates_(gates),
        units_(units),
        width_(gates * units.size()),
        depth_(depth),
        words_(ceil_div(depth, Words::kNumbers)),
        access_(choose_access(total_rows, usual_rows)),
        layout_(width_, usual_rows),
        row_offsets_(memory.take<int64_t>(layout_.padded_width())),
        bias_(memory.take<T>(width_)),
        panels_(memory.take<T>(words_ * packed_columns())),
        input_words_(memory, memory, kCopiesInputs && width_ ? usual_rows : 0, words_) {}

  // `gate_rows` is the height of each gate in `matrix` and `bias`. The bias may be null.
  void set_weights(const T* matrix, MatrixForm form, const T* bias = nullptr,
                   int64_t gate_rows = 0) {
    matrix_ = matrix;
    form_ = form;
    const int64_t row_stride = form.offset(1, 0);
    for (int gate = 0; gate < gates_; ++gate) {
      const int64_t first = gate * gate_rows + units_.begin, column = gate * units_.size();
      for (int64_t i = 0, count = units_.size(), *to = row_offsets_ + column; i < count; ++i) {
        to[i] = (first + i) * row_stride;
      }
      if (bias) copy_row(bias + first, units_.size(), bias_ + column);
    }
    if (!bias) std::fill_n(bias_, width_, T{0});
    // The lanes past the last column are computed and dropped; any real row will do for them.
    std::fill(row_offsets_ + width_, row_offsets_ + layout_.padded_width(), 0);

    if (access_ != WeightAccess::kPacked) return;
    // Where the depth runs across memory, a few lines at a time read it front to back.
    const int64_t band = form.transposed ? kLines : words_;
    for (int64_t k = 0; k < words_; k += band) {
      for (int64_t p = 0; p < layout_.count(); ++p) {
        const Range columns = layout_.columns(p);
        pack_panel(columns, {k, std::min(k + band, words_)}, panels_ + columns.begin * words_);
      }
    }
  }

  // With `accumulate`, what the results hold takes the bias's place.
  void apply(const T* const* inputs, int64_t count, T* const* results, bool accumulate = false) {
    // Panels read a large transposed matrix in short pieces, which pays only for many rows.
    constexpr int64_t kMostStreamedRows = 16 / Words::kNumbers, kLargeMatrix = 1 << 16;
    const bool streams = access_ == WeightAccess::kInPlace ||
                         (count <= kMostStreamedRows && width_ * depth_ > kLargeMatrix);
    const bool packed = access_ == WeightAccess::kPacked;
    if (form_.transposed && !packed && streams) {
      return as_stored(matrix_, form_.element, [&](const auto* matrix) {
        apply_transposed(matrix, inputs, count, results, accumulate);
      });
    }
    if (access_ == WeightAccess::kInPlace) {
      return as_stored(matrix_, form_.element, [&](const auto* matrix) {
        apply_in_place(matrix, inputs, count, results, accumulate);
      });
    }
    const LeftRows<T> left{as_words(inputs, count), count};
    layout_.sweep(count, [&](Range columns) {
      if (!packed) pack_panel(columns, {0, words_}, panels_);
      const int64_t present = packed ? layout_.padded_width() : round_up(columns.size(), kWidth);
      multiply_panel<T, Words>(left, panels_ + (packed ? columns.begin * words_ : 0),
                               panels_ + present * words_, words_, columns,
                               {results, accumulate, bias_});
    });
  }

 private:
  static constexpr int kWidth = kLanes<T>;
  static constexpr int kLines = 8;  // of a transposed matrix, read side by side
  static constexpr bool kCopiesInputs = Words::kNumbers > 1;

  template <class Stored, class Extent>
  RNN_INLINE Vec<T> words_along(const Stored* line, int64_t first, Extent extent) const {
    const int64_t skipped = first * Words::kNumbers;
    return Words::along(line + skipped, depth_ - skipped, extent);
  }

  const T* const* as_words(const T* const* inputs, int64_t count) const {
    if (!kCopiesInputs || !width_) return inputs;
    for (int64_t i = 0; i < count; ++i) {
      for_each_vector<T>(words_, [&](int64_t k, auto extent) RNN_INLINE_LAMBDA {
        store(input_words_[i] + k, words_along(inputs[i], k, extent));
      });
    }
    return input_words_.rows();
  }

  int64_t packed_columns() const {
    if (access_ == WeightAccess::kInPlace || !width_) return 0;
    return access_ == WeightAccess::kPacked ? layout_.padded_width() : kMostTileVectors * kWidth;
  }

  void pack_panel(Range columns, Range depths, T* panel) const {
    as_stored(matrix_, form_.element, [&](const auto* matrix) {
      if (form_.transposed) return pack_by_copying(matrix, columns, depths, panel);
      pack_by_transposing(matrix, columns, panel);
    });
  }

  template <class Stored>
  void pack_by_transposing(const Stored* matrix, Range columns, T* panel) const {
    const int64_t stride = round_up(columns.size(), kWidth);
    for (int64_t column = 0; column < stride; column += kWidth) {
      const int64_t* rows = row_offsets_ + columns.begin + column;
      for_each_vector<T>(words_, [&](int64_t k, auto extent) RNN_INLINE_LAMBDA {
        Vec<T> square[kWidth];
        RNN_UNROLL
        for (int i = 0; i < kWidth; ++i) square[i] = words_along(matrix + rows[i], k, extent);
        transpose(square);
        T* to = panel + k * stride + column;
        RNN_UNROLL
        for (int i = 0; i < kWidth; ++i) {
          if (i < lanes_in<T>(extent)) store(to + i * stride, square[i]);
        }
      });
    }
  }

  template <class Stored>
  void pack_by_copying(const Stored* matrix, Range columns, Range depths, T* panel) const {
    const int64_t stride = round_up(columns.size(), kWidth), line_stride = form_.stride;
    for (int64_t k = depths.begin; stride != columns.size() && k < depths.end; ++k) {
      store(panel + (k + 1) * stride - kWidth, Vec<T>{});
    }
    // Columns lie side by side only within a gate.
    for (int64_t begin = columns.begin, end; begin < columns.end; begin = end) {
      end = std::min(columns.end, (begin / units_.size() + 1) * units_.size());
      const Stored* from = matrix + row_offsets_[begin];
      for (int64_t k = depths.begin; k < depths.end; ++k) {
        const int64_t line = k * Words::kNumbers;
        Words::across(from + line * line_stride, line_stride, depth_ - line, end - begin,
                      panel + k * stride + begin - columns.begin);
      }
    }
  }

  template <class Stored>
  void apply_in_place(const Stored* matrix, const T* const* inputs, int64_t count,
                      T* const* results, bool accumulate) const {
    for_each_vector<T>(width_, [&](int64_t column, auto extent) RNN_INLINE_LAMBDA {
      for (int64_t i = 0; i < count; ++i) {
        const Vec<T> products = dot_products(matrix, row_offsets_ + column, inputs[i], depth_);
        const T* addend = accumulate ? results[i] : bias_;
        store(results[i] + column, products + load(addend + column, extent), extent);
      }
    });
  }

  // Adds multiples of the matrix's lines to the results, so that it is read once, front to back.
  template <class Stored>
  void apply_transposed(const Stored* matrix, const T* const* inputs, int64_t count,
                        T* const* results, bool accumulate) const {
    for (int64_t i = 0; !accumulate && i < count; ++i) copy_row(bias_, width_, results[i]);
    int64_t k = 0;
    for (; k + kLines <= depth_; k += kLines) add_lines<kLines>(matrix, k, inputs, count, results);
    for (; k < depth_; ++k) add_lines<1>(matrix, k, inputs, count, results);
  }

  template <int kCount, class Stored>
  RNN_INLINE void add_lines(const Stored* matrix, int64_t first, const T* const* inputs,
                            int64_t count, T* const* results) const {
    const int64_t stride = form_.stride, units = units_.size();
    for (int64_t column = 0; column < width_; column += units) {
      const Stored* lines = matrix + first * stride + row_offsets_[column];
      for (int64_t i = 0; i < count; ++i) {
        Vec<T> factors[kCount];
        RNN_UNROLL
        for (int k = 0; k < kCount; ++k) factors[k] = splat(inputs[i][first + k]);
        T* const result = results[i] + column;
        for_each_vector<T>(units, [&](int64_t offset, auto extent) RNN_INLINE_LAMBDA {
          Vec<T> sum = factors[0] * load(lines + offset, extent);
          RNN_UNROLL
          for (int k = 1; k < kCount; ++k)
            sum += factors[k] * load(lines + k * stride + offset, extent);
          store(result + offset, sum + load(result + offset, extent), extent);
        });
      }
    }
  }

  int gates_;
  Range units_;
  int64_t width_, depth_, words_;
  WeightAccess access_;
  PanelLayout<T> layout_;
  const T* matrix_ = nullptr;
  MatrixForm form_;
  int64_t* row_offsets_;
  T *bias_, *panels_;
  RowBuffer<T> input_words_;
};

}  // namespace cudnnrnn::cpu::RNN_TARGET
