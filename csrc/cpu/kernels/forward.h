// The forward time loop: one thread's slots and hidden units, for one layer and direction.
#pragma once

#include "../cells/cell.h"
#include "linear.h"

namespace cudnnrnn::cpu::RNN_TARGET {

template <class T, class Cell, class Product = Linear<T>>
class ForwardLoop {
 public:
  using PassType = ForwardPass<T>;

  ForwardLoop(const Worker& worker, Carver& own, Carver& team)
      : worker_(worker),
        model_(worker.model),
        schedule_(worker.schedule),
        plan_(worker.plan),
        units_(worker.slice(model_.hidden_size)),
        outputs_(worker.slice(model_.state_size())),
        has_input_matrix_(model_.has_input_matrix(worker.layer)),
        input_(own, Cell::kGates, has_input_matrix_ ? units_ : Range{},
               model_.layer_input_size(worker.layer), plan_.group_tokens, plan_.block_tokens),
        recurrent_(own, Cell::kGates, units_, model_.state_size(), plan_.group_tokens,
                   plan_.chunk_slots),
        projection_(own, 1, model_.proj_size ? outputs_ : Range{}, model_.hidden_size,
                    plan_.group_tokens, plan_.chunk_slots),
        from_input_(own, own, plan_.block_tokens,
                    Product::result_width(Cell::kGates, units_.size())),
        from_state_(own, own, plan_.chunk_slots,
                    Product::result_width(Cell::kGates, units_.size())),
        unprojected_(team, own, model_.proj_size ? plan_.chunk_slots : 0, model_.hidden_size),
        padded_(own, own, Product::kWritesPadding && model_.proj_size ? plan_.chunk_slots : 0,
                Product::result_width(1, outputs_.size())),
        input_rows_(own.take<const T*>(plan_.block_tokens)),
        previous_h_(own.take<const T*>(plan_.chunk_slots)),
        projected_rows_(own.take<T*>(plan_.chunk_slots)) {}

  void run(const PassType& pass) {
    using enum WeightRole;
    const PassWeights<const T>& weights = pass.weights;
    const int64_t hidden = model_.hidden_size;
    if (has_input_matrix_) {
      input_.set_weights(weights[kInput], weights.form(kInput), weights[kInputBias], hidden);
    }
    recurrent_.set_weights(weights[kRecurrent], weights.form(kRecurrent), weights[kRecurrentBias],
                           hidden);
    if (model_.proj_size) projection_.set_weights(weights[kProjection], weights.form(kProjection));

    worker_.for_each_chunk([&](Range slots) {
      const Walk walk(schedule_, slots, pass.reverse);
      for (Range block; block.end < walk.steps();) {
        block = walk.block(block.end, plan_.block_tokens);
        multiply_inputs(pass, walk, block);
        for (int64_t position = block.begin, token = 0; position < block.end; ++position) {
          const int64_t t = walk.time(position);
          step(pass, t, walk.running(t), token);
          if (pass.output_copy.data) copy_outputs(pass, t, walk.running(t));
          token += walk.running(t).size();
        }
      }
      write_final_states(pass, slots);
    });
  }

 private:
  // Where c goes: into the reserve, or in inference straight into the final state at every step.
  Sequence<T> memory(const PassType& pass) const {
    return pass.saved.data ? pass.saved : Sequence<T>{pass.final.c, model_.hidden_size, 0, false};
  }

  void multiply_inputs(const PassType& pass, const Walk& walk, Range block) {
    const int64_t tokens = walk.for_each_token(block, [&](int64_t i, int64_t t, int64_t slot) {
      input_rows_[i] = pass.input.at(schedule_, t, slot);
    });
    if (has_input_matrix_) return input_.apply(input_rows_, tokens, from_input_.rows());

    for (int gate = 0; gate < Cell::kGates; ++gate) {
      const T* bias = model_.bias ? pass.weights[WeightRole::kInputBias] + gate * model_.hidden_size
                                  : pass.zeros;
      const int64_t width = units_.size(), run = Product::adjacent_units(width);
      for (int64_t i = 0; i < tokens; ++i) {
        for (int64_t unit = 0; unit < width; unit += run) {
          add_rows(input_rows_[i] + units_.begin + unit, bias + units_.begin + unit,
                   std::min(run, width - unit),
                   from_input_[i] + Product::column(Cell::kGates, width, gate, unit));
        }
      }
    }
  }

  void step(const PassType& pass, int64_t t, Range slots, int64_t first_token) {
    for (int64_t i = 0; i < slots.size(); ++i) {
      previous_h_[i] = pass.previous_h(model_, schedule_, t, slots.begin + i);
    }
    recurrent_.apply(previous_h_, slots.size(), from_state_.rows());
    if (pass.saved.data) {
      apply_cell<true>(pass, t, slots, first_token);
    } else {
      apply_cell<false>(pass, t, slots, first_token);
    }
    worker_.meet_team();
    if (!model_.proj_size) return;

    for (int64_t i = 0; i < slots.size(); ++i) {
      projected_rows_[i] = pass.output.at(schedule_, t, slots.begin + i) + outputs_.begin;
    }
    projection_.apply(unprojected_.rows(), slots.size(),
                      Product::kWritesPadding ? padded_.rows() : projected_rows_);
    for (int64_t i = 0; Product::kWritesPadding && i < slots.size(); ++i) {
      copy_row(padded_[i], outputs_.size(), projected_rows_[i]);
    }
    worker_.meet_team();
  }

