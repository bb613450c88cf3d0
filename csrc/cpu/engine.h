// The CPU engine's entry points, for float and double. Free of torch.
#pragma once

#include <vector>

#include "pass.h"

namespace cudnnrnn::cpu {

template <class T, class Written>
struct Stack {
  const Model& model;
  const Schedule& schedule;
  Sequence<const T> input;
  std::vector<PassWeights<const T>> weights;
  States<const T> initial;
  Sequence<Written> output;          // no data in backward
  Written* reserve;                  // null in inference
  bool multiplies_bfloat16 = false;  // the matrices are in that dtype, or may be rounded to it
};

template <class T>
struct Gradients {
  Sequence<const T> output;  // no data stands for zeros
  States<const T> final;
  Sequence<T> input;  // no data when not wanted
  States<T> initial;  // also scratch, so it has data even when not wanted
  bool wants_initial = true;
  std::vector<PassWeights<T>> weights;  // empty when not wanted
};

// Backward never reads the caller's output, which may have been rounded or written to since. A cell
// with a memory gives it again from its saved values; otherwise the reserve holds a copy.
inline int64_t kept_outputs(const Model& model) {
  return model.layers - (model.info().states == 2 && !model.proj_size);
}

// Elements of reserve space per token: each pass's saved values, and the layers' outputs.
inline int64_t reserve_per_token(const Model& model) {
  return model.passes() * model.info().saved * model.hidden_size +
         kept_outputs(model) * model.output_size();
}

// Whether a bfloat16 layer's backward has its matrices' gradients whole at once. Their forms may
// then ask for bfloat16, which spares a short call most of its writing.
bool can_round_gradients(const Model& model, const Schedule& schedule);

template <class T>
void forward(const Stack<T, T>& stack, const States<T>& final, const ThreadPool& pool);

// For a stack whose matrices are packed.
void forward_frozen(const Stack<float, float>& stack, const States<float>& final,
                    const FrozenKernels& kernels, const ThreadPool& pool);

template <class T>
void backward(const Stack<T, const T>& stack, const Gradients<T>& gradients,
              const ThreadPool& pool);

}  // namespace cudnnrnn::cpu
