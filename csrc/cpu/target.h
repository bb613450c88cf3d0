// The instruction sets that the kernels are compiled for, and the choice among them.
#pragma once

#include <string>
#include <type_traits>
#include <vector>

#include "pass.h"
#include "scan/run.h"

namespace cudnnrnn::cpu {

struct Target {
  const char* name;
  int64_t vector_bytes;
  CellKernels<float> (*float_kernels)(CellKind, bool across_rows);
  CellKernels<double> (*double_kernels)(CellKind, bool across_rows);
  const scan::Interpreters* interpreters;
  const FrozenKernels* frozen;
  CellKernels<float> (*on_pairs)(CellKind) = nullptr;
  CellKernels<float> (*on_tiles)(CellKind) = nullptr;

  // The quickest that both this target and the processor have.
  Multiplier bfloat16_multiplier() const;

  template <class T>
  CellKernels<T> kernels(CellKind cell, bool across_rows) const {
    if constexpr (std::is_same_v<T, float>) {
      return float_kernels(cell, across_rows);
    } else {
      return double_kernels(cell, across_rows);
    }
  }
};

extern const Target kPortable, kDotProduct, kAvx2, kAvx512, kAvx512Vnni;
extern const FrozenKernels kAvx2Frozen;
CellKernels<float> paired_kernels(CellKind cell);
CellKernels<float> tile_kernels(CellKind cell);

// Those this processor runs, fastest first.
const std::vector<const Target*>& supported_targets();
const Target& current_target();
void select_target(const std::string& name);

}  // namespace cudnnrnn::cpu
