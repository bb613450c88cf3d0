// Every kernel of one instruction set, by cell.
#pragma once

#include "../cells/elman.h"
#include "../cells/gru.h"
#include "../cells/lstm.h"
#include "backward.h"
#include "forward.h"
#include "narrow.h"

namespace cudnnrnn::cpu::RNN_TARGET {

template <class Loop>
void run_loop(const Worker& worker, const typename Loop::PassType* pass, Carver& own,
              Carver& team) {
  Loop loop(worker, own, team);
  if (pass) loop.run(*pass);
}

template <class T, class Cell>
CellKernels<T> kernels_of(bool across_rows) {
  if (across_rows)
    return {run_loop<NarrowForwardLoop<T, Cell>>, run_loop<NarrowBackwardLoop<T, Cell>>};
  return {run_loop<ForwardLoop<T, Cell>>, run_loop<BackwardLoop<T, Cell>>};
}

template <class Visit>
auto with_cell(CellKind cell, Visit visit) {
  switch (cell) {
    case CellKind::kLstm:
      return visit(Lstm{});
    case CellKind::kGru:
      return visit(Gru{});
    case CellKind::kTanh:
      return visit(Tanh{});
    case CellKind::kRelu:
      return visit(Relu{});
  }
  __builtin_unreachable();
}

template <class T>
CellKernels<T> kernels_for(CellKind cell, bool across_rows) {
  return with_cell(cell, [&]<class Cell>(Cell) { return kernels_of<T, Cell>(across_rows); });
}

}  // namespace cudnnrnn::cpu::RNN_TARGET
