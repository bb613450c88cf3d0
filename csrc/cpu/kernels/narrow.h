// The time loops for layers of a few units, with a sequence in each lane; see runs_across_rows.
//
// The reserve holds one plane of all the tokens for each saved value and unit.
#pragma once

#include "../cells/cell.h"
#include "narrow_linear.h"

namespace cudnnrnn::cpu::RNN_TARGET {

// What the two loops share.
template <class T, class Cell>
class NarrowLoop {
 protected:
  NarrowLoop(const Worker& worker, Carver& own, bool backward)
      : worker_(worker),
        schedule_(worker.schedule),
        options_(worker.model),
        hidden_(worker.model.hidden_size),
        input_size_(worker.model.layer_input_size(worker.layer)),
        input_(own, worker.model, input_size_,
               input_size_ >= kLanes<T> && !worker.plan.sums_in_order, backward),
        recurrent_(own, worker.model, hidden_, false, backward),
        inputs_(planes(own, input_.takes_rows() ? 0 : input_size_)),
        from_input_(planes(own, worker.model.gate_rows())),
        from_state_(planes(own, worker.model.gate_rows())),
        h_(planes(own, hidden_)),
        c_(planes(own, Cell::kHasMemory * hidden_)) {}

  Planes<T> planes(Carver& own, int64_t count) const {
    return {own, count, worker_.plan.chunk_slots};
  }

  void set_weights(const PassWeights<const T>& weights) {
    using enum WeightRole;
    input_.set_weights(weights[kInput], weights.form(kInput), weights[kInputBias]);
    recurrent_.set_weights(weights[kRecurrent], weights.form(kRecurrent), weights[kRecurrentBias]);
  }

  // Null states are zeros. `lanes` count from the slot `first`.
  template <class Given>
  void read_states(const States<Given>& states, int64_t first, Range lanes, const Planes<T>& h,
                   const Planes<T>& c) const {
    const auto read = [&](Given* state, const Planes<T>& to) {
      if (!state) return to.fill(hidden_, lanes);
      to.gather(SpacedRows<Given>(state, hidden_, schedule_.order(), first), lanes, hidden_);
    };
    read(states.h, h);
    if (Cell::kHasMemory) read(states.c, c);
  }

  void write_states(const States<T>& states, Range slots) const {
    const auto write = [&](T* state, const Planes<T>& from) {
      from.scatter({state, hidden_, schedule_.order(), slots.begin}, slots.size(), hidden_);
    };
    write(states.h, h_);
    if (Cell::kHasMemory) write(states.c, c_);
  }

  void zero_at_resets(bool reverse, int64_t t, Range slots, const Planes<T>& h,
                      const Planes<T>& c) const {
    for (int64_t i = 0; schedule_.has_resets() && i < slots.size(); ++i) {
      if (schedule_.origin(t, slots.begin + i, reverse) != Origin::kReset) continue;
      for (int64_t unit = 0; unit < hidden_; ++unit) {
        h[unit][i] = 0;
        if (Cell::kHasMemory) c[unit][i] = 0;
      }
    }
  }

  template <class Written>
  Written* saved(const Pass<T, Written>& pass, int value, int64_t unit, int64_t t,
                 int64_t slot) const {
    return pass.saved.data + (value * hidden_ + unit) * schedule_.tokens() +
           schedule_.token(t, slot);
  }

  const Worker& worker_;
  const Schedule& schedule_;
  const CellOptions<T> options_;
  const int64_t hidden_, input_size_;
  NarrowLinear<T> input_, recurrent_;
  Planes<T> inputs_;
  Planes<T> from_input_, from_state_, h_, c_;  // in backward, their gradients
};

template <class T, class Cell>
class NarrowForwardLoop : NarrowLoop<T, Cell> {
  using Base = NarrowLoop<T, Cell>;
  using Base::schedule_, Base::hidden_, Base::input_, Base::recurrent_, Base::inputs_,
      Base::from_input_, Base::from_state_, Base::h_, Base::c_;

 public:
  using PassType = ForwardPass<T>;

  NarrowForwardLoop(const Worker& worker, Carver& own, Carver&) : Base(worker, own, false) {}