  template <class Extent>
  static RNN_INLINE ForwardStep<Vec<T>, Cell> load_products(const T* from_input,
                                                            const T* from_state, int64_t width,
                                                            int64_t offset, Extent extent) {
    ForwardStep<Vec<T>, Cell> s{};
    RNN_UNROLL
    for (int gate = 0; gate < Cell::kGates; ++gate) {
      const int64_t column = Product::column(Cell::kGates, width, gate, offset);
      s.from_input[gate] = load(from_input + column, extent);
      s.from_state[gate] = load(from_state + column, extent);
    }
    return s;
  }

  RNN_INLINE void activate(int64_t token, int64_t row) const {
    const T* const from_input = from_input_[token];
    T* const from_state = from_state_[row];
    const int64_t width = units_.size();
    for_each_vector<T>(width, [&](int64_t offset, auto extent) RNN_INLINE_LAMBDA {
      auto s = load_products(from_input, from_state, width, offset, extent);
      activate_gates(s);
      RNN_UNROLL
      for (int gate = 0; gate < Cell::kActivated; ++gate) {
        store(from_state + Product::column(Cell::kGates, width, gate, offset), s.from_state[gate],
              extent);
      }
    });
  }

  template <bool kTraining>
  void apply_cell(const PassType& pass, int64_t t, Range slots, int64_t first_token) {
    constexpr int kKept = kTraining ? Cell::kSaved : Cell::kHasMemory;
    const CellOptions<T> options(model_);
    const Sequence<T> kept_values = memory(pass);
    const int64_t hidden = model_.hidden_size, first = units_.begin, width = units_.size();

    // A row ahead, so that no row has to wait for its own gates.
    activate(first_token, 0);
    for (int64_t i = 0; i < slots.size(); ++i) {
      if (i + 1 < slots.size()) activate(first_token + i + 1, i + 1);
      const int64_t slot = slots.begin + i;
      const T *from_input = from_input_[first_token + i], *from_state = from_state_[i];
      const T *previous_h = previous_h_[i], *previous_c = nullptr;
      if constexpr (Cell::kHasMemory) {
        previous_c = pass.previous(schedule_, t, slot, kept_values, pass.initial.c, hidden);
      }
      T* h = model_.proj_size ? unprojected_[i] : pass.output.at(schedule_, t, slot);
      T* kept = kKept ? kept_values.at(schedule_, t, slot) : nullptr;

      for_each_vector<T>(width, [&](int64_t offset, auto extent) RNN_INLINE_LAMBDA {
        const int64_t unit = first + offset;
        auto s = load_products(from_input, from_state, width, offset, extent);
        if constexpr (Cell::kCarriesOutput) s.previous_h = load(previous_h + unit, extent);
        if constexpr (Cell::kHasMemory) s.previous_c = load(previous_c + unit, extent);
        Cell::forward(s, options);
        store(h + unit, s.h, extent);
        RNN_UNROLL
        for (int k = 0; k < kKept; ++k) store(kept + k * hidden + unit, s.saved[k], extent);
      });
    }
  }

  void copy_outputs(const PassType& pass, int64_t t, Range slots) const {
    for (int64_t slot = slots.begin; slot < slots.end; ++slot) {
      copy_row(pass.output.at(schedule_, t, slot) + outputs_.begin, outputs_.size(),
               pass.output_copy.at(schedule_, t, slot) + outputs_.begin);
    }
  }

  void write_final_states(const PassType& pass, Range slots) const {
    for (int64_t slot = slots.begin; slot < slots.end; ++slot) {
      const int64_t t = pass.reverse ? 0 : schedule_.length(slot) - 1;
      const int64_t sequence = schedule_.sequence(slot);
      copy_row(pass.output.at(schedule_, t, slot) + outputs_.begin, outputs_.size(),
               pass.final.h + sequence * model_.state_size() + outputs_.begin);
      if (Cell::kHasMemory && pass.saved.data) {
        copy_row(pass.saved.at(schedule_, t, slot) + units_.begin, units_.size(),
                 pass.final.c + sequence * model_.hidden_size + units_.begin);
      }
    }
  }

  const Worker& worker_;
  const Model& model_;
  const Schedule& schedule_;
  const Plan& plan_;
  const Range units_, outputs_;  // this thread's columns of the gates and of h
  const bool has_input_matrix_;
  Product input_, recurrent_, projection_;
  RowBuffer<T> from_input_, from_state_, unprojected_, padded_;
  const T **input_rows_, **previous_h_;
  T** projected_rows_;
};

}  // namespace cudnnrnn::cpu::RNN_TARGET
