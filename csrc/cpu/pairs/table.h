// The usual time loops, with their products on pairs of bfloat16 numbers.
#pragma once

#include "../kernels/table.h"
#include "matrix_gradient.h"

namespace cudnnrnn::cpu::RNN_TARGET {

inline CellKernels<float> paired_kernels_for(CellKind cell) {
  using Product = Linear<float, PairedWords>;
  return with_cell(cell, []<class Cell>(Cell) -> CellKernels<float> {
    return {run_loop<ForwardLoop<float, Cell, Product>>,
            run_loop<BackwardLoop<float, Cell, Product, PairedMatrixGradient>>};
  });
}

}  // namespace cudnnrnn::cpu::RNN_TARGET
