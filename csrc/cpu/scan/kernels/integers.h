// The operations that read or write 64-bit integers, one element at a time. Arithmetic wraps round,
// as torch's does. A nest's strides count elements of T here too, so an integer may span two.
#pragma once

#include "elementwise.h"

namespace cudnnrnn::cpu::RNN_TARGET {
namespace integers {

using Int = int64_t;
using Bits = uint64_t;
inline constexpr Int kLeast = std::numeric_limits<Int>::min();
inline constexpr Int kMost = std::numeric_limits<Int>::max();

// The program checks for a divisor of 0 and for a real number out of range. Here they only must
// not trap.
// clang-format off
RNN_INLINE Int copy(Int x) { return x; }
RNN_INLINE Int add(Int x, Int y) { return Bits(x) + Bits(y); }
RNN_INLINE Int sub(Int x, Int y) { return Bits(x) - Bits(y); }
RNN_INLINE Int mul(Int x, Int y) { return Bits(x) * Bits(y); }
RNN_INLINE Int neg(Int x) { return sub(0, x); }
RNN_INLINE Int abs(Int x) { return x < 0 ? neg(x) : x; }
RNN_INLINE Int div(Int x, Int y) { return y == 0 || y == -1 ? mul(x, y) : x / y; }
RNN_INLINE Int fmod(Int x, Int y) { return y == 0 || y == -1 ? 0 : x % y; }
RNN_INLINE Int maximum(Int x, Int y) { return x > y ? x : y; }
RNN_INLINE Int minimum(Int x, Int y) { return x < y ? x : y; }
RNN_INLINE Int bit_and(Int x, Int y) { return x & y; }
RNN_INLINE Int bit_or(Int x, Int y) { return x | y; }
RNN_INLINE Int bit_xor(Int x, Int y) { return x ^ y; }
RNN_INLINE bool lt(Int x, Int y) { return x < y; }
RNN_INLINE bool le(Int x, Int y) { return x <= y; }
RNN_INLINE bool eq(Int x, Int y) { return x == y; }
RNN_INLINE bool ne(Int x, Int y) { return x != y; }
RNN_INLINE float to_float32(Int x) { return float(x); }
RNN_INLINE double to_float64(Int x) { return double(x); }
RNN_INLINE Int from_real(double x) { return -0x1p63 < x && x < 0x1p63 ? Int(x) : kLeast; }
RNN_INLINE Int where(double condition, Int x, Int y) { return condition != 0 ? x : y; }
// clang-format on

template <Int kStart, Int (*kJoin)(Int, Int)>
struct Folding {
  static constexpr Int kIdentity = kStart;
  static RNN_INLINE Int join(Int a, Int b) { return kJoin(a, b); }
};
using sum = Folding<0, add>;
using dot = sum;  // of the products of two inputs
using prod = Folding<1, mul>;
using amax = Folding<kLeast, maximum>;
using amin = Folding<kMost, minimum>;

template <bool kInteger, class T>
RNN_INLINE auto read(const T* place) {
  std::conditional_t<kInteger, Int, T> value;
  __builtin_memcpy(&value, place, sizeof(value));
  return value;
}

template <bool kInteger, class T, class Value>
RNN_INLINE void write(T* place, Value value) {
  const std::conditional_t<kInteger, Int, T> stored = value;
  __builtin_memcpy(place, &stored, sizeof(stored));
}

// Bit j of kIntegers says that operand j is an integer.
template <class T, auto kFunction, int kIntegers, size_t... kInput>
RNN_INLINE void apply_each(const scan::Nest& nest, T* const* data, std::index_sequence<kInput...>) {
  const scan::Loop outer = nest.outer, inner = nest.inner;
  T* const starts[] = {data[0], data[kInput + 1]...};
  for (int64_t line = 0; line < outer.size; ++line) {
    for (int64_t i = 0; i < inner.size; ++i) {
      const auto at = [&](size_t j) RNN_INLINE_LAMBDA {
        return starts[j] + line * outer.strides[j] + i * inner.strides[j];
      };
      write<bool(kIntegers & 1)>(
          at(0), kFunction(read<bool(kIntegers >> (kInput + 1) & 1)>(at(kInput + 1))...));
    }
  }
}

template <class T, auto kFunction, int kInputs, int kIntegers>
void function_kernel(const scan::Nest& nest, T* const* data, bool) {
  apply_each<T, kFunction, kIntegers>(nest, data, std::make_index_sequence<kInputs>{});
}

template <class T, class Fold, int kInputs>
void fold_kernel(const scan::Nest& nest, T* const* data, bool resumes) {
  for (int64_t line = 0; line < nest.outer.size; ++line) {
    for (int64_t i = 0; i < nest.inner.size; ++i) {
      const auto at = [&](int j, int64_t depth) RNN_INLINE_LAMBDA {
        return data[j] + line * nest.outer.strides[j] + i * nest.inner.strides[j] +
               depth * nest.depth.strides[j];
      };
      Int folded = resumes ? read<true>(at(0, 0)) : Fold::kIdentity;
      for (int64_t depth = 0; depth < nest.depth.size; ++depth) {
        const Int term = read<true>(at(1, depth));
        folded = Fold::join(folded, kInputs == 2 ? mul(term, read<true>(at(2, depth))) : term);
      }
      write<true>(at(0, 0), folded);
    }
  }
}

// The program checks its indices. Here they only must stay inside the line.
template <class T, bool kInteger>
void pick_kernel(const scan::Nest& nest, T* const* data, bool) {
  const scan::Loop outer = nest.outer, inner = nest.inner, line = nest.depth;
  const auto offset_of = [&](const T* place) RNN_INLINE_LAMBDA {
    const Int index = read<true>(place);
    return std::clamp<Int>(index < 0 ? index + line.size : index, 0, line.size - 1) *
           line.strides[1];
  };
  const bool copies_runs =
      !kInteger && !inner.strides[2] && inner.strides[0] == 1 && inner.strides[1] == 1;
  for (int64_t turn = 0; turn < outer.size; ++turn) {
    T* to = data[0] + turn * outer.strides[0];
    const T *from = data[1] + turn * outer.strides[1], *index = data[2] + turn * outer.strides[2];
    if (copies_runs) {
      __builtin_memmove(to, from + offset_of(index), inner.size * sizeof(T));
      continue;
    }
    for (int64_t i = 0; i < inner.size; ++i) {
      const T* source = from + i * inner.strides[1] + offset_of(index + i * inner.strides[2]);
      write<kInteger>(to + i * inner.strides[0], read<kInteger>(source));
    }
  }
}

}  // namespace integers
}  // namespace cudnnrnn::cpu::RNN_TARGET
