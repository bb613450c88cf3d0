// One forward or backward pass on cuDNN, over a full or a packed batch.
#include "../error.h"
#include "lease.h"

namespace cudnnrnn::cudnn {
namespace {

cudnnDataType_t data_type(int32_t dtype) {
  if (dtype == aoti_torch_dtype_float16()) return CUDNN_DATA_HALF;
  if (dtype == aoti_torch_dtype_bfloat16()) return CUDNN_DATA_BFLOAT16;
  if (dtype == aoti_torch_dtype_float32()) return CUDNN_DATA_FLOAT;
  RNN_CHECK(dtype == aoti_torch_dtype_float64(),
            "input: expected dtype float16, bfloat16, float32 or float64, got ",
            describe_dtype(dtype));
  return CUDNN_DATA_DOUBLE;
}

struct Choice {
  explicit Choice(ArgumentReader& reader)
      : algorithm(reader.take<int64_t>()), math(reader.take<int64_t>()) {}

  int64_t algorithm, math;
};

NetworkSpec spec_of(const Call& call, const Choice& choice) {
  RNN_CHECK(call.rows > 0 && !call.arguments.lengths && !call.arguments.resets,
            "input: expected a full or packed batch that is not empty, without lengths or resets");
  RNN_CHECK(call.model.proj_size < call.model.hidden_size,
            "proj_size: expected less than hidden_size on cuDNN, got ", call.model.proj_size);
  RNN_CHECK(choice.algorithm >= 0 && choice.algorithm < CUDNN_RNN_ALGO_COUNT,
            "algo: expected a cudnnRNNAlgo_t, got ", choice.algorithm);
  RNN_CHECK(choice.math >= 0 && choice.math <= CUDNN_FMA_MATH,
            "math_type: expected a cudnnMathType_t, got ", choice.math);
  narrow(call.rows * call.model.input_size, "elements in the input");
  narrow(call.rows * call.model.directions * call.model.gate_rows(), "elements in a layer's gates");
  const auto algorithm = static_cast<cudnnRNNAlgo_t>(choice.algorithm);
  // A packed batch of equal lengths lies in memory just as a full one does.
  const bool ragged = call.rows != call.steps * call.batch;
  return {
      call.model, data_type(call.dtype),
      algorithm,  static_cast<cudnnMathType_t>(choice.math),
      ragged,     algorithm == CUDNN_RNN_ALGO_PERSIST_DYNAMIC ? static_cast<int>(call.batch) : 0};
}

std::vector<int> lengths_of(const Call& call) {
  if (call.lengths.empty()) return std::vector<int>(call.batch, static_cast<int>(call.steps));
  return {call.lengths.begin(), call.lengths.end()};
}

void* writable(const Tensor& tensor) { return tensor.mutable_data_ptr(); }

struct TempSizes {
  size_t workspace, reserve;
};

// What forward and backward both set up. Its tensors come from torch's allocator, which keeps
// them valid for the work queued on the current stream even after they are released.
class Launch {
 public:
  Launch(const Call& call, const Choice& choice)
      : call_(call),
        spec_(spec_of(call, choice)),
        lengths_(lengths_of(call)),
        x_descriptor_(spec_.type, spec_.packed, lengths_, call.model.input_size),
        y_descriptor_(spec_.type, spec_.packed, lengths_, call.model.output_size()),
        h_descriptor_(spec_.type, call.state_sizes(0)),
        c_descriptor_(spec_.type, call.state_sizes(1)),
        lease_(call.device, spec_),
        network_(lease_.network(spec_, call)) {}

  std::vector<int64_t> weight_offsets() const { return network_.weights.offsets(); }

