// Two callers on one pool that queues its tasks, as torch's does where it has no OpenMP.
#include <condition_variable>
#include <deque>
#include <latch>
#include <mutex>
#include <thread>
#include <vector>

#include "../../csrc/cpu/threads.h"

using namespace cudnnrnn::cpu;

constexpr int kThreads = 3, kCalls = 20;
std::mutex& mutex = *new std::mutex;  // the workers outlive main
std::condition_variable& queued = *new std::condition_variable;
std::deque<std::function<void()>> tasks;

void serve() {
  while (true) {
    std::unique_lock lock(mutex);
    queued.wait(lock, [] { return !tasks.empty(); });
    const std::function<void()> task = std::move(tasks.front());
    tasks.pop_front();
    lock.unlock();
    task();
  }
}

// The caller takes the first part. The pause lets two callers' tasks mix in the queue.
void parallel_for(int64_t count, const ThreadPool::Body& body) {
  const auto done = std::make_shared<std::latch>(count - 1);
  for (int64_t i = 1; i < count; ++i) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    const std::lock_guard lock(mutex);
    tasks.emplace_back([&body, done, i] { body(i, i + 1), done->count_down(); });
    queued.notify_one();
  }
  body(0, 1);
  done->wait();
}

int main() {
  for (int i = 1; i < kThreads; ++i) std::thread(serve).detach();
  std::atomic<int> parts{0};
  const auto call = [&] {
    for (int i = 0; i < kCalls; ++i) {
      Barrier barrier;
      run_together({kThreads, parallel_for}, kThreads,
                   [&](int64_t) { barrier.wait(kThreads), ++parts; });
    }
  };
  std::thread other(call);
  call();
  other.join();
  return parts != 2 * kCalls * kThreads;
}
