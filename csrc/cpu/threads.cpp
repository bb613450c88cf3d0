#include "threads.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "platform.h"

namespace cudnnrnn::cpu {
namespace {

template <class Condition>
void wait_until(Condition done) {
  constexpr int kSpins = 2000, kYields = 2000;
  for (int round = 0; !done(); round = std::min(round + 1, kSpins + kYields)) {
    if (round < kSpins) {
      relax();
    } else if (round < kSpins + kYields) {
      std::this_thread::yield();
    } else {
      doze();
    }
  }
}

// A pool with a queue could give half its threads to each of two callers, whose halves would then
// wait for ever. So one caller at a time gathers its threads.
std::atomic<bool> gathering{false};
[[maybe_unused]] const bool kOpenAfterFork = (in_forked_child([] { gathering = false; }), true);

using Clock = std::chrono::steady_clock;
constexpr std::chrono::microseconds kLongestPause{500}, kYouth{3000};
thread_local Clock::time_point spell_start, latest_end;

}  // namespace

BusySpell::BusySpell() {
  const Clock::time_point now = Clock::now();
  if (now - latest_end > kLongestPause) spell_start = now;
  young_ = now - spell_start < kYouth;
}

BusySpell::~BusySpell() { latest_end = Clock::now(); }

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
  const ThreadPool::Body body = [&](int64_t begin, int64_t end) {
    if (end - begin > 1) {
      if (!too_few_threads.exchange(true)) gathering = false;
      return;
    }
    if (++started == count) gathering = false;
    wait_until([&] { return started == count || too_few_threads; });
    if (too_few_threads) return;
    const FloatMode mode;
    work(begin);
  };
  wait_until([] { return !gathering && !gathering.exchange(true); });
  try {
    pool.parallel_for(count, body);
  } catch (...) {  // it could not start its threads
    if (started < count && !too_few_threads.exchange(true)) gathering = false;
    throw;
  }
  return !too_few_threads;
}

}  // namespace cudnnrnn::cpu
