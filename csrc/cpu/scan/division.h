// How a scan is divided among threads, and cut into pieces that stay in cache.
#pragma once

#include "program.h"

namespace cudnnrnn::cpu::scan {

// Groups take their own rows and never meet. The members of a team take their own rows too, except
// in large products, where each takes some columns of all the team's rows.
struct Division {
  int64_t groups = 1, team = 1;
  int64_t tile_rows = 1;  // that a team takes through all the steps together
  int64_t block_steps = 1;
  int64_t least_shared_weights = 0;
  bool weights_fill_cache = false;

  int64_t threads() const { return groups * team; }
  int64_t member_rows() const { return ceil_div(tile_rows, team); }
  bool shares(const Instruction& product) const {
    return team > 1 && (product.family() == Family::kOuter ||
                        product.shape[1] * product.shape[2] >= least_shared_weights);
  }
};

Division divide(const Program& program, int64_t steps, int64_t element_bytes, int64_t threads,
                bool after_idling);

}  // namespace cudnnrnn::cpu::scan
