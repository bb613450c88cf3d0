// The backward time loop: one thread's slots and hidden units, for one layer and direction.
//
// Each step needs one product, for the gradient of the previous h. The gradients of the gates
// gather in a block, from which those of the input and the weights come as large products.
#pragma once

#include "../cells/cell.h"
#include "linear.h"
#include "weight_gradient.h"

namespace cudnnrnn::cpu::RNN_TARGET {

template <class T, class Cell, class Product = Linear<T>, class OfMatrix = MatrixGradient<T>>
class BackwardLoop {
 public:
  using PassType = BackwardPass<T>;

  BackwardLoop(const Worker& worker, Carver& own, Carver& team)
      : worker_(worker),
        model_(worker.model),
        schedule_(worker.schedule),
        block_tokens_(worker.plan.block_tokens),
        input_size_(model_.layer_input_size(worker.layer)),
        has_input_matrix_(model_.has_input_matrix(worker.layer)),
        units_(worker.slice(model_.hidden_size)),
        outputs_(worker.slice(model_.state_size())),
        inputs_(worker.slice(input_size_)),
        input_weights_(own, 1, has_input_matrix_ ? inputs_ : Range{}, model_.gate_rows(),
                       worker.plan.group_tokens, block_tokens_),
        recurrent_weights_(own, 1, outputs_, model_.gate_rows(), worker.plan.group_tokens,
                           worker.plan.chunk_slots),
        projection_weights_(own, 1, model_.proj_size ? units_ : Range{}, model_.proj_size,
                            worker.plan.group_tokens, worker.plan.chunk_slots),
        grad_from_input_(team, own, block_tokens_, model_.gate_rows()),
        grad_from_state_(Cell::kSplitsProducts
                             ? RowBuffer<T>(team, own, block_tokens_, model_.gate_rows())
                             : grad_from_input_),
        grad_projected_(team, own, if_projected(block_tokens_), model_.proj_size),
        unprojected_(team, own, if_projected(block_tokens_), model_.hidden_size),
        rebuilt_h_(team, own, Cell::kHasMemory && !model_.proj_size ? block_tokens_ : 0,
                   model_.hidden_size),
        grad_unprojected_(own, own, if_projected(worker.plan.chunk_slots), units_.size()),
        input_gradient_(
            own, {Cell::kGates, model_.hidden_size, units_, has_input_matrix_ ? input_size_ : 0},
            block_tokens_),
        recurrent_gradient_(own, {Cell::kGates, model_.hidden_size, units_, model_.state_size()},
                            block_tokens_),
        projection_gradient_(own, {1, 0, outputs_, if_projected(model_.hidden_size)},
                             block_tokens_),
        source_rows_(own.take<const T*>(block_tokens_)),
        result_rows_(own.take<T*>(block_tokens_)) {}

  void run(const PassType& pass) {
    prepare(pass);
    worker_.for_each_chunk([&](Range slots) {
      const Walk walk(schedule_, slots, !pass.reverse);
      for (Range block; block.end < walk.steps();) {
        block = walk.block(block.end, block_tokens_);
        for (int64_t position = block.begin, token = 0; position < block.end; ++position) {
          const int64_t t = walk.time(position);
          step(pass, t, walk.running(t), token);
          if (pass.wants_initial || position + 1 < walk.steps())
            carry_back(pass, t, walk.running(t), token);
          token += walk.running(t).size();
        }
        if (pass.grad_input.data) write_input_gradients(pass, walk, block);
        if (pass.grad_weights[WeightRole::kRecurrent]) add_weight_gradients(pass, walk, block);
        worker_.meet_team();  // the next block overwrites what the others may still be reading
      }
    });
    if (!Cell::kSplitsProducts)
      input_gradient_.copy_bias_to(pass.grad_weights[WeightRole::kRecurrentBias]);
  }

 private:
  int64_t if_projected(int64_t size) const { return model_.proj_size ? size : 0; }

  void prepare(const PassType& pass) {
    using enum WeightRole;
    const auto set_transposed = [&](Product& linear, WeightRole role) {
      linear.set_weights(pass.weights[role], pass.weights.form(role).flipped());
    };
    if (has_input_matrix_ && pass.grad_input.data) set_transposed(input_weights_, kInput);
    set_transposed(recurrent_weights_, kRecurrent);
    if (model_.proj_size) set_transposed(projection_weights_, kProjection);

    const PassWeights<T>& grads = pass.grad_weights;
    if (!grads[kRecurrent]) return;
    input_gradient_.bind(grad_from_input_, grads[kInput], grads.form(kInput), grads[kInputBias]);
    recurrent_gradient_.bind(grad_from_state_, grads[kRecurrent], grads.form(kRecurrent),
                             Cell::kSplitsProducts ? grads[kRecurrentBias] : nullptr);
    projection_gradient_.bind(grad_projected_, grads[kProjection], grads.form(kProjection),
                              nullptr);
  }

