// The operators that only validate.
#include "call.h"

namespace cudnnrnn {
namespace {

void check(StableIValue* stack, uint64_t, uint64_t) {
  ArgumentReader reader(stack);
  const Arguments arguments(reader);
  const Call call(arguments);
}

void check_backward(StableIValue* stack, uint64_t, uint64_t) {
  ArgumentReader reader(stack);
  const Arguments arguments(reader);
  const BackwardArguments backward(reader);
  Call(arguments).check_backward(backward);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(torch_cudnnrnn, CompositeExplicitAutograd, m) {
  m.impl("check", check);
  m.impl("check_backward", check_backward);
}

}  // namespace cudnnrnn
