// Takes the place of Linear for matrices that are in bfloat16, or may be rounded to it.
#pragma once

#include "../kernels/linear.h"
#include "product.h"

namespace cudnnrnn::cpu::RNN_TARGET {

class TileLinear : public GateAfterGate {
 public:
  TileLinear(Carver& memory, int gates, Range units, int64_t depth, int64_t total_rows,
             int64_t most_rows)
      : gates_(gates),
        units_(units),
        depth_(depth),
        panels_(ceil_div(units.size(), kSquareLines)),
        is_reused_(total_rows > most_rows),
        inputs_(memory, panels_ ? most_rows : 0, depth),
        weights_{Weights(memory, packed_lines(0), depth), Weights(memory, packed_lines(1), depth),
                 Weights(memory, packed_lines(2), depth), Weights(memory, packed_lines(3), depth)},
        bias_(memory.take<float>(gates * units.size())) {}

  void set_weights(const float* matrix, MatrixForm form, const float* bias = nullptr,
                   int64_t gate_rows = 0) {
    matrix_ = matrix;
    form_ = form, gate_rows_ = gate_rows, has_bias_ = bias;
    for (int gate = 0; gate < gates_; ++gate) {
      if (is_reused_) pack(gate, {0, units_.size()}, weights_[gate]);
      if (bias) {
        copy_row(bias + gate * gate_rows + units_.begin, units_.size(),
                 bias_ + gate * units_.size());
      }
    }
  }

  void apply(const float* const* inputs, int64_t count, float* const* results,
             bool accumulate = false) {
    if (!panels_) return;
    inputs_.pack_lines(count, depth_, [&](int64_t i) { return inputs[i]; });
    const TileProduct product(inputs_.tiled(), {results, accumulate, has_bias_ ? bias_ : nullptr});
    if (!is_reused_) return apply_once(product);
    // Every other product starts with the panels that are still in cache.
    backwards_ = !backwards_;
    for (int64_t i = 0, all = gates_ * panels_; i < all; ++i) {
      const int64_t panel = backwards_ ? all - 1 - i : i;
      const int64_t gate = panel / panels_, first = panel % panels_ * kSquareLines;
      product.by_panel(weights_[gate].tiled(), first, gate * units_.size() + first);
    }
  }

 private:
  using Weights = TileOperand<Side::kRight, false>;
  static constexpr int kMostGates = 4;
  // Of weights that are used once. A transposed matrix is then still read in runs of cache lines.
  static constexpr int64_t kLinesAtOnce = 4 * kSquareLines;

  int64_t packed_lines(int gate) const {
    if (is_reused_) return gate < gates_ ? units_.size() : 0;
    return gate ? 0 : std::min(units_.size(), kLinesAtOnce);
  }

  void pack(int gate, Range lines, Weights& to) const {
    as_stored(matrix_, form_.element, [&](const auto* matrix) {
      const auto* first = matrix + form_.offset(gate * gate_rows_ + units_.begin + lines.begin, 0);
      const auto at = [first, stride = form_.stride](int64_t i) { return first + i * stride; };
      if (form_.transposed) return to.pack_across(lines.size(), depth_, at);
      to.pack_lines(lines.size(), depth_, at);
    });
  }

  void apply_once(const TileProduct& product) {
    for (int gate = 0; gate < gates_; ++gate) {
      for (int64_t begin = 0; begin < units_.size(); begin += kLinesAtOnce) {
        pack(gate, {begin, std::min(begin + kLinesAtOnce, units_.size())}, weights_[0]);
        product.by_all(weights_[0].tiled(), gate * units_.size() + begin);
      }
    }
  }

  int gates_;
  Range units_;
  int64_t depth_, panels_;  // the latter of one gate
  bool is_reused_;
  TileOperand<Side::kLeft, true> inputs_;
  Weights weights_[kMostGates];
  float* bias_;
  const float* matrix_ = nullptr;
  MatrixForm form_;
  int64_t gate_rows_ = 0;
  bool has_bias_ = false, backwards_ = false;
};

}  // namespace cudnnrnn::cpu::RNN_TARGET