  void run(const PassType& pass) {
    this->set_weights(pass.weights);
    this->worker_.for_each_chunk([&](Range chunk) {
      this->read_states(pass.initial, chunk.begin, {0, chunk.size()}, h_, c_);
      const Walk walk(schedule_, chunk, pass.reverse);
      for (int64_t position = 0; position < walk.steps(); ++position) {
        const int64_t t = walk.time(position);
        const Range slots = walk.running(t);
        this->zero_at_resets(pass.reverse, t, slots, h_, c_);
        multiply(pass, t, slots);
        apply_cell(pass, t, slots);
        for (const Sequence<T>& output : {pass.output, pass.output_copy}) {
          if (output.data) h_.scatter({output, schedule_, t, slots.begin}, slots.size(), hidden_);
        }
      }
      this->write_states(pass.final, chunk);
    });
  }

 private:
  void multiply(const PassType& pass, int64_t t, Range slots) {
    const SpacedRows rows(pass.input, schedule_, t, slots.begin);
    if (input_.takes_rows()) {
      input_.apply(rows, slots.size(), from_input_);
    } else {
      inputs_.gather(rows, {0, slots.size()}, this->input_size_);
      input_.apply(inputs_, slots.size(), from_input_);
    }
    recurrent_.apply(h_, slots.size(), from_state_);
  }

  void apply_cell(const PassType& pass, int64_t t, Range slots) {
    for (int64_t unit = 0; unit < hidden_; ++unit) {
      for_each_vector<T>(slots.size(), [&](int64_t i, auto extent) RNN_INLINE_LAMBDA {
        ForwardStep<Vec<T>, Cell> s{};
        RNN_UNROLL
        for (int gate = 0; gate < Cell::kGates; ++gate) {
          s.from_input[gate] = load(from_input_[gate * hidden_ + unit] + i, extent);
          s.from_state[gate] = load(from_state_[gate * hidden_ + unit] + i, extent);
        }
        s.previous_h = load(h_[unit] + i, extent);
        if constexpr (Cell::kHasMemory) s.previous_c = load(c_[unit] + i, extent);
        activate_gates(s);
        Cell::forward(s, this->options_);
        store(h_[unit] + i, s.h, extent);
        if constexpr (Cell::kHasMemory) store(c_[unit] + i, s.saved[0], extent);
        if (!pass.saved.data) return;
        RNN_UNROLL
        for (int k = 0; k < Cell::kSaved; ++k)
          store(this->saved(pass, k, unit, t, slots.begin + i), s.saved[k], extent);
      });
    }
  }
};

template <class T, class Cell>
class NarrowBackwardLoop : NarrowLoop<T, Cell> {
  using Base = NarrowLoop<T, Cell>;
  using Base::schedule_, Base::hidden_, Base::input_, Base::recurrent_, Base::input_size_,
      Base::inputs_, Base::from_input_, Base::from_state_, Base::h_, Base::c_;

 public:
  using PassType = BackwardPass<T>;

  NarrowBackwardLoop(const Worker& worker, Carver& own, Carver&)
      : Base(worker, own, true),
        previous_h_(this->planes(own, hidden_)),
        previous_c_(this->planes(own, Cell::kHasMemory * hidden_)),
        outputs_(this->planes(own, hidden_)),
        grad_outputs_(this->planes(own, hidden_)),
        carried_(this->planes(own, hidden_)) {}

  void run(const PassType& pass) {
    using enum WeightRole;
    this->set_weights(pass.weights);
    input_.clear_gradient();
    recurrent_.clear_gradient();
    this->worker_.for_each_chunk([&](Range chunk) {
      this->read_states(pass.grad_states, chunk.begin, {0, chunk.size()}, h_, c_);
      const Walk walk(schedule_, chunk, !pass.reverse);
      for (int64_t position = 0; position < walk.steps(); ++position) {
        const int64_t t = walk.time(position);
        step(pass, t, walk.running(t));
      }
      this->write_states(pass.grad_states, chunk);
    });
    const PassWeights<T>& grads = pass.grad_weights;
    if (!grads[kRecurrent]) return;
    input_.write_gradient(grads[kInput], grads.form(kInput), grads[kInputBias]);
    recurrent_.write_gradient(grads[kRecurrent], grads.form(kRecurrent), grads[kRecurrentBias]);
  }

