// How one call is divided among threads and cut into cache-sized blocks.
#pragma once

#include <cstdint>
#include <vector>

#include "../model.h"
#include "schedule.h"

namespace cudnnrnn::cpu {

// Three ways to divide a layer, which multiply.
struct Split {
  int64_t directions = 1;  // run side by side; they share nothing
  int64_t groups = 1;      // of sequences; each reads all the weights, and none waits for another
  int64_t team = 1;        // threads that divide a group's hidden units and meet after every step

  int64_t teams() const { return directions * groups; }
  int64_t threads() const { return teams() * team; }
};

struct Plan {
  Split split;
  std::vector<Range> groups;  // the slots of each
  int64_t group_tokens;       // in the largest group
  int64_t chunk_slots;        // a group takes this many slots through time at once
  int64_t block_tokens;       // products that need no recurrence cover this many tokens at once
  bool sums_in_order;         // of the depth, as a frozen layer's must whatever its kernel
};

// What a call's products run on: vectors of the computing type, AVX-512's dot product of pairs of
// bfloat16 numbers, or AMX's tiles of them.
enum class Multiplier { kPlain, kPairs, kTiles };

struct Workload {
  const Model& model;
  const Schedule& schedule;
  int64_t element_bytes;
  int64_t vector_bytes;
  int64_t cache_bytes;  // that a core has to itself
  bool backward;
  int64_t packed_bytes = 0;   // of each weight of a frozen layer
  bool after_idling = false;  // the other threads would have to be woken
  Multiplier multiplier = Multiplier::kPlain;
  bool across_rows = false;   // see runs_across_rows
  bool in_one_block = false;  // and so in one group
};

// A few hidden units would leave most of a vector empty, so its lanes hold sequences instead. The
// reserve's layout follows from this choice, which so must not depend on threads or the processor.
inline bool runs_across_rows(const Model& model, const Schedule& schedule) {
  constexpr int64_t kMostUnits = 4, kLeastRowsPerUnit = 8;
  return model.hidden_size <= kMostUnits && !model.proj_size && !model.skip_input &&
         schedule.tokens() >= kLeastRowsPerUnit * model.hidden_size * schedule.steps();
}

// Smaller products would leave most of each tile empty, or not repay converting their sides.
bool repays_bfloat16(const Model& model, const Schedule& schedule);

Split cheapest_split(const Workload& work, int64_t threads);
Plan make_plan(const Workload& work, int64_t threads);

// For tests, whose problems are too small for the planner ever to divide them or to use tiles. Each
// value is an upper bound that replaces the planner's choice; a team of 0 gives the choice back.
void force_plan(int64_t team, int64_t block_tokens);
struct ForcedPlan {
  int64_t team, block_tokens;
};
ForcedPlan forced_plan();

}  // namespace cudnnrnn::cpu
