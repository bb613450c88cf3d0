// Turns validated tensors into the engine's pointers.
#include <torch/csrc/stable/ops.h>

#include "../call.h"
#include "../error.h"
#include "engine.h"
#include "target.h"

namespace cudnnrnn::cpu {
namespace {

// Torch's own threads: a second pool would fight them for the cores.
ThreadPool torch_threads() {
  return {torch::stable::get_num_threads(), [](int64_t count, const ThreadPool::Body& body) {
            torch::stable::parallel_for(0, count, 1, body);
          }};
}

Schedule schedule_of(const Call& call) {
  return {call.steps, call.batch, call.lengths, call.resets, call.packed};
}

// For tensors that never reach the user, whose storage cannot be resized.
Tensor allocate_recycled(Sizes sizes, int32_t dtype) {
  constexpr int64_t kLeastBytesWorthKeeping = 128 << 10;
  const DenseLayout layout(sizes);
  const int64_t bytes = layout.elements * aoti_torch_dtype_element_size(dtype);
  if (bytes < kLeastBytesWorthKeeping) return allocate(sizes, dtype, host_device());
  Block* block = take_block(bytes);
  const auto release = [](void*, void* block) { release_block(static_cast<Block*>(block)); };
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(torch_from_blob(block->data, sizes.size(), sizes.data(), layout.strides, 0,
                                         dtype, host_device().type, host_device().index, &handle,
                                         aoti_torch_layout_strided(), nullptr, 0, release, block));
  return Tensor(handle);
}

Tensor allocate_result(Sizes sizes, int32_t dtype) {
  Tensor tensor = allocate(sizes, dtype, host_device());
  prefer_huge_pages(tensor.mutable_data_ptr(), tensor.numel() * tensor.element_size());
  return tensor;
}

Tensor filled_from(const Tensor& source, Tensor destination) {
  TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(destination.get(), source.get(), /*non_blocking=*/0));
  return destination;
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
      const bool narrow = weights[slot.pass].bfloat16_matrices =
          call_.dtype == aoti_torch_dtype_bfloat16();
      weights[slot.pass][slot.role] =
          narrow && slot.columns ? hold(dense(given.weights[i], call_.dtype, alignof(BFloat16)))
                                 : read(given.weights[i]);
    }
    const States<const T> initial{given.states.size() > 0 ? read(given.states[0]) : nullptr,
                                  given.states.size() > 1 ? read(given.states[1]) : nullptr};
    return {call_.model, schedule, read_sequence(given.input), std::move(weights), initial,
            output,      reserve};
  }

  // Results are returned in the order in which they are made.
  T* make(Sizes sizes, bool returned = true) {
    Tensor tensor = returned && call_.dtype == dtype_ ? allocate_result(sizes, dtype_)
                                                      : allocate_recycled(sizes, dtype_);
    T* data = static_cast<T*>(tensor.mutable_data_ptr());
    (returned ? results_ : held_).push_back(std::move(tensor));
    return data;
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
    if (call_.dtype != dtype_) {
      for (Tensor& result : results_)
        result = filled_from(result, allocate_result(result.sizes(), call_.dtype));
    }
    return std::move(results_);
  }

 private:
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

template <class T>
std::vector<Tensor> run_forward(const Call& call, bool training,
                                std::optional<int64_t> reserve_bytes) {
  Operands<T> operands(call);
  RNN_CHECK(!reserve_bytes || *reserve_bytes == operands.reserve_bytes(),
            "reserve_bytes: expected ", operands.reserve_bytes(), ", got ", *reserve_bytes);
  const Sequence<T> output = operands.make_sequence(call.output_sizes());
  const States<T> final = operands.make_states();
  std::optional<Tensor> reserve;
  if (training) reserve = allocate_recycled({operands.reserve_bytes()}, aoti_torch_dtype_uint8());

  const Schedule schedule = schedule_of(call);
  T* reserve_data = reserve ? static_cast<T*>(reserve->mutable_data_ptr()) : nullptr;
  forward(operands.read_stack(schedule, output, reserve_data), final, torch_threads());

  std::vector<Tensor> results = operands.take_results();
  if (reserve) {
    results.push_back(*reserve);
    // The engine has no choices to remember, so its host_reserved is empty.
    results.push_back(allocate({0}, aoti_torch_dtype_int64(), host_device()));
  }
  return results;
}

