#include "tensors.h"

#include "error.h"

namespace cudnnrnn {

Device device_of(const Tensor& tensor) {
  Device device;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &device.type));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(tensor.get(), &device.index));
  if (device.type == aoti_torch_device_type_cpu()) return host_device();
  return device;
}

Device host_device() { return {aoti_torch_device_type_cpu(), -1}; }

int32_t dtype_of(const Tensor& tensor) {
  int32_t dtype;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &dtype));
  return dtype;
}

DenseLayout::DenseLayout(Sizes sizes, bool transposed) {
  RNN_CHECK(sizes.size() <= std::size(strides), "cannot allocate a tensor of shape ",
            describe_sizes(sizes));
  int64_t stride = 1;
  for (size_t i = sizes.size(); i-- > 0;) {
    strides[i] = stride;
    stride = checked_product("a tensor", {stride, std::max<int64_t>(sizes[i], 1)});
    elements *= sizes[i];
  }
  if (transposed) strides[0] = 1, strides[1] = sizes[0];
}

Tensor allocate(Sizes sizes, int32_t dtype, Device device, bool transposed) {
  const DenseLayout layout(sizes, transposed);
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(sizes.size(), sizes.data(), layout.strides, dtype, device.type,
                               device.index, &handle) != TORCH_SUCCESS) {
    // The ABI drops torch's own message. On a CPU it would have had these words, which batch-size
    // finders look for. A GPU can fail for other reasons, which _cudnn/driver.py finds out.
    fail(device == host_device()
             ? "DefaultCPUAllocator: can't allocate memory (not enough memory): "
             : "",
         "failed to allocate ", layout.elements * aoti_torch_dtype_element_size(dtype),
         " bytes for a ", describe_dtype(dtype), " tensor of shape ", describe_sizes(sizes), " on ",
         describe_device(device));
  }
  return Tensor(handle);
}

Tensor copy_of(const Tensor& tensor, int32_t dtype, Device device) {
  Tensor copy = allocate(tensor.sizes(), dtype, device);
  TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(copy.get(), tensor.get(), /*non_blocking=*/0));
  return copy;
}

bool has_its_data(const Tensor& tensor) {
  if (tensor.numel() == 0) return true;
  const Sizes sizes = tensor.sizes(), strides = tensor.strides();
  int64_t last = tensor.storage_offset(), bytes;
  for (size_t i = 0; i < sizes.size(); ++i) last += (sizes[i] - 1) * strides[i];
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &bytes));
  return last < bytes / static_cast<int64_t>(tensor.element_size());
}

bool is_aligned(const Tensor& tensor, size_t alignment) {
  return reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % alignment == 0;
}

Tensor dense(const Tensor& tensor, int32_t dtype, size_t alignment) {
  if (dtype_of(tensor) == dtype && tensor.is_contiguous() && is_aligned(tensor, alignment)) {
    return tensor;
  }
  return copy_of(tensor, dtype, device_of(tensor));
}

std::string describe_sizes(Sizes sizes) {
  std::string text;
  for (int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

std::string describe_dtype(int32_t dtype) {
  const std::pair<int32_t, const char*> names[] = {
      {aoti_torch_dtype_float16(), "float16"},     {aoti_torch_dtype_bfloat16(), "bfloat16"},
      {aoti_torch_dtype_float32(), "float32"},     {aoti_torch_dtype_float64(), "float64"},
      {aoti_torch_dtype_complex64(), "complex64"}, {aoti_torch_dtype_complex128(), "complex128"},
      {aoti_torch_dtype_uint8(), "uint8"},         {aoti_torch_dtype_int8(), "int8"},
      {aoti_torch_dtype_int16(), "int16"},         {aoti_torch_dtype_int32(), "int32"},
      {aoti_torch_dtype_int64(), "int64"},         {aoti_torch_dtype_bool(), "bool"}};
  for (const auto& [known, name] : names) {
    if (known == dtype) return name;
  }
  return torch::headeronly::toString(static_cast<ScalarType>(dtype));
}

std::string describe_device(Device device) {
  if (device == host_device()) return "cpu";
  if (device.type == aoti_torch_device_type_meta()) return "meta";
  if (device.type == aoti_torch_device_type_cuda()) return "cuda:" + std::to_string(device.index);
  return "a device of type " + std::to_string(device.type);
}

}  // namespace cudnnrnn
