// One thread's walk through a scan: tiles of rows, blocks of steps, and the three phases.
#pragma once

#include "choice.h"
#include "products.h"

namespace cudnnrnn::cpu::RNN_TARGET {

template <class T>
class StepInterpreter {
 public:
  static void interpret(const scan::Job<T>& job, const scan::Seat<T>& seat, Carver& own,
                        Carver& team) {
    StepInterpreter interpreter(job, seat, own, team);
    if (seat.barrier) interpreter.run();
  }

 private:
  using Kind = scan::Kind;
  using Instruction = scan::Instruction;
  static constexpr int kOperands = scan::kMostOperands;

  // An instruction, made ready for the current tile and block.
  struct Bound {
    NestKernel<T> kernel;
    T* data[kOperands];
    int64_t step_strides[kOperands];
    bool direct;  // one call of the kernel does it all
    bool resumes;
    Product<T>* product;
    PackedProduct* packed;  // takes its place
    scan::Nest nest;
  };

  // The rows of a product's two sides, or of its left side and its result.
  struct RowLists {
    T **first, **second;
  };

  // A stream whose rows come first, so that a tile's share of a step can be fetched ahead.
  struct Stream {
    size_t buffer;
    int64_t row_width;
  };

  StepInterpreter(const scan::Job<T>& job, const scan::Seat<T>& seat, Carver& own, Carver& team)
      : job_(job),
        seat_(seat),
        program_(job.program),
        division_(seat.division),
        scratch_(own.take<T*>(program_.buffers.size())),
        bound_(own.take<Bound>(program_.instructions.size())),
        streams_(own.take<Stream>(program_.buffers.size())) {
    for (size_t b = 0; b < program_.buffers.size(); ++b) {
      const scan::Buffer& buffer = program_.buffers[b];
      if (streams_ && buffer.kind == Kind::kStream && !buffer.shape.empty() &&
          buffer.shape[0] == program_.batch) {
        streams_[stream_count_++] = {b, slots(b) * buffer.width / program_.batch};
      }
      if (!buffer.is_scratch() || buffer.kind == Kind::kNextState) continue;
      const int64_t steps =
          buffer.kind == Kind::kStep ? 1 : division_.block_steps + (buffer.kind == Kind::kState);
      T* memory = own.take<T>(steps * division_.member_rows() * buffer.width * slots(b));
      if (scratch_) scratch_[b] = memory;
    }
    int64_t listed = 0;
    for (size_t i = 0; i < program_.instructions.size(); ++i) {
      const Instruction& instruction = program_.instructions[i];
      if (instruction.multiplies()) listed = std::max(listed, most_rows(instruction));
      if (instruction.family() == scan::Family::kProduct) prepare_product(own, i);
      if (instruction.family() != scan::Family::kOuter) continue;
      Carver measure;
      add_outer_products<T>(measure, {}, instruction.shape[2], nullptr, nullptr,
                            most_rows(instruction), nullptr, 0);
      outer_bytes_ = std::max(outer_bytes_, measure.used());
    }
    outer_memory_ = own.take<char>(outer_bytes_);
    own_lists_ = {own.take<T*>(listed), own.take<T*>(listed)};
    team_lists_ = {team.take<T*>(listed), team.take<T*>(listed)};
  }

  int64_t most_rows(const Instruction& product) const {
    return (product.phase == scan::kCycle ? 1 : division_.block_steps) * product.shape[0] *
           (division_.shares(product) ? division_.tile_rows : division_.member_rows());
  }

  Range own_columns(const Instruction& product) const {
    return division_.shares(product) ? slice_of(product.shape[1], division_.team, seat_.member)
                                     : Range{0, product.shape[1]};
  }

