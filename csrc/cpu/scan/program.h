// A step program: strided loops over one row of the batch. _scan/targets/cpu writes them.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "../range.h"
#include "operations.h"

namespace cudnnrnn::cpu::scan {

inline constexpr int kMostRank = 6, kMostOperands = 4;

enum class Kind {
  // Tensors that are read, whose width is the elements of a step for the whole batch.
  kFixed,
  kPacked,  // a product's frozen matrix and bias; its shape is the columns and the depth
  kStream,
  // Tensors that are written, likewise.
  kResult,
  kReserve,      // a result that never reaches the user
  kRowTotal,     // summed over the steps
  kTotal,        // and over the rows, so each thread has a copy
  kMatrixTotal,  // each team has a copy
  // Scratch, whose width is the elements of one row.
  kStep,
  kBlock,      // holds a block of steps
  kState,      // read from one tensor before the first step, and written to another after the last
  kNextState,  // the buffer before it, one step on
  kCount,
};

struct Buffer {
  Kind kind;
  bool integer;  // it holds int64_t, and otherwise the floating type of the run
  int64_t width;
  std::vector<int64_t> shape;  // of a step, or of a row
  int64_t format = 0;          // of a packed one

  bool is_scratch() const { return kind >= Kind::kStep; }
  bool is_timed() const { return kind >= Kind::kStream && kind <= Kind::kReserve; }
  bool is_total() const { return kind >= Kind::kRowTotal && kind <= Kind::kMatrixTotal; }
  bool has_input() const { return kind <= Kind::kStream || kind == Kind::kState; }
  bool has_output() const {
    return (kind >= Kind::kResult && !is_scratch()) || kind == Kind::kState;
  }
};

struct Operand {
  int64_t buffer = 0, offset = 0, row_stride = 0;
  int64_t strides[kMostRank] = {};

  bool operator==(const Operand&) const = default;
};

// Before and after run on a block of steps at once, the cycle on one step at a time.
enum Phase { kBefore, kCycle, kAfter, kPhases };

struct Instruction {
  int operation, phase, rank;
  int64_t shape[kMostRank] = {};
  Operand operands[kMostOperands];  // the result, then the inputs
  int64_t elements = 1;
  int64_t twin = 0;  // of a product: the first instruction with the same weights

  Family family() const { return kOperations[operation].family; }
  int operand_count() const { return kOperations[operation].inputs + 1; }
  int integers() const { return kOperations[operation].integers; }
  bool multiplies() const { return family() >= Family::kProduct; }
};

struct Program {
  // Throws unless every access lies inside its buffer, for every row of the batch.
  explicit Program(std::span<const int64_t> words);
  // The same, but it remembers the latest few, since reading one takes as long as a small step.
  static std::shared_ptr<const Program> of(std::span<const int64_t> words);

  int64_t batch;
  // Scratch then holds one element of all the rows side by side, for rows too narrow for a vector.
  bool across_rows;
  std::vector<Buffer> buffers;
  std::vector<Instruction> instructions;
  Range phases[kPhases];

  // Null unless the instruction is a product with a packed matrix.
  const Buffer* packed_matrix(const Instruction& instruction) const {
    const Buffer& matrix = buffers[instruction.operands[2].buffer];
    return instruction.family() == Family::kProduct && matrix.kind == Kind::kPacked ? &matrix
                                                                                    : nullptr;
  }
};

}  // namespace cudnnrnn::cpu::scan
