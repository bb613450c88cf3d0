// The plain RNN, with either nonlinearity.
#pragma once

#include "cell.h"

namespace cudnnrnn::cpu::RNN_TARGET {

struct Tanh : CellShape<CellKind::kTanh> {
  template <class V>
  static RNN_INLINE void forward(ForwardStep<V, Tanh>& s, const CellOptions<Scalar<V>>&) {
    s.h = tanh(s.gate(0));
  }

  template <class V>
  static RNN_INLINE void backward(BackwardStep<V, Tanh>& s, const CellOptions<Scalar<V>>&) {
    s.grad_from_input[0] = s.grad_h * (1 - s.h * s.h);
  }
};

struct Relu : CellShape<CellKind::kRelu> {
  template <class V>
  static RNN_INLINE void forward(ForwardStep<V, Relu>& s, const CellOptions<Scalar<V>>&) {
    s.h = at_least(s.gate(0), Scalar<V>{0});
  }

  template <class V>
  static RNN_INLINE void backward(BackwardStep<V, Relu>& s, const CellOptions<Scalar<V>>&) {
    s.grad_from_input[0] = s.h <= 0 ? V{} : s.grad_h;
  }
};

}  // namespace cudnnrnn::cpu::RNN_TARGET
