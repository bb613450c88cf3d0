// Takes a call through its layers, inside one parallel region.
#include "engine.h"

#include <algorithm>

#include "crew.h"
#include "partial_gradients.h"
#include "platform.h"
#include "target.h"

namespace cudnnrnn::cpu {
namespace {

template <class T>
void copy_or_zero(const T* source, int64_t count, T* destination) {
  if (source) {
    std::copy_n(source, count, destination);
  } else {
    std::fill_n(destination, count, T{0});
  }
}

// Copies the states of some slots, in every pass.
template <class T>
void copy_states(const Model& model, const Schedule& schedule, Range slots,
                 const States<const T>& source, const States<T>& destination) {
  // All the slots are all the sequences, in one run of rows.
  const int64_t run = slots.size() == schedule.batch() ? slots.size() : 1;
  const auto copy_rows = [&](const T* from, T* to, int64_t row, int64_t width) {
    if (to) copy_or_zero(from ? from + row * width : nullptr, run * width, to + row * width);
  };
  for (int64_t pass = 0; pass < model.passes(); ++pass) {
    for (int64_t slot = slots.begin; slot < slots.end; slot += run) {
      const int64_t row = pass * schedule.batch() + (run > 1 ? 0 : schedule.sequence(slot));
      copy_rows(source.h, destination.h, row, model.state_size());
      copy_rows(source.c, destination.c, row, model.hidden_size);
    }
  }
}

// Zeroes the padding of every `stride`-th step from `first` on.
template <class T>
void zero_padding(const Schedule& schedule, const Sequence<T>& sequence, int64_t width,
                  int64_t first = 0, int64_t stride = 1) {
  if (!sequence.data || sequence.packed) return;
  if (schedule.tokens() == schedule.padded_steps() * schedule.batch()) return;
  for (int64_t t = first; t < schedule.padded_steps(); t += stride) {
    for (int64_t slot = schedule.running(t); slot < schedule.batch(); ++slot) {
      std::fill_n(sequence.at(schedule, t, slot), width, T{0});
    }
  }
}

// Two buffers that the layers between input and output use in turn.
template <class T>
class LayerBuffers {
 public:
  void carve(Carver& carver, const Model& model, const Schedule& schedule) {
    width_ = model.output_size();
    for (int64_t i = 0; i < std::min<int64_t>(model.layers - 1, 2); ++i) {
      buffers_[i] = carver.take<T>(schedule.tokens() * width_);
    }
  }
  Sequence<T> above(int64_t layer) const { return {buffers_[layer % 2], width_}; }

