// Scratch memory. It is all obtained before threads start, so nothing inside them can throw.
#pragma once

#include <cstddef>
#include <cstdint>

#include "range.h"

namespace cudnnrnn::cpu {

inline constexpr int64_t kCacheLine = 64;

// Asks for huge pages under a large fresh buffer; faulting it in is then several times cheaper.
void prefer_huge_pages(void* data, size_t bytes);

// The scratch of one call. Each calling thread keeps a block of bounded size between calls,
// because faulting in fresh pages costs as much as a small call's arithmetic.
class Scratch {
 public:
  explicit Scratch(size_t bytes);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  char* data() const { return data_; }

 private:
  char* data_;
  bool kept_;
};

// Hands out aligned pieces of a block. With no block it only adds up their sizes, so the code that
// lays memory out is also the code that measures it.
class Carver {
 public:
  explicit Carver(char* block = nullptr) : block_(block) {}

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
