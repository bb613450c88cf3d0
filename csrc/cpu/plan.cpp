#include "plan.h"

#include <atomic>

#include "platform.h"
#include "threads.h"

namespace cudnnrnn::cpu {
namespace {

std::atomic<int64_t> forced_team{0}, forced_block_tokens{0};

// Rough costs in cycles. They only have to rank splits, not predict times.
constexpr double kLaunchCycles = 10000;
constexpr double kBarrierCycles = 700;
constexpr double kCellCyclesPerVector = 15;  // for each gate
constexpr double kNearBytesPerCycle = 48;    // from the core's own L2
constexpr double kFarBytesPerCycle = 20;     // from a shared cache
constexpr double kSharedBytesPerCycle = 6;   // just written by another core
constexpr double kPackedBytesPerCycle = 8;
constexpr double kGainAcrossRows = 4;

double weight_element_bytes(const Workload& work) {
  if (work.packed_bytes) return work.packed_bytes;
  return work.multiplier == Multiplier::kPlain ? work.element_bytes : 2;
}

double multiplied_weight_bytes_per_cycle(const Workload& work) {
  if (work.multiplier == Multiplier::kTiles) return 4.0 * work.vector_bytes;
  // Packed weights of 16 bits multiply at the rate of float32, and those of 8 bits at twice that.
  const bool small = work.packed_bytes == 1 || work.packed_bytes == 2;
  return (small ? 1.0 : 2.0) * work.vector_bytes;
}

// The weights that one member of a team reads.
struct WeightShare {
  WeightShare(const Workload& work, int64_t team) {
    const Model& model = work.model;
    units = slice_of(model.hidden_size, team, 0).size();
    const double row_bytes = units * weight_element_bytes(work);
    const int64_t inputs = std::max(model.input_size, model.layer_input_size(model.layers - 1));
    input_bytes = row_bytes * model.info().gates * inputs;
    recurrent_bytes = row_bytes * (model.info().gates * model.state_size() + model.proj_size);
  }

