#include "run.h"

#include <optional>

#include "../../error.h"
#include "../platform.h"
#include "../target.h"

namespace cudnnrnn::cpu::scan {
namespace {

template <class T>
Interpreter<T> current_interpreter() {
  const Interpreters& interpreters = *current_target().interpreters;
  if constexpr (std::is_same_v<T, float>) {
    return interpreters.for_float;
  } else {
    return interpreters.for_double;
  }
}

// Each thread's outputs. The first copy of a total is the result itself.
template <class T>
class Outputs {
 public:
  Outputs(const Job<T>& job, const Division& division)
      : job_(job), division_(division), table_(division.threads(), job.outputs) {}

  void carve(Carver& carver) {
    for_each_copy([&](int64_t thread, size_t b, int64_t width) {
      table_[thread][b] = owns(thread, b) ? carver.take<T>(width) : table_[thread - 1][b];
    });
  }

  T* const* of(int64_t thread) const { return table_[thread].data(); }

  void zero_own(int64_t thread) const {
    for (size_t b = 0; b < job_.outputs.size(); ++b) {
      if (owns(thread, b)) std::fill_n(table_[thread][b], job_.program.buffers[b].width, T{0});
    }
  }

  void add_up_part(int64_t adder) const {
    for_each_copy([&](int64_t thread, size_t b, int64_t width) {
      if (!owns(thread, b)) return;
      const Range part = slice_of(width, division_.threads(), adder);
      T *sum = job_.outputs[b], *copy = table_[thread][b];
      for (int64_t i = part.begin; i < part.end; ++i) sum[i] += copy[i];
    });
  }

 private:
  bool owns(int64_t thread, size_t b) const {
    const Kind kind = job_.program.buffers[b].kind;
    return kind == Kind::kTotal || (kind == Kind::kMatrixTotal && thread % division_.team == 0);
  }

  template <class Visit>
  void for_each_copy(Visit visit) const {
    for (size_t b = 0; b < job_.outputs.size(); ++b) {
      for (int64_t thread = 1; owns(0, b) && thread < division_.threads(); ++thread) {
        visit(thread, b, job_.program.buffers[b].width);
      }
    }
  }

  const Job<T>& job_;
  const Division& division_;
  std::vector<std::vector<T*>> table_;
};

// So that no sum of the pieces of scratch can overflow.
void check_scratch(const Program& program, const Division& division) {
  double per_token = 0;
  for (const Buffer& buffer : program.buffers) per_token += buffer.is_scratch() * buffer.width;
  for (const Instruction& instruction : program.instructions) per_token += instruction.elements;
  const double elements =
      per_token * division.tile_rows * division.block_steps * division.threads();
  RNN_CHECK(elements < 0x1p50, "program: expected under 2^50 operations in a block, got ",
            elements);
}

template <class T>
bool try_run(const Job<T>& job, const ThreadPool& pool, bool after_idling) {
  const Division division = divide(job.program, job.steps, sizeof(T), pool.threads, after_idling);
  check_scratch(job.program, division);
  const Interpreter<T> interpret = current_interpreter<T>();
  const int64_t threads = division.threads();

  // Members' slices differ in width, and with that in how they are laid out.
  std::vector<size_t> own_bytes(division.team);
  size_t team_bytes = 0;
  for (int64_t member = 0; member < division.team; ++member) {
    Carver own, team;
    interpret(job, {division, 0, member, nullptr, nullptr}, own, team);
    own_bytes[member] = own.used(), team_bytes = team.used();
  }
  Outputs<T> outputs(job, division);
  // Apart, so that backward can reuse forward's.
  std::vector<Scratch> own_memory(threads);
  for (int64_t i = 0; i < threads; ++i)
    own_memory[i].reset(take_block(own_bytes[i % division.team], division.weights_fill_cache));
  std::vector<char*> team_memory(division.groups);
  const auto carve = [&](Carver carver) {
    for (char*& memory : team_memory) memory = carver.take<char>(team_bytes);
    outputs.carve(carver);
    return carver.used();
  };
  const Scratch scratch(take_block(carve(Carver()), false));
  carve(Carver(scratch->data));

  std::vector<Barrier> barriers(division.groups + 1);
  return run_together(pool, threads, [&](int64_t thread) {
    // A step may take the logarithm of a tiny number, where the built-in cells only add it up.
    const FloatMode mode(Subnormals::kKept);
    const int64_t group = thread / division.team;
    Carver own(own_memory[thread]->data), team(team_memory[group]);
    outputs.zero_own(thread);
    interpret(job, {division, group, thread % division.team, &barriers[group], outputs.of(thread)},
              own, team);
    barriers.back().wait(threads);
    outputs.add_up_part(thread);
  });
}

}  // namespace

template <class T>
void run(const Job<T>& job, const ThreadPool& pool) {
  std::optional<BusySpell> spell;  // Only a frozen program is likely to serve a stream.
  for (size_t b = 0; b < job.outputs.size(); ++b) {
    const Buffer& buffer = job.program.buffers[b];
    if (buffer.kind == Kind::kPacked && !spell) spell.emplace();
    if (buffer.kind == Kind::kRowTotal) std::fill_n(job.outputs[b], buffer.width, T{0});
  }
  if (!try_run(job, pool, spell && spell->is_young())) try_run(job, kCallingThread, false);
}

template void run(const Job<float>&, const ThreadPool&);
template void run(const Job<double>&, const ThreadPool&);

}  // namespace cudnnrnn::cpu::scan
