#include "division.h"

#include "../plan.h"
#include "../platform.h"
#include "../target.h"

namespace cudnnrnn::cpu::scan {
namespace {

// Rough costs in cycles. They only have to rank divisions, not predict times.
constexpr double kLaunchCycles = 15000, kBarrierCycles = 700, kInstructionCycles = 30;
constexpr double kFunctionBytesPerCycle = 14, kMultipliedBytesPerCycle = 60;
constexpr double kNearBytesPerCycle = 32, kFarBytesPerCycle = 16, kSharedBytesPerCycle = 6;
constexpr double kPackedBytesPerCycle = 6;
constexpr int64_t kLeastSharedWeights = 8192;
constexpr double kTileBytes = 24 << 10;

double weight_bytes(const Program& program, const Instruction& product, double element_bytes) {
  const Buffer* packed = program.packed_matrix(product);
  return packed ? (*current_target().frozen->formats)[packed->format].element_bytes : element_bytes;
}

// Per row and step, except the weights.
struct Bytes {
  Bytes(const Program& program, double element_bytes) {
    for (const Buffer& buffer : program.buffers) {
      if (buffer.is_scratch() && buffer.kind != Kind::kNextState) {
        (buffer.kind == Kind::kStep ? step : block) += buffer.width * element_bytes;
      }
    }
    for (int64_t i = 0; i < std::ssize(program.instructions); ++i) {
      const Instruction& instruction = program.instructions[i];
      if (!instruction.multiplies() || instruction.twin != i) continue;
      (instruction.phase == kCycle ? cycle_weights : block_weights) +=
          instruction.shape[1] * instruction.shape[2] *
          weight_bytes(program, instruction, element_bytes);
    }
  }

  double step = 0, block = 0, cycle_weights = 0, block_weights = 0;
};

void cut_into_pieces(Division& division, const Program& program, int64_t steps,
                     const Bytes& bytes) {
  const double cache = private_cache_bytes();
  // Weights that do not stay in cache are fetched anew for each tile or block.
  const bool cached = (bytes.cycle_weights + bytes.block_weights) / division.team <= 0.6 * cache;
  division.weights_fill_cache = bytes.cycle_weights / division.team > 0.6 * cache;
  const double least_rows = program.across_rows    ? 64
                            : !bytes.cycle_weights ? 1
                                                   : (cached ? 24 : 48);
  const double least_tokens = !bytes.block_weights ? 1 : (cached ? 64 : 192);
  const double rows = std::clamp(kTileBytes / (bytes.step + 1), least_rows, 512.0) * division.team;
  division.tile_rows = EvenSplit::at_most(ceil_div(program.batch, division.groups), rows)[0].size();
  const double tokens = std::clamp(0.2 * cache / (bytes.block + 1), least_tokens, 2048.0);
  const int64_t most_steps = ceil_div(tokens, division.member_rows());
  division.block_steps = EvenSplit::at_most(steps, most_steps)[0].size();
}

double estimated_cycles(const Program& program, int64_t steps, double element_bytes,
                        const Bytes& bytes, const Division& division) {
  const double rows = ceil_div(program.batch, division.groups);
  const double own_rows = ceil_div(rows, division.team);
  const double tiles = ceil_div(rows, division.tile_rows);
  // In a single step, the other weights push the cycle's out just as often.
  const double resident = bytes.cycle_weights + (steps == 1 ? bytes.block_weights : 0);
  const bool cached = resident / division.team <= 0.8 * private_cache_bytes();
  double cycles = 0;
  for (const Instruction& instruction : program.instructions) {
    const bool on_cycle = instruction.phase == kCycle;
    const double calls = tiles * (on_cycle ? steps : ceil_div(steps, division.block_steps));
    const double work = steps * element_bytes * instruction.elements;
    cycles += calls * kInstructionCycles;
    if (!instruction.multiplies()) {
      cycles += own_rows * work / kFunctionBytesPerCycle;
      continue;
    }
    const bool shared = division.shares(instruction);
    const double part = shared ? 1.0 / division.team : 1;
    const double weights = part * weight_bytes(program, instruction, element_bytes) *
                           instruction.shape[1] * instruction.shape[2];
    cycles += std::max((shared ? rows * part : own_rows) * work / kMultipliedBytesPerCycle,
                       calls * weights / (cached ? kNearBytesPerCycle : kFarBytesPerCycle));
    if (!program.packed_matrix(instruction)) cycles += weights / kPackedBytesPerCycle;
    if (!shared) continue;
    const double exchanged =
        instruction.shape[0] * (instruction.shape[1] * part + instruction.shape[2]);
    cycles += 2 * calls * kBarrierCycles +
              steps * rows * (1 - part) * exchanged * element_bytes / kSharedBytesPerCycle;
  }
  return cycles;
}

Division forced_division(const ForcedPlan& forced, int64_t batch, int64_t steps, int64_t threads) {
  Division division;
  division.team = std::min(forced.team, threads);
  division.groups = std::min(threads / division.team, batch);
  division.tile_rows = std::min(forced.block_tokens, ceil_div(batch, division.groups));
  division.block_steps = std::min(forced.block_tokens, steps);
  return division;
}

}  // namespace

Division divide(const Program& program, int64_t steps, int64_t element_bytes, int64_t threads,
                bool after_idling) {
  if (const ForcedPlan forced = forced_plan(); forced.team > 0) {
    return forced_division(forced, program.batch, steps, threads);
  }
  threads = usable_threads(threads);
  const Bytes bytes(program, element_bytes);
  const double launch = after_idling ? kWakingCycles : kLaunchCycles;
  Division best;
  double best_cycles = 0;
  const auto consider = [&](int64_t groups, int64_t team) {
    Division division{std::min(groups, program.batch), team, 1, 1, kLeastSharedWeights};
    cut_into_pieces(division, program, steps, bytes);
    const double cycles = estimated_cycles(program, steps, element_bytes, bytes, division) +
                          (division.threads() > 1 ? launch : 0);
    if (!best_cycles || cycles < best_cycles) best = division, best_cycles = cycles;
  };
  consider(1, 1);
  if (best_cycles <= launch) return best;
  for (int64_t team = 1; team <= threads;
       team = team < threads ? std::min(2 * team, threads) : team + 1) {
    consider(threads / team, team);
    if (team > 1 && 2 * team <= threads) consider(1, team);
  }
  return best;
}

}  // namespace cudnnrnn::cpu::scan
