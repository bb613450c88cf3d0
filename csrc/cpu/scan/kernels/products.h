// A step program's products with weights, and the outer products that are their gradients.
#pragma once

#include "../../kernels/linear.h"

namespace cudnnrnn::cpu::RNN_TARGET {

// One thread's columns of a product.
template <class T>
class Product {
 public:
  Product(Carver& memory, const scan::Instruction& instruction, Range columns, int64_t total_rows,
          int64_t most_rows)
      : columns_(columns),
        linear_(memory, 1, columns, instruction.shape[2], total_rows, most_rows),
        results_(memory.take<T*>(columns.begin ? most_rows : 0)) {}

  void set_weights(const scan::Instruction& instruction, const T* const* inputs) {
    if (!columns_.size()) return;
    const scan::Operand &matrix = instruction.operands[2], &bias = instruction.operands[3];
    const bool transposed = matrix.strides[2] != 1;
    linear_.set_weights(
        inputs[matrix.buffer] + matrix.offset, {matrix.strides[transposed ? 2 : 1], transposed},
        instruction.operand_count() == 4 ? inputs[bias.buffer] + bias.offset : nullptr);
  }

  void apply(const T* const* left, int64_t count, T* const* results) {
    if (!columns_.size() || !count) return;
    for (int64_t i = 0; columns_.begin && i < count; ++i) results_[i] = results[i] + columns_.begin;
    linear_.apply(left, count, columns_.begin ? results_ : results);
  }

 private:
  Range columns_;
  Linear<T> linear_;
  T** results_;
};

// The same, with a matrix that was packed beforehand in one of the frozen formats.
class PackedProduct {
 public:
  PackedProduct(Carver& memory, const FrozenKernels& kernels, const scan::Buffer& matrix,
                const float* strips, Range columns, int64_t most_rows)
      : format_((*kernels.formats)[matrix.format]),
        columns_(columns),
        // The frozen kernels' vectors may be narrower than the interpreter's.
        band_rows_(std::max<int64_t>(frozen::kStripRows, kernels.vector_bytes / sizeof(float))),
        is_padded_(columns.size() % band_rows_),
        padded_(memory, memory, is_padded_ ? most_rows : 0, round_up(columns.size(), band_rows_)),
        results_(memory.take<float*>(most_rows)) {
    product_.gates = 1;
    product_.depth = matrix.shape[1];
    product_.strip_count = ceil_div(columns.size(), frozen::kStripRows);
    product_.band_count = ceil_div(columns.size(), band_rows_);
    product_.strips = reinterpret_cast<const std::byte*>(strips) +
                      columns.begin / frozen::kStripRows * format_.strip_bytes(product_.depth);
    product_.scratch = memory.take<std::byte>(most_rows * frozen::scratch_bytes(product_.depth));
    product_.operands = memory.take<const void*>(most_rows);
  }

  void apply(const float* const* left, int64_t count, float* const* results) {
    if (!columns_.size() || !count) return;
    for (int64_t i = 0; i < count; ++i) results_[i] = results[i] + columns_.begin;
    product_.inputs = left, product_.rows = count;
    product_.results = is_padded_ ? padded_.rows() : results_;
    format_.multiply(product_);
    product_.backwards = !product_.backwards;
    for (int64_t i = 0; is_padded_ && i < count; ++i) {
      copy_row(padded_[i], columns_.size(), results_[i]);
    }
  }

 private:
  const frozen::WeightFormat& format_;
  Range columns_;
  int64_t band_rows_;
  bool is_padded_;  // since the kernels write whole bands
  RowBuffer<float> padded_;
  float** results_;
  frozen::Product product_{};
};

// Adds outer products to one thread's lines of a total. All of a program's take turns in its
// memory.
template <class T>
void add_outer_products(Carver& memory, Range lines, int64_t width, const T* const* left,
                        const T* const* right, int64_t count, T* total, int64_t line_stride) {
  constexpr int64_t kBandLines = 96, kMostAtOnce = 256;
  const EvenSplit pieces = EvenSplit::at_most(count, kMostAtOnce);
  const int64_t most = std::min(count, kMostAtOnce);
  PackedRows<T> packed(memory, most, width, std::numeric_limits<int64_t>::max());
  // The product walks down the left side's columns, so a band of them is laid out evenly.
  const RowBuffer<T> band(memory, memory, most, kBandLines);
  const T** columns = memory.take<const T*>(kBandLines);
  T** results = memory.take<T*>(kBandLines);
  if (!total || !lines.size()) return;

  const EvenSplit bands = EvenSplit::at_most(lines.size(), kBandLines);
  for (int64_t p = 0; p < pieces.parts(); ++p) {
    const Range piece = pieces[p];
    packed.pack(piece.size(), [&](int64_t i) { return right[piece.begin + i]; });
    for (int64_t b = 0; b < bands.parts(); ++b) {
      const int64_t first = lines.begin + bands[b].begin, size = bands[b].size();
      for (int64_t i = 0; i < piece.size(); ++i)
        copy_row(left[piece.begin + i] + first, size, band[i]);
      for (int64_t i = 0; i < size; ++i) {
        columns[i] = band[0] + i;
        results[i] = total + (first + i) * line_stride;
      }
      packed.multiply({columns, size, band.stride()}, {results, true});
    }
  }
}

}  // namespace cudnnrnn::cpu::RNN_TARGET
