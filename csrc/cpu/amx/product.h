// The product of two operands on AMX's eight tile registers, summed in float32.
//
// The instructions are written out because GCC's intrinsics do not say which memory they touch.
#pragma once

#include "operand.h"

namespace cudnnrnn::cpu::RNN_TARGET {

// Registers 0 to 3 hold a square's sums, 4 and 5 its left tiles, and 6 and 7 its right ones. The
// upper and lower half each get this many rows, since a product takes time in proportion to them.
inline void configure_tiles(uint8_t upper, uint8_t lower) {
  const struct alignas(64) {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } configuration{1,
                  {},
                  {64, 64, 64, 64, 64, 64, 64, 64},
                  {upper, upper, lower, lower, upper, lower, kTileLines, kTileLines}};
  asm volatile("ldtilecfg %0" : : "m"(configuration));
}

// The operating system would otherwise save 8 KiB of registers whenever the thread is switched out.
inline void release_tiles() { asm volatile("tilerelease"); }

// Evenly spaced rows of floats.
template <class T>
struct Spaced {
  T* corner = nullptr;
  int64_t stride = 0;

  // Where one of a square's four tiles begins.
  T* tile(int index) const { return corner + (index / 2 * stride + index % 2) * kTileLines; }
  int64_t stride_bytes() const { return stride * sizeof(T); }
};

template <int kRegister>
RNN_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kRegister));
}

template <int kRegister>
RNN_INLINE void load_tile(const void* corner, int64_t stride_bytes = kCacheLine) {
  asm volatile("tileloadd (%1,%2,1), %%tmm%c0"
               :
               : "i"(kRegister), "r"(corner), "r"(stride_bytes)
               : "memory");
}

template <int kRegister>
RNN_INLINE void store_tile(void* corner, int64_t stride_bytes) {
  asm volatile("tilestored %%tmm%c0, (%1,%2,1)"
               :
               : "i"(kRegister), "r"(corner), "r"(stride_bytes)
               : "memory");
}

template <int kSums, int kLeft, int kRight>
RNN_INLINE void multiply_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
}

// Up to two blocks of lines from each side.
template <bool kTwoLeft, bool kTwoRight>
class TileSquare {
 public:
  static void multiply(Tiled left, Tiled right, Spaced<const float> addend, Spaced<float> sums) {
    for_each_sum([&]<int kSum>() RNN_INLINE_LAMBDA {
      if (addend.corner) return load_tile<kSum>(addend.tile(kSum), addend.stride_bytes());
      zero_tile<kSum>();
    });
    const int64_t steps = left.steps;
    for (int64_t step = 0; step < steps; ++step) {
      load_right(right.high + step, steps);
      if (left.low) load_left_and_multiply(left.low + step, steps);
      load_left_and_multiply(left.high + step, steps);
      if (!right.low) continue;
      load_right(right.low + step, steps);
      multiply_by<0>();
      if constexpr (kTwoLeft) multiply_by<1>();
    }
    for_each_sum([&]<int kSum>()
                     RNN_INLINE_LAMBDA { store_tile<kSum>(sums.tile(kSum), sums.stride_bytes()); });
  }

 private:
  template <class Visit>
  static RNN_INLINE void for_each_sum(Visit visit) {
    visit.template operator()<0>();
    if constexpr (kTwoRight) visit.template operator()<1>();
    if constexpr (kTwoLeft) visit.template operator()<2>();
    if constexpr (kTwoLeft && kTwoRight) visit.template operator()<3>();
  }

  static RNN_INLINE void load_right(const Tile* tile, int64_t to_next_block) {
    load_tile<6>(tile);
    if constexpr (kTwoRight) load_tile<7>(tile + to_next_block);
  }

  template <int kBlock>
  static RNN_INLINE void multiply_by() {
    multiply_tiles<2 * kBlock, 4 + kBlock, 6>();
    if constexpr (kTwoRight) multiply_tiles<2 * kBlock + 1, 4 + kBlock, 7>();
  }

  static RNN_INLINE void load_left_and_multiply(const Tile* tile, int64_t to_next_block) {
    load_tile<4>(tile);
    multiply_by<0>();
    if constexpr (kTwoLeft) {
      load_tile<5>(tile + to_next_block);
      multiply_by<1>();
    }
  }
};

inline constexpr int kSquareLines = 2 * kTileLines;

// Multiplies by a right operand, a panel of 32 of its lines at a time. It sets the thread's tile
// registers up, so only the latest one may be used.
class TileProduct {
 public:
  TileProduct(const Tiled& left, const ResultRows<float>& result)
      : left_(left), result_(result), stride_(common_stride(result.rows, left.lines)) {
    const int64_t rows = std::min<int64_t>(left.lines, kSquareLines);
    const int64_t upper = std::min<int64_t>(rows, kTileLines);
    configure_tiles(upper, std::max<int64_t>(rows - upper, 1));
  }

  // The lines from `first` on make the results' columns from `column` on.
  void by_panel(const Tiled& right, int64_t first, int64_t column) const {
    static constexpr decltype(&TileSquare<true, true>::multiply) kSquares[2][2] = {
        {TileSquare<false, false>::multiply, TileSquare<false, true>::multiply},
        {TileSquare<true, false>::multiply, TileSquare<true, true>::multiply}};
    const int64_t width = std::min<int64_t>(right.lines - first, kSquareLines);
    const float* const bias = result_.bias ? result_.bias + column : nullptr;
    for (int64_t top = 0; top < left_.lines; top += kSquareLines) {
      const int64_t height = std::min<int64_t>(left_.lines - top, kSquareLines);
      const auto multiply = [&](Spaced<const float> addend, Spaced<float> sums) {
        kSquares[height > kTileLines][width > kTileLines](left_.from_line(top),
                                                          right.from_line(first), addend, sums);
      };
      float* const* rows = result_.rows + top;
      const bool fits_registers = !top || height % kTileLines == 0;
      if (stride_ && fits_registers && width % kTileLines == 0) {
        float* const corner = rows[0] + column;
        multiply({result_.accumulate ? corner : bias, result_.accumulate * stride_},
                 {corner, stride_});
        continue;
      }
      alignas(kCacheLine) float sums[kSquareLines][kSquareLines];
      multiply({}, {sums[0], kSquareLines});
      for (int64_t r = 0; r < height; ++r) {
        float* const to = rows[r] + column;
        const float* addend = result_.accumulate ? to : bias;
        addend ? add_rows(sums[r], addend, width, to) : copy_row(sums[r], width, to);
      }
    }
  }

  void by_all(const Tiled& right, int64_t column) const {
    for (int64_t first = 0; first < right.lines; first += kSquareLines) {
      by_panel(right, first, column + first);
    }
  }

 private:
  // Returns 0 unless the rows are evenly spaced.
  static int64_t common_stride(float* const* rows, int64_t count) {
    const int64_t stride = count > 1 ? rows[1] - rows[0] : 1;
    for (int64_t i = 2; i < count; ++i) {
      if (rows[i] - rows[i - 1] != stride) return 0;
    }
    return stride;
  }

  const Tiled left_;
  const ResultRows<float> result_;
  const int64_t stride_;
};

}  // namespace cudnnrnn::cpu::RNN_TARGET
