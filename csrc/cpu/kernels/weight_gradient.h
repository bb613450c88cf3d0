// The gradient of one thread's rows of a weight matrix and its bias, summed over blocks of tokens.
#pragma once

#include "matmul.h"

namespace cudnnrnn::cpu::RNN_TARGET {

// The rows are `units` of each of `gates` gates, which are `gate_rows` high.
struct GradientShape {
  int gates;
  int64_t gate_rows;
  Range units;
  int64_t width;  // 0 where there is a bias but no matrix

  int64_t first_row(int gate) const { return gate * gate_rows + units.begin; }
  int64_t rows() const { return gates * units.size(); }
};

template <class T>
class MatrixGradient {
 public:
  MatrixGradient(Carver& memory, const GradientShape& shape, int64_t block_tokens)
      : shape_(shape),
        inputs_(memory, block_tokens, shape.width, std::numeric_limits<int64_t>::max()),
        input_copy_(memory, memory, shape.width ? block_tokens : 0, shape.width),
        gate_grads_(memory, shape.width ? block_tokens : 0, shape.units.size(),
                    std::numeric_limits<int64_t>::max()),
        left_columns_(memory.take<const T*>(std::max(shape.rows(), shape.width))),
        matrix_lines_(memory.take<T*>(std::max(shape.rows(), shape.width))) {}

  void bind(const RowBuffer<T>& grads, T* matrix, MatrixForm form) {
    grads_ = &grads, matrix_ = matrix, form_ = form;
    for (int gate = 0, i = 0; !form.transposed && gate < shape_.gates; ++gate) {
      const int64_t first = shape_.first_row(gate);
      for (int64_t row = first; row < first + shape_.units.size(); ++row, ++i) {
        left_columns_[i] = grads[0] + row;
        matrix_lines_[i] = matrix + row * form.stride;
      }
    }
  }

  void add_block(const T* const* inputs, int64_t tokens, bool accumulate) {
    if (form_.transposed) return add_transposed(inputs, tokens, accumulate);
    inputs_.pack(tokens, [&](int64_t token) { return inputs[token]; });
    multiply_in_bands(inputs_, shape_.rows(), grads_->stride(), accumulate);
  }

 private:
  static constexpr int64_t kBandRows = 192;

  // Few enough lines at a time that the left side stays in cache from panel to panel.
  void multiply_in_bands(PackedRows<T>& right, int64_t lines, int64_t left_stride,
                         bool accumulate) const {
    const EvenSplit bands = EvenSplit::at_most(lines, kBandRows);
    for (int64_t i = 0; i < bands.parts(); ++i) {
      right.multiply({left_columns_ + bands[i].begin, bands[i].size(), left_stride},
                     {matrix_lines_ + bands[i].begin, accumulate});
    }
  }

  // The same product with its sides exchanged.
  void add_transposed(const T* const* inputs, int64_t tokens, bool accumulate) {
    for (int64_t i = 0; i < tokens; ++i) copy_row(inputs[i], shape_.width, input_copy_[i]);
    for (int gate = 0; gate < shape_.gates; ++gate) {
      const int64_t first = shape_.first_row(gate);
      gate_grads_.pack(tokens, [&](int64_t token) { return (*grads_)[token] + first; });
      for (int64_t k = 0; k < shape_.width; ++k) {
        left_columns_[k] = input_copy_[0] + k;
        matrix_lines_[k] = matrix_ + form_.offset(first, k);
      }
      multiply_in_bands(gate_grads_, shape_.width, input_copy_.stride(), accumulate);
    }
  }

  GradientShape shape_;
  PackedRows<T> inputs_;
  RowBuffer<T> input_copy_;  // this and the next serve a transposed matrix
  PackedRows<T> gate_grads_;
  const T** left_columns_;
  T** matrix_lines_;
  const RowBuffer<T>* grads_ = nullptr;
  T* matrix_ = nullptr;
  MatrixForm form_;
};

template <class T, class OfMatrix>
class WeightGradient {
 public:
  WeightGradient(Carver& memory, const GradientShape& shape, int64_t block_tokens)
      : shape_(shape),
        of_matrix_(memory, shape, block_tokens),
        block_sums_(memory.take<T>(round_up(shape.units.size(), kLanes<T>))) {}

  // Row i of `grads` is the gradient of the product for a block's token i.
  void bind(const RowBuffer<T>& grads, T* matrix, MatrixForm form, T* bias) {
    grads_ = &grads;
    bias_ = bias;
    if (shape_.width) of_matrix_.bind(grads, matrix, form);
  }

  // `inputs` are the rows that the matrix multiplied.
  void add_block(const T* const* inputs, int64_t tokens) {
    if (shape_.width) of_matrix_.add_block(inputs, tokens, started_);
    if (bias_) add_to_bias(tokens);
    started_ = true;
  }

  void copy_bias_to(T* other) const {
    for (int gate = 0; bias_ && gate < shape_.gates; ++gate) {
      const int64_t first = shape_.first_row(gate);
      copy_row(bias_ + first, shape_.units.size(), other + first);
    }
  }

 private:
  // Several rows at a time, along the rows: a walk down the columns would wait on every load.
  void add_to_bias(int64_t tokens) const {
    for (int gate = 0; gate < shape_.gates; ++gate) {
      const int64_t first = shape_.first_row(gate), units = shape_.units.size();
      if (!started_) std::fill_n(bias_ + first, units, T{0});
      int64_t token = 0;
      for (; token + 8 <= tokens; token += 8) add_rows_to_sums<8>(token, first, token == 0);
      for (; token < tokens; ++token) add_rows_to_sums<1>(token, first, token == 0);
      // Summing each block apart keeps the rounding error of long sequences down.
      add_rows(bias_ + first, block_sums_, units, bias_ + first);
    }
  }

  template <int kRows>
  RNN_INLINE void add_rows_to_sums(int64_t token, int64_t first, bool fresh) const {
    const T* rows = (*grads_)[token] + first;
    const int64_t stride = grads_->stride();
    T* const sums = block_sums_;
    for_each_vector<T>(shape_.units.size(), [&](int64_t offset, auto extent) RNN_INLINE_LAMBDA {
      Vec<T> sum = load(rows + offset, extent);
      RNN_UNROLL
      for (int r = 1; r < kRows; ++r) sum += load(rows + r * stride + offset, extent);
      store(sums + offset, fresh ? sum : sum + load(sums + offset));
    });
  }

  GradientShape shape_;
  OfMatrix of_matrix_;
  T* block_sums_;
  const RowBuffer<T>* grads_ = nullptr;
  T* bias_ = nullptr;
  bool started_ = false;
};

}  // namespace cudnnrnn::cpu::RNN_TARGET
