#include "memory.h"

#include <map>
#include <memory>
#include <mutex>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include "../error.h"
#include "platform.h"

namespace cudnnrnn::cpu {
namespace {

constexpr size_t kMostStoredBytes = size_t{512} << 20;

char* allocate(size_t bytes) {
  void* data = allocate_aligned(bytes, bytes >= kHugePage ? kHugePage : kCacheLine);
  RNN_CHECK(data, "DefaultCPUAllocator: can't allocate memory (not enough memory for ", bytes,
            " bytes of reserve or scratch space)");
  prefer_huge_pages(data, bytes);
  return static_cast<char*>(data);
}

struct FreeBlock {
  void operator()(Block* block) const {
    free_aligned(block->data);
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
    around_fork([] { block_store().mutex.lock(); }, [] { block_store().mutex.unlock(); });
    return new BlockStore;
  }();
  return *store;
}

Block* new_block(size_t least_bytes, bool whole_huge_pages) {
  const bool rounded = whole_huge_pages && least_bytes > kHugePage / 2;
  const size_t bytes = rounded ? round_up(least_bytes, kHugePage) : least_bytes;
  return new Block{allocate(bytes), bytes};
}

Block* stored_or_new_block(size_t least_bytes, bool whole_huge_pages) {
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
    return new_block(least_bytes, whole_huge_pages);
  } catch (const std::runtime_error&) {
    store.drop(store.blocks.begin(), store.blocks.end());
    return new_block(least_bytes, whole_huge_pages);
  }
}

}  // namespace

Block* take_block(size_t least_bytes, bool whole_huge_pages) {
  Block* block = stored_or_new_block(least_bytes, whole_huge_pages);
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

#ifdef __SANITIZE_ADDRESS__
void Carver::skip_guard(void* piece_end) {
  used_ += kCacheLine;
  if (piece_end)
    ASAN_POISON_MEMORY_REGION(piece_end, block_ + used_ - static_cast<char*>(piece_end));
}
#endif

Carver Carver::reusing(char* block, [[maybe_unused]] size_t bytes) {
#ifdef __SANITIZE_ADDRESS__
  ASAN_UNPOISON_MEMORY_REGION(block, bytes);  // the last guards lay elsewhere
#endif
  return Carver(block);
}

}  // namespace cudnnrnn::cpu