  double units, input_bytes, recurrent_bytes;
};

double estimated_cycles(const Workload& work, const Split& split) {
  const Model& model = work.model;
  const WeightShare share(work, split.team);
  const double steps = work.schedule.steps(), batch = work.schedule.running(0);
  const double tokens = work.schedule.tokens() / batch * ceil_div(batch, split.groups) /
                        (work.across_rows ? kGainAcrossRows : 1);
  const double multiplied_bytes_per_cycle = multiplied_weight_bytes_per_cycle(work);
  const double weight_bytes = share.input_bytes + share.recurrent_bytes;

  const bool cached = share.recurrent_bytes <= 0.8 * work.cache_bytes;
  double cycles =
      std::max(tokens * share.recurrent_bytes / multiplied_bytes_per_cycle,
               steps * share.recurrent_bytes / (cached ? kNearBytesPerCycle : kFarBytesPerCycle));
  cycles +=
      tokens * (share.input_bytes + work.backward * weight_bytes) / multiplied_bytes_per_cycle;
  cycles += tokens * model.info().gates * kCellCyclesPerVector *
            ceil_div(share.units * work.element_bytes, work.vector_bytes);
  // Backward also writes each group's weight gradients, and then adds the groups up.
  const double weight_sweeps =
      std::min(tokens / 4, 1.0) + work.backward * (0.5 + 1.5 * (split.groups > 1));
  cycles += work.packed_bytes ? share.input_bytes / kFarBytesPerCycle
                              : weight_sweeps * weight_bytes / kPackedBytesPerCycle;
  // Gradients that would have stayed in the caller's cache must be fetched from the others'.
  const double all_bytes = weight_bytes * split.team;
  if (work.backward && all_bytes <= work.cache_bytes) {
    cycles += (all_bytes - weight_bytes) / kSharedBytesPerCycle;
  }
  if (split.team > 1) {
    const double exchanged = (work.backward ? model.info().gates : 1) *
                             (model.hidden_size - share.units) * work.element_bytes;
    cycles += steps * kBarrierCycles * (model.proj_size ? 2 : 1);
    cycles += tokens * exchanged / kSharedBytesPerCycle;
  }
  const double launch = work.after_idling ? kWakingCycles : kLaunchCycles;
  return cycles * model.passes() / split.directions + (split.threads() > 1 ? launch : 0);
}

int64_t largest_team(const Workload& work) { return ceil_div(work.model.hidden_size, kSliceGrain); }

int64_t most_groups(const Workload& work) {
  return work.in_one_block ? 1 : work.schedule.running(0);
}

Split forced_split(const Workload& work, int64_t threads) {
  Split split;
  split.team = std::min({forced_team.load(), threads, largest_team(work)});
  split.directions = std::min(work.model.directions, threads / split.team);
  split.groups = std::min(threads / split.threads(), most_groups(work));
  return split;
}

// Small blocks keep the gates in cache. Weights that do not fit there are fetched anew for every
// block, which calls for large ones.
int64_t preferred_block_tokens(const Workload& work, int64_t team) {
  if (work.across_rows) return 256;
  const WeightShare share(work, team);
  const bool cached = share.input_bytes + share.recurrent_bytes <= 0.6 * work.cache_bytes;
  if (work.backward) return cached ? 128 : 256;
  return cached ? 48 : 192;
}

}  // namespace

bool repays_bfloat16(const Model& model, const Schedule& schedule) {
  constexpr int64_t kLeastUnits = 48, kLeastTokens = 5;
  constexpr double kLeastProductsPerStep = 1 << 17;
  if (model.hidden_size < kLeastUnits || schedule.tokens() < kLeastTokens) return false;
  const double rows = static_cast<double>(schedule.tokens()) / schedule.steps();
  return forced_team > 0 || rows * model.gate_rows() * model.hidden_size >= kLeastProductsPerStep;
}

Split cheapest_split(const Workload& work, int64_t threads) {
  Split best;
  double best_cycles = estimated_cycles(work, best);
  if (best_cycles <= kLaunchCycles) return best;
  for (int64_t directions = std::min(work.model.directions, threads); directions; --directions) {
    const int64_t available = threads / directions;
    for (int64_t team = 1; team <= std::min(available, largest_team(work)); ++team) {
      const Split split{directions, std::min(available / team, most_groups(work)), team};
      const double cycles = estimated_cycles(work, split);
      if (cycles < best_cycles) best = split, best_cycles = cycles;
    }
  }
  return best;
}

Plan make_plan(const Workload& work, int64_t threads) {
  const Schedule& schedule = work.schedule;
  const bool forced = forced_team > 0;
  Plan plan;
  plan.sums_in_order = work.packed_bytes;
  plan.split = forced ? forced_split(work, threads) : cheapest_split(work, usable_threads(threads));
  plan.groups = schedule.balanced_groups(plan.split.groups);

  int64_t group_slots = 0;
  plan.group_tokens = 0;
  for (const Range& group : plan.groups) {
    plan.group_tokens = std::max(plan.group_tokens, schedule.tokens(group));
    group_slots = std::max(group_slots, group.size());
  }
  const int64_t block =
      forced ? forced_block_tokens.load() : preferred_block_tokens(work, plan.split.team);
  plan.chunk_slots = EvenSplit::at_most(group_slots, block)[0].size();
  const int64_t block_steps = (block + plan.chunk_slots / 2) / plan.chunk_slots;
  plan.block_tokens = std::min(block_steps * plan.chunk_slots, plan.group_tokens);
  if (work.in_one_block) plan.chunk_slots = group_slots, plan.block_tokens = plan.group_tokens;
  return plan;
}

ForcedPlan forced_plan() { return {forced_team, forced_block_tokens}; }

void force_plan(int64_t team, int64_t block_tokens) {
  forced_block_tokens = std::max<int64_t>(block_tokens, 1);
  forced_team = team;
}

}  // namespace cudnnrnn::cpu
