// The gradient of one thread's rows of a weight matrix and its bias, summed over blocks of tokens.
#pragma once

#include "matmul.h"

namespace cudnnrnn::cpu::RNN_TARGET {

template <class T>
class WeightGradient {
 public:
  // Covers `units` of each of `gates` gates, which are `gate_rows` high. `width` is 0 where there
  // is a bias but no matrix.
  WeightGradient(Carver& memory, int gates, int64_t gate_rows, Range units, int64_t width,
                 int64_t block_tokens)
      : gates_(gates),
        gate_rows_(gate_rows),
        units_(units),
        width_(width),
        inputs_(memory, block_tokens, width, std::numeric_limits<int64_t>::max()),
        grad_columns_(memory.take<const T*>(gates * units.size())),
        matrix_rows_(memory.take<T*>(gates * units.size())) {}

  // Row i of `grads` is the gradient of the product for a block's token i.
  void bind(const RowBuffer<T>& grads, T* matrix, T* bias) {
    grads_ = &grads;
    bias_ = bias;
    for (int gate = 0, i = 0; width_ && gate < gates_; ++gate) {
      for (int64_t unit = units_.begin; unit < units_.end; ++unit, ++i) {
        grad_columns_[i] = grads[0] + gate * gate_rows_ + unit;
        matrix_rows_[i] = matrix + (gate * gate_rows_ + unit) * width_;
      }
    }
  }

  // `inputs` are the rows that the matrix multiplied.
  void add_block(const T* const* inputs, int64_t tokens) {
    if (width_) {
      inputs_.pack(tokens, [&](int64_t token) { return inputs[token]; });
      // Few enough rows at a time that their gradients stay in cache from panel to panel.
      const EvenSplit bands = EvenSplit::at_most(gates_ * units_.size(), kBandRows);
      for (int64_t i = 0; i < bands.parts(); ++i) {
        inputs_.multiply({grad_columns_ + bands[i].begin, bands[i].size(), grads_->stride()},
                         {matrix_rows_ + bands[i].begin, started_});
      }
    }
    if (bias_) add_to_bias(tokens);
    started_ = true;
  }

 private:
  static constexpr int64_t kBandRows = 192;

  void add_to_bias(int64_t tokens) const {
    const RowBuffer<T>& grads = *grads_;
    for (int gate = 0; gate < gates_; ++gate) {
      const int64_t first = gate * gate_rows_ + units_.begin;
      for_each_vector<T>(units_.size(), [&](int64_t offset, auto extent) RNN_INLINE_LAMBDA {
        const int64_t column = first + offset;
        Vec<T> even{}, odd{};
        for (int64_t token = 0; token + 1 < tokens; token += 2) {
          even += load(grads[token] + column, extent);
          odd += load(grads[token + 1] + column, extent);
        }
        if (tokens % 2) even += load(grads[tokens - 1] + column, extent);
        const Vec<T> so_far = started_ ? load(bias_ + column, extent) : Vec<T>{};
        store(bias_ + column, so_far + (even + odd), extent);
      });
    }
  }

  int gates_;
  int64_t gate_rows_;
  Range units_;
  int64_t width_;
  PackedRows<T> inputs_;
  const T** grad_columns_;
  T** matrix_rows_;
  const RowBuffer<T>* grads_ = nullptr;
  T* bias_ = nullptr;
  bool started_ = false;
};

}  // namespace cudnnrnn::cpu::RNN_TARGET
