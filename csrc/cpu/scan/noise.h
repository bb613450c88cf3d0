// Noise for dropout and its kin. Torch's generator takes longer than a small cell's step does.
#pragma once

#include <cstdint>

namespace cudnnrnn::cpu::scan {

// Steele, Lea and Flood's SplitMix64, whose constants these are.
inline uint64_t random_bits(uint64_t seed, uint64_t counter) {
  uint64_t bits = seed + (counter + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

// Each is 1 with the probability, to 32 binary places, and otherwise 0.
template <class T>
void fill_bernoulli(T* mask, int64_t count, double probability, uint64_t seed) {
  static constexpr T kTruth[] = {0, 1};
  const uint64_t threshold = probability * 0x1p32;
  for (int64_t i = 0; i < count; i += 2) {
    const uint64_t bits = random_bits(seed, i / 2);
    mask[i] = kTruth[bits >> 32 < threshold];
    if (i + 1 < count) mask[i + 1] = kTruth[(bits & 0xFFFFFFFF) < threshold];
  }
}

// Multiples of the type's unit roundoff from 0 to below 1, as torch.rand gives.
inline void fill_uniform(float* noise, int64_t count, uint64_t seed) {
  for (int64_t i = 0; i < count; i += 2) {
    const uint64_t bits = random_bits(seed, i / 2);
    noise[i] = int32_t(bits >> 40) * 0x1p-24f;
    if (i + 1 < count) noise[i + 1] = int32_t(bits & 0xFFFFFF) * 0x1p-24f;
  }
}

inline void fill_uniform(double* noise, int64_t count, uint64_t seed) {
  for (int64_t i = 0; i < count; ++i) noise[i] = int64_t(random_bits(seed, i) >> 11) * 0x1p-53;
}

}  // namespace cudnnrnn::cpu::scan
