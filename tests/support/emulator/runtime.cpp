// Runs a kernel's threads as fibers, and checks every access to memory.
//
// Each word remembers who wrote and read it last, and after which barriers. So a race shows
// whatever the order in which the threads happen to run. A shuffle orders no memory, as on a GPU.

#include <setjmp.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "emulator.h"

constexpr int kWarp = 32, kMostThreads = 1024, kMostShared = 256 << 10, kStackBytes = 256 << 10;

Dimensions threadIdx, blockIdx, blockDim, gridDim;
alignas(16) char shared_memory[kMostShared];

struct Extent {
  char* start;
  int64_t bytes, word_bytes;
};

namespace {

enum Use { kInput, kOutput, kScratch };
enum class Wait { kNothing, kBlockBarrier, kWarpBarrier, kShuffle, kFinished };
constexpr int kNobody = -1, kSeveral = -2;

struct Touch {
  int block = kNobody;
  short warp = 0, thread = 0;
  int block_barriers = 0, warp_barriers = 0;
};

struct Word {
  Touch written, read;
};

struct Region {
  Extent extent;
  std::vector<Word> words;
  bool is_output = false;
};

struct Fiber {
  jmp_buf resume_at;
  Wait wait;
  int line, turn;
  unsigned long long offered[2];
  char stack[kStackBytes];
};

const std::unique_ptr<Fiber[]> fibers(new Fiber[kMostThreads]);
std::vector<Region> tensors;
Region shared;
Touch me;
jmp_buf scheduler, escape;
std::string fault;
void (*kernel)(const void*);
const void* arguments;

[[noreturn]] void fail(const char* kind, const char* where = "") {
  char text[200];
  snprintf(text, sizeof text, "%s%s, by thread %d of block %d after %d barriers", kind, where,
           me.thread, me.block, me.block_barriers);
  fault = text;
  _longjmp(escape, 1);
}

bool comes_before_me(const Touch& other) {
  if (other.block != me.block) return other.block == kNobody;
  return other.block_barriers < me.block_barriers || other.thread == me.thread ||
         (other.warp == me.warp && other.warp_barriers < me.warp_barriers);
}

// Reads that nothing orders are remembered together, as one that is by several.
void note_read(Touch& read) {
  Touch merged = me;
  if (!comes_before_me(read)) {
    merged.thread = kSeveral;
    if (read.warp != me.warp) merged.warp = kSeveral;
    if (read.block != me.block) merged.block = kSeveral;
  }
  read = merged;
}

bool holds(const Extent& extent, const char* place, int64_t bytes) {
  return extent.start <= place && place + bytes <= extent.start + extent.bytes;
}

// Tensors may be views of one another, so this is the longest that starts there, if any does.
Region* region_of(const char* data) {
  if (holds({shared_memory, kMostShared, 0}, data, 1)) return &shared;
  Region* found = nullptr;
  const auto rank = [&](const Region* region) {
    return std::pair(region->extent.start == data, region->extent.bytes);
  };
  for (Region& region : tensors)
    if (holds(region.extent, data, 1) && (!found || rank(&region) > rank(found))) found = &region;
  return found;
}

void pause_at(Wait wait, int line) {
  Fiber& fiber = fibers[me.thread];
  fiber.wait = wait, fiber.line = line;
  if (!_setjmp(fiber.resume_at)) _longjmp(scheduler, 1);
}

void become(int thread) {
  me.thread = thread, me.warp = thread / kWarp;
  threadIdx = {thread % blockDim.x, thread / blockDim.x};
}

[[gnu::noinline]] void start(int thread) {
  become(thread);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fibers[thread].stack, 0, kStackBytes};
  context.uc_link = nullptr;
  fibers[thread].turn = 0;
  const auto body = [] {
    pause_at(Wait::kNothing, 0);
    kernel(arguments);
    pause_at(Wait::kFinished, 0);
  };
  makecontext(&context, body, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

[[gnu::noinline]] void resume(int thread) {
  become(thread);
  if (!_setjmp(scheduler)) _longjmp(fibers[thread].resume_at, 1);
}

Wait agreed_by(int first, int stop) {
  for (int thread = first; thread < stop; ++thread)
    if (fibers[thread].wait != fibers[first].wait || fibers[thread].line != fibers[first].line)
      become(thread), fail("a divergent barrier");
  return fibers[first].wait;
}

// A warp runs alone until the block's next barrier, which is as far as it can get ahead.
void run_warp(int first, int stop) {
  for (me.warp_barriers = 0;;) {
    for (int thread = first; thread < stop; ++thread) resume(thread);
    const Wait wait = agreed_by(first, stop);
    if (wait == Wait::kBlockBarrier || wait == Wait::kFinished) return;
    if (stop - first < kWarp) fail("a divergent barrier", " in a warp that is not whole");
    me.warp_barriers += wait == Wait::kWarpBarrier;
  }
}

void run_block(int threads) {
  shared.words.assign(shared.words.size(), Word{});
  for (int thread = 0; thread < threads; ++thread) start(thread);
  me.block_barriers = 0;
  do {
    for (int first = 0; first < threads; first += kWarp)
      run_warp(first, std::min(threads, first + kWarp));
    ++me.block_barriers;
  } while (agreed_by(0, threads) != Wait::kFinished);
}

void run_grid() {
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
    me.block = blockIdx.x;
    run_block(blockDim.x * blockDim.y);
  }
  for (const Region& region : tensors)
    for (const Word& word : region.words)
      if (region.is_output && word.written.block == kNobody) fail("an output is left unwritten");
}

Region region(const Extent& extent) {
  return {extent, std::vector<Word>(extent.bytes / extent.word_bytes)};
}

}  // namespace