  // The gradients that flow back through time live in the rows of the initial states' gradients.
  T* carried_h(const PassType& pass, int64_t slot) const {
    return pass.grad_states.h + schedule_.sequence(slot) * model_.state_size() + outputs_.begin;
  }
  T* carried_c(const PassType& pass, int64_t slot) const {
    return pass.grad_states.c + schedule_.sequence(slot) * model_.hidden_size + units_.begin;
  }
  const T* grad_output(const PassType& pass, int64_t t, int64_t slot) const {
    return pass.grad_output.data ? pass.grad_output.at(schedule_, t, slot) + outputs_.begin
                                 : pass.zeros;
  }

  void step(const PassType& pass, int64_t t, Range slots, int64_t first_token) {
    if (model_.proj_size) undo_projection(pass, t, slots, first_token);
    apply_cell(pass, t, slots, first_token);
    if (rebuilds_output(pass)) rebuild_previous_h(pass, t, slots, first_token);
    worker_.meet_team();
  }

  void carry_back(const PassType& pass, int64_t t, Range slots, int64_t first_token) {
    for (int64_t i = 0; i < slots.size(); ++i) result_rows_[i] = carried_h(pass, slots.begin + i);
    recurrent_weights_.apply(grad_from_state_.rows(first_token), slots.size(), result_rows_,
                             Cell::kCarriesOutput);
    for (int64_t slot = slots.begin; slot < slots.end; ++slot) {
      if (schedule_.origin(t, slot, pass.reverse) != Origin::kReset) continue;
      std::fill_n(carried_h(pass, slot), outputs_.size(), T{0});
      if (Cell::kHasMemory) std::fill_n(carried_c(pass, slot), units_.size(), T{0});
    }
  }

  void undo_projection(const PassType& pass, int64_t t, Range slots, int64_t first_token) {
    for (int64_t i = 0; i < slots.size(); ++i) {
      add_rows(carried_h(pass, slots.begin + i), grad_output(pass, t, slots.begin + i),
               outputs_.size(), grad_projected_[first_token + i] + outputs_.begin);
    }
    worker_.meet_team();
    projection_weights_.apply(grad_projected_.rows(first_token), slots.size(),
                              grad_unprojected_.rows());
  }

  void apply_cell(const PassType& pass, int64_t t, Range slots, int64_t first_token) {
    const CellOptions<T> options(model_);
    const int64_t hidden = model_.hidden_size, first = units_.begin;
    const bool projected = model_.proj_size > 0;

    for (int64_t i = 0; i < slots.size(); ++i) {
      const int64_t slot = slots.begin + i, token = first_token + i;
      const T* saved = Cell::kSaved ? pass.saved.at(schedule_, t, slot) : nullptr;
      const T* h = Cell::kHasMemory ? nullptr : pass.output.at(schedule_, t, slot);
      const T *previous_h = nullptr, *previous_c = nullptr;
      T* grad_c = nullptr;
      if constexpr (Cell::kCarriesOutput) previous_h = pass.previous_h(model_, schedule_, t, slot);
      if constexpr (Cell::kHasMemory) {
        previous_c = pass.previous(schedule_, t, slot, pass.saved, pass.initial.c, hidden);
        grad_c = carried_c(pass, slot);
      }
      T* grad_h = projected ? grad_unprojected_[i] : carried_h(pass, slot);
      const T* grad_above = projected ? pass.zeros : grad_output(pass, t, slot);
      T *grad_from_input = grad_from_input_[token], *grad_from_state = grad_from_state_[token];
      T* unprojected = projected ? unprojected_[token] : nullptr;
      prefetch_step_after(pass, t, slot);

      for_each_vector<T>(units_.size(), [&](int64_t offset, auto extent) RNN_INLINE_LAMBDA {
        const int64_t unit = first + offset;
        BackwardStep<Vec<T>, Cell> s{};
        RNN_UNROLL
        for (int k = 0; k < Cell::kSaved; ++k) s.saved[k] = load(saved + k * hidden + unit, extent);
        s.grad_h = load(grad_h + offset, extent) + load(grad_above + offset, extent);
        if constexpr (Cell::kCarriesOutput) s.previous_h = load(previous_h + unit, extent);
        if constexpr (Cell::kHasMemory) {
          s.previous_c = load(previous_c + unit, extent);
          s.grad_c = load(grad_c + offset, extent);
        } else {
          s.h = load(h + unit, extent);
        }

        Cell::backward(s, options);

        RNN_UNROLL
        for (int gate = 0; gate < Cell::kGates; ++gate) {
          store(grad_from_input + gate * hidden + unit, s.grad_from_input[gate], extent);
          if constexpr (Cell::kSplitsProducts) {
            store(grad_from_state + gate * hidden + unit, s.grad_from_state[gate], extent);
          }
        }
        if constexpr (Cell::kCarriesOutput) store(grad_h + offset, s.grad_previous_h, extent);
        if constexpr (Cell::kHasMemory) {
          store(grad_c + offset, s.grad_previous_c, extent);
          if (unprojected) store(unprojected + unit, s.h, extent);
        }
      });
    }
  }

