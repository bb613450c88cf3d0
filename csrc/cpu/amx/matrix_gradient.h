// Takes the place of MatrixGradient.
#pragma once

#include "../kernels/weight_gradient.h"
#include "product.h"

namespace cudnnrnn::cpu::RNN_TARGET {

class TileMatrixGradient {
 public:
  TileMatrixGradient(Carver& memory, const GradientShape& shape, int64_t block_tokens)
      : shape_(shape),
        left_(memory, shape.width ? kBandLines : 0, block_tokens),
        right_(memory, shape.width ? std::max(shape.width, shape.units.size()) : 0, block_tokens) {}

  void bind(const RowBuffer<float>& grads, float* matrix, MatrixForm form) {
    grads_ = &grads, matrix_ = matrix, form_ = form;
  }

  void add_block(const float* const* inputs, int64_t tokens, bool accumulate) {
    const auto input_at = [inputs](int64_t token) { return inputs[token]; };
    if (!form_.transposed) right_.pack_across(shape_.width, tokens, input_at);
    for (int gate = 0; gate < shape_.gates; ++gate) {
      const int64_t first = shape_.first_row(gate), units = shape_.units.size();
      const auto grad_at = [&](int64_t token) -> const float* { return (*grads_)[token] + first; };
      float* const corner = matrix_ + form_.offset(first, 0);
      if (form_.transposed) {
        right_.pack_across(units, tokens, grad_at);
        multiply_in_bands(shape_.width, tokens, input_at, corner, accumulate);
      } else {
        multiply_in_bands(units, tokens, grad_at, corner, accumulate);
      }
    }
  }

 private:
  // Few enough that the left side stays in the nearest cache from panel to panel.
  static constexpr int64_t kBandLines = kSquareLines;

  template <class Across>
  void multiply_in_bands(int64_t lines, int64_t tokens, Across across, float* corner,
                         bool accumulate) {
    for (int64_t top = 0; top < lines; top += kBandLines) {
      const int64_t height = std::min(kBandLines, lines - top);
      left_.pack_across(height, tokens, [&](int64_t token) { return across(token) + top; });
      float* rows[kBandLines];
      for (int64_t i = 0; i < height; ++i) rows[i] = corner + (top + i) * form_.stride;
      TileProduct(left_.tiled(), {rows, accumulate}).by_all(right_.tiled(), 0);
    }
  }

  GradientShape shape_;
  TileOperand<Side::kLeft, true> left_;
  TileOperand<Side::kRight, true> right_;
  const RowBuffer<float>* grads_ = nullptr;
  float* matrix_ = nullptr;
  MatrixForm form_;
};

}  // namespace cudnnrnn::cpu::RNN_TARGET
