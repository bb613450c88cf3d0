#if defined(__x86_64__)
#include "prelude.h"

#define RNN_TARGET avx512
#define RNN_VECTOR_BYTES 64
#define RNN_REGISTERS 32

RNN_BEGIN_TARGET("avx512f,avx512dq,avx2,fma")
#include "../kernels/table.h"
#include "../scan/kernels/interpreter.h"
RNN_END_TARGET

namespace cudnnrnn::cpu {
const scan::Interpreters kAvx512Interpreters{avx512::StepInterpreter<float>::interpret,
                                             avx512::StepInterpreter<double>::interpret};
const Target kAvx512{"avx512", RNN_VECTOR_BYTES, avx512::kernels_for<float>,
                     avx512::kernels_for<double>, &kAvx512Interpreters};
}  // namespace cudnnrnn::cpu
#endif
