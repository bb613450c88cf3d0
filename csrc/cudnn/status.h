// Turns cuDNN's statuses into exceptions.
#pragma once

#include <cudnn.h>

#include <stdexcept>
#include <string>

namespace cudnnrnn::cudnn {

// The binding adds the sizes of the call to its message.
struct CudnnError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void check_status(cudnnStatus_t status, const char* function) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  std::string message = std::string(function) + " failed with " + cudnnGetErrorString(status);
  char reason[512] = "";
  cudnnGetLastErrorString(reason, sizeof reason);
  // Not every failure sets this text, so it may belong to an earlier one.
  if (reason[0]) message += std::string(" (cuDNN's latest message: ") + reason + ")";
  throw CudnnError(message);
}

#define CUDNN_CALL(function, ...) ::cudnnrnn::cudnn::check_status(function(__VA_ARGS__), #function)

}  // namespace cudnnrnn::cudnn
