// Runs a step program over a sequence.
#pragma once

#include <vector>

#include "../memory.h"
#include "../pass.h"
#include "../threads.h"
#include "division.h"

namespace cudnnrnn::cpu::scan {

template <class T>
struct Job {
  const Program& program;
  int64_t steps;
  bool reverse;
  // By buffer, and null where it has none. Those of an integer buffer point at int64_t.
  std::vector<const T*> inputs;
  std::vector<T*> outputs;
  std::vector<int64_t> step_strides;  // 0 too for a stream that is the same at every step
  const FrozenKernels& frozen;        // for the packed buffers
};

// A thread's place in the division.
template <class T>
struct Seat {
  const Division& division;
  int64_t group, member;
  Barrier* barrier;
  T* const* outputs;  // the job's, with this thread's copies of the totals
};

// Lays its buffers out in `own` and `team` memory, then runs. With no barrier it only measures.
template <class T>
using Interpreter = void (*)(const Job<T>&, const Seat<T>&, Carver& own, Carver& team);

struct Interpreters {
  Interpreter<float> for_float;
  Interpreter<double> for_double;
};

template <class T>
void run(const Job<T>& job, const ThreadPool& pool);

}  // namespace cudnnrnn::cpu::scan
