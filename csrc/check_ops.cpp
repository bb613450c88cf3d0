// The operators that only validate, or tell Python what the table of cells holds.
#include "call.h"
#include "registration.h"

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

std::vector<std::string> cell_names() {
  std::vector<std::string> names;
  for (const CellInfo& info : kCells) names.push_back(info.name);
  return names;
}

std::vector<int64_t> cell_sizes(std::string cell) {
  const CellInfo& info = cell_info(cell_named(cell));
  return {info.gates, info.states};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(torch_cudnnrnn, CompositeExplicitAutograd, m) {
  m.impl("check", guarded<check>);
  m.impl("check_backward", guarded<check_backward>);
  m.impl("cell_names", guarded<TORCH_BOX(&cell_names)>);
  m.impl("cell_sizes", guarded<TORCH_BOX(&cell_sizes)>);
}

}  // namespace cudnnrnn
