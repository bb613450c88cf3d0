// The engine's own memory. It is all obtained before threads start, so nothing inside them can
// throw.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "range.h"

namespace cudnnrnn::cpu {

inline constexpr int64_t kCacheLine = 64;

// Scratch, reserve spaces and converted copies come from a bounded store of freed blocks, because
// faulting in fresh pages costs as much as a small call's arithmetic.
struct Block {
  char* data;
  size_t bytes;
};
// Packed weights on one huge page cannot collide with each other in the L2 cache, so a block for
// large ones is rounded up to whole pages.
Block* take_block(size_t least_bytes, bool whole_huge_pages = true);
void release_block(Block* block);

struct ReleaseBlock {
  void operator()(Block* block) const { release_block(block); }
};
using Scratch = std::unique_ptr<Block, ReleaseBlock>;

// Hands out aligned pieces of a block. With no block it only adds up their sizes, so the code that
// lays memory out is also the code that measures it.
class Carver {
 public:
  explicit Carver(char* block = nullptr) : block_(block) {}

  // For a block that was carved otherwise before.
  static Carver reusing(char* block, size_t bytes);

  template <class T>
  T* take(int64_t count) {
    T* piece = block_ ? reinterpret_cast<T*>(block_ + used_) : nullptr;
    used_ += round_up(count * static_cast<int64_t>(sizeof(T)), kCacheLine);
    skip_guard(piece ? piece + count : nullptr);
    return piece;
  }

  size_t used() const { return used_; }

 private:
#ifdef __SANITIZE_ADDRESS__
  void skip_guard(void* piece_end);  // lets the sanitizer see an overrun from piece to piece
#else
  void skip_guard(void*) {}
#endif

  char* block_;
  size_t used_ = 0;
};

}  // namespace cudnnrnn::cpu
