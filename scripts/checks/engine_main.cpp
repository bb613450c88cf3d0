// The engine without torch, for bare_engine.py: one bidirectional forward and backward.
// Reads the output's gradient, the input and the weights; writes the output and their gradients.
// In float32, the output of each frozen format on each instruction set follows.
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <thread>

#include "../../csrc/cpu/engine.h"
#include "../../csrc/cpu/frozen/image.h"
#include "../../csrc/cpu/target.h"

using namespace cudnnrnn;
using namespace cudnnrnn::cpu;

template <class T>
void run(const Model& model, int64_t steps, int64_t batch) {
  std::deque<std::vector<T>> scratch, results;
  const auto make = [](auto& store, int64_t count) { return store.emplace_back(count).data(); };
  const auto read = [&](int64_t count) -> const T* {
    T* data = make(scratch, count);
    if (std::fread(data, sizeof(T), count, stdin) != static_cast<size_t>(count)) std::exit(1);
    return data;
  };
  const auto rows = [&]<class U>(U* data, int64_t width) { return Sequence<U>{data, width}; };
  const int64_t tokens = steps * batch, in = model.input_size, out = model.output_size();

  Gradients<T> gradients;
  gradients.output = rows(read(tokens * out), out);
  const Sequence<const T> input = rows(read(tokens * in), in);
  const Sequence<T> output = rows(make(results, tokens * out), out);
  gradients.input = rows(make(results, tokens * in), in);
  std::vector<PassWeights<const T>> weights(model.passes());
  std::vector<const T*> in_order;
  gradients.weights.resize(model.passes());
  for (const WeightSlot& slot : model.weight_slots()) {
    weights[slot.pass][slot.role] = read(slot.size());
    in_order.push_back(weights[slot.pass][slot.role]);
    gradients.weights[slot.pass][slot.role] = make(results, slot.size());
    weights[slot.pass].form(slot.role) =
        gradients.weights[slot.pass].form(slot.role) = {slot.columns};
  }
  const int64_t state_size = model.passes() * batch * model.hidden_size;
  gradients.initial = {make(scratch, state_size), make(scratch, state_size)};
  T* reserve = make(scratch, tokens * reserve_per_token(model));

  const ThreadPool pool{8, [](int64_t count, const ThreadPool::Body& body) {
                          std::vector<std::jthread> threads;
                          for (int64_t i = 0; i < count; ++i) threads.emplace_back(body, i, i + 1);
                        }};
  const Schedule schedule(steps, batch, {}, {}, true);
  forward<T>({model, schedule, input, weights, {}, output, reserve}, gradients.initial, pool);
  backward<T>({model, schedule, input, weights, {}, {}, reserve}, gradients, pool);
  if constexpr (std::is_same_v<T, float>) {
    for (const Target* target : supported_targets()) {
      const frozen::WeightFormats& formats = *target->frozen->formats;
      for (size_t i = 0; i < formats.size(); ++i) {
        const frozen::Precision precision{static_cast<int64_t>(i), {}};
        std::vector<std::byte> bytes(frozen::image_bytes(model, formats, precision));
        frozen::pack_image(model, in_order, formats, precision, bytes.data());
        const frozen::Image image(bytes.data(), bytes.size(), formats);
        const Sequence<T> found = rows(make(results, tokens * out), out);
        forward_frozen({model, schedule, input, image.weights, {}, found, nullptr},
                       gradients.initial, *target->frozen, pool);
      }
    }
  }
  for (const std::vector<T>& result : results)
    std::fwrite(result.data(), sizeof(T), result.size(), stdout);
}

// Arguments: element bytes, cell, steps, batch, input, hidden, projection, layers, team.
int main(int count, char** words) {
  if (count != 10) return 2;
  const auto number = [&](int index) -> int64_t { return std::atoll(words[index]); };
  const Model model{static_cast<CellKind>(number(2)),
                    number(5),
                    number(6),
                    number(7),
                    number(8),
                    2,
                    true,
                    false,
                    {}};
  force_plan(number(9), 16);
  (number(1) == 4 ? run<float> : run<double>)(model, number(3), number(4));
}
