// The exclusive use of a cuDNN handle and its cached descriptors, for the length of one call.
#pragma once

#include <memory>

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

// Borrows a context from the device's pool and binds it to the current stream. Threads never share
// one, and there are only as many as calls ever overlapped.
class Lease {
 public:
  explicit Lease(Device device);
  ~Lease();

  cudnnHandle_t handle() const;
  const Network& network(const NetworkSpec& spec, const Call& call);

 private:
  Device device_;
  DeviceScope scope_;
  std::unique_ptr<Context> context_;
};

}  // namespace cudnnrnn::cudnn
