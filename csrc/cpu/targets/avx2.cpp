#if defined(__x86_64__)
#include "prelude.h"

#define RNN_TARGET avx2
#define RNN_VECTOR_BYTES 32
#define RNN_REGISTERS 16

RNN_BEGIN_TARGET("avx2,fma,f16c")
#include "../frozen/kernels/table.h"
#include "../kernels/table.h"
#include "../scan/kernels/interpreter.h"
RNN_END_TARGET

namespace cudnnrnn::cpu {
const scan::Interpreters kAvx2Interpreters{avx2::StepInterpreter<float>::interpret,
                                           avx2::StepInterpreter<double>::interpret};
const FrozenKernels kAvx2Frozen{RNN_VECTOR_BYTES, avx2::frozen_loop_for, &avx2::kWeightFormats<>};
const Target kAvx2{"avx2",
                   RNN_VECTOR_BYTES,
                   avx2::kernels_for<float>,
                   avx2::kernels_for<double>,
                   &kAvx2Interpreters,
                   &kAvx2Frozen};
}  // namespace cudnnrnn::cpu
#endif
