// Turns validated tensors into the engine's pointers.
#pragma once

#include "../call.h"
#include "engine.h"
#include "host.h"

namespace cudnnrnn::cpu {

inline Tensor filled_from(const Tensor& source, Tensor destination) {
  TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(destination.get(), source.get(), /*non_blocking=*/0));
  return destination;
}

inline bool has_contiguous_rows(const Tensor& matrix) {
  return matrix.strides()[1] == 1 || matrix.sizes()[1] == 1;
}

// Dense, with contiguous columns.
inline bool is_transposed(const Tensor& tensor) {
  const Sizes sizes = tensor.sizes(), strides = tensor.strides();
  return sizes.size() == 2 && !has_contiguous_rows(tensor) && strides[0] == 1 &&
         strides[1] == sizes[0];
}

// The tensors of one call in the type T that the engine computes in, kept alive while it runs.
template <class T>
class Operands {
 public:
  explicit Operands(const Call& call) : call_(call) {
    held_.reserve(call.weight_slots.size() + 8);
    results_.reserve(5);
  }

  int64_t reserve_bytes() const { return call_.rows * reserve_per_token(call_.model) * sizeof(T); }

  const T* read(const Tensor& tensor) {
    return hold(call_.dtype == dtype_ ? dense(tensor, dtype_, alignof(T)) : converted(tensor));
  }
  const T* read(const std::optional<Tensor>& tensor) { return tensor ? read(*tensor) : nullptr; }

  // Reads rows where they lie, however far apart.
  Sequence<const T> read_sequence(const Tensor& tensor) {
    const bool usable = dtype_of(tensor) == dtype_ && is_aligned(tensor, alignof(T)) &&
                        (tensor.strides().back() == 1 || tensor.sizes().back() == 1);
    const Tensor rows = usable ? tensor : converted(tensor);
    return sequence(hold(rows), rows);
  }

  template <class Written>
  Stack<T, Written> read_stack(const Schedule& schedule, Sequence<Written> output,
                               Written* reserve) {
    const Arguments& given = call_.arguments;
    std::vector<PassWeights<const T>> weights(call_.model.passes());
    for (size_t i = 0; i < given.weights.size(); ++i) {
      const WeightSlot& slot = call_.weight_slots[i];
      PassWeights<const T>& pass = weights[slot.pass];
      pass[slot.role] = slot.columns ? read_matrix(given.weights[i], pass.form(slot.role))
                                     : read(given.weights[i]);
    }
    const bool in_bfloat16 =
        call_.dtype == aoti_torch_dtype_bfloat16() || given.algorithm == kUnderAutocast;
    return {call_.model,
            schedule,
            read_sequence(given.input),
            std::move(weights),
            read_initial(),
            output,
            reserve,
            in_bfloat16};
  }

  States<const T> read_initial() {
    const std::vector<Tensor>& states = call_.arguments.states;
    return {states.size() > 0 ? read(states[0]) : nullptr,
            states.size() > 1 ? read(states[1]) : nullptr};
  }

  // Results are returned in the order in which they are made.
  T* make(Sizes sizes, bool returned = true, bool transposed = false) {
    Tensor tensor = returned && call_.dtype == dtype_
                        ? allocate_result(sizes, dtype_, transposed)
                        : allocate_recycled(sizes, dtype_, transposed);
    T* data = static_cast<T*>(tensor.mutable_data_ptr());
    (returned ? results_ : held_).push_back(std::move(tensor));
    return data;
  }

  // A result that the engine itself writes in the call's dtype.
  T* make_rounded(Sizes sizes, bool transposed) {
    results_.push_back(allocate_result(sizes, call_.dtype, transposed));
    return static_cast<T*>(results_.back().mutable_data_ptr());
  }

  Sequence<T> make_sequence(Sizes sizes) {
    T* data = make(sizes);
    return sequence(data, results_.back());
  }

  States<T> make_states(bool returned = true) {
    T* h = make(call_.state_sizes(0), returned);
    return {h, call_.model.info().states > 1 ? make(call_.state_sizes(1), returned) : nullptr};
  }

  std::vector<Tensor> take_results() {
    size_t bytes = 0;
    for (const Tensor& result : results_) bytes += result.numel() * sizeof(T);
    expect_results(bytes);
    if (call_.dtype != dtype_) {
      for (Tensor& result : results_) {
        if (dtype_of(result) == call_.dtype) continue;
        result = filled_from(result,
                             allocate_result(result.sizes(), call_.dtype, is_transposed(result)));
      }
    }
    return std::move(results_);
  }

 private:
  const T* read_matrix(const Tensor& given, MatrixForm& form) {
    const bool usable = is_aligned(given, given.element_size()) &&
                        (has_contiguous_rows(given) || given.strides()[0] == 1);
    const Tensor matrix =
        usable ? given : filled_from(given, allocate_recycled(given.sizes(), call_.dtype));
    form.transposed = !has_contiguous_rows(matrix);
    form.stride = matrix.strides()[form.transposed];
    if (call_.dtype != dtype_) {
      form.element =
          call_.dtype == aoti_torch_dtype_bfloat16() ? Element::kBFloat16 : Element::kFloat16;
    }
    return hold(matrix);
  }

  Tensor converted(const Tensor& tensor) const {
    return filled_from(tensor, allocate_recycled(tensor.sizes(), dtype_));
  }

  const T* hold(Tensor tensor) {
    held_.push_back(std::move(tensor));
    return static_cast<const T*>(held_.back().const_data_ptr());
  }

  template <class U>
  Sequence<U> sequence(U* data, const Tensor& tensor) const {
    const Sizes strides = tensor.strides();
    return {data, strides[strides.size() - 2], strides[0], call_.packed};
  }

  const Call& call_;
  const int32_t dtype_ = sizeof(T) == 4 ? aoti_torch_dtype_float32() : aoti_torch_dtype_float64();
  std::vector<Tensor> held_, results_;
};

}  // namespace cudnnrnn::cpu
