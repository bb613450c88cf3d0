// Declares all that ties the back end to CUDA, which device.cpp alone defines.
#pragma once

#include <cudnn.h>

#include <memory>

#include "../tensors.h"

namespace cudnnrnn::cudnn {

// Makes a device current while it lives, and knows torch's current stream on it.
struct DeviceScope {
  explicit DeviceScope(Device device);

  std::shared_ptr<void> guard;
  cudaStream_t stream = nullptr;
};

// The operators' kernels, which device.cpp registers.
void forward_kernel(StableIValue* stack, uint64_t, uint64_t);
void backward_kernel(StableIValue* stack, uint64_t, uint64_t);
void weight_offsets_kernel(StableIValue* stack, uint64_t, uint64_t);

}  // namespace cudnnrnn::cudnn
