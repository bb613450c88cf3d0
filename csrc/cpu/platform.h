// All that the operating system or the processor's family decides.
#pragma once

#include <cstddef>
#include <cstdint>

namespace cudnnrnn::cpu {

// How many of `threads` can run at once in this process.
int64_t usable_threads(int64_t threads);

// Of the largest cache that a core has to itself.
int64_t private_cache_bytes();

// What the processor has, and the operating system supports.
struct Features {
  bool avx2 = false, avx512 = false, vnni = false, dot_product = false;
  bool quick_bfloat16_pairs = false;
};
Features processor_features();

// AMX has run only on Linux, and older toolchains cannot assemble it.
#if defined(__x86_64__) && defined(__linux__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define RNN_HAS_AMX 1
#else
#define RNN_HAS_AMX 0
#endif

// Whether AMX multiplies bfloat16 here. The first call asks the operating system for its registers.
bool can_use_tiles();

inline constexpr size_t kHugePage = size_t{2} << 20;

// Null on failure.
void* allocate_aligned(size_t bytes, size_t alignment);
void free_aligned(void* data);

// Asks for huge pages under a large fresh buffer; faulting it in is then several times cheaper.
void prefer_huge_pages(void* data, size_t bytes);

// Says that results of this total size will be allocated and freed again and again.
void expect_results(size_t bytes);

// `after` runs in the parent and in the child.
void around_fork(void (*before)(), void (*after)());
void in_forked_child(void (*action)());

// Tells the processor that this thread is spinning.
void relax();

// Gives up the core for some tens of microseconds at most, if nothing else wants it.
void doze();

// Fading gradients are full of subnormal numbers, which stall many processors.
enum class Subnormals { kFlushed, kKept };

// Rounds to nearest, which exp's range reduction needs. The thread's mode is restored.
class FloatMode {
 public:
  explicit FloatMode(Subnormals subnormals = Subnormals::kFlushed);
  ~FloatMode();

 private:
  uint64_t saved_;
};

}  // namespace cudnnrnn::cpu
