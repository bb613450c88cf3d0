// Whatever the compiler makes of 16-byte vectors: SSE2 on x86-64, NEON on AArch64.
#include "prelude.h"

#define RNN_TARGET portable
#define RNN_VECTOR_BYTES 16
#if defined(__aarch64__)
#define RNN_REGISTERS 32
#else
#define RNN_REGISTERS 16
#endif

#include "../frozen/kernels/table.h"
#include "../kernels/table.h"
#include "../scan/kernels/interpreter.h"

namespace cudnnrnn::cpu {
const scan::Interpreters kPortableInterpreters{portable::StepInterpreter<float>::interpret,
                                               portable::StepInterpreter<double>::interpret};
const FrozenKernels kPortableFrozen{RNN_VECTOR_BYTES, portable::frozen_loop_for,
                                    &portable::kWeightFormats<>};
const Target kPortable{"portable",
                       RNN_VECTOR_BYTES,
                       portable::kernels_for<float>,
                       portable::kernels_for<double>,
                       &kPortableInterpreters,
                       &kPortableFrozen};

#if defined(__aarch64__)
// The same, but for the instruction that multiplies int8 weights.
const FrozenKernels kDotProductFrozen{RNN_VECTOR_BYTES, portable::frozen_loop_for,
                                      &portable::kWeightFormats<portable::DotProduct>};
const Target kDotProduct{"dotprod",
                         RNN_VECTOR_BYTES,
                         portable::kernels_for<float>,
                         portable::kernels_for<double>,
                         &kPortableInterpreters,
                         &kDotProductFrozen};
#endif
}  // namespace cudnnrnn::cpu
