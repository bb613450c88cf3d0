#include "threads.h"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <thread>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace cudnnrnn::cpu {
namespace {

// Round to nearest, which exp's range reduction needs, and flush subnormal results to zero, since
// fading gradients are full of them and they stall many processors. The thread's mode is restored.
class FloatMode {
 public:
  FloatMode() : saved_(read()) { write(kEngineMode); }
  ~FloatMode() { write(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kEngineMode = _MM_MASK_MASK | _MM_FLUSH_ZERO_ON;
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kEngineMode = uint64_t{1} << 24;  // FPCR.FZ
  static uint64_t read() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  static constexpr uint64_t kEngineMode = 0;
  static uint64_t read() { return 0; }
  static void write(uint64_t) {}
#endif

  uint64_t saved_;
};

void relax() {
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

template <class Condition>
void wait_until(Condition done) {
  constexpr int kSpins = 2000, kYields = 2000;
  for (int round = 0; !done(); round = std::min(round + 1, kSpins + kYields)) {
    if (round < kSpins) {
      relax();
    } else if (round < kSpins + kYields) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }
}

// A forked child inherits OpenMP's record of threads that it does not have, and would hang on them.
bool forked = false;
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

int64_t available_cores() {
#ifdef __linux__
  // With OMP_PROC_BIND the calling thread is pinned to one core, which says nothing of the rest.
  cpu_set_t cores;
  const bool pinned = std::getenv("OMP_PROC_BIND") || std::getenv("OMP_PLACES") ||
                      std::getenv("GOMP_CPU_AFFINITY") || std::getenv("KMP_AFFINITY");
  if (!pinned && sched_getaffinity(getpid(), sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
#endif
  return std::max(1u, std::thread::hardware_concurrency());
}

}  // namespace

int64_t usable_threads(int64_t threads) {
  static const int64_t cores = available_cores();
  return forked ? 1 : std::min(threads, cores);
}

void Barrier::arrive_and_wait(int64_t members) {
  const int64_t earlier = arrivals_.fetch_add(1, std::memory_order_acq_rel);
  const int64_t complete = (earlier / members + 1) * members;
  wait_until([&] { return arrivals_.load(std::memory_order_acquire) >= complete; });
}

bool run_together(const ThreadPool& pool, int64_t count, const std::function<void(int64_t)>& work) {
  if (count == 1) {
    const FloatMode mode;
    work(0);
    return true;
  }
  std::atomic<int64_t> started{0};
  std::atomic<bool> too_few_threads{false};
  pool.parallel_for(count, [&](int64_t begin, int64_t end) {
    if (end - begin > 1) {
      too_few_threads = true;
      return;
    }
    ++started;
    wait_until([&] { return started == count || too_few_threads; });
    if (too_few_threads) return;
    const FloatMode mode;
    work(begin);
  });
  return !too_few_threads;
}

}  // namespace cudnnrnn::cpu
