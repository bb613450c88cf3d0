// Weights packed once for inference. The bytes are a stored format, the same on every processor.
//
// A matrix is cut into *strips* of eight rows: the first eight units of each gate, then the next
// eight, and so on, padded with zeros. A strip holds its rows' biases, and then their weights side
// by side, so that a vector of results needs no sum across lanes.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "../range.h"

namespace cudnnrnn::cpu::frozen {

inline constexpr int kStripRows = 8;

// The rows of one strip, before they are packed. Those of the padding are null.
struct StripSource {
  const float* rows[kStripRows];
  float biases[kStripRows];
  int64_t depth;
};

// results = inputs W^T + b, for a run of strips. Results are written in whole bands (see panel.h).
struct Product {
  const std::byte* strips;
  int64_t gates, strip_count, band_count, depth;
  const float* const* inputs;
  float* const* results;
  int64_t rows;
  bool backwards;         // starts at the last strips, which may still be in cache
  std::byte* scratch;     // scratch_bytes(depth) for each row
  const void** operands;  // one for each row
};

constexpr int64_t scratch_bytes(int64_t depth) { return round_up(depth, 32) + 32; }

// Longer running sums of floats lose accuracy, and leave the cache.
inline constexpr int64_t kLongestFloatRun = 512;

struct WeightFormat {
  const char* name;
  int64_t element_bytes;
  int64_t most_depth;
  int64_t (*strip_bytes)(int64_t depth);
  // Into zeros. Returns false if a weight is too large for the format.
  bool (*pack)(const StripSource& source, std::byte* strip);
  void (*multiply)(const Product& product);
  // Null unless the format's arithmetic is float32's on its weights. It writes the biases of some
  // of the product's bands, and then their weights for each input in turn.
  void (*widen)(const Product& product, Range bands, float* biases, float* panel) = nullptr;
  // Null likewise. It writes the first rows of a strip as a plain matrix, and their biases.
  void (*unpack)(const std::byte* strip, int64_t rows, int64_t depth, float* biases,
                 float* matrix) = nullptr;
};

// Stored data names a format by its place here.
using WeightFormats = std::array<WeightFormat, 4>;

}  // namespace cudnnrnn::cpu::frozen
