// Errors that reach Python as RuntimeError, worded for the user.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <sstream>
#include <stdexcept>

namespace cudnnrnn {

template <class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void fail(const Parts&... parts) {
  std::ostringstream message;
  message.precision(15);
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

// A macro, so that the message costs nothing unless the check fails.
#define RNN_CHECK(condition, ...)                    \
  do {                                               \
    if (!(condition)) ::cudnnrnn::fail(__VA_ARGS__); \
  } while (false)

// Leaves room below the int64 limit to add a few results and turn them into bytes.
inline int64_t checked_product(const char* what, std::initializer_list<int64_t> factors) {
  constexpr int64_t kLimit = int64_t{1} << 56;
  int64_t product = 1;
  for (int64_t factor : factors) {
    RNN_CHECK(!__builtin_mul_overflow(product, factor, &product) && product <= kLimit, what,
              " is too large: expected at most 2^56 elements, but the sizes overflow that");
  }
  return product;
}

}  // namespace cudnnrnn
