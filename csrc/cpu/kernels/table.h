// Every kernel of one instruction set, by cell.
#pragma once

#include "../cells/elman.h"
#include "../cells/gru.h"
#include "../cells/lstm.h"
#include "backward.h"
#include "forward.h"

namespace cudnnrnn::cpu::RNN_TARGET {

template <class Loop>
void run_loop(const Worker& worker, const typename Loop::PassType* pass, Carver& own,
              Carver& team) {
  Loop loop(worker, own, team);
  if (pass) loop.run(*pass);
}

template <class T, class Cell>
constexpr CellKernels<T> kKernels{run_loop<ForwardLoop<T, Cell>>, run_loop<BackwardLoop<T, Cell>>};

template <class T>
CellKernels<T> kernels_for(CellKind cell) {
  switch (cell) {
    case CellKind::kLstm:
      return kKernels<T, Lstm>;
    case CellKind::kGru:
      return kKernels<T, Gru>;
    case CellKind::kTanh:
      return kKernels<T, Tanh>;
    case CellKind::kRelu:
      return kKernels<T, Relu>;
  }
  __builtin_unreachable();
}

}  // namespace cudnnrnn::cpu::RNN_TARGET