 private:
  T* buffers_[2] = {};
  int64_t width_ = 0;
};

// The reserve holds every pass's saved values, then the outputs of the layers.
template <class T, class Written>
Sequence<Written> saved_values(const Stack<T, Written>& stack, int64_t pass) {
  const int64_t width = stack.model.info().saved * stack.model.hidden_size;
  return {stack.reserve ? stack.reserve + pass * stack.schedule.tokens() * width : nullptr, width};
}

template <class T, class Written>
Sequence<Written> saved_output(const Stack<T, Written>& stack, int64_t layer) {
  const int64_t width = stack.model.output_size();
  Written* outputs = saved_values(stack, stack.model.passes()).data;
  return {outputs + layer * stack.schedule.tokens() * width, width};
}

template <class T, class Written>
bool keeps_output(const Stack<T, Written>& stack, int64_t layer) {
  return stack.reserve && layer < kept_outputs(stack.model);
}

// `inner_output(layer)` says where a layer has its output, unless that is only the caller's.
template <class T, class Written, class InnerOutput>
Pass<T, Written> describe_pass(const Stack<T, Written>& stack, int64_t layer, int64_t direction,
                               const T* zeros, InnerOutput inner_output) {
  const Model& model = stack.model;
  const int64_t pass = layer * model.directions + direction;
  const bool inner = layer + 1 < model.layers || keeps_output(stack, layer);
  const Sequence<Written> output = inner ? inner_output(layer) : stack.output;
  return {direction == 1,
          layer ? inner_output(layer - 1).read_only() : stack.input,
          output.from_column(direction * model.state_size()),
          stack.weights[pass],
          stack.initial.of_pass(model, stack.schedule.batch(), pass),
          saved_values(stack, pass),
          zeros};
}

template <class T>
const T* carve_zeros(Carver& carver, const Model& model) {
  T* zeros = carver.take<T>(model.hidden_size);
  if (zeros) std::fill_n(zeros, model.hidden_size, T{0});
  return zeros;
}

Multiplier bfloat16_multiplier(const Target& target, const Model& model, const Schedule& schedule) {
  return repays_bfloat16(model, schedule) ? target.bfloat16_multiplier() : Multiplier::kPlain;
}

template <class T>
struct Choice {
  Workload work;
  CellKernels<T> kernels;
};

template <class T, class Written>
Choice<T> choose_kernels(const Stack<T, Written>& stack) {
  const Model& model = stack.model;
  const Target& target = current_target();
  Workload work{model,
                stack.schedule,
                sizeof(T),
                target.vector_bytes,
                private_cache_bytes(),
                std::is_const_v<Written>};
  if constexpr (std::is_same_v<T, float>) {
    if (stack.multiplies_bfloat16) {
      work.multiplier = bfloat16_multiplier(target, model, stack.schedule);
    }
    if (work.multiplier == Multiplier::kPairs) return {work, target.on_pairs(model.cell)};
    if (work.multiplier == Multiplier::kTiles) return {work, target.on_tiles(model.cell)};
  }
  work.across_rows = runs_across_rows(model, stack.schedule);
  return {work, target.kernels<T>(model.cell, work.across_rows)};
}

// The kernels that run across rows take plain floats, and add each product up in one run.
bool frozen_runs_across_rows(const Stack<float, float>& stack) {
  const auto is_in_floats = [](const PassWeights<const float>& pass) {
    return pass.form(WeightRole::kInput).packed->unpack &&
           pass.form(WeightRole::kRecurrent).packed->unpack;
  };
  return runs_across_rows(stack.model, stack.schedule) &&
         stack.model.input_size <= frozen::kLongestFloatRun &&
         std::ranges::all_of(stack.weights, is_in_floats);
}

template <class T>
bool try_forward(const Stack<T, T>& stack, const States<T>& final, const Workload& work,
                 Kernel<ForwardPass<T>> kernel, const ThreadPool& pool) {
  const Model& model = stack.model;
  const Schedule& schedule = stack.schedule;
  Crew<ForwardPass<T>> crew(work, pool.threads, kernel);
  const T* zeros = nullptr;
  LayerBuffers<T> buffers;
  crew.allocate([&](Carver& carver) {
    zeros = carve_zeros<T>(carver, model);
    if (!stack.reserve) buffers.carve(carver, model, schedule);
  });
  const auto inner_output = [&](int64_t layer) {
    return stack.reserve ? saved_output(stack, layer) : buffers.above(layer);
  };

  return run_together(pool, crew.threads(), [&](int64_t thread) {
    for (int64_t layer = 0; layer < model.layers; ++layer) {
      if (layer) crew.meet_all();
      const bool copies = layer + 1 == model.layers && keeps_output(stack, layer);
      crew.run_layer(thread, layer, [&](int64_t direction, int64_t) {
        return ForwardPass<T>{
            describe_pass(stack, layer, direction, zeros, inner_output),
            final.of_pass(model, schedule.batch(), layer * model.directions + direction),
            copies ? stack.output.from_column(direction * model.state_size()) : Sequence<T>{}};
      });
    }
    zero_padding(schedule, stack.output, model.output_size(), thread, crew.threads());
  });
}

template <class T>
bool try_backward(const Stack<T, const T>& stack, const Gradients<T>& gradients,
                  const ThreadPool& pool) {
  const Model& model = stack.model;
  const Schedule& schedule = stack.schedule;
  Choice<T> choice = choose_kernels(stack);
  choice.work.in_one_block =
      !gradients.weights.empty() &&
      gradients.weights[0].form(WeightRole::kRecurrent).element == Element::kBFloat16;
  Crew<BackwardPass<T>> crew(choice.work, pool.threads, choice.kernels.backward);
  const T* zeros = nullptr;
  LayerBuffers<T> buffers;
  PartialGradients<T> partial(model, schedule, gradients, crew.split().groups);
  crew.allocate([&](Carver& carver) {
    zeros = carve_zeros<T>(carver, model);
    buffers.carve(carver, model, schedule);
    partial.carve(carver);
  });
  const auto inner_output = [&](int64_t layer) { return saved_output(stack, layer); };

  return run_together(pool, crew.threads(), [&](int64_t thread) {
    zero_padding(schedule, gradients.input, model.input_size, thread, crew.threads());
    for (int64_t layer = model.layers - 1; layer >= 0; --layer) {
      const Sequence<const T> grad_output =
          layer + 1 == model.layers ? gradients.output : buffers.above(layer).read_only();
      const Sequence<T> grad_input = layer ? buffers.above(layer - 1) : gradients.input;
      crew.run_layer(thread, layer, [&](int64_t direction, int64_t group) {
        const int64_t pass = layer * model.directions + direction;
        return BackwardPass<T>{describe_pass(stack, layer, direction, zeros, inner_output),
                               grad_output.from_column(direction * model.state_size()),
                               partial.input(layer, direction, grad_input),
                               gradients.initial.of_pass(model, schedule.batch(), pass),
                               partial.weights(layer, direction, group),
                               gradients.wants_initial};
      });
      crew.meet_all();
      partial.add_up(crew, thread, layer, grad_input);
      if (layer) crew.meet_all();
    }
  });
}

template <class T>
void run_forward(const Stack<T, T>& stack, const States<T>& final, const Workload& work,
                 Kernel<ForwardPass<T>> kernel, const ThreadPool& pool) {
  const Schedule& schedule = stack.schedule;
  copy_states(stack.model, schedule, {schedule.running(0), schedule.batch()}, stack.initial, final);
  if (schedule.tokens() == 0) {
    zero_padding(schedule, stack.output, stack.model.output_size());
  } else if (!try_forward(stack, final, work, kernel, pool)) {
    try_forward(stack, final, work, kernel, kCallingThread);
  }
}

}  // namespace

bool can_round_gradients(const Model& model, const Schedule& schedule) {
  constexpr int64_t kMostTokens = 128;
  return schedule.tokens() <= kMostTokens &&
         bfloat16_multiplier(current_target(), model, schedule) == Multiplier::kPairs;
}

template <class T>
void forward(const Stack<T, T>& stack, const States<T>& final, const ThreadPool& pool) {
  const Choice<T> choice = choose_kernels(stack);
  run_forward(stack, final, choice.work, choice.kernels.forward, pool);
}

void forward_frozen(const Stack<float, float>& stack, const States<float>& final,
                    const FrozenKernels& kernels, const ThreadPool& pool) {
  const BusySpell spell;
  const Workload work{stack.model,
                      stack.schedule,
                      sizeof(float),
                      kernels.vector_bytes,
                      private_cache_bytes(),
                      false,
                      stack.weights[0].form(WeightRole::kRecurrent).packed->element_bytes,
                      spell.is_young(),
                      Multiplier::kPlain,
                      frozen_runs_across_rows(stack)};
  const CellKind cell = stack.model.cell;
  run_forward(stack, final, work,
              work.across_rows ? current_target().kernels<float>(cell, true).forward
                               : kernels.loop_for(cell),
              pool);
}

template <class T>
void backward(const Stack<T, const T>& stack, const Gradients<T>& gradients,
              const ThreadPool& pool) {
  const Schedule& schedule = stack.schedule;
  copy_states(stack.model, schedule, {0, schedule.batch()}, gradients.final, gradients.initial);
  if (schedule.tokens() == 0) {
    zero_padding(schedule, gradients.input, stack.model.input_size);
    if (gradients.weights.empty()) return;
    for (const WeightSlot& slot : stack.model.weight_slots()) {
      std::fill_n(gradients.weights[slot.pass][slot.role], slot.size(), T{0});
    }
  } else if (!try_backward(stack, gradients, pool)) {
    try_backward(stack, gradients, kCallingThread);
  }
}

template void forward(const Stack<float, float>&, const States<float>&, const ThreadPool&);
template void forward(const Stack<double, double>&, const States<double>&, const ThreadPool&);
template void backward(const Stack<float, const float>&, const Gradients<float>&,
                       const ThreadPool&);
template void backward(const Stack<double, const double>&, const Gradients<double>&,
                       const ThreadPool&);

}  // namespace cudnnrnn::cpu
