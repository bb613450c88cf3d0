// Finds the kernel for an operation and a nest.
#pragma once

#include "folds.h"
#include "integers.h"

namespace cudnnrnn::cpu::RNN_TARGET {

#define RNN_FUNCTION_STRUCT(name, inputs)                              \
  struct Apply_##name {                                                \
    static constexpr int kInputs = inputs;                             \
    static constexpr bool kIsCopy = std::string_view(#name) == "copy"; \
    template <class... V>                                              \
    static RNN_INLINE auto apply(V... x) {                             \
      return functions::name(x...);                                    \
    }                                                                  \
  };
RNN_FUNCTIONS(RNN_FUNCTION_STRUCT)
#undef RNN_FUNCTION_STRUCT

// A function that has no kernel for its nest gets the contiguous one, and its nest is marked as
// scattered.
template <class T>
NestKernel<T> choose_kernel(int operation, scan::Nest& nest) {
#define RNN_FUNCTION_ENTRY(name, inputs) function_kernel<T, Apply_##name>,
#define RNN_FOLD_ENTRY(name, inputs) fold_kernel<T, folds::name, inputs>,
  static constexpr NestKernel<T> (*kFunctions[])(int) = {RNN_FUNCTIONS(RNN_FUNCTION_ENTRY)};
  static constexpr NestKernel<T> (*kFolds[])(scan::Walk, int) = {RNN_FOLDS(RNN_FOLD_ENTRY)};
#define RNN_INTEGER_FUNCTION_ENTRY(name, inputs, bits) \
  integers::function_kernel<T, integers::name, inputs, bits>,
#define RNN_INTEGER_FOLD_ENTRY(name, inputs) integers::fold_kernel<T, integers::name, inputs>,
  static constexpr NestKernel<T> kIntegerKernels[] = {
      RNN_INTEGER_FUNCTIONS(RNN_INTEGER_FUNCTION_ENTRY) RNN_INTEGER_FOLDS(RNN_INTEGER_FOLD_ENTRY)
          integers::pick_kernel<T, false>,
      integers::pick_kernel<T, true>};
#undef RNN_INTEGER_FUNCTION_ENTRY
#undef RNN_INTEGER_FOLD_ENTRY
#undef RNN_FUNCTION_ENTRY
#undef RNN_FOLD_ENTRY
  const int fold = operation - static_cast<int>(std::size(kFunctions));
  const int integer = fold - static_cast<int>(std::size(kFolds));
  if (integer >= 0) return kIntegerKernels[integer];
  if (fold >= 0) return kFolds[fold](nest.walk, nest.repeated);
  if (nest.walk == scan::Walk::kAlong) {
    if (const NestKernel<T> kernel = kFunctions[operation](nest.repeated)) return kernel;
  }
  nest.walk = scan::Walk::kScattered;
  return kFunctions[operation](0);
}

}  // namespace cudnnrnn::cpu::RNN_TARGET
