#if defined(__x86_64__)
#include "prelude.h"

#define RNN_TARGET avx512
#define RNN_VECTOR_BYTES 64
#define RNN_REGISTERS 32

RNN_BEGIN_TARGET("avx512f,avx512dq,avx2,fma")
#include "../kernels/table.h"
RNN_END_TARGET

namespace cudnnrnn::cpu {
// Step programs and frozen layers take the AVX2 kernels, since theirs have not run at this width.
const Target kAvx512{
    "avx512",           RNN_VECTOR_BYTES, avx512::kernels_for<float>, avx512::kernels_for<double>,
    &kAvx2Interpreters, &kAvx2Frozen};
}  // namespace cudnnrnn::cpu
#endif
