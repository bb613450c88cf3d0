// The time loops of bfloat16 layers, with their products on AMX's tiles.
#include "prelude.h"

#if RNN_HAS_AMX
#define RNN_TARGET amx
#define RNN_VECTOR_BYTES 64
#define RNN_REGISTERS 32

RNN_BEGIN_TARGET("avx512f,avx512dq,avx2,fma,f16c")
#include "../amx/table.h"
RNN_END_TARGET

namespace cudnnrnn::cpu {
CellKernels<float> tile_kernels(CellKind cell) { return amx::tile_kernels_for(cell); }
}  // namespace cudnnrnn::cpu
#endif
