#include "weights.h"

#include "../error.h"

namespace cudnnrnn::cudnn {
namespace {

// cuDNN numbers the input matrices, then the recurrent ones, then the projection. A bias has its
// matrix's number, and the gates are in torch's order.
int first_linear_id(WeightRole role, int gates) {
  if (role == WeightRole::kProjection) return 2 * gates;
  return role == WeightRole::kRecurrent || role == WeightRole::kRecurrentBias ? gates : 0;
}

int64_t element_count(cudnnTensorDescriptor_t descriptor) {
  constexpr int kMostDimensions = 3;
  cudnnDataType_t type;
  int rank, sizes[kMostDimensions], strides[kMostDimensions];
  CUDNN_CALL(cudnnGetTensorNdDescriptor, descriptor, kMostDimensions, &type, &rank, sizes, strides);
  int64_t count = rank > 0;
  for (int i = 0; i < std::min(rank, kMostDimensions); ++i) count *= sizes[i];
  return count;
}

// One kernel launch for the lot.
void copy_all(const std::vector<Tensor>& destinations, const std::vector<Tensor>& sources) {
  StableIValue stack[] = {boxed(destinations), boxed(sources), boxed(/*non_blocking=*/false)};
  TORCH_ERROR_CODE_CHECK(
      torch_call_dispatcher("aten::_foreach_copy_", "", stack, TORCH_ABI_VERSION));
}

}  // namespace

Tensor zeroed(Tensor tensor) {
  TORCH_ERROR_CODE_CHECK(aoti_torch_zero_(tensor.get()));
  return tensor;
}

Tensor dense_view(const Tensor& tensor, int64_t offset, Sizes sizes) {
  AtenTensorHandle view;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(tensor.get(), sizes.size(), sizes.data(),
                                                        DenseLayout(sizes).strides, offset, &view));
  return Tensor(view);
}

WeightLayout::WeightLayout(cudnnHandle_t handle, cudnnRNNDescriptor_t network, const Call& call) {
  const int64_t element_bytes = aoti_torch_dtype_element_size(call.dtype);
  CUDNN_CALL(cudnnGetRNNWeightSpaceSize, handle, network, &bytes_);
  elements_ = (bytes_ + element_bytes - 1) / element_bytes;
  // With a null base, a weight at offset 0 would look like an absent one.
  const Tensor space = allocate_space(call);
  const char* base = static_cast<const char*>(space.const_data_ptr());

  const TensorDescriptor matrix, bias;
  for (size_t weight = 0; weight < call.weight_slots.size(); ++weight) {
    const WeightSlot& slot = call.weight_slots[weight];
    const int gates = call.model.info().gates;
    const int parts = slot.role == WeightRole::kProjection ? 1 : gates;
    const int64_t count = narrow(slot.size(), "elements in a weight") / parts;
    for (int part = 0; part < parts; ++part) {
      const int id = first_linear_id(slot.role, gates) + part;
      void *matrix_address = nullptr, *bias_address = nullptr;
      CUDNN_CALL(cudnnGetRNNWeightParams, handle, network, static_cast<int>(slot.pass), bytes_,
                 base, id, matrix, &matrix_address, bias, &bias_address);
      const char* address = static_cast<char*>(slot.columns ? matrix_address : bias_address);
      const int64_t found = address ? element_count(slot.columns ? matrix : bias) : 0;
      const int64_t offset = address ? address - base : 0;
      if (found != count || offset < 0 || offset % element_bytes ||
          offset / element_bytes + count > elements_) {
        throw CudnnError("cudnnGetRNNWeightParams gave " + std::to_string(found) +
                         " elements at byte " + std::to_string(offset) + " where " +
                         std::to_string(count) + " were expected, for linLayerID " +
                         std::to_string(id));
      }
      add({weight, part * count, offset / element_bytes, count});
    }
  }
}

void WeightLayout::add(const Run& run) {
  elements_covered_ += run.count;
  if (!runs_.empty() && runs_.back().weight == run.weight &&
      runs_.back().space_offset + runs_.back().count == run.space_offset) {
    runs_.back().count += run.count;
  } else {
    runs_.push_back(run);
  }
}

Tensor WeightLayout::allocate_space(const Call& call) const {
  return allocate({elements_}, call.dtype, call.device);
}

std::vector<Tensor> WeightLayout::weight_views(const std::vector<Tensor>& weights) const {
  std::vector<Tensor> views;
  for (const Run& run : runs_)
    views.push_back(dense_view(weights[run.weight], run.weight_offset, {run.count}));
  return views;
}

std::vector<Tensor> WeightLayout::space_views(const Tensor& space) const {
  std::vector<Tensor> views;
  for (const Run& run : runs_) views.push_back(dense_view(space, run.space_offset, {run.count}));
  return views;
}

std::vector<int64_t> WeightLayout::offsets() const {
  std::vector<int64_t> found;
  if (!weights_are_whole()) return found;
  for (const Run& run : runs_) found.push_back(run.space_offset);
  found.push_back(elements_);
  return found;
}

const void* WeightLayout::find_in_place(const Call& call, bool gaps_hold_zeros) const {
  // cuDNN would take whatever lies in the place of an absent bias for that bias.
  if (!weights_are_whole() || (elements_covered_ < elements_ && !gaps_hold_zeros)) return nullptr;
  const std::vector<Tensor>& weights = call.arguments.weights;
  const auto address = [](const Tensor& t) {
    return reinterpret_cast<uintptr_t>(t.const_data_ptr());
  };
  const int64_t bytes = weights[0].element_size();
  const uintptr_t space = address(weights[0]) - runs_[0].space_offset * bytes;
  for (const Run& run : runs_) {
    const Tensor& weight = weights[run.weight];
    if (address(weight) != space + run.space_offset * bytes || !weight.is_contiguous()) {
      return nullptr;
    }
  }
  return space % kAlignment ? nullptr : reinterpret_cast<const void*>(space);
}

Tensor WeightLayout::pack(const Call& call) const {
  Tensor space = allocate_space(call);
  if (elements_covered_ < elements_) zeroed(space);  // absent biases, and any gaps
  std::vector<Tensor> weights;
  for (const Tensor& weight : call.arguments.weights) {
    weights.push_back(dense(weight, call.dtype, weight.element_size()));
  }
  copy_all(space_views(space), weight_views(weights));
  return space;
}

std::vector<Tensor> WeightLayout::unpack(const Call& call, const Tensor& space,
                                         bool as_views) const {
  std::vector<Tensor> weights;
  if (as_views && weights_are_whole()) {
    for (const Run& run : runs_) {
      weights.push_back(
          dense_view(space, run.space_offset, call.arguments.weights[run.weight].sizes()));
    }
    return weights;
  }
  for (const Tensor& like : call.arguments.weights) {
    weights.push_back(allocate(like.sizes(), call.dtype, call.device));
  }
  copy_all(weight_views(weights), space_views(space));
  return weights;
}

}  // namespace cudnnrnn::cudnn
