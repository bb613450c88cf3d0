// Takes the place of csrc/cudnn/device.cpp, so that the driver runs on CPU tensors.
#include "../../../csrc/cudnn/device.h"

namespace cudnnrnn::cudnn {

DeviceScope::DeviceScope(Device) {}

STABLE_TORCH_LIBRARY_IMPL(torch_cudnnrnn, CPU, m) {
  m.impl("cudnn_forward", forward_kernel);
  m.impl("cudnn_backward", backward_kernel);
  m.impl("cudnn_weight_offsets", weight_offsets_kernel);
}

}  // namespace cudnnrnn::cudnn