 private:
  void step(const PassType& pass, int64_t t, Range slots) {
    const Range lanes{0, slots.size()};
    read_previous(pass, t, slots);
    if (!Cell::kHasMemory)
      outputs_.gather(SpacedRows(pass.output, schedule_, t, slots.begin), lanes, hidden_);
    if (pass.grad_output.data) {
      grad_outputs_.gather(SpacedRows(pass.grad_output, schedule_, t, slots.begin), lanes, hidden_);
    }
    apply_cell(pass, t, slots);

    // Through planes of its own, since the lanes of sequences that are not running must be kept.
    const Planes<T>& grad_from_state = Cell::kSplitsProducts ? from_state_ : from_input_;
    recurrent_.add_input_gradients(grad_from_state, lanes.end, carried_);
    for (int64_t unit = 0; unit < hidden_; ++unit) copy_row(carried_[unit], lanes.end, h_[unit]);
    this->zero_at_resets(pass.reverse, t, slots, h_, c_);

    if (pass.grad_weights[WeightRole::kRecurrent]) {
      recurrent_.add_to_gradient(grad_from_state, lanes.end, previous_h_);
      add_to_input_weights({pass.input, schedule_, t, slots.begin}, lanes);
    }
    if (pass.grad_input.data)
      write_input_gradients({pass.grad_input, schedule_, t, slots.begin}, lanes);
  }

  void add_to_input_weights(const SpacedRows<const T>& rows, Range lanes) {
    if (input_.takes_rows()) return input_.add_to_gradient(from_input_, lanes.end, rows);
    inputs_.gather(rows, lanes, input_size_);
    input_.add_to_gradient(from_input_, lanes.end, inputs_);
  }

  void write_input_gradients(const SpacedRows<T>& rows, Range lanes) {
    if (input_.takes_rows()) return input_.write_input_gradients(from_input_, lanes.end, rows);
    inputs_.fill(input_size_, lanes);
    input_.add_input_gradients(from_input_, lanes.end, inputs_);
    inputs_.scatter(rows, lanes.end, input_size_);
  }

  void read_previous(const PassType& pass, int64_t t, Range slots) {
    const int64_t before = pass.reverse ? t + 1 : t - 1;
    const int64_t continuing =
        before < 0 ? 0
                   : std::clamp<int64_t>(schedule_.running(before) - slots.begin, 0, slots.size());
    if (continuing < slots.size()) {
      this->read_states(pass.initial, slots.begin, {continuing, slots.size()}, previous_h_,
                        previous_c_);
    }
    if constexpr (Cell::kHasMemory) {
      for (int64_t unit = 0; continuing && unit < hidden_; ++unit) {
        const T* c = this->saved(pass, 0, unit, before, slots.begin);
        copy_row(c, continuing, previous_c_[unit]);
        output_row<Cell>(c, this->saved(pass, Cell::kSaved - 1, unit, before, slots.begin),
                         continuing, previous_h_[unit]);
      }
    } else if (continuing) {
      previous_h_.gather(SpacedRows(pass.output, schedule_, before, slots.begin), {0, continuing},
                         hidden_);
    }
    this->zero_at_resets(pass.reverse, t, slots, previous_h_, previous_c_);
  }

  void apply_cell(const PassType& pass, int64_t t, Range slots) {
    for (int64_t unit = 0; unit < hidden_; ++unit) {
      for_each_vector<T>(slots.size(), [&](int64_t i, auto extent) RNN_INLINE_LAMBDA {
        BackwardStep<Vec<T>, Cell> s{};
        RNN_UNROLL
        for (int k = 0; k < Cell::kSaved; ++k)
          s.saved[k] = load(this->saved(pass, k, unit, t, slots.begin + i), extent);
        s.h = load(outputs_[unit] + i, extent);
        s.previous_h = load(previous_h_[unit] + i, extent);
        s.grad_h = load(h_[unit] + i, extent) + load(grad_outputs_[unit] + i, extent);
        if constexpr (Cell::kHasMemory) {
          s.previous_c = load(previous_c_[unit] + i, extent);
          s.grad_c = load(c_[unit] + i, extent);
        }
        Cell::backward(s, this->options_);
        RNN_UNROLL
        for (int gate = 0; gate < Cell::kGates; ++gate) {
          store(from_input_[gate * hidden_ + unit] + i, s.grad_from_input[gate]);
          if constexpr (Cell::kSplitsProducts)
            store(from_state_[gate * hidden_ + unit] + i, s.grad_from_state[gate]);
        }
        store(carried_[unit] + i, s.grad_previous_h);
        if constexpr (Cell::kHasMemory) store(c_[unit] + i, s.grad_previous_c, extent);
      });
    }
  }

  Planes<T> previous_h_, previous_c_, outputs_, grad_outputs_, carried_;
};

}  // namespace cudnnrnn::cpu::RNN_TARGET
