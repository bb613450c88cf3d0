// The exclusive use of a cuDNN handle and its cached descriptors, for the length of one call.
#pragma once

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

// Binds this thread's context for the device to the current stream. Threads never share one.
class Lease {
 public:
  explicit Lease(Device device);

  cudnnHandle_t handle() const;
  const Network& network(const NetworkSpec& spec, const Call& call);

 private:
  DeviceScope scope_;
  Context* context_;
};

}  // namespace cudnnrnn::cudnn