void emulate_block_barrier(int line) { pause_at(Wait::kBlockBarrier, line); }
void emulate_warp_barrier(int line) { pause_at(Wait::kWarpBarrier, line); }

unsigned long long emulate_shuffle(unsigned long long bits, unsigned members, int mask, int line) {
  if (~members || mask >= kWarp) fail("a shuffle is not of one whole warp");
  Fiber& fiber = fibers[me.thread];
  fiber.offered[fiber.turn ^= 1] = bits;
  pause_at(Wait::kShuffle, line);
  return fibers[me.thread ^ mask].offered[fiber.turn];
}

void emulate_access(int use, const void* data, long long index, long long count, int size,
                    bool writes) {
  Region* const found = region_of(static_cast<const char*>(data));
  const char* const where = found == &shared ? " in shared memory" : " in global memory";
  const char* const place = static_cast<const char*>(data) + index * size;
  if (!found || index < 0 || (count >= 0 && index >= count) || !holds(found->extent, place, size))
    fail("an access out of bounds", where);
  if (reinterpret_cast<uintptr_t>(place) % size) fail("a misaligned access", where);
  if (writes && use == kInput) fail("a write to an input");
  found->is_output |= use == kOutput;
  const int64_t offset = place - found->extent.start, word_bytes = found->extent.word_bytes;
  for (int64_t i = offset / word_bytes; i * word_bytes < offset + size; ++i) {
    Word& word = found->words[i];
    if (!comes_before_me(word.written) || (writes && !comes_before_me(word.read)))
      fail("a race", where);
    if (!writes && use != kInput && word.written.block == kNobody)
      fail("a read of an unwritten word", where);
    if (writes)
      word = {me, {}};
    else
      note_read(word.read);
  }
}

// Returns the first fault, or an empty string. `shape` is the blocks, their two dimensions and
// their shared bytes.
extern "C" const char* emulate(void (*entry)(const void*), const void* words, const int* shape,
                               const Extent* extents, int extent_count) {
  kernel = entry, arguments = words;
  gridDim = {unsigned(shape[0]), 1}, blockDim = {unsigned(shape[1]), unsigned(shape[2])};
  shared = region({shared_memory, shape[3], 4});
  for (int i = 0; i < extent_count; ++i) tensors.push_back(region(extents[i]));
  fault.clear();
  if (!_setjmp(escape)) run_grid();
  tensors.clear();
  return fault.c_str();
}
