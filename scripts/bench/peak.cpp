// Multiply-adds and nothing else, on the widest vectors of the machine that compiles this.
#include <thread>
#include <vector>

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif
typedef float Vector __attribute__((vector_size(kVectorBytes)));

constexpr int kChains = 12;
constexpr long kRounds = 4'000'000;
volatile float unknown = 0.5f;

static void multiply_and_add() {
  const Vector factor = Vector{} + unknown;
  Vector sums[kChains];
  for (Vector& sum : sums) sum = Vector{} + unknown;
  for (long round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
    for (Vector& sum : sums) sum = sum * factor + factor;
  }
  Vector total{};
  for (const Vector& sum : sums) total += sum;
  for (int lane = 0; lane < kVectorBytes / 4; ++lane) unknown = total[lane] > 0 ? 0.5f : 0.25f;
}

// Returns the number of operations done.
extern "C" double burn(int threads) {
  std::vector<std::thread> others;
  for (int i = 1; i < threads; ++i) others.emplace_back(multiply_and_add);
  multiply_and_add();
  for (std::thread& other : others) other.join();
  return 2.0 * threads * kRounds * kChains * (kVectorBytes / 4);
}
