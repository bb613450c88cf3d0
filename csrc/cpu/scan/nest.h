// Orders an instruction's loops so that vectors run along contiguous memory, across rows and steps
// where it lies that way.
#pragma once

#include "program.h"

namespace cudnnrnn::cpu::scan {

// It has no defaults, since filling the unused ones of every nest would slow a short call down.
struct Loop {
  int64_t size;
  int64_t strides[kMostOperands];
};
inline constexpr Loop kNoLoop{1, {}};

enum class Walk {
  kAlong,      // vectors along `inner`; a fold also runs down `depth`
  kAcross,     // a fold whose vectors run down `depth`
  kScattered,  // no loop suits vectors
};

// A kernel runs outer, depth and inner, and is called once for each turn of the other loops.
struct Nest {
  Loop outer, depth, inner;
  Walk walk;
  int repeated;  // bit i: input i stands still along the vectors
  int others;
  Loop other[kMostRank + 2];
};

// `steps` and `rows` come first among the loops.
void make_nest(const Instruction& instruction, const Loop& steps, const Loop& rows, int lanes,
               Nest& nest);

}  // namespace cudnnrnn::cpu::scan
