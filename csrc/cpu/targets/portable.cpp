// Whatever the compiler makes of 16-byte vectors: SSE2 on x86-64, NEON on AArch64.
#include "prelude.h"

#define RNN_TARGET portable
#define RNN_VECTOR_BYTES 16
#if defined(__aarch64__)
#define RNN_REGISTERS 32
#else
#define RNN_REGISTERS 16
#endif

#include "../kernels/table.h"
#include "../scan/kernels/interpreter.h"

namespace cudnnrnn::cpu {
const scan::Interpreters kPortableInterpreters{portable::StepInterpreter<float>::interpret,
                                               portable::StepInterpreter<double>::interpret};
const Target kPortable{"portable", RNN_VECTOR_BYTES, portable::kernels_for<float>,
                       portable::kernels_for<double>, &kPortableInterpreters};
}  // namespace cudnnrnn::cpu