  static bool rebuilds_output(const PassType& pass) {
    return Cell::kHasMemory && !pass.output.data && pass.grad_weights[WeightRole::kRecurrent];
  }

  void rebuild_previous_h(const PassType& pass, int64_t t, Range slots, int64_t first_token) {
    if constexpr (Cell::kHasMemory) {
      for (int64_t slot = slots.begin; slot < slots.end; ++slot) {
        if (schedule_.origin(t, slot, pass.reverse) != Origin::kNeighbour) continue;
        const T* c = pass.saved.at(schedule_, pass.reverse ? t + 1 : t - 1, slot) + units_.begin;
        output_row<Cell>(c, c + (Cell::kSaved - 1) * model_.hidden_size, units_.size(),
                         rebuilt_h_[first_token + slot - slots.begin] + units_.begin);
      }
    }
  }

  // A step's rows lie too far from the last one's for the processor to guess them.
  RNN_INLINE void prefetch_step_after(const PassType& pass, int64_t t, int64_t slot) const {
    const int64_t direction = pass.reverse ? 1 : -1, next = t + direction;
    const int64_t after_next = next + direction, length = schedule_.length(slot);
    if (after_next < 0 || after_next >= length) return;
    for (int k = 0; k < Cell::kSaved; ++k) {
      const int64_t step =
          Cell::kHasMemory && (k == 0 || k + 1 == Cell::kSaved) ? after_next : next;
      prefetch_row(pass.saved.at(schedule_, step, slot) + k * model_.hidden_size + units_.begin,
                   units_.size());
    }
    if (pass.grad_weights[WeightRole::kInput])
      prefetch_row(pass.input.at(schedule_, t, slot), input_size_);
    prefetch_row(grad_output(pass, next, slot), outputs_.size());
    if (pass.output.data)
      prefetch_row(pass.output.at(schedule_, after_next, slot) + outputs_.begin, outputs_.size());
  }

  void write_input_gradients(const PassType& pass, const Walk& walk, Range block) {
    const int64_t tokens = walk.for_each_token(block, [&](int64_t i, int64_t t, int64_t slot) {
      result_rows_[i] = pass.grad_input.at(schedule_, t, slot) + inputs_.begin;
    });
    if (has_input_matrix_) {
      return input_weights_.apply(grad_from_input_.rows(), tokens, result_rows_);
    }
    for (int64_t i = 0; i < tokens; ++i) {
      for (int gate = 0; gate < Cell::kGates; ++gate) {
        add_rows(grad_from_input_[i] + gate * model_.hidden_size + inputs_.begin,
                 gate ? result_rows_[i] : pass.zeros, inputs_.size(), result_rows_[i]);
      }
    }
  }

  void add_weight_gradients(const PassType& pass, const Walk& walk, Range block) {
    const int64_t tokens = walk.for_each_token(block, [&](int64_t i, int64_t t, int64_t slot) {
      source_rows_[i] = pass.input.at(schedule_, t, slot);
    });
    input_gradient_.add_block(source_rows_, tokens);
    walk.for_each_token(block, [&](int64_t i, int64_t t, int64_t slot) {
      const bool rebuilt =
          rebuilds_output(pass) && schedule_.origin(t, slot, pass.reverse) == Origin::kNeighbour;
      source_rows_[i] = rebuilt ? rebuilt_h_[i] : pass.previous_h(model_, schedule_, t, slot);
    });
    recurrent_gradient_.add_block(source_rows_, tokens);
    if (model_.proj_size) projection_gradient_.add_block(unprojected_.rows(), tokens);
  }

  const Worker& worker_;
  const Model& model_;
  const Schedule& schedule_;
  const int64_t block_tokens_, input_size_;
  const bool has_input_matrix_;
  const Range units_, outputs_, inputs_;  // this thread's columns of the gates, of h and of x
  Product input_weights_, recurrent_weights_, projection_weights_;
  RowBuffer<T> grad_from_input_, grad_from_state_, grad_projected_, unprojected_, rebuilt_h_,
      grad_unprojected_;
  WeightGradient<T, OfMatrix> input_gradient_, recurrent_gradient_, projection_gradient_;
  const T** source_rows_;
  T** result_rows_;
};

}  // namespace cudnnrnn::cpu::RNN_TARGET