template <class T>
std::vector<Tensor> run_backward(const Call& call, const BackwardArguments& given) {
  Operands<T> operands(call);
  RNN_CHECK(given.reserve_space.numel() == operands.reserve_bytes(), "reserve_space: expected ",
            operands.reserve_bytes(), " bytes, got ", given.reserve_space.numel());
  const Tensor reserve = dense(given.reserve_space, aoti_torch_dtype_uint8(), alignof(T));

  Gradients<T> gradients;
  if (given.wants_input) gradients.input = operands.make_sequence(call.arguments.input.sizes());
  gradients.initial = operands.make_states(given.wants_states);
  if (given.wants_weights) {
    gradients.weights.resize(call.model.passes());
    for (size_t i = 0; i < call.weight_slots.size(); ++i) {
      gradients.weights[call.weight_slots[i].pass][call.weight_slots[i].role] =
          operands.make(call.arguments.weights[i].sizes());
    }
  }
  if (given.grad_output) gradients.output = operands.read_sequence(*given.grad_output);
  gradients.final = {operands.read(given.grad_h), operands.read(given.grad_c)};

  const Schedule schedule = schedule_of(call);
  backward(operands.read_stack(schedule, operands.read_sequence(given.output),
                               static_cast<const T*>(reserve.const_data_ptr())),
           gradients, torch_threads());
  return operands.take_results();
}

// Calls run(T{}) with the type to compute in, and returns its tensors to the dispatcher.
template <class Run>
void dispatch(const Call& call, StableIValue* stack, Run run) {
  RNN_CHECK(call.device == host_device(), "input: expected a CPU tensor, got one on ",
            describe_device(call.device));
  if (call.dtype == aoti_torch_dtype_float64()) {
    stack[0] = boxed(run(double{}));
    return;
  }
  RNN_CHECK(call.dtype == aoti_torch_dtype_float32() || call.dtype == aoti_torch_dtype_bfloat16() ||
                call.dtype == aoti_torch_dtype_float16(),
            "input: expected dtype float16, bfloat16, float32 or float64, got ",
            describe_dtype(call.dtype));
  stack[0] = boxed(run(float{}));
}

template <bool kTraining>
void forward_kernel(StableIValue* stack, uint64_t, uint64_t) {
  ArgumentReader reader(stack);
  const Arguments arguments(reader);
  const auto reserve_bytes = kTraining ? reader.take<std::optional<int64_t>>() : std::nullopt;
  const Call call(arguments);
  dispatch(call, stack, [&]<class T>(T) { return run_forward<T>(call, kTraining, reserve_bytes); });
}

void backward_kernel(StableIValue* stack, uint64_t, uint64_t) {
  ArgumentReader reader(stack);
  const Arguments arguments(reader);
  const BackwardArguments given(reader);
  reader.take<Tensor>();  // host_reserved
  const Call call(arguments);
  call.check_backward(given);
  dispatch(call, stack, [&]<class T>(T) { return run_backward<T>(call, given); });
}

std::vector<std::string> cpu_targets(std::optional<std::string> select) {
  if (select) select_target(*select);
  std::vector<std::string> names{current_target().name};
  for (const Target* target : supported_targets()) names.push_back(target->name);
  return names;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(torch_cudnnrnn, CPU, m) {
  m.impl("rnn", forward_kernel<false>);
  m.impl("rnn_forward", forward_kernel<true>);
  m.impl("rnn_backward", backward_kernel);
}

STABLE_TORCH_LIBRARY_IMPL(torch_cudnnrnn, CompositeExplicitAutograd, m) {
  m.impl("cpu_targets", TORCH_BOX(&cpu_targets));
  m.impl("cpu_force_plan", TORCH_BOX(&force_plan));
}

}  // namespace cudnnrnn::cpu
