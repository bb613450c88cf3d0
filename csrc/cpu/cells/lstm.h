#pragma once

#include "cell.h"

namespace cudnnrnn::cpu::RNN_TARGET {

struct Lstm : CellShape<CellKind::kLstm> {
  static constexpr int kActivated = 4;

  template <class V>
  static RNN_INLINE V activate(int gate, V sum) {
    return gate == 2 ? tanh(sum) : sigmoid(sum);
  }

  template <class V>
  static RNN_INLINE V output(V c, V o) {
    return o * tanh(c);
  }

  template <class V>
  static RNN_INLINE void forward(ForwardStep<V, Lstm>& s, const CellOptions<Scalar<V>>& options) {
    const V i = s.from_state[0], f = s.from_state[1], g = s.from_state[2], o = s.from_state[3];
    V c = fused(f, s.previous_c, i * g);
    if (options.clips) {
      if (options.nan_to_min) c = c == c ? c : splat(options.min);
      c = at_most(at_least(c, options.min), options.max);
    }
    s.h = output(c, o);
    s.saved[0] = c, s.saved[1] = i, s.saved[2] = f, s.saved[3] = g, s.saved[4] = o;
  }

  template <class V>
  static RNN_INLINE void backward(BackwardStep<V, Lstm>& s, const CellOptions<Scalar<V>>& options) {
    const V i = s.saved[1], f = s.saved[2], g = s.saved[3], o = s.saved[4];
    const V squashed = tanh(s.saved[0]);
    V grad_c = s.grad_c + s.grad_h * o * (1 - squashed * squashed);
    if (options.clips) {
      // As in torch.clamp, a value that lies exactly on a bound keeps its gradient.
      const V unclipped = fused(f, s.previous_c, i * g);
      grad_c = unclipped >= options.min ? grad_c : V{};
      grad_c = unclipped <= options.max ? grad_c : V{};
    }
    s.grad_from_input[0] = grad_c * g * (i * (1 - i));
    s.grad_from_input[1] = grad_c * s.previous_c * (f * (1 - f));
    s.grad_from_input[2] = grad_c * i * (1 - g * g);
    s.grad_from_input[3] = s.grad_h * squashed * (o * (1 - o));
    s.grad_previous_c = grad_c * f;
    s.h = o * squashed;
  }
};

}  // namespace cudnnrnn::cpu::RNN_TARGET
