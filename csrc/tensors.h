// The few tensor operations that the bindings need, on torch's stable ABI.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <string>
#include <vector>

namespace cudnnrnn {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;

struct Device {
  int32_t type;
  int32_t index;
  bool operator==(const Device&) const = default;
};

Device device_of(const Tensor& tensor);
Device host_device();

// Unlike Tensor::scalar_type, this works for dtypes that the stable ABI has no name for.
int32_t dtype_of(const Tensor& tensor);

struct DenseLayout {
  // `transposed` is for a matrix, and makes its columns contiguous.
  explicit DenseLayout(Sizes sizes, bool transposed = false);

  int64_t strides[8];
  int64_t elements = 1;
};

// Dense and uninitialised. Says how much it asked for if it fails.
Tensor allocate(Sizes sizes, int32_t dtype, Device device, bool transposed = false);
Tensor copy_of(const Tensor& tensor, int32_t dtype, Device device);
// The tensor itself if it is contiguous, has the dtype and is aligned; otherwise such a copy.
Tensor dense(const Tensor& tensor, int32_t dtype, size_t alignment);
bool is_aligned(const Tensor& tensor, size_t alignment);
// A storage can shrink under its tensor, as when a sharded parameter is freed.
bool has_its_data(const Tensor& tensor);

std::string describe_sizes(Sizes sizes);
std::string describe_dtype(int32_t dtype);
std::string describe_device(Device device);

// Takes an operator's arguments off the dispatcher's stack, in order.
class ArgumentReader {
 public:
  explicit ArgumentReader(StableIValue* stack) : next_(stack) {}

  template <class T>
  T take() {
    return torch::stable::detail::to<T>(*next_++);
  }

 private:
  StableIValue* next_;
};

template <class T>
StableIValue boxed(const T& value) {
  return torch::stable::detail::from(value);
}

}  // namespace cudnnrnn