  std::vector<Tensor> forward(std::optional<int64_t> least_reserve_bytes, bool zero_biases,
                              int64_t callers_bytes) {
    RNN_CHECK(callers_bytes >= 0 && callers_bytes % kAlignment == 0,
              "callers_bytes: expected a multiple of ", kAlignment, ", got ", callers_bytes);
    const auto mode = least_reserve_bytes ? CUDNN_FWD_MODE_TRAINING : CUDNN_FWD_MODE_INFERENCE;
    const TempSizes sizes = temp_sizes(mode);
    const Tensor workspace = bytes(sizes.workspace);
    std::vector<Tensor> results{make(call_.output_sizes())};
    const StatePointers finals = make_states(results);
    char* reserve = nullptr;
    if (least_reserve_bytes) {
      const int64_t needed = callers_bytes + sizes.reserve;
      results.push_back(bytes(std::max(needed, *least_reserve_bytes)));
      reserve = static_cast<char*>(writable(results.back())) + callers_bytes;
    }
    const void *x = read(call_.arguments.input), *weights = weight_space(zero_biases);
    const void *hx = initial_state(0), *cx = initial_state(1);

    CUDNN_CALL(cudnnRNNForward, lease_.handle(), network_.descriptor, mode,
               /*devSeqLengths=*/nullptr, x_descriptor_, x, y_descriptor_, writable(results[0]),
               h_descriptor_, hx, finals.h, c_descriptor(), cx, finals.c, network_.weights.bytes(),
               weights, sizes.workspace, writable(workspace), reserve ? sizes.reserve : 0, reserve);
    return results;
  }

  std::vector<Tensor> backward(const BackwardArguments& given, bool keep_reserve, bool as_views,
                               bool zero_biases) {
    const TempSizes sizes = temp_sizes(CUDNN_FWD_MODE_TRAINING);
    RNN_CHECK(given.reserve_space.numel() >= static_cast<int64_t>(sizes.reserve),
              "reserve_space: expected at least ", sizes.reserve, " bytes, got ",
              given.reserve_space.numel());
    const int32_t byte = aoti_torch_dtype_uint8();
    // Both calls below write to the reserve. A traced graph's is far larger than they use.
    const Tensor used = dense_view(dense(given.reserve_space, byte, kAlignment), 0,
                                   {static_cast<int64_t>(sizes.reserve)});
    const Tensor reserve = keep_reserve ? copy_of(used, byte, call_.device) : used;
    const Tensor workspace = bytes(sizes.workspace);
    const Tensor grad_input = make(call_.arguments.input.sizes());
    std::vector<Tensor> grad_states;
    const StatePointers grad_initial = make_states(grad_states);
    RNN_CHECK(given.output, "output: expected a tensor, got None");
    const void *y = read(*given.output), *weights = weight_space(zero_biases);
    const void* dy =
        read(given.grad_output ? *given.grad_output : zeroed(make(call_.output_sizes())));
    const void *hx = initial_state(0), *cx = initial_state(1);
    const void *dhy = state_or_zeros(given.grad_h, 0), *dcy = state_or_zeros(given.grad_c, 1);

    // Now, since a failure after the next call would leave a spoilt reserve to a second attempt.
    // cuDNN can only add to the gradient.
    const void* x = given.wants_weights ? read(call_.arguments.input) : nullptr;
    std::optional<Tensor> grad_space;
    if (given.wants_weights) grad_space = zeroed(network_.weights.allocate_space(call_));

    // Even when only the weights' gradients are wanted: it leaves what they need in the reserve.
    CUDNN_CALL(cudnnRNNBackwardData_v8, lease_.handle(), network_.descriptor,
               /*devSeqLengths=*/nullptr, y_descriptor_, y, dy, x_descriptor_, writable(grad_input),
               h_descriptor_, hx, dhy, grad_initial.h, c_descriptor(), cx, dcy, grad_initial.c,
               network_.weights.bytes(), weights, sizes.workspace, writable(workspace),
               sizes.reserve, writable(reserve));

    std::vector<Tensor> results;
    if (given.wants_input) results.push_back(grad_input);
    if (given.wants_states) results.insert(results.end(), grad_states.begin(), grad_states.end());
    if (!given.wants_weights) return results;

    CUDNN_CALL(cudnnRNNBackwardWeights_v8, lease_.handle(), network_.descriptor,
               CUDNN_WGRAD_MODE_ADD,
               /*devSeqLengths=*/nullptr, x_descriptor_, x, h_descriptor_, hx, y_descriptor_, y,
               network_.weights.bytes(), writable(*grad_space), sizes.workspace,
               writable(workspace), sizes.reserve, writable(reserve));
    for (Tensor& grad : network_.weights.unpack(call_, *grad_space, as_views))
      results.push_back(std::move(grad));
    return results;
  }

 private:
  struct StatePointers {
    void *h, *c;
  };

  bool has_memory() const { return call_.model.info().states == 2; }
  cudnnTensorDescriptor_t c_descriptor() const {
    return has_memory() ? static_cast<cudnnTensorDescriptor_t>(c_descriptor_) : nullptr;
  }

