// One side of a product, laid out for AMX's tiles of bfloat16 numbers.
//
// An operand has *lines*, which are the result's rows or its columns, and a depth. A float is split
// into a high and a low bfloat16, which together keep 16 of its 24 bits: rounding it to one would
// feed an error of its own into every step.
#pragma once

#include "../kernels/matmul.h"

namespace cudnnrnn::cpu::RNN_TARGET {

inline constexpr int kTileLines = 16, kTileDepth = 32;

// Each word pairs the depths k and k + 16. A left tile has a row for each line, and a right tile a
// lane.
struct Tile {
  Vec<uint32_t> rows[kTileLines];
};

// Each block of 16 lines has a tile for each step of the depth.
struct Tiled {
  const Tile* high;
  const Tile* low;  // null if the numbers were all bfloat16 ones, as a first layer's inputs are
  int64_t lines, steps;

  Tiled from_line(int64_t line) const {
    const int64_t skipped = line / kTileLines * steps;
    return {high + skipped, low ? low + skipped : nullptr, lines - line, steps};
  }
};

enum class Side { kLeft, kRight };

// Unless it `kSplits` floats, it rounds them.
template <Side kSide, bool kSplits>
class TileOperand {
 public:
  TileOperand(Carver& memory, int64_t most_lines, int64_t most_depth)
      : high_(memory.take<Tile>(tiles_for(most_lines, most_depth))),
        low_(memory.take<Tile>(kSplits * tiles_for(most_lines, most_depth))) {}

  Tiled tiled() const { return {high_, has_low_ ? low_ : nullptr, lines_, steps_}; }

  // line_at(i) gives line i, whose depth is contiguous.
  template <class LineAt>
  void pack_lines(int64_t lines, int64_t depth, LineAt line_at) {
    Vec<uint32_t> lows = start(lines, depth);
    for (int64_t i = 0; i < lines; ++i) {
      const auto* line = line_at(i);
      const int64_t first = i / kTileLines * steps_, row = i % kTileLines;
      int64_t k = 0, tile = first;
      for (; k + kTileDepth <= depth; k += kTileDepth) {
        lows |= put(line, load(line + k, Whole{}), load(line + k + kHalf, Whole{}), tile++, row);
      }
      if (k < depth)
        lows |= put(line, rest(line, k, depth), rest(line, k + kHalf, depth), tile, row);
      if (kSide == Side::kRight && (row + 1 == kTileLines || i + 1 == lines)) {
        transpose_tiles({first, first + steps_});
      }
    }
    finish(lows);
  }

  // across(k) gives all the lines at depth k, side by side.
  template <class Across>
  void pack_across(int64_t lines, int64_t depth, Across across) {
    Vec<uint32_t> lows = start(lines, depth);
    const decltype(across(0)) none = nullptr;
    for (int64_t step = 0; step < steps_; ++step) {
      for (int row = 0; row < kHalf; ++row) {
        const int64_t k = step * kTileDepth + row;
        const auto *a = k < depth ? across(k) : none,
                   *b = k + kHalf < depth ? across(k + kHalf) : none;
        for_each_vector<float>(lines, [&](int64_t i, auto extent) RNN_INLINE_LAMBDA {
          lows |= put(none, a ? load(a + i, extent) : Vec<float>{},
                      b ? load(b + i, extent) : Vec<float>{}, i / kTileLines * steps_ + step, row);
        });
      }
      for (int64_t i = 0; kSide == Side::kLeft && i < lines; i += kTileLines) {
        const int64_t tile = i / kTileLines * steps_ + step;
        transpose_tiles({tile, tile + 1});
      }
    }
    finish(lows);
  }

 private:
  static constexpr int kHalf = kTileDepth / 2;

  static int64_t tiles_for(int64_t lines, int64_t depth) {
    return ceil_div(lines, kTileLines) * ceil_div(depth, kTileDepth);
  }

  Vec<uint32_t> start(int64_t lines, int64_t depth) {
    lines_ = lines, steps_ = ceil_div(depth, kTileDepth);
    return Vec<uint32_t>{};
  }

  void finish(Vec<uint32_t> lows) {
    has_low_ = _mm512_test_epi32_mask((__m512i)lows, (__m512i)lows);
  }

  // Zeros follow the end of a line.
  template <class Stored>
  static RNN_INLINE Vec<float> rest(const Stored* line, int64_t k, int64_t depth) {
    if (k >= depth) return Vec<float>{};
    return load(line + k, Part{static_cast<int>(std::min<int64_t>(depth - k, kHalf))});
  }

  static RNN_INLINE Vec<uint32_t> paired(Vec<uint32_t> a, Vec<uint32_t> b) {
    return a >> 16 | (b & 0xFFFF0000);
  }

  // Cutting the high part off never overflows, and leaves a rest of the same sign. A rest of 0
  // would make NaN of an infinite weight, so one too small to show in float32 takes its place.
  static RNN_INLINE Vec<uint32_t> low_bits(Vec<float> x) {
    const auto high = (Vec<float>)((Vec<uint32_t>)x & 0xFFFF0000);
    return (Vec<uint32_t>)(x == high ? x * 0x1p-30f : x - high) + 0x8000;
  }

  // To nearest, and to even at a tie.
  static RNN_INLINE Vec<uint32_t> rounded_bits(Vec<float> x) {
    const auto bits = (Vec<uint32_t>)x;
    return x == x ? bits + 0x7FFF + (bits >> 16 & 1) : bits | 0x400000;
  }

  // Writes one row of a tile, and returns the bits that were cut off. The pointer gives the
  // source's type.
  template <class Stored>
  RNN_INLINE Vec<uint32_t> put(const Stored*, Vec<float> a, Vec<float> b, int64_t tile,
                               int64_t row) const {
    if constexpr (kSplits || std::is_same_v<Stored, BFloat16>) {
      high_[tile].rows[row] = paired((Vec<uint32_t>)a, (Vec<uint32_t>)b);
    } else {
      high_[tile].rows[row] = paired(rounded_bits(a), rounded_bits(b));
    }
    if constexpr (!kSplits) return Vec<uint32_t>{};
    low_[tile].rows[row] = paired(low_bits(a), low_bits(b));
    return ((Vec<uint32_t>)a | (Vec<uint32_t>)b) & 0xFFFF;
  }

  void transpose_tiles(Range tiles) const {
    for (int64_t i = tiles.begin; i < tiles.end; ++i) {
      transpose(high_[i].rows);
      if constexpr (kSplits) transpose(low_[i].rows);
    }
  }

  Tile *high_, *low_;
  int64_t lines_ = 0, steps_ = 0;
  bool has_low_ = false;
};

}  // namespace cudnnrnn::cpu::RNN_TARGET
