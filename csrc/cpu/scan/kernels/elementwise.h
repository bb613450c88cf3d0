// Applies an elementwise function over a nest's outer and inner loops.
#pragma once

#include "functions.h"

namespace cudnnrnn::cpu::RNN_TARGET {

// `data` has the result, then the inputs. A fold with `resumes` adds to what the result holds.
template <class T>
using NestKernel = void (*)(const scan::Nest& nest, T* const* data, bool resumes);

template <bool kRepeated, class T, class Extent>
RNN_INLINE Vec<T> read(const T* line, int64_t i, Extent extent) {
  if constexpr (kRepeated) {
    return splat(*line);
  } else {
    return load(line + i, extent);
  }
}

template <class T, class Function, int kRepeated, size_t... kInput>
RNN_INLINE void apply_along(const scan::Nest& nest, T* const* data,
                            std::index_sequence<kInput...>) {
  const scan::Loop outer = nest.outer;
  const int64_t last = nest.inner.size - kLanes<T>;
  T* result = data[0];
  const T* lines[] = {data[kInput + 1]...};
  for (int64_t left = outer.size; left--;) {
    const Vec<T> repeated[] = {(kRepeated >> kInput & 1 ? splat(*lines[kInput]) : Vec<T>{})...};
    const auto apply = [&](int64_t i, auto extent) RNN_INLINE_LAMBDA {
      store(result + i,
            Function::apply(
                (kRepeated >> kInput & 1 ? repeated[kInput] : load(lines[kInput] + i, extent))...),
            extent);
    };
    if (last >= 0) {
      // The last vector overlaps the one before it, since a masked store is slow on some
      // processors.
      for (int64_t i = 0; i < last; i += kLanes<T>) apply(i, Whole{});
      apply(last, Whole{});
    } else {
      apply(0, Part{static_cast<int>(last + kLanes<T>)});
    }
    result += outer.strides[0];
    ((lines[kInput] += outer.strides[kInput + 1]), ...);
  }
}

template <class T, class Function, int kRepeated>
void apply_function(const scan::Nest& nest, T* const* data, bool) {
  apply_along<T, Function, kRepeated>(nest, data, std::make_index_sequence<Function::kInputs>{});
}

// Null where all the inputs are repeated, which only a copy has a use for.
template <class T, class Function, int kRepeated = 0>
NestKernel<T> function_kernel(int repeated) {
  if constexpr (kRepeated < (1 << Function::kInputs) - !Function::kIsCopy) {
    if (repeated == kRepeated) return apply_function<T, Function, kRepeated>;
    return function_kernel<T, Function, kRepeated + 1>(repeated);
  } else {
    return nullptr;
  }
}

// For any strides: gathers pieces of the inner loop for a kernel that takes contiguous inputs.
template <class T>
void apply_scattered(const scan::Nest& nest, T* const* data, int operands, NestKernel<T> kernel) {
  constexpr int64_t kPiece = 128;
  alignas(kCacheLine) T pieces[scan::kMostOperands][kPiece];
  const int64_t* strides = nest.inner.strides;
  scan::Nest dense = nest;
  dense.outer = scan::kNoLoop;
  for (int64_t outer = 0; outer < nest.outer.size; ++outer) {
    for (int64_t first = 0; first < nest.inner.size; first += kPiece) {
      const int64_t count = dense.inner.size = std::min(kPiece, nest.inner.size - first);
      T *lines[scan::kMostOperands] = {}, *given[scan::kMostOperands] = {};
      for (int j = 0; j < operands; ++j) {
        const int64_t stride = strides[j];
        const T* line = lines[j] = data[j] + outer * nest.outer.strides[j] + first * stride;
        given[j] = stride == 1 ? lines[j] : pieces[j];
        for (int64_t i = 0; j && stride != 1 && i < count; ++i) pieces[j][i] = line[i * stride];
      }
      kernel(dense, given, false);
      for (int64_t i = 0; strides[0] != 1 && i < count; ++i)
        lines[0][i * strides[0]] = pieces[0][i];
    }
  }
}

}  // namespace cudnnrnn::cpu::RNN_TARGET
