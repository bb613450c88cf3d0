#include "program.h"

#include <array>
#include <atomic>

#include "../../error.h"
#include "../frozen/format.h"

namespace cudnnrnn::cpu::scan {
namespace {

constexpr int64_t kLargest = int64_t{1} << 40;

class Reader {
 public:
  explicit Reader(std::span<const int64_t> words) : words_(words) {}

  int64_t take(const char* what, int64_t least, int64_t most) {
    RNN_CHECK(left(), "program: expected ", what, ", got its end");
    const int64_t word = words_[next_++];
    RNN_CHECK(least <= word && word <= most, "program: expected ", what, " from ", least, " to ",
              most, ", got ", word);
    return word;
  }
  int64_t left() const { return words_.size() - next_; }

 private:
  std::span<const int64_t> words_;
  size_t next_ = 0;
};

int64_t times(int64_t a, int64_t b) {
  int64_t product;
  RNN_CHECK(!__builtin_mul_overflow(a, b, &product) && -kLargest <= product && product <= kLargest,
            "program: expected at most 2^40 elements, got ", a, " times ", b);
  return product;
}

Buffer read_buffer(Reader& reader) {
  Buffer buffer{Kind(reader.take("a buffer's kind", 0, int(Kind::kCount) - 1)), false, 1, {}};
  if (buffer.kind == Kind::kPacked) {
    buffer.format = reader.take("a format", 0, std::tuple_size_v<frozen::WeightFormats> - 1);
  } else {
    buffer.integer = reader.take("a buffer's type", 0, !buffer.is_total());
  }
  buffer.shape.resize(buffer.kind == Kind::kPacked ? reader.take("a rank", 2, 2)
                                                   : reader.take("a rank", 0, kMostRank));
  for (int64_t& size : buffer.shape) {
    size = reader.take("a size", 1, kLargest);
    buffer.width = times(buffer.width, size);
  }
  return buffer;
}

Operand read_operand(Reader& reader, const Program& program, const Instruction& instruction) {
  Operand operand;
  operand.buffer = reader.take("a buffer", 0, std::ssize(program.buffers) - 1);
  const Buffer& buffer = program.buffers[operand.buffer];
  operand.offset = reader.take("an offset", 0, kLargest);
  int64_t lowest = operand.offset, highest = operand.offset;
  const auto read_stride = [&](int64_t size) {
    const int64_t stride = reader.take("a stride", -kLargest, kLargest);
    (stride < 0 ? lowest : highest) += times(stride, size - 1);
    return stride;
  };
  operand.row_stride = read_stride(buffer.is_scratch() ? 1 : program.batch);
  if (buffer.is_scratch()) operand.row_stride = buffer.width;
  for (int d = 0; d < instruction.rank; ++d) operand.strides[d] = read_stride(instruction.shape[d]);
  RNN_CHECK(0 <= lowest && highest < buffer.width, "program: expected elements from 0 to ",
            buffer.width - 1, " of buffer ", operand.buffer, ", got ", lowest, " to ", highest);
  RNN_CHECK(buffer.kind != Kind::kStep || instruction.phase == kCycle, "program: expected buffer ",
            operand.buffer, " only on the cycle, got it outside");
  return operand;
}

// The shape is m, n, k.
bool is_product(const Program& program, const Instruction& instruction) {
  const auto& [result, left, matrix, bias] = instruction.operands;
  const auto is_shared = [&](const Operand& operand) {
    return program.buffers[operand.buffer].kind == Kind::kFixed && !operand.row_stride;
  };
  if (instruction.rank != 3 || result.strides[1] != 1 || left.strides[2] != 1) return false;
  if (const Buffer* packed = program.packed_matrix(instruction)) {
    return instruction.operand_count() == 3 &&
           std::ranges::equal(packed->shape, std::span(instruction.shape + 1, 2));
  }
  return is_shared(matrix) && (matrix.strides[1] == 1 || matrix.strides[2] == 1) &&
         (instruction.operand_count() == 3 || (is_shared(bias) && bias.strides[1] == 1));
}

bool is_outer(const Instruction& instruction) {
  const Operand* operands = instruction.operands;
  return instruction.rank == 3 && operands[0].strides[2] == 1 && !operands[0].row_stride &&
         operands[1].strides[1] == 1 && operands[2].strides[2] == 1;
}

void check_form(const Program& program, const Instruction& instruction) {
  const char* name = kOperations[instruction.operation].name;
  const Family family = instruction.family();
  const Buffer& result = program.buffers[instruction.operands[0].buffer];
  RNN_CHECK(!result.has_input() &&
                (family == Family::kOuter) == (result.kind == Kind::kMatrixTotal) &&
                (!result.is_total() || family == Family::kFold || family == Family::kOuter),
            "program: expected a buffer that ", name, " can write, got kind ", int(result.kind));
  RNN_CHECK(
      !instruction.multiplies() ||
          (family == Family::kOuter ? is_outer(instruction) : is_product(program, instruction)),
      "program: expected contiguous lines in the operands of ", name, ", got other strides");
  for (int j = 0; j < instruction.operand_count(); ++j) {
    RNN_CHECK(program.buffers[instruction.operands[j].buffer].kind != Kind::kPacked ||
                  (family == Family::kProduct && j == 2),
              "program: expected a packed buffer only as a product's matrix, got one in ", name);
    const bool integer = instruction.integers() >> j & 1;
    RNN_CHECK(program.buffers[instruction.operands[j].buffer].integer == integer,
              "program: expected ", integer ? "integers" : "real numbers", " in operand ", j,
              " of ", name, ", got the other type");
  }
}

Instruction read_instruction(Reader& reader, const Program& program, int earliest_phase) {
  Instruction instruction;
  instruction.operation = reader.take("an operation", 0, kOperationCount - 1);
  instruction.phase = reader.take("a phase", earliest_phase, kAfter);
  instruction.rank = reader.take("a rank", 0, kMostRank);
  for (int d = 0; d < instruction.rank; ++d) {
    instruction.shape[d] = reader.take("a size", 1, kLargest);
    instruction.elements = times(instruction.elements, instruction.shape[d]);
  }
  for (int i = 0; i < instruction.operand_count(); ++i) {
    instruction.operands[i] = read_operand(reader, program, instruction);
  }
  check_form(program, instruction);
  if (instruction.family() == Family::kPick) {
    RNN_CHECK(instruction.rank > 0, "program: expected a dimension to pick along, got none");
    instruction.elements /= instruction.shape[instruction.rank - 1];
  }
  RNN_CHECK(!program.across_rows || !instruction.multiplies(),
            "program: expected no product across rows, got one");
  return instruction;
}

bool same_weights(const Instruction& a, const Instruction& b) {
  return a.operation == b.operation && a.phase == b.phase && std::ranges::equal(a.shape, b.shape) &&
         a.operands[2] == b.operands[2] && a.operands[3] == b.operands[3];
}

}  // namespace

Program::Program(std::span<const int64_t> words) {
  Reader reader(words);
  batch = reader.take("a batch size", 1, kLargest);
  across_rows = reader.take("a layout", 0, 1);
  for (int64_t left = reader.take("a number of buffers", 0, reader.left()); left--;) {
    const Buffer buffer = read_buffer(reader);
    const bool after_state = !buffers.empty() && buffers.back().kind == Kind::kState;
    RNN_CHECK(
        buffer.kind != Kind::kNextState || (after_state && buffers.back().width == buffer.width &&
                                            buffers.back().integer == buffer.integer),
        "program: expected a state of the same width and type before buffer ", buffers.size());
    if (buffer.is_scratch()) times(buffer.width, batch);
    buffers.push_back(buffer);
  }
  for (int phase = kBefore; reader.left();) {
    Instruction next = read_instruction(reader, *this, phase);
    const int64_t index = next.twin = instructions.size();
    for (int64_t i = index; next.family() == Family::kProduct && i--;) {
      if (same_weights(instructions[i], next)) next.twin = i;
    }
    phase = next.phase;
    phases[phase] = {phases[phase].size() ? phases[phase].begin : index, index + 1};
    instructions.push_back(next);
  }
}

std::shared_ptr<const Program> Program::of(std::span<const int64_t> words) {
  struct Known {
    std::vector<int64_t> words;
    std::shared_ptr<const Program> program;
  };
  static std::array<Known, 32> known;
  static size_t oldest = 0;
  static std::atomic_flag busy;

  // Nobody waits here, so neither another thread nor a fork can hold a call up.
  if (busy.test_and_set(std::memory_order_acquire)) return std::make_shared<Program>(words);
  const auto release = [](std::atomic_flag* flag) { flag->clear(std::memory_order_release); };
  const std::unique_ptr<std::atomic_flag, decltype(release)> held(&busy, release);
  for (const Known& entry : known) {
    if (entry.program && std::ranges::equal(entry.words, words)) return entry.program;
  }
  Known made{{words.begin(), words.end()}, std::make_shared<Program>(words)};
  return (known[oldest++ % known.size()] = std::move(made)).program;
}

}  // namespace cudnnrnn::cpu::scan
