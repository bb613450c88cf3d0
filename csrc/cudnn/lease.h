// The exclusive use of a cuDNN handle and its cached descriptors, for the length of one call.
#pragma once

#include <mutex>

#include "descriptors.h"
#include "device.h"
#include "weights.h"

namespace cudnnrnn::cudnn {

struct Network {
  Network(cudnnHandle_t handle, const NetworkSpec& spec, const Call& call)
      : spec(spec), descriptor(handle, spec), weights(handle, descriptor, call) {}

  NetworkSpec spec;
  NetworkDescriptor descriptor;
  WeightLayout weights;
};

struct Context;

// Binds a context for the device to the current stream. Each thread has its own, but all take turns
// with one for compiled networks: otherwise autograd's thread would compile them again.
class Lease {
 public:
  Lease(Device device, const NetworkSpec& spec);

  cudnnHandle_t handle() const;
  const Network& network(const NetworkSpec& spec, const Call& call);

 private:
  DeviceScope scope_;
  Context* context_;
  std::lock_guard<std::mutex> turn_;
};

}  // namespace cudnnrnn::cudnn