  // Asked on every call, since a smaller problem can need more.
  TempSizes temp_sizes(cudnnForwardMode_t mode) const {
    TempSizes sizes{};
    CUDNN_CALL(cudnnGetRNNTempSpaceSizes, lease_.handle(), network_.descriptor, mode, x_descriptor_,
               &sizes.workspace, &sizes.reserve);
    return sizes;
  }

  Tensor make(Sizes sizes) const { return allocate(sizes, call_.dtype, call_.device); }
  Tensor bytes(int64_t count) const {
    return allocate({count}, aoti_torch_dtype_uint8(), call_.device);
  }

  StatePointers make_states(std::vector<Tensor>& into) const {
    void* h = writable(into.emplace_back(make(call_.state_sizes(0))));
    return {h, has_memory() ? writable(into.emplace_back(make(call_.state_sizes(1)))) : nullptr};
  }

  const void* read(const Tensor& tensor) {
    return held_.emplace_back(dense(tensor, call_.dtype, kAlignment)).const_data_ptr();
  }

  const void* weight_space(bool zero_biases) {
    const void* in_place = network_.weights.find_in_place(call_, zero_biases);
    return in_place ? in_place : read(network_.weights.pack(call_));
  }

  // cuDNN documents null as zeros, but real zeros are what torch.nn has always sent it.
  const void* state_or_zeros(const std::optional<Tensor>& state, int index) {
    if (index >= call_.model.info().states) return nullptr;
    if (state) return read(*state);
    if (!zeros_) zeros_ = read(zeroed(make(call_.state_sizes(1))));  // c is never narrower than h
    return zeros_;
  }

  const void* initial_state(size_t index) {
    const std::vector<Tensor>& states = call_.arguments.states;
    return state_or_zeros(index < states.size() ? std::optional(states[index]) : std::nullopt,
                          index);
  }

  const Call& call_;
  const NetworkSpec spec_;
  const std::vector<int> lengths_;
  const SequenceDescriptor x_descriptor_, y_descriptor_;
  const StateDescriptor h_descriptor_, c_descriptor_;
  Lease lease_;
  const Network& network_;
  std::vector<Tensor> held_;
  const void* zeros_ = nullptr;
};

template <class Run>
StableIValue launch(const Call& call, const Choice& choice, Run run) {
  try {
    Launch launch(call, choice);
    return boxed(run(launch));
  } catch (const CudnnError& error) {
    const Model& model = call.model;
    fail(error.what(), ", for ", model.info().name, " in ", describe_dtype(call.dtype),
         " with steps=", call.steps, ", batch=", call.batch, ", input_size=", model.input_size,
         ", hidden_size=", model.hidden_size, ", proj_size=", model.proj_size,
         ", num_layers=", model.layers, ", directions=", model.directions, ", algorithm='",
         call.arguments.algorithm, "'");
  }
}

}  // namespace

void forward_kernel(StableIValue* stack, uint64_t, uint64_t) {
  ArgumentReader reader(stack);
  const Arguments arguments(reader);
  const Choice choice(reader);
  const auto reserve_bytes = reader.take<std::optional<int64_t>>();
  const bool zero_biases = reader.take<bool>();
  const auto callers_bytes = reader.take<int64_t>();
  stack[0] = launch(Call(arguments), choice, [&](Launch& it) {
    return it.forward(reserve_bytes, zero_biases, callers_bytes);
  });
}

void backward_kernel(StableIValue* stack, uint64_t, uint64_t) {
  ArgumentReader reader(stack);
  const Arguments arguments(reader);
  const BackwardArguments given(reader);
  const Choice choice(reader);
  const bool keep_reserve = reader.take<bool>(), as_views = reader.take<bool>();
  const bool zero_biases = reader.take<bool>();
  const Call call(arguments);
  call.check_backward(given);
  stack[0] = launch(call, choice, [&](Launch& it) {
    return it.backward(given, keep_reserve, as_views, zero_biases);
  });
}

void weight_offsets_kernel(StableIValue* stack, uint64_t, uint64_t) {
  ArgumentReader reader(stack);
  const Arguments arguments(reader);
  const Choice choice(reader);
  stack[0] = launch(Call(arguments), choice, [](Launch& it) { return it.weight_offsets(); });
}

}  // namespace cudnnrnn::cudnn
