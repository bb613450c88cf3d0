#include "device.h"

#include "../error.h"

namespace cudnnrnn::cudnn {

DeviceScope::DeviceScope(Device device) {
  RNN_CHECK(device.type == aoti_torch_device_type_cuda(),
            "input: expected a CUDA tensor, got one on ", describe_device(device));
  CUDAGuardHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_create_cuda_guard(device.index, &handle));
  guard.reset(handle, aoti_torch_delete_cuda_guard);
  void* current;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device.index, &current));
  stream = static_cast<cudaStream_t>(current);
}

STABLE_TORCH_LIBRARY_IMPL(torch_cudnnrnn, CUDA, m) {
  m.impl("cudnn_forward", forward_kernel);
  m.impl("cudnn_backward", backward_kernel);
  m.impl("cudnn_weight_offsets", weight_offsets_kernel);
}

}  // namespace cudnnrnn::cudnn
