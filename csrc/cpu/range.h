// Index ranges and even splits of them.
#pragma once

#include <algorithm>
#include <cstdint>

namespace cudnnrnn::cpu {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
};

// Splits [0, total) into parts that differ by at most one; the larger ones come first.
class EvenSplit {
 public:
  EvenSplit(int64_t total, int64_t parts)
      : parts_(parts), base_(parts > 1 ? total / parts : total), larger_(total - base_ * parts) {}

  static EvenSplit at_most(int64_t total, int64_t largest) {
    return {total, total > largest ? ceil_div(total, largest) : total > 0};
  }

  int64_t parts() const { return parts_; }

  Range operator[](int64_t part) const {
    const int64_t begin = part * base_ + std::min(part, larger_);
    return {begin, begin + base_ + (part < larger_)};
  }

 private:
  int64_t parts_, base_, larger_;
};

// Threads split columns in whole vectors of the widest instruction set, which are cache lines too.
inline constexpr int64_t kSliceGrain = 16;

inline Range slice_of(int64_t columns, int64_t parts, int64_t part) {
  const Range grains = EvenSplit(ceil_div(columns, kSliceGrain), parts)[part];
  return {std::min(grains.begin * kSliceGrain, columns),
          std::min(grains.end * kSliceGrain, columns)};
}

}  // namespace cudnnrnn::cpu
