// The operators' schemas. Only `rnn` is public.
#include "call.h"

// Exported programs store the schema of `rnn`: it may only grow, by trailing arguments with
// defaults.
#define CALL                                                                                   \
  "Tensor input, Tensor[] states, Tensor[] weights, Tensor? batch_sizes, Tensor? lengths, "    \
  "Tensor? resets, str cell, int hidden_size, int num_layers, bool bidirectional, bool bias, " \
  "int proj_size, bool skip_input, float? clip_min, float? clip_max, bool clip_nan, str algorithm"

#define BACKWARD                                                                               \
  "Tensor output, Tensor reserve_space, Tensor? grad_output, Tensor? grad_h, Tensor? grad_c, " \
  "bool wants_input, bool wants_states, bool wants_weights"

namespace cudnnrnn {
namespace {

void check(StableIValue* stack, uint64_t, uint64_t) {
  ArgumentReader reader(stack);
  const Arguments arguments(reader);
  const Call call(arguments);
}

void check_backward(StableIValue* stack, uint64_t, uint64_t) {
  ArgumentReader reader(stack);
  const Arguments arguments(reader);
  const BackwardArguments backward(reader);
  Call(arguments).check_backward(backward);
}

}  // namespace

STABLE_TORCH_LIBRARY(torch_cudnnrnn, m) {
  // Returns the output, then the final states.
  m.def("rnn(" CALL ") -> Tensor[]");
  // Returns those, then reserve_space and host_reserved. A traced graph fixes reserve_bytes.
  m.def("rnn_forward(" CALL ", SymInt? reserve_bytes) -> Tensor[]");
  // Returns the wanted gradients: of the input, of the initial states, of the weights.
  m.def("rnn_backward(" CALL ", " BACKWARD ", Tensor host_reserved) -> Tensor[]");

  // Validation alone, for the paths that rearrange a call before any back end sees it.
  m.def("check(" CALL ") -> ()");
  m.def("check_backward(" CALL ", " BACKWARD ") -> ()");

  // Single cuDNN calls on full or packed batches, which the second library implements. Forward
  // appends a reserve space of at least reserve_bytes, unless that is None.
  m.def("cudnn_forward(" CALL ", int algo, int math_type, int? reserve_bytes) -> Tensor[]");
  m.def("cudnn_backward(" CALL ", " BACKWARD
        ", int algo, int math_type, bool keep_reserve) -> Tensor[]");

  // Returns the instruction set in use, then all that this processor runs.
  m.def("cpu_targets(str? select) -> str[]");
  m.def("cpu_force_plan(int team, int block_tokens) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(torch_cudnnrnn, CompositeExplicitAutograd, m) {
  m.impl("check", check);
  m.impl("check_backward", check_backward);
}

}  // namespace cudnnrnn