  void prepare_product(Carver& own, int64_t index) {
    const Instruction& instruction = program_.instructions[index];
    if (instruction.twin != index) {
      if (!bound_) return;
      bound_[index].product = bound_[instruction.twin].product;
      bound_[index].packed = bound_[instruction.twin].packed;
      return;
    }
    if (bound_) bound_[index].product = nullptr, bound_[index].packed = nullptr;
    if (const scan::Buffer* matrix = program_.packed_matrix(instruction)) {
      PackedProduct* place = own.take<PackedProduct>(1);
      const auto* strips =
          reinterpret_cast<const float*>(job_.inputs[instruction.operands[2].buffer]);
      const PackedProduct product(own, job_.frozen, *matrix, strips, own_columns(instruction),
                                  most_rows(instruction));
      if (place) bound_[index].packed = new (place) PackedProduct(product);
      return;
    }
    Product<T>* place = own.take<Product<T>>(1);
    const int64_t total_rows =
        std::min<int64_t>(job_.steps, 1 << 16) * instruction.shape[0] *
        std::min<int64_t>(ceil_div(program_.batch, division_.groups), 1 << 6);
    const Product<T> product(own, instruction, own_columns(instruction), total_rows,
                             most_rows(instruction));
    if (!place) return;
    bound_[index].product = new (place) Product<T>(product);
    place->set_weights(instruction, job_.inputs.data());
  }

  void run() {
    const Range group = EvenSplit(program_.batch, division_.groups)[seat_.group];
    const EvenSplit tiles = EvenSplit::at_most(group.size(), division_.tile_rows);
    for (int64_t i = 0; i < tiles.parts(); ++i) {
      tile_rows_ = tiles[i].size();
      const Range share = EvenSplit(tile_rows_, division_.team)[seat_.member];
      earlier_rows_ = share.begin;
      first_row_ = group.begin + tiles[i].begin + share.begin;
      rows_ = share.size();
      run_tile();
    }
  }

  void run_tile() {
    for_each_state([&](size_t b, int64_t width) {
      move_state(b, job_.inputs[b] + first_row_ * width * slots(b), rows_, width, scratch_[b]);
    });
    for (int64_t first = 0; first < job_.steps; first += steps_) {
      steps_ = std::min(division_.block_steps, job_.steps - first);
      bind(job_.reverse ? job_.steps - 1 - first : first);
      run_phase(scan::kBefore, 0);
      for (int64_t step = 0; step < steps_; ++step) {
        fetch_ahead(first + steps_ + step);
        run_phase(scan::kCycle, step);
      }
      run_phase(scan::kAfter, 0);
      const bool last = first + steps_ == job_.steps;
      for_each_state([&](size_t b, int64_t width) {
        const T* newest = scratch_[b] + steps_ * rows_ * width * slots(b);
        if (!last) return copy_elements(b, newest, rows_ * width, scratch_[b]);
        move_state(b, newest, width, rows_, seat_.outputs[b] + first_row_ * width * slots(b));
      });
    }
  }

  // A tile's rows are short pieces of each stream, which the processor would not foresee.
  void fetch_ahead(int64_t step) const {
    if (step >= job_.steps) return;
    for (int64_t i = 0; i < stream_count_; ++i) {
      const auto [b, width] = streams_[i];
      const int64_t time = job_.reverse ? job_.steps - 1 - step : step;
      prefetch_row(job_.inputs[b] + time * job_.step_strides[b] * slots(b) + first_row_ * width,
                   rows_ * width);
    }
  }

  // Every address is a T*, and an element of this buffer takes so many of those.
  int64_t slots(size_t b) const {
    return program_.buffers[b].integer ? sizeof(int64_t) / sizeof(T) : 1;
  }

  void copy_elements(size_t b, const T* from, int64_t count, T* to) const {
    __builtin_memcpy(to, from, count * slots(b) * sizeof(T));
  }

  // Copies a state between its tensor and scratch, which across rows is a transposition.
  void move_state(size_t b, const T* from, int64_t lines, int64_t width, T* to) const {
    if (!program_.across_rows) return copy_elements(b, from, lines * width, to);
    if (slots(b) == 1) return transpose<1>(from, lines, width, to);
    transpose<2>(from, lines, width, to);
  }

  template <int kSlots>
  static void transpose(const T* from, int64_t lines, int64_t width, T* to) {
    for (int64_t line = 0; line < lines; ++line) {
      for (int64_t i = 0; i < width; ++i) {
        __builtin_memcpy(to + (i * lines + line) * kSlots, from + (line * width + i) * kSlots,
                         kSlots * sizeof(T));
      }
    }
  }

