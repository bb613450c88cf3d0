// The operations of a step program. Python reads their names, in this order.
#pragma once

#include <iterator>

// Elementwise: the name of a function in kernels/functions.h, and how many inputs it takes.
// clang-format off
#define RNN_FUNCTIONS(X)                                                                           \
  X(copy, 1) X(neg, 1) X(abs, 1) X(sqrt, 1) X(floor, 1) X(round, 1)                                \
  X(exp, 1) X(expm1, 1) X(log, 1) X(log1p, 1) X(sigmoid, 1) X(tanh, 1) X(erf, 1) X(erfc, 1)        \
  X(sin, 1) X(cos, 1) X(tan, 1) X(asin, 1) X(acos, 1) X(atan, 1) X(asinh, 1) X(acosh, 1)           \
  X(log2, 1) X(log10, 1) X(sinh, 1) X(cosh, 1)                                                     \
  X(to_float32, 1) X(to_float16, 1) X(to_bfloat16, 1)                                              \
  X(add, 2) X(sub, 2) X(mul, 2) X(div, 2) X(maximum, 2) X(minimum, 2)                              \
  X(lt, 2) X(le, 2) X(eq, 2) X(ne, 2) X(pow, 2) X(fmod, 2) X(atan2, 2) X(copysign, 2)              \
  X(sigmoid_backward, 2) X(tanh_backward, 2)                                                       \
  X(where, 3) X(muladd, 3) X(submul, 3)

// Elementwise, with integers: a function in kernels/integers.h, its inputs, and a bit for each
// operand that is an integer, the result's being the lowest.
#define RNN_INTEGER_FUNCTIONS(X)                                                                   \
  X(copy, 1, 0b11) X(neg, 1, 0b11) X(abs, 1, 0b11)                                                 \
  X(to_float32, 1, 0b10) X(to_float64, 1, 0b10) X(from_real, 1, 0b01)                              \
  X(add, 2, 0b111) X(sub, 2, 0b111) X(mul, 2, 0b111) X(div, 2, 0b111) X(fmod, 2, 0b111)            \
  X(maximum, 2, 0b111) X(minimum, 2, 0b111)                                                        \
  X(bit_and, 2, 0b111) X(bit_or, 2, 0b111) X(bit_xor, 2, 0b111)                                    \
  X(lt, 2, 0b110) X(le, 2, 0b110) X(eq, 2, 0b110) X(ne, 2, 0b110) X(where, 3, 0b1101)

// Reductions, over the dimensions along which the result does not move: a struct in
// kernels/folds.h, and one for integers in kernels/integers.h.
#define RNN_INTEGER_FOLDS(X) X(sum, 1) X(dot, 2) X(prod, 1) X(amax, 1) X(amin, 1)
#define RNN_FOLDS(X) RNN_INTEGER_FOLDS(X) X(distance, 2)
// clang-format on

namespace cudnnrnn::cpu::scan {

enum class Family {
  kFunction,
  kFold,
  kPick,     // along the last dimension, the element of the first input at the second
  kProduct,  // result[m, n] = sum over k of left[m, k] * matrix[k, n], plus an optional bias[n]
  kOuter,    // total[n, k] += left[m, n] * right[m, k], over m, the rows and the steps
};

struct Operation {
  const char* name;
  Family family;
  int inputs;
  int integers = 0;  // bit j says that operand j is an integer
};

#define RNN_FUNCTION_ROW(name, inputs) {#name, Family::kFunction, inputs},
#define RNN_FOLD_ROW(name, inputs) {#name, Family::kFold, inputs},
#define RNN_INTEGER_FUNCTION_ROW(name, inputs, integers) \
  {"integer_" #name, Family::kFunction, inputs, integers},
#define RNN_INTEGER_FOLD_ROW(name, inputs) \
  {"integer_" #name, Family::kFold, inputs, (2 << inputs) - 1},
// clang-format off
inline constexpr Operation kOperations[] = {
    RNN_FUNCTIONS(RNN_FUNCTION_ROW)
    RNN_FOLDS(RNN_FOLD_ROW)
    RNN_INTEGER_FUNCTIONS(RNN_INTEGER_FUNCTION_ROW)
    RNN_INTEGER_FOLDS(RNN_INTEGER_FOLD_ROW)
    {"pick", Family::kPick, 2, 0b100},
    {"integer_pick", Family::kPick, 2, 0b111},
    {"product", Family::kProduct, 2},
    {"affine", Family::kProduct, 3},
    {"outer", Family::kOuter, 2}};
// clang-format on
#undef RNN_FUNCTION_ROW
#undef RNN_FOLD_ROW
#undef RNN_INTEGER_FUNCTION_ROW
#undef RNN_INTEGER_FOLD_ROW

inline constexpr int kOperationCount = std::size(kOperations);

}  // namespace cudnnrnn::cpu::scan
