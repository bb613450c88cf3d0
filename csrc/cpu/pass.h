// What the engine hands to a kernel: one layer in one direction, and one thread's part of it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "../model.h"
#include "frozen/format.h"
#include "memory.h"
#include "plan.h"
#include "schedule.h"
#include "threads.h"

namespace cudnnrnn::cpu {

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// Matrices are read as they lie and widened on the way, since a copy would cost more than a short
// call.
enum class Element { kComputed, kBFloat16, kFloat16 };

struct MatrixForm {
  int64_t stride = 0;       // from row to row; if transposed, from column to column
  bool transposed = false;  // each column is contiguous, not each row
  Element element = Element::kComputed;
  const frozen::WeightFormat* packed = nullptr;  // of a frozen matrix, for which it says all

  int64_t offset(int64_t row, int64_t column) const {
    return transposed ? column * stride + row : row * stride + column;
  }
  // The same memory, taken as the transpose.
  MatrixForm flipped() const { return {stride, !transposed, element}; }
};

// Null where the model has no such weight. A matrix's pointer has the type that its form says.
template <class T>
struct PassWeights {
  T* by_role[kWeightRoles] = {};
  MatrixForm forms[kWeightRoles];

  T*& operator[](WeightRole role) { return by_role[static_cast<int>(role)]; }
  T* operator[](WeightRole role) const { return by_role[static_cast<int>(role)]; }
  MatrixForm& form(WeightRole role) { return forms[static_cast<int>(role)]; }
  MatrixForm form(WeightRole role) const { return forms[static_cast<int>(role)]; }
};

// Row-major, one row per sequence. Null stands for zeros.
template <class T>
struct States {
  T* h = nullptr;
  T* c = nullptr;

  States of_pass(const Model& model, int64_t batch, int64_t pass) const {
    return {h ? h + pass * batch * model.state_size() : nullptr,
            c ? c + pass * batch * model.hidden_size : nullptr};
  }
};

// What forward and backward both know. `Written` is const in backward.
template <class T, class Written>
struct Pass {
  bool reverse;
  Sequence<const T> input;
  Sequence<Written> output;  // in backward, no data where the saved values give it
  PassWeights<const T> weights;
  States<const T> initial;
  Sequence<Written> saved;  // the cell's values for backward; no data in inference
  const T* zeros;           // a row as wide as any state

  const T* previous_h(const Model& model, const Schedule& schedule, int64_t t, int64_t slot) const {
    return previous(schedule, t, slot, output, initial.h, model.state_size());
  }

  // The row of `history` that precedes (t, slot), or the state that the sequence starts from.
  const T* previous(const Schedule& schedule, int64_t t, int64_t slot,
                    const Sequence<Written>& history, const T* first, int64_t width) const {
    const Origin origin = schedule.origin(t, slot, reverse);
    if (origin == Origin::kNeighbour) return history.at(schedule, reverse ? t + 1 : t - 1, slot);
    return origin == Origin::kInitial && first ? first + schedule.sequence(slot) * width : zeros;
  }
};

template <class T>
struct ForwardPass : Pass<T, T> {
  States<T> final;
  Sequence<T> output_copy;  // the caller's, where `output` is the reserve's
};

template <class T>
struct BackwardPass : Pass<T, const T> {
  Sequence<const T> grad_output;  // no data stands for zeros
  Sequence<T> grad_input;         // no data when not wanted
  States<T> grad_states;          // of the final states on entry, of the initial ones on return
  PassWeights<T> grad_weights;    // all null when not wanted
  bool wants_initial;
};

// A thread's place in the plan.
struct Worker {
  const Model& model;
  const Schedule& schedule;
  const Plan& plan;
  int64_t layer;
  Range slots;
  int64_t member;
  Barrier* barrier;

  Range slice(int64_t columns) const { return slice_of(columns, plan.split.team, member); }
  void meet_team() const { barrier->wait(plan.split.team); }

  template <class Visit>
  void for_each_chunk(Visit visit) const {
    const EvenSplit chunks = EvenSplit::at_most(slots.size(), plan.chunk_slots);
    for (int64_t i = 0; i < chunks.parts(); ++i) {
      visit(Range{slots.begin + chunks[i].begin, slots.begin + chunks[i].end});
    }
  }
};

// Lays its buffers out in `own` and `team` memory, then runs the pass. With no pass it only
// measures.
template <class PassType>
using Kernel = void (*)(const Worker& worker, const PassType* pass, Carver& own, Carver& team);

template <class T>
struct CellKernels {
  Kernel<ForwardPass<T>> forward;
  Kernel<BackwardPass<T>> backward;
};

struct FrozenKernels {
  int64_t vector_bytes;
  Kernel<ForwardPass<float>> (*loop_for)(CellKind);
  const frozen::WeightFormats* formats;
};

}  // namespace cudnnrnn::cpu