  template <class Visit>
  void for_each_state(Visit visit) const {
    for (size_t b = 0; rows_ && b < program_.buffers.size(); ++b) {
      if (program_.buffers[b].kind == Kind::kState) visit(b, program_.buffers[b].width);
    }
  }

  int64_t step_stride(int64_t b) const {
    const scan::Buffer& buffer = program_.buffers[b];
    if (buffer.is_timed()) return job_.reverse ? -job_.step_strides[b] : job_.step_strides[b];
    return buffer.kind > Kind::kStep ? rows_ * buffer.width : 0;
  }

  T* address(const scan::Operand& operand, int64_t time) const {
    const int64_t b = operand.buffer;
    const scan::Buffer& buffer = program_.buffers[b];
    if (buffer.kind == Kind::kPacked) return nullptr;
    if (buffer.is_scratch()) {
      T* first = buffer.kind == Kind::kNextState ? scratch_[b - 1] + step_stride(b) * slots(b)
                                                 : scratch_[b];
      return first + operand.offset * (program_.across_rows ? rows_ : 1) * slots(b);
    }
    // The program was checked never to write an input.
    T* tensor = buffer.has_input() ? const_cast<T*>(job_.inputs[b]) : seat_.outputs[b];
    const int64_t in_step = (rows_ ? first_row_ * operand.row_stride : 0) + operand.offset;
    return tensor + (time * job_.step_strides[b] + in_step) * slots(b);
  }

  void bind(int64_t time) {
    const bool resized = rows_ != bound_rows_ || steps_ != bound_steps_;
    bound_rows_ = rows_, bound_steps_ = steps_;
    for (size_t i = 0; i < program_.instructions.size(); ++i) {
      const Instruction& instruction = program_.instructions[i];
      if (resized) arrange(instruction, bound_[i]);
      for (int j = 0; j < instruction.operand_count(); ++j) {
        bound_[i].data[j] = address(instruction.operands[j], time);
      }
    }
  }

  void arrange(const Instruction& instruction, Bound& bound) const {
    if (!program_.across_rows) return arrange_as_laid_out(instruction, bound);
    Instruction across = instruction;
    for (int j = 0; j < across.operand_count(); ++j) {
      scan::Operand& operand = across.operands[j];
      if (!program_.buffers[operand.buffer].is_scratch()) continue;
      operand.row_stride = 1;
      for (int d = 0; d < across.rank; ++d) operand.strides[d] *= across.shape[d] > 1 ? rows_ : 0;
    }
    arrange_as_laid_out(across, bound);
  }

  void arrange_as_laid_out(const Instruction& instruction, Bound& bound) const {
    scan::Loop steps{instruction.phase == scan::kCycle ? 1 : steps_, {}}, rows{rows_, {}};
    for (int j = 0; j < instruction.operand_count(); ++j) {
      steps.strides[j] = step_stride(instruction.operands[j].buffer);
      rows.strides[j] = instruction.operands[j].row_stride;
    }
    std::copy_n(steps.strides, kOperands, bound.step_strides);
    std::fill_n(bound.data, kOperands, nullptr);
    bound.direct = false;
    if (instruction.multiplies() || !rows_) return;
    scan::make_nest(instruction, steps, rows, kLanes<T>, bound.nest);
    bound.kernel = choose_kernel<T>(instruction.operation, bound.nest);
    bound.resumes = program_.buffers[instruction.operands[0].buffer].is_total();
    bound.direct = !bound.nest.others && !gathers(instruction, bound);
    if (instruction.integers()) count_in_slots(instruction, bound);
  }

  void count_in_slots(const Instruction& instruction, Bound& bound) const {
    scan::Nest& nest = bound.nest;
    for (int j = 0; j < instruction.operand_count(); ++j) {
      const int64_t factor = slots(instruction.operands[j].buffer);
      bound.step_strides[j] *= factor;
      for (scan::Loop* loop : {&nest.outer, &nest.depth, &nest.inner}) loop->strides[j] *= factor;
      for (int i = 0; i < nest.others; ++i) nest.other[i].strides[j] *= factor;
    }
  }

