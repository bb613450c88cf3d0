// What the engine borrows from torch: threads, and tensors for its results.
#pragma once

#include <torch/csrc/stable/ops.h>

#include "../tensors.h"
#include "memory.h"
#include "platform.h"
#include "threads.h"

namespace cudnnrnn::cpu {

// Torch's own threads: a second pool would fight them for the cores.
inline ThreadPool torch_threads() {
  return {torch::stable::get_num_threads(), [](int64_t count, const ThreadPool::Body& body) {
            torch::stable::parallel_for(0, count, 1, body);
          }};
}

// For tensors that never reach the user, whose storage cannot be resized.
inline Tensor allocate_recycled(Sizes sizes, int32_t dtype, bool transposed = false) {
  constexpr int64_t kLeastBytesWorthKeeping = 128 << 10;
  const DenseLayout layout(sizes, transposed);
  const int64_t bytes = layout.elements * aoti_torch_dtype_element_size(dtype);
  if (bytes < kLeastBytesWorthKeeping) return allocate(sizes, dtype, host_device(), transposed);
  Block* block = take_block(bytes);
  const auto release = [](void*, void* block) { release_block(static_cast<Block*>(block)); };
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(torch_from_blob(block->data, sizes.size(), sizes.data(), layout.strides, 0,
                                         dtype, host_device().type, host_device().index, &handle,
                                         aoti_torch_layout_strided(), nullptr, 0, release, block));
  return Tensor(handle);
}

inline Tensor allocate_result(Sizes sizes, int32_t dtype, bool transposed = false) {
  Tensor tensor = allocate(sizes, dtype, host_device(), transposed);
  prefer_huge_pages(tensor.mutable_data_ptr(), tensor.numel() * tensor.element_size());
  return tensor;
}

}  // namespace cudnnrnn::cpu
