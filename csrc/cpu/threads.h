// Running one function on several borrowed threads that wait for each other.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

namespace cudnnrnn::cpu {

// The host's thread pool. `parallel_for` cuts [0, count) into runs and gives each to a thread.
struct ThreadPool {
  using Body = std::function<void(int64_t begin, int64_t end)>;
  int64_t threads;
  void (*parallel_for)(int64_t count, const Body& body);
};

inline constexpr ThreadPool kCallingThread{1, nullptr};

// Runs work(0) ... work(count - 1) side by side. Returns false, having run none of them, if the
// pool cannot give each its own thread: they would wait for each other for ever.
bool run_together(const ThreadPool& pool, int64_t count, const std::function<void(int64_t)>& work);

// What it costs to wake the pool, in the cycles of the planners.
inline constexpr double kWakingCycles = 600000;

// Lives through a call, and follows how long this thread's calls have come without a pause. During
// one the pool falls asleep, and waking it delays a few frames in a hundred by milliseconds.
class BusySpell {
 public:
  BusySpell();
  ~BusySpell();

  // Whether this may be one of the few layers of a frame, with another pause to follow.
  bool is_young() const { return young_; }

 private:
  bool young_;
};

// Spins briefly and then gives up the core, so it survives more threads than cores.
class alignas(128) Barrier {
 public:
  void wait(int64_t members) {
    if (members > 1) arrive_and_wait(members);
  }

 private:
  void arrive_and_wait(int64_t members);

  std::atomic<int64_t> arrivals_{0};
};

}  // namespace cudnnrnn::cpu