  static bool gathers(const Instruction& instruction, const Bound& bound) {
    return bound.nest.walk == scan::Walk::kScattered && !instruction.integers() &&
           instruction.family() == scan::Family::kFunction;
  }

  RNN_INLINE void run_phase(scan::Phase phase, int64_t step) {
    const Range range = program_.phases[phase];
    for (int64_t i = range.begin; i < range.end; ++i) {
      const Bound& bound = bound_[i];
      T* data[kOperands];
      RNN_UNROLL
      for (int j = 0; j < kOperands; ++j) data[j] = bound.data[j] + step * bound.step_strides[j];
      if (bound.direct) {
        bound.kernel(bound.nest, data, bound.resumes);
      } else if (program_.instructions[i].multiplies()) {
        multiply(program_.instructions[i], bound, data);
      } else if (rows_) {
        run_loops(program_.instructions[i], bound, data, 0, bound.resumes);
      }
    }
  }

  static void run_loops(const Instruction& instruction, const Bound& bound, T* const* data,
                        int level, bool resumes) {
    if (level == bound.nest.others) {
      if (!gathers(instruction, bound)) return bound.kernel(bound.nest, data, resumes);
      return apply_scattered(bound.nest, data, instruction.operand_count(), bound.kernel);
    }
    const scan::Loop& loop = bound.nest.other[level];
    for (int64_t turn = 0; turn < loop.size; ++turn) {
      T* moved[kOperands];
      for (int j = 0; j < kOperands; ++j) moved[j] = data[j] + turn * loop.strides[j];
      run_loops(instruction, bound, moved, level + 1, resumes || (turn && !loop.strides[0]));
    }
  }

  void multiply(const Instruction& instruction, const Bound& bound, T* const* data) {
    const bool shared = division_.shares(instruction),
               outer = instruction.family() == scan::Family::kOuter;
    const int64_t steps = instruction.phase == scan::kCycle ? 1 : steps_,
                  lines = instruction.shape[0];
    const RowLists lists = shared ? team_lists_ : own_lists_;
    const auto list = [&](int j, T** to) {
      const scan::Operand& operand = instruction.operands[j];
      to += shared ? earlier_rows_ * steps * lines : 0;
      for (int64_t m = 0; m < lines; ++m) {
        for (int64_t step = 0; step < steps; ++step) {
          T* first = data[j] + step * bound.step_strides[j] + m * operand.strides[0];
          for (int64_t row = 0; row < rows_; ++row) *to++ = first + row * operand.row_stride;
        }
      }
    };
    list(1, lists.first);
    list(outer ? 2 : 0, lists.second);
    const int64_t count = (shared ? tile_rows_ : rows_) * steps * lines;
    if (shared) seat_.barrier->wait(division_.team);
    if (outer) {
      Carver memory = Carver::reusing(outer_memory_, outer_bytes_);
      add_outer_products<T>(memory, own_columns(instruction), instruction.shape[2], lists.first,
                            lists.second, count, data[0], instruction.operands[0].strides[1]);
    } else if (bound.product) {
      bound.product->apply(lists.first, count, lists.second);
    } else if constexpr (std::is_same_v<T, float>) {
      bound.packed->apply(lists.first, count, lists.second);
    }
    if (shared) seat_.barrier->wait(division_.team);
  }

  const scan::Job<T>& job_;
  const scan::Seat<T>& seat_;
  const scan::Program& program_;
  const scan::Division& division_;
  T** scratch_;
  Bound* bound_;
  Stream* streams_;
  int64_t stream_count_ = 0;
  char* outer_memory_;
  size_t outer_bytes_ = 0;
  RowLists own_lists_, team_lists_;
  // The team's tile, this member's part of it, and the block.
  int64_t tile_rows_ = 0, earlier_rows_ = 0, first_row_ = 0, rows_ = 0, steps_ = 0;
  int64_t bound_rows_ = -1, bound_steps_ = -1;
};

}  // namespace cudnnrnn::cpu::RNN_TARGET
