// The product for any format of strips. Each result is summed in the order of the depth, so it does
// not depend on the other rows, on the tile or on the threads.
//
// A format gives:
//   kHeaderBytes, kStepBytes  of a strip; a *step* is as much depth as one multiply_add takes
//   kLongestRun               of steps that one sum may take
//   kSpareRegisters           that multiply_add needs
//   steps(depth), operand(input, depth, scratch), weights(step, lane), element(operand, step),
//   start(strip, lane, operand), multiply_add(sum, element, weights),
//   finish(sum, strip, lane, operand, addend)
#pragma once

#include "../../kernels/matmul.h"

namespace cudnnrnn::cpu::RNN_TARGET {

using frozen::kStripRows;
inline constexpr int kStripVectors = kStripRows / kLanes<float>;

template <class Format>
int64_t strip_bytes(int64_t depth) {
  return round_up(Format::kHeaderBytes + Format::steps(depth) * Format::kStepBytes, 32);
}

RNN_INLINE const float* floats_at(const std::byte* bytes) {
  return reinterpret_cast<const float*>(bytes);
}

template <class Format>
class Tiles {
 public:
  static void multiply(const frozen::Product& product) {
    for (int64_t r = 0; r < product.rows; ++r) {
      product.operands[r] =
          Format::operand(product.inputs[r], product.depth,
                          product.scratch + r * frozen::scratch_bytes(product.depth));
    }
    const int64_t stride = strip_bytes<Format>(product.depth), steps = Format::steps(product.depth);
    const int widest = strips_for(product.rows);
    const EvenSplit columns = kStripVectors == 1 ? into_panels(product.strip_count, widest)
                                                 : EvenSplit::at_most(product.strip_count, widest);
    const EvenSplit runs = EvenSplit::at_most(steps, Format::kLongestRun);
    const int64_t least = columns[columns.parts() - 1].size();
    const EvenSplit by_width[] = {EvenSplit::at_most(product.rows, rows_for(least)),
                                  EvenSplit::at_most(product.rows, rows_for(least + 1))};
    for (int64_t i = 0; i < columns.parts(); ++i) {
      const Range strips = columns[product.backwards ? columns.parts() - 1 - i : i];
      const EvenSplit& tiles = by_width[strips.size() - least];
      const Function* functions = &kFunctions[(strips.size() - 1) * kMostRows];
      for (int64_t run = 0; run < runs.parts(); ++run) {
        const Job job{product.strips + strips.begin * stride, stride, runs[run],
                      strips.begin * kStripRows};
        for (int64_t tile = 0; tile < tiles.parts(); ++tile) {
          const Range rows = tiles[tile];
          functions[rows.size() - 1](job, product.operands + rows.begin,
                                     product.results + rows.begin);
        }
      }
    }
  }

 private:
  static constexpr int kMostRows = 6, kMostStrips = Format::kMostVectors / kStripVectors;

  // A tile keeps its sums, one step's weights and one element in registers.
  static constexpr int rows_for(int64_t strips) {
    const int vectors = static_cast<int>(strips) * kStripVectors;
    return std::clamp((RNN_REGISTERS - 1 - Format::kSpareRegisters) / vectors - 1, 1, kMostRows);
  }

  // A few rows get the widest tile that takes them all at once, so the weights are read once.
  static constexpr int strips_for(int64_t rows) {
    constexpr int kUsual = RNN_REGISTERS / 8 / kStripVectors;
    for (int strips = kMostStrips; strips > kUsual; --strips) {
      if (rows_for(strips) >= rows) return strips;
    }
    // Two tiles of four rows would each have too few sums to hide their latency.
    const bool wider = rows > kMostRows && rows <= 2 * rows_for(kUsual + 1);
    return std::min(kUsual + wider, kMostStrips);
  }

  struct Job {
    const std::byte* strips;
    int64_t stride;
    Range steps;
    int64_t column;
  };
  using Function = void (*)(const Job&, const void* const*, float* const*);

  template <int kRows, int kStrips>
  static void tile(const Job& job, const void* const* given, float* const* results) {
    constexpr int kVectors = kStrips * kStripVectors;
    const std::byte* const first = job.strips;
    const int64_t stride = job.stride, begin = job.steps.begin, end = job.steps.end;
    const auto strip = [&](int v) RNN_INLINE_LAMBDA { return first + v / kStripVectors * stride; };
    const auto lane = [](int v) RNN_INLINE_LAMBDA { return v % kStripVectors * kLanes<float>; };

    const void* operands[kRows];
    typename Format::Sum sums[kRows][kVectors];
    RNN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      operands[r] = given[r];
      RNN_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = Format::start(strip(v), lane(v), given[r]);
    }

    int64_t step = begin;
    do {
      const int64_t offset = Format::kHeaderBytes + step * Format::kStepBytes;
      typename Format::Weights weights[kVectors];
      RNN_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const auto element = Format::element(operands[r], step);
        RNN_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          if (r == 0) weights[v] = Format::weights(strip(v) + offset, lane(v));
          Format::multiply_add(sums[r][v], element, weights[v]);
        }
      }
    } while (++step != end);

    const int64_t column = job.column;
    RNN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      float* const out = results[r] + column;
      RNN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const float* addend = begin ? out + v * kLanes<float> : floats_at(strip(v)) + lane(v);
        store(out + v * kLanes<float>,
              Format::finish(sums[r][v], strip(v), lane(v), operands[r], load(addend)));
      }
    }
  }

  template <size_t... kIndex>
  static constexpr auto make_functions(std::index_sequence<kIndex...>) {
    return std::array<Function, sizeof...(kIndex)>{
        tile<std::min<int>(kIndex % kMostRows + 1, rows_for(kIndex / kMostRows + 1)),
             kIndex / kMostRows + 1>...};
  }

  // Indexed by (strips - 1) * kMostRows + (rows - 1).
  static constexpr auto kFunctions =
      make_functions(std::make_index_sequence<kMostStrips * kMostRows>{});
};

template <class Format>
constexpr frozen::WeightFormat record_of(const char* name) {
  return {name,         Format::kElementBytes,  Format::kMostDepth, strip_bytes<Format>,
          Format::pack, Tiles<Format>::multiply};
}

}  // namespace cudnnrnn::cpu::RNN_TARGET
