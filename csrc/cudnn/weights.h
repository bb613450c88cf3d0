// Moves weights between a call's tensors and cuDNN's opaque weight space.
#pragma once

#include <vector>

#include "../call.h"
#include "descriptors.h"

namespace cudnnrnn::cudnn {

class WeightLayout {
 public:
  // Asks cuDNN where each gate of each weight lies.
  WeightLayout(cudnnHandle_t handle, cudnnRNNDescriptor_t network, const Call& call);

  size_t bytes() const { return bytes_; }
  Tensor allocate_space(const Call& call) const;
  Tensor pack(const Call& call) const;
  std::vector<Tensor> unpack(const Call& call, const Tensor& space) const;

 private:
  // A stretch of one weight that is contiguous in the space too. In elements.
  struct Run {
    size_t weight;
    int64_t weight_offset, space_offset, count;
  };

  void add(const Run& run);
  std::vector<Tensor> weight_views(const std::vector<Tensor>& weights) const;
  std::vector<Tensor> space_views(const Tensor& space) const;

  size_t bytes_;
  int64_t elements_, elements_covered_ = 0;
  std::vector<Run> runs_;
};

Tensor zeroed(Tensor tensor);

}  // namespace cudnnrnn::cudnn
