#include "memory.h"

#include <sys/mman.h>

#include <cstdlib>
#include <memory>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include "../error.h"

namespace cudnnrnn::cpu {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kMostBytesKept = size_t{64} << 20;

char* allocate(size_t bytes) {
  void* data = nullptr;
  const size_t alignment = bytes >= kHugePage ? kHugePage : kCacheLine;
  RNN_CHECK(posix_memalign(&data, alignment, bytes) == 0,
            "not enough memory: can't allocate memory for ", bytes, " bytes of scratch space");
  prefer_huge_pages(data, bytes);
  return static_cast<char*>(data);
}

struct KeptBlock {
  char* data = nullptr;
  size_t bytes = 0;
  ~KeptBlock() { std::free(data); }
};

}  // namespace

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  const auto address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (address + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t end = (address + bytes) & ~(kHugePage - 1);
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

Scratch::Scratch(size_t bytes) : kept_(bytes <= kMostBytesKept) {
  if (!kept_) {
    data_ = allocate(bytes);
    return;
  }
  thread_local KeptBlock block;
  if (block.bytes < bytes) {
    // Packed weights on one huge page cannot collide with each other in the L2 cache.
    const size_t grown = bytes > kHugePage / 8 ? round_up(bytes, kHugePage) : bytes;
    char* data = allocate(grown);
    std::free(block.data);
    block.data = data;
    block.bytes = grown;
  }
  data_ = block.data;
#ifdef __SANITIZE_ADDRESS__
  ASAN_UNPOISON_MEMORY_REGION(block.data, bytes);
  ASAN_POISON_MEMORY_REGION(block.data + bytes, block.bytes - bytes);
#endif
}

Scratch::~Scratch() {
  if (!kept_) std::free(data_);
}

#ifdef __SANITIZE_ADDRESS__
void Carver::skip_guard(void* piece_end) {
  used_ += kCacheLine;
  if (piece_end)
    ASAN_POISON_MEMORY_REGION(piece_end, block_ + used_ - static_cast<char*>(piece_end));
}
#endif

}  // namespace cudnnrnn::cpu
