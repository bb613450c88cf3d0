#pragma once

#include "cell.h"

namespace cudnnrnn::cpu::RNN_TARGET {

struct Gru : CellShape<CellKind::kGru> {
  static constexpr bool kSplitsProducts = true;
  static constexpr bool kCarriesOutput = true;
  static constexpr int kActivated = 2;

  template <class V>
  static RNN_INLINE V activate(int, V sum) {
    return sigmoid(sum);
  }

  template <class V>
  static RNN_INLINE void forward(ForwardStep<V, Gru>& s, const CellOptions<Scalar<V>>&) {
    const V r = s.from_state[0], z = s.from_state[1];
    const V n = tanh(s.from_input[2] + r * s.from_state[2]);
    s.h = (s.previous_h - n) * z + n;
    s.saved[0] = r, s.saved[1] = z, s.saved[2] = n, s.saved[3] = s.from_state[2];
  }

  template <class V>
  static RNN_INLINE void backward(BackwardStep<V, Gru>& s, const CellOptions<Scalar<V>>&) {
    const V r = s.saved[0], z = s.saved[1], n = s.saved[2], recurrent_n = s.saved[3];
    const V grad_n = s.grad_h * (1 - z) * (1 - n * n);
    s.grad_from_input[0] = s.grad_from_state[0] = grad_n * recurrent_n * (r * (1 - r));
    s.grad_from_input[1] = s.grad_from_state[1] = s.grad_h * (s.previous_h - n) * (z * (1 - z));
    s.grad_from_input[2] = grad_n;
    s.grad_from_state[2] = grad_n * r;
    s.grad_previous_h = s.grad_h * z;
  }
};

}  // namespace cudnnrnn::cpu::RNN_TARGET
