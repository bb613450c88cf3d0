// The CPU engine's operators.
#include "../call.h"
#include "../error.h"
#include "../registration.h"
#include "operands.h"
#include "target.h"

namespace cudnnrnn::cpu {
namespace {

Schedule schedule_of(const Call& call) {
  return {call.steps, call.batch, call.lengths, call.resets, call.packed};
}

template <class T>
std::vector<Tensor> run_forward(const Call& call, bool training,
                                std::optional<int64_t> reserve_bytes) {
  Operands<T> operands(call);
  RNN_CHECK(!reserve_bytes || *reserve_bytes == operands.reserve_bytes(),
            "reserve_bytes: expected ", operands.reserve_bytes(), ", got ", *reserve_bytes);
  const bool is_cell = call.arguments.is_cell;
  Sequence<T> output;
  if (!is_cell) output = operands.make_sequence(call.output_sizes());
  const States<T> final = operands.make_states();
  if (is_cell) output = {final.h, call.model.hidden_size};
  std::optional<Tensor> reserve;
  if (training) reserve = allocate_recycled({operands.reserve_bytes()}, aoti_torch_dtype_uint8());

  const Schedule schedule = schedule_of(call);
  T* reserve_data = reserve ? static_cast<T*>(reserve->mutable_data_ptr()) : nullptr;
  forward(operands.read_stack(schedule, output, reserve_data), final, torch_threads());

  std::vector<Tensor> results = operands.take_results();
  if (reserve) {
    results.push_back(*reserve);
    // The engine has no choices to remember, so its host_reserved is empty.
    if (!is_cell) results.push_back(allocate({0}, aoti_torch_dtype_int64(), host_device()));
  }
  return results;
}

template <class T>
std::vector<Tensor> run_backward(const Call& call, const BackwardArguments& given,
                                 bool any_strides) {
  Operands<T> operands(call);
  RNN_CHECK(given.reserve_space.numel() == operands.reserve_bytes(), "reserve_space: expected ",
            operands.reserve_bytes(), " bytes, got ", given.reserve_space.numel());
  const Tensor reserve = dense(given.reserve_space, aoti_torch_dtype_uint8(), alignof(T));

  Gradients<T> gradients;
  if (given.wants_input) gradients.input = operands.make_sequence(call.arguments.input.sizes());
  gradients.initial = operands.make_states(given.wants_states);
  gradients.wants_initial = given.wants_states;
  const Schedule schedule = schedule_of(call);
  if (given.wants_weights) {
    const bool rounds =
        call.dtype == aoti_torch_dtype_bfloat16() && can_round_gradients(call.model, schedule);
    gradients.weights.resize(call.model.passes());
    for (size_t i = 0; i < call.weight_slots.size(); ++i) {
      const WeightSlot& slot = call.weight_slots[i];
      const Tensor& weight = call.arguments.weights[i];
      // Autograd would copy a gradient that lies otherwise than its weight, slowly.
      const bool transposed = any_strides && is_transposed(weight);
      const bool is_rounded = rounds && slot.columns;
      gradients.weights[slot.pass][slot.role] =
          is_rounded ? operands.make_rounded(weight.sizes(), transposed)
                     : operands.make(weight.sizes(), true, transposed);
      gradients.weights[slot.pass].form(slot.role) = {
          transposed ? slot.rows : slot.columns, transposed,
          is_rounded ? Element::kBFloat16 : Element::kComputed};
    }
  }
  if (given.grad_output) gradients.output = operands.read_sequence(*given.grad_output);
  gradients.final = {operands.read(given.grad_h), operands.read(given.grad_c)};

  backward(operands.read_stack(schedule, Sequence<const T>{},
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
  reader.take<bool>();    // sole_user
  const bool any_strides = reader.take<bool>();
  const Call call(arguments);
  call.check_backward(given);
  dispatch(call, stack, [&]<class T>(T) { return run_backward<T>(call, given, any_strides); });
}

template <class Form>
void short_forward(StableIValue* stack, uint64_t, uint64_t) {
  ArgumentReader reader(stack);
  const Arguments arguments(reader, Form{});
  const bool training = reader.take<bool>();
  const Call call(arguments);
  dispatch(call, stack, [&]<class T>(T) { return run_forward<T>(call, training, std::nullopt); });
}

template <class Form>
void short_backward(StableIValue* stack, uint64_t, uint64_t) {
  ArgumentReader reader(stack);
  const Arguments arguments(reader, Form{});
  const BackwardArguments given(reader, Form{});
  const Call call(arguments);
  call.check_backward(given);
  dispatch(call, stack, [&]<class T>(T) { return run_backward<T>(call, given, true); });
}

std::vector<std::string> cpu_targets(std::optional<std::string> select) {
  if (select) select_target(*select);
  std::vector<std::string> names{current_target().name};
  for (const Target* target : supported_targets()) names.push_back(target->name);
  return names;
}

std::string cpu_bfloat16_multiplier() {
  const Multiplier multiplier = current_target().bfloat16_multiplier();
  if (multiplier == Multiplier::kPlain) return "float32 vectors";
  return multiplier == Multiplier::kPairs ? "AVX512-BF16" : "AMX";
}

Model plain_model(const std::string& cell, int64_t input_size, int64_t hidden_size,
                  int64_t proj_size, int64_t layers, int64_t directions) {
  RNN_CHECK(std::min({input_size, hidden_size, layers, directions}) > 0 && directions <= 2 &&
                proj_size >= 0 && proj_size <= hidden_size,
            "expected positive sizes, at most 2 directions and proj_size from 0 to hidden_size");
  checked_product("num_layers * hidden_size", {layers, hidden_size, 16});
  return {cell_named(cell), input_size, hidden_size, proj_size, layers,
          directions,       true,       false,       {}};
}

int64_t cpu_reserve_per_row(std::string cell, int64_t hidden_size, int64_t proj_size,
                            int64_t layers, int64_t directions) {
  return reserve_per_token(plain_model(cell, 1, hidden_size, proj_size, layers, directions));
}

std::vector<int64_t> cpu_split(std::string cell, int64_t steps, int64_t batch, int64_t input_size,
                               int64_t hidden_size, int64_t directions, bool backward,
                               int64_t threads) {
  RNN_CHECK(std::min({steps, batch, threads}) > 0, "expected positive steps, batch and threads");
  checked_product("steps * batch", {steps, batch});
  const Model model = plain_model(cell, input_size, hidden_size, 0, 1, directions);
  const Schedule schedule(steps, batch, {}, {}, false);
  Workload work{model, schedule, sizeof(float), 32, 1 << 20, backward};
  work.across_rows = runs_across_rows(model, schedule);
  const Split split = cheapest_split(work, threads);
  return {split.directions, split.groups, split.team};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(torch_cudnnrnn, CPU, m) {
  m.impl("rnn", guarded<forward_kernel<false>>);
  m.impl("rnn_forward", guarded<forward_kernel<true>>);
  m.impl("rnn_backward", guarded<backward_kernel>);
  m.impl("cell_forward", guarded<short_forward<Arguments::OfCell>>);
  m.impl("cell_backward", guarded<short_backward<Arguments::OfCell>>);
  m.impl("layer_forward", guarded<short_forward<Arguments::OfLayer>>);
  m.impl("layer_backward", guarded<short_backward<Arguments::OfLayer>>);
}

STABLE_TORCH_LIBRARY_IMPL(torch_cudnnrnn, CompositeExplicitAutograd, m) {
  m.impl("cpu_targets", guarded<TORCH_BOX(&cpu_targets)>);
  m.impl("cpu_bfloat16_multiplier", guarded<TORCH_BOX(&cpu_bfloat16_multiplier)>);
  m.impl("cpu_reserve_per_row", guarded<TORCH_BOX(&cpu_reserve_per_row)>);
  m.impl("cpu_split", guarded<TORCH_BOX(&cpu_split)>);
  m.impl("cpu_force_plan", guarded<TORCH_BOX(&force_plan)>);
}

}  // namespace cudnnrnn::cpu
