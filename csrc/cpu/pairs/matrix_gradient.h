// Takes the place of MatrixGradient. The depth of its product is the tokens, so it pairs those.
#pragma once

#include "../kernels/weight_gradient.h"
#include "words.h"

namespace cudnnrnn::cpu::RNN_TARGET {

class PairedMatrixGradient {
 public:
  PairedMatrixGradient(Carver& memory, const GradientShape& shape, int64_t block_tokens)
      : shape_(shape),
        inputs_(memory, shape.width ? block_tokens : 0, shape.width),
        gate_grads_(memory, shape.width ? block_tokens : 0, shape.units.size()),
        unrounded_(memory, memory, shape.width ? kRoundedBandLines : 0,
                   std::max(shape.width, shape.units.size())) {}

  // A matrix whose form says bfloat16 can take only one block.
  void bind(const RowBuffer<float>& grads, float* matrix, MatrixForm form) {
    grads_ = &grads, matrix_ = matrix, form_ = form;
  }

  void add_block(const float* const* inputs, int64_t tokens, bool accumulate) {
    inputs_.fill(tokens, [inputs](int64_t token) { return inputs[token]; }, !form_.transposed);
    for (int gate = 0; gate < shape_.gates; ++gate) {
      const int64_t first = shape_.first_row(gate), corner = form_.offset(first, 0);
      const auto grad_at = [&](int64_t token) -> const float* { return (*grads_)[token] + first; };
      gate_grads_.fill(tokens, grad_at, form_.transposed);
      form_.transposed ? multiply_in_bands(inputs_, gate_grads_, corner, accumulate)
                       : multiply_in_bands(gate_grads_, inputs_, corner, accumulate);
    }
  }

 private:
  // Few enough that the left side stays in cache from panel to panel, and the sums until rounded.
  static constexpr int64_t kBandLines = 192, kRoundedBandLines = 12;

  struct Side {
    Side(Carver& memory, int64_t tokens, int64_t width)
        : width(width),
          pairs(memory, memory, ceil_div(tokens, 2), width),
          panels(memory, ceil_div(tokens, 2), width, std::numeric_limits<int64_t>::max()) {}

    template <class RowAt>
    void fill(int64_t tokens, RowAt row_at, bool is_right) {
      for (int64_t token = 0; token < tokens; token += 2) {
        PairedWords::pair_rows(row_at(token), token + 1 < tokens ? row_at(token + 1) : nullptr,
                               width, pairs[token / 2]);
      }
      if (is_right) panels.pack(ceil_div(tokens, 2), [this](int64_t pair) { return pairs[pair]; });
    }

    int64_t width;
    RowBuffer<float> pairs;
    PackedRows<float, PairedWords> panels;
  };

  void multiply_in_bands(const Side& left, Side& right, int64_t corner, bool accumulate) const {
    const bool rounds = form_.element == Element::kBFloat16;
    const EvenSplit bands = EvenSplit::at_most(left.width, rounds ? kRoundedBandLines : kBandLines);
    for (int64_t b = 0; b < bands.parts(); ++b) {
      const Range band = bands[b];
      const int64_t top = corner + band.begin * form_.stride;
      const float* columns[kBandLines];
      float* lines[kBandLines];
      for (int64_t i = 0; i < band.size(); ++i) {
        columns[i] = left.pairs[0] + band.begin + i;
        lines[i] = rounds ? unrounded_[i] : matrix_ + top + i * form_.stride;
      }
      right.panels.multiply({columns, band.size(), left.pairs.stride()}, {lines, accumulate});
      for (int64_t i = 0; rounds && i < band.size(); ++i) {
        BFloat16* const line = reinterpret_cast<BFloat16*>(matrix_) + top + i * form_.stride;
        PairedWords::round_row(lines[i], right.width, line);
      }
    }
  }

  GradientShape shape_;
  Side inputs_, gate_grads_;
  RowBuffer<float> unrounded_;
  const RowBuffer<float>* grads_ = nullptr;
  float* matrix_ = nullptr;
  MatrixForm form_;
};

}  // namespace cudnnrnn::cpu::RNN_TARGET
