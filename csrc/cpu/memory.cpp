#include "memory.h"

#include <pthread.h>
#include <sys/mman.h>

#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include "../error.h"

namespace cudnnrnn::cpu {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;

constexpr size_t kMostStoredBytes = size_t{512} << 20;

char* allocate(size_t bytes) {
  void* data = nullptr;
  const size_t alignment = bytes >= kHugePage ? kHugePage : kCacheLine;
  RNN_CHECK(posix_memalign(&data, alignment, bytes) == 0,
            "DefaultCPUAllocator: can't allocate memory (not enough memory for ", bytes,
            " bytes of reserve or scratch space)");
  prefer_huge_pages(data, bytes);
  return static_cast<char*>(data);
}

struct FreeBlock {
  void operator()(Block* block) const {
    std::free(block->data);
    delete block;
  }
};
using OwnedBlock = std::unique_ptr<Block, FreeBlock>;

struct BlockStore {
  using BySize = std::multimap<size_t, OwnedBlock>;

  void drop(BySize::iterator first, BySize::iterator last) {
    for (; first != last; first = blocks.erase(first)) bytes -= first->first;
  }

  std::mutex mutex;
  BySize blocks;
  size_t bytes = 0;
};

// Never destroyed, since tensors may outlive static destructors.
BlockStore& block_store() {
  static BlockStore* const store = [] {
    const auto unlock = [] { block_store().mutex.unlock(); };
    pthread_atfork([] { block_store().mutex.lock(); }, unlock, unlock);
    return new BlockStore;
  }();
  return *store;
}

Block* new_block(size_t least_bytes) {
  // Packed weights on one huge page cannot collide with each other in the L2 cache.
  const size_t bytes = least_bytes > kHugePage / 2 ? round_up(least_bytes, kHugePage) : least_bytes;
  return new Block{allocate(bytes), bytes};
}

Block* stored_or_new_block(size_t least_bytes) {
  BlockStore& store = block_store();
  const std::lock_guard lock(store.mutex);
  const auto fitting = store.blocks.lower_bound(least_bytes);
  if (fitting != store.blocks.end() && fitting->first <= 2 * least_bytes) {
    store.bytes -= fitting->first;
    return store.blocks.extract(fitting).mapped().release();
  }
  // The new block will serve what these did, so that growing sizes leave no trail behind.
  store.drop(store.blocks.lower_bound(least_bytes / 2), fitting);
  try {
    return new_block(least_bytes);
  } catch (const std::runtime_error&) {
    store.drop(store.blocks.begin(), store.blocks.end());
    return new_block(least_bytes);
  }
}

}  // namespace

Block* take_block(size_t least_bytes) {
  Block* block = stored_or_new_block(least_bytes);
#ifdef __SANITIZE_ADDRESS__
  ASAN_POISON_MEMORY_REGION(block->data, block->bytes);
  ASAN_UNPOISON_MEMORY_REGION(block->data, least_bytes);
#endif
  return block;
}

void release_block(Block* block) {
  OwnedBlock owned(block);
  if (block->bytes > kMostStoredBytes) return;
  BlockStore& store = block_store();
  const std::lock_guard lock(store.mutex);
  while (store.bytes + block->bytes > kMostStoredBytes) {
    store.drop(std::prev(store.blocks.end()), store.blocks.end());
  }
  store.blocks.emplace(block->bytes, std::move(owned));
  store.bytes += block->bytes;
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  const auto address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (address + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t end = (address + bytes) & ~(kHugePage - 1);
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

#ifdef __SANITIZE_ADDRESS__
void Carver::skip_guard(void* piece_end) {
  used_ += kCacheLine;
  if (piece_end)
    ASAN_POISON_MEMORY_REGION(piece_end, block_ + used_ - static_cast<char*>(piece_end));
}
#endif

}  // namespace cudnnrnn::cpu
