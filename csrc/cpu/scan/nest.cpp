#include "nest.h"

namespace cudnnrnn::cpu::scan {
namespace {

class Loops {
 public:
  // Joins it to any other with which it makes one even walk.
  void add(Loop loop) {
    if (loop.size == 1) return;
    for (int i = 0; i < count_; ++i) {
      if (continues(loops_[i], loop)) {
        loop.size *= take(i).size;
        return add(loop);
      }
      if (continues(loop, loops_[i])) {
        Loop joined = take(i);
        joined.size *= loop.size;
        return add(joined);
      }
    }
    loops_[count_++] = loop;
  }

  // The index of the longest loop that suits, or -1.
  template <class Suits>
  int longest(Suits suits) const {
    int best = -1;
    for (int i = 0; i < count_; ++i) {
      if (suits(loops_[i]) && loops_[i].size >= size(best)) best = i;
    }
    return best;
  }

  // The innermost loop that suits, unless it is too short to repay a call of a kernel.
  template <class Suits>
  int next(Suits suits) const {
    for (int i = count_; i--;) {
      if (suits(loops_[i]) && loops_[i].size >= 4) return i;
    }
    return longest(suits);
  }

  int64_t size(int index) const { return index < 0 ? 0 : loops_[index].size; }

  Loop take(int index) {
    if (index < 0) return kNoLoop;
    const Loop loop = loops_[index];
    std::copy(loops_ + index + 1, loops_ + count_--, loops_ + index);
    return loop;
  }

  void move_into(Nest& nest) const {
    nest.others = count_;
    std::copy_n(loops_, count_, nest.other);
  }

 private:
  static bool continues(const Loop& outer, const Loop& inner) {
    for (int i = 0; i < kMostOperands; ++i) {
      if (outer.strides[i] != inner.strides[i] * inner.size) return false;
    }
    return true;
  }

  Loop loops_[kMostRank + 2];
  int count_ = 0;
};

bool is_kept(const Loop& loop) { return loop.strides[0]; }
bool is_folded(const Loop& loop) { return !loop.strides[0]; }
bool is_any(const Loop&) { return true; }

bool reads_vectors(const Loop& loop) {
  return std::all_of(loop.strides + 1, std::end(loop.strides),
                     [](int64_t s) { return s == 0 || s == 1; });
}
bool is_along(const Loop& loop) { return loop.strides[0] == 1 && reads_vectors(loop); }
bool is_across(const Loop& loop) { return is_folded(loop) && reads_vectors(loop); }

int repeated_inputs(const Loop& loop, int inputs) {
  int bits = 0;
  for (int i = 0; i < inputs; ++i) bits |= (loop.strides[i + 1] == 0) << i;
  return loop.size > 1 ? bits : 0;
}

void arrange_function(Loops& loops, Nest& nest) {
  constexpr int64_t kShortestVector = 4;
  const int along = loops.longest(is_along), longest = loops.longest(is_any);
  const bool vectors = loops.size(along) >= std::min(kShortestVector, loops.size(longest));
  nest.walk = vectors ? Walk::kAlong : Walk::kScattered;
  nest.inner = loops.take(vectors ? along : longest);
  nest.outer = loops.take(loops.next(is_any));
}

void arrange_fold(Loops& loops, Nest& nest, int lanes) {
  const int along = loops.longest(is_along), across = loops.longest(is_across);
  // Going across ends in a sum of the lanes.
  const auto elements_per_turn = [&](int index, int64_t extra) {
    return double(loops.size(index)) /
           std::max<int64_t>(ceil_div(loops.size(index), lanes) + extra, 1);
  };
  if (across >= 0 && elements_per_turn(across, 3) > elements_per_turn(along, 0)) {
    nest.walk = Walk::kAcross;
  } else {
    nest.walk = along < 0 ? Walk::kScattered : Walk::kAlong;
    nest.inner = loops.take(along);
  }
  nest.depth = loops.take(nest.walk == Walk::kAcross ? across : loops.longest(is_folded));
  nest.outer = loops.take(loops.next(is_kept));
}

// One index serves a whole inner loop if it can, as in an embedding.
void arrange_pick(Loops& loops, Nest& nest) {
  const int alike = loops.longest([](const Loop& loop) { return !loop.strides[2]; });
  nest.walk = Walk::kScattered;
  nest.inner = loops.take(alike >= 0 ? alike : loops.longest(is_any));
  nest.outer = loops.take(loops.next(is_any));
}

}  // namespace

void make_nest(const Instruction& instruction, const Loop& steps, const Loop& rows, int lanes,
               Nest& nest) {
  Loops loops;
  loops.add(steps);
  loops.add(rows);
  nest.depth = nest.inner = kNoLoop;
  const bool picks = instruction.family() == Family::kPick;
  for (int d = 0; d < instruction.rank; ++d) {
    Loop loop{instruction.shape[d], {}};
    for (int i = 0; i < kMostOperands; ++i) loop.strides[i] = instruction.operands[i].strides[d];
    if (picks && d == instruction.rank - 1) {
      nest.depth = loop;
    } else {
      loops.add(loop);
    }
  }
  if (picks) {
    arrange_pick(loops, nest);
  } else if (instruction.family() == Family::kFold) {
    arrange_fold(loops, nest, lanes);
  } else {
    arrange_function(loops, nest);
  }
  nest.repeated = repeated_inputs(nest.walk == Walk::kAcross ? nest.depth : nest.inner,
                                  instruction.operand_count() - 1);
  loops.move_into(nest);
}

}  // namespace cudnnrnn::cpu::scan
