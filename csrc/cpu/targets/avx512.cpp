#if defined(__x86_64__)
#include "prelude.h"

#define RNN_TARGET avx512
#define RNN_VECTOR_BYTES 64
#define RNN_REGISTERS 32

RNN_BEGIN_TARGET("avx512f,avx512dq,avx2,fma,f16c")
#include "../frozen/kernels/table.h"
#include "../kernels/table.h"
#include "../scan/kernels/interpreter.h"
RNN_END_TARGET

namespace cudnnrnn::cpu {
namespace {

const scan::Interpreters kInterpreters{avx512::StepInterpreter<float>::interpret,
                                       avx512::StepInterpreter<double>::interpret};
const FrozenKernels kVnniFrozen{RNN_VECTOR_BYTES, avx512::frozen_loop_for,
                                &avx512::kWeightFormats<avx512::Vnni>};

constexpr Target target_with(const FrozenKernels* frozen) {
  return {"avx512",
          RNN_VECTOR_BYTES,
          avx512::kernels_for<float>,
          avx512::kernels_for<double>,
          &kInterpreters,
          frozen,
          paired_kernels,
#if RNN_HAS_AMX
          tile_kernels
#endif
  };
}

}  // namespace

// All the formats share a time loop, and int8 has no other kernel of this width than VNNI's.
const Target kAvx512 = target_with(&kAvx2Frozen), kAvx512Vnni = target_with(&kVnniFrozen);
}  // namespace cudnnrnn::cpu
#endif
