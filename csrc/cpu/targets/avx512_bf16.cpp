// The time loops of bfloat16 layers, with their products on AVX-512's dot product.
#if defined(__x86_64__)
#include "prelude.h"

#define RNN_TARGET avx512_bf16
#define RNN_VECTOR_BYTES 64
#define RNN_REGISTERS 32

RNN_BEGIN_TARGET("avx512bf16,avx512bw,avx512f,avx512dq,avx2,fma,f16c")
#include "../pairs/table.h"
RNN_END_TARGET

namespace cudnnrnn::cpu {
CellKernels<float> paired_kernels(CellKind cell) { return avx512_bf16::paired_kernels_for(cell); }
}  // namespace cudnnrnn::cpu
#endif
