// Moves weights between a call's tensors and cuDNN's opaque weight space.
#pragma once

#include <vector>

#include "../call.h"
#include "descriptors.h"

namespace cudnnrnn::cudnn {

// cuDNN 9 does not document the least alignment that it needs; its widest loads are this wide.
inline constexpr size_t kAlignment = 16;

class WeightLayout {
 public:
  // Asks cuDNN where each gate of each weight lies.
  WeightLayout(cudnnHandle_t handle, cudnnRNNDescriptor_t network, const Call& call);

  size_t bytes() const { return bytes_; }
  Tensor allocate_space(const Call& call) const;
  // Where each weight starts, and then where the space ends, in elements. None if one is in pieces.
  std::vector<int64_t> offsets() const;
  // The space that the call's weights already form, or null.
  const void* find_in_place(const Call& call, bool gaps_hold_zeros) const;
  Tensor pack(const Call& call) const;
  std::vector<Tensor> unpack(const Call& call, const Tensor& space, bool as_views) const;

 private:
  // A stretch of one weight that is contiguous in the space too. In elements.
  struct Run {
    size_t weight;
    int64_t weight_offset, space_offset, count;
  };

  void add(const Run& run);
  bool weights_are_whole() const { return runs_.size() == runs_.back().weight + 1; }
  std::vector<Tensor> weight_views(const std::vector<Tensor>& weights) const;
  std::vector<Tensor> space_views(const Tensor& space) const;

  size_t bytes_;
  int64_t elements_, elements_covered_ = 0;
  std::vector<Run> runs_;
};

Tensor zeroed(Tensor tensor);
Tensor dense_view(const Tensor& tensor, int64_t offset, Sizes sizes);

}  // namespace cudnnrnn::cudnn
