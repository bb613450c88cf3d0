// The usual time loops, with their products on tiles.
#pragma once

#include "../kernels/table.h"
#include "linear.h"
#include "matrix_gradient.h"

namespace cudnnrnn::cpu::RNN_TARGET {

template <class Loop>
void run_on_tiles(const Worker& worker, const typename Loop::PassType* pass, Carver& own,
                  Carver& team) {
  Loop loop(worker, own, team);
  if (!pass) return;
  loop.run(*pass);
  release_tiles();
}

inline CellKernels<float> tile_kernels_for(CellKind cell) {
  return with_cell(cell, []<class Cell>(Cell) -> CellKernels<float> {
    return {run_on_tiles<ForwardLoop<float, Cell, TileLinear>>,
            run_on_tiles<BackwardLoop<float, Cell, TileLinear, TileMatrixGradient>>};
  });
}

}  // namespace cudnnrnn::cpu::RNN_TARGET
