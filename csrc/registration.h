// Registers the main library's kernels so that their errors reach torch on every platform.
#pragma once

#include <torch/csrc/stable/library.h>

#include <cstdio>
#include <exception>

namespace cudnnrnn {

using BoxedKernel = void (*)(StableIValue*, uint64_t, uint64_t);

// Torch for Windows is built with MSVC, and ends the process at another compiler's exception. So
// torch is asked to throw, from a frame that has nothing left to destroy.
template <BoxedKernel kKernel>
void guarded(StableIValue* stack, uint64_t arguments, uint64_t results) {
#ifdef _WIN32
  char message[1024];
  try {
    return kKernel(stack, arguments, results);
  } catch (const std::exception& error) {
    std::snprintf(message, sizeof message, "%s", error.what());
  }
  aoti_torch_check(false, "torch_cudnnrnn", "", 0, message);
#else
  kKernel(stack, arguments, results);
#endif
}

}  // namespace cudnnrnn
