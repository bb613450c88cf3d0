// What a cell sees: one vector of hidden units of one token. The time loops load and store all of
// it; the compiler drops whatever a cell does not touch.
#pragma once

#include "../kernels/activations.h"

namespace cudnnrnn::cpu::RNN_TARGET {

template <CellKind kCell>
struct CellShape {
  static constexpr int kGates = cell_info(kCell).gates;
  static constexpr int kSaved = cell_info(kCell).saved;
  // A cell with a memory c saves it first, and gives h from it and the last saved value in
  // `output`.
  static constexpr bool kHasMemory = cell_info(kCell).states == 2;
  // Whether the cell uses the two products other than by adding them, so their gradients differ.
  static constexpr bool kSplitsProducts = false;
  // Whether the cell reads the previous h itself, not only through the recurrent product.
  static constexpr bool kCarriesOutput = false;
  // How many of the first gates go through `activate(index, sum)` before `forward`, which finds the
  // results in from_state. A loop of its own keeps more of them in flight than one long chain does.
  static constexpr int kActivated = 0;
};

template <class T>
struct CellOptions {
  explicit CellOptions(const Model& model)
      : clips(model.clip.has_value()),
        nan_to_min(clips && model.clip->nan_to_min),
        min(clips ? static_cast<T>(model.clip->min) : 0),
        max(clips ? static_cast<T>(model.clip->max) : 0) {}

  bool clips, nan_to_min;
  T min, max;
};

template <class V, class Cell>
struct ForwardStep {
  // Given. Both products include their bias.
  V from_input[Cell::kGates], from_state[Cell::kGates], previous_h, previous_c;
  // To be set.
  V h, saved[std::max(Cell::kSaved, 1)];

  RNN_INLINE V gate(int index) const { return from_input[index] + from_state[index]; }
};

template <class V, class Cell>
RNN_INLINE void activate_gates(ForwardStep<V, Cell>& s) {
  if constexpr (Cell::kActivated > 0) {
    RNN_UNROLL
    for (int i = 0; i < Cell::kActivated; ++i) s.from_state[i] = Cell::activate(i, s.gate(i));
  }
}

template <class V, class Cell>
struct BackwardStep {
  // Given. A cell with a memory may be projected, so it is not given h and sets it instead.
  V saved[std::max(Cell::kSaved, 1)], h, previous_h, previous_c, grad_h, grad_c;
  // To be set; the last three only if kSplitsProducts, kCarriesOutput and kHasMemory.
  V grad_from_input[Cell::kGates], grad_from_state[Cell::kGates], grad_previous_h, grad_previous_c;
};

template <class Cell, class T>
RNN_INLINE void output_row(const T* c, const T* last_saved, int64_t width, T* h) {
  for_each_vector<T>(width, [&](int64_t i, auto extent) RNN_INLINE_LAMBDA {
    store(h + i, Cell::output(load(c + i, extent), load(last_saved + i, extent)), extent);
  });
}

}  // namespace cudnnrnn::cpu::RNN_TARGET
