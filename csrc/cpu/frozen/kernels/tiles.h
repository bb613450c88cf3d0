// The product for any format of strips. Each result is summed in the order of the depth, so it does
// not depend on the other rows, on the tile or on the threads.
//
// A format gives:
//   kHeaderBytes, kStepBytes  of a strip; a *step* is as much depth as one multiply_add takes
//   kLongestRun               of steps that one sum may take
//   kSpareRegisters           that multiply_add needs
//   steps(depth), operand(input, depth, scratch), weights(rows, offset), element(operand, step),
//   start(rows, operand), multiply_add(sum, element, weights), finish(sum, rows, operand, addend)
// and optionally sum_lone_row(panel, operand, steps, sums).
#pragma once

#include "panel.h"

namespace cudnnrnn::cpu::RNN_TARGET {

template <class Format>
int64_t strip_bytes(int64_t depth) {
  return round_up(Format::kHeaderBytes + Format::steps(depth) * Format::kStepBytes, 32);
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
    const int widest = bands_for(product.rows);
    const EvenSplit columns = kBandVectors == 1 ? into_panels(product.band_count, widest)
                                                : EvenSplit::at_most(product.band_count, widest);
    const EvenSplit runs = EvenSplit::at_most(steps, Format::kLongestRun);
    const int64_t least = columns[columns.parts() - 1].size();
    const EvenSplit by_width[] = {EvenSplit::at_most(product.rows, rows_for(least)),
                                  EvenSplit::at_most(product.rows, rows_for(least + 1))};
    for (int64_t i = 0; i < columns.parts(); ++i) {
      const Range bands = columns[product.backwards ? columns.parts() - 1 - i : i];
      const EvenSplit& tiles = by_width[bands.size() - least];
      const Function* functions = &kFunctions[(bands.size() - 1) * kMostRows];
      const Panel panel(product, stride, bands);
      for (int64_t run = 0; run < runs.parts(); ++run) {
        const Job job{panel, runs[run], bands.begin * kBandRows};
        for (int64_t tile = 0; tile < tiles.parts(); ++tile) {
          const Range rows = tiles[tile];
          functions[rows.size() - 1](job, product.operands + rows.begin,
                                     product.results + rows.begin);
        }
      }
    }
  }

 private:
  static constexpr int kMostRows = 6;
  static constexpr int kMostBands =
      std::min(Format::kMostVectors, kMostPanelVectors) / kBandVectors;

  // A tile keeps its sums, one step's weights and one element in registers.
  static constexpr int rows_for(int64_t bands) {
    const int vectors = static_cast<int>(bands) * kBandVectors;
    return std::clamp((RNN_REGISTERS - 1 - Format::kSpareRegisters) / vectors - 1, 1, kMostRows);
  }

  // A few rows get the widest tile that takes them all at once, so the weights are read once.
  static constexpr int bands_for(int64_t rows) {
    constexpr int kUsual = RNN_REGISTERS / 8 / kBandVectors;
    for (int bands = kMostBands; bands > kUsual; --bands) {
      if (rows_for(bands) >= rows) return bands;
    }
    // Two tiles of four rows would each have too few sums to hide their latency.
    const bool wider = rows > kMostRows && rows <= 2 * rows_for(kUsual + 1);
    return std::min(kUsual + wider, kMostBands);
  }

  struct Job {
    const Panel& panel;
    Range steps;
    int64_t column;
  };
  using Function = void (*)(const Job&, const void* const*, float* const*);

  template <int kRows, int kBands>
  static void tile(const Job& job, const void* const* given, float* const* results) {
    constexpr int kVectors = kBands * kBandVectors;
    const Panel panel = job.panel;
    const bool resumes = job.steps.begin != 0;

    const void* operands[kRows];
    typename Format::Sum sums[kRows][kVectors];
    RNN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      operands[r] = given[r];
      RNN_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = Format::start(panel[v], given[r]);
    }

    if constexpr (kRows == 1 &&
                  requires { Format::sum_lone_row(panel, given[0], job.steps, sums[0]); }) {
      Format::sum_lone_row(panel, given[0], job.steps, sums[0]);
    } else {
      int64_t step = job.steps.begin;
      do {
        const int64_t offset = Format::kHeaderBytes + step * Format::kStepBytes;
        typename Format::Weights weights[kVectors];
        RNN_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const auto element = Format::element(operands[r], step);
          RNN_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            if (r == 0) weights[v] = Format::weights(panel[v], offset);
            Format::multiply_add(sums[r][v], element, weights[v]);
          }
        }
      } while (++step != job.steps.end);
    }

    const int64_t column = job.column;
    RNN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      float* const out = results[r] + column;
      RNN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        float* const to = out + v * kLanes<float>;
        const Vec<float> addend = resumes ? load(to) : panel[v].read<float>(0);  // or the biases
        store(to, Format::finish(sums[r][v], panel[v], operands[r], addend));
      }
    }
  }

  template <size_t... kIndex>
  static constexpr auto make_functions(std::index_sequence<kIndex...>) {
    return std::array<Function, sizeof...(kIndex)>{
        tile<std::min<int>(kIndex % kMostRows + 1, rows_for(kIndex / kMostRows + 1)),
             kIndex / kMostRows + 1>...};
  }

  // Indexed by (bands - 1) * kMostRows + (rows - 1).
  static constexpr auto kFunctions =
      make_functions(std::make_index_sequence<kMostBands * kMostRows>{});
};

template <class Format>
constexpr frozen::WeightFormat record_of(const char* name) {
  frozen::WeightFormat record{
      name,         Format::kElementBytes,  Format::kMostDepth, strip_bytes<Format>,
      Format::pack, Tiles<Format>::multiply};
  if constexpr (requires { Format::widen; })
    record.widen = Format::widen, record.unpack = Format::unpack;
  return record;
}

}  // namespace cudnnrnn::cpu::RNN_TARGET
