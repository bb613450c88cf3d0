// The operators that run step programs.
#include "../../error.h"
#include "../../registration.h"
#include "../frozen/image.h"
#include "../host.h"
#include "../target.h"
#include "noise.h"
#include "run.h"

namespace cudnnrnn::cpu::scan {
namespace {

void check_tensor(const char* name, const Tensor& tensor, int32_t dtype) {
  RNN_CHECK(device_of(tensor) == host_device() && dtype_of(tensor) == dtype, name,
            ": expected a CPU tensor of dtype ", describe_dtype(dtype), ", got ",
            describe_dtype(dtype_of(tensor)), " on ", describe_device(device_of(tensor)));
}

// The sizes of the tensor behind a buffer.
Sizes tensor_sizes(const Buffer& buffer, int64_t steps, int64_t batch, const FrozenKernels& kernels,
                   int64_t (&sizes)[kMostRank + 1]) {
  size_t rank = 0;
  if (buffer.kind == Kind::kPacked) {
    const frozen::MatrixShape shape{1, buffer.shape[0], buffer.shape[1]};
    sizes[0] = shape.bytes((*kernels.formats)[buffer.format]);
    return {sizes, 1};
  }
  if (buffer.is_timed()) sizes[rank++] = steps;
  if (buffer.kind == Kind::kState) sizes[rank++] = batch;
  std::ranges::copy(buffer.shape, sizes + rank);
  return {sizes, rank + buffer.shape.size()};
}

template <class T>
std::vector<Tensor> run_on(const Program& program, std::vector<Tensor>& inputs, int64_t steps,
                           bool reverse, int32_t real_dtype) {
  const size_t count = program.buffers.size();
  Job<T> job{program,
             steps,
             reverse,
             std::vector<const T*>(count),
             std::vector<T*>(count),
             std::vector<int64_t>(count),
             *current_target().frozen};
  std::vector<Tensor> results;
  results.reserve(count);
  size_t used = 0, result_bytes = 0;
  for (size_t b = 0; b < count; ++b) {
    const Buffer& buffer = program.buffers[b];
    if (!buffer.has_input() && !buffer.has_output()) continue;
    const bool is_packed = buffer.kind == Kind::kPacked;
    RNN_CHECK(!is_packed || sizeof(T) == sizeof(float),
              "in_float64: expected False with packed weights, got True");
    int64_t listed[kMostRank + 1];
    const Sizes sizes = tensor_sizes(buffer, steps, program.batch, job.frozen, listed);
    const int32_t dtype = is_packed        ? aoti_torch_dtype_uint8()
                          : buffer.integer ? aoti_torch_dtype_int64()
                                           : real_dtype;
    const size_t element_bytes = buffer.integer ? sizeof(int64_t) : sizeof(T);
    job.step_strides[b] = buffer.is_timed() ? buffer.width : 0;
    if (buffer.has_input()) {
      RNN_CHECK(used < inputs.size(), "inputs: expected more than ", used, " tensors, got ", used);
      Tensor& input = inputs[used++];
      RNN_CHECK(device_of(input) == host_device() && input.sizes().equals(sizes),
                "inputs: expected a CPU tensor of shape ", describe_sizes(sizes), ", got ",
                describe_sizes(input.sizes()), " on ", describe_device(device_of(input)));
      RNN_CHECK(has_its_data(input), "inputs: expected a storage that holds the shape ",
                describe_sizes(sizes), ", got one that was freed or shrunk");
      if (buffer.is_timed() && input.strides()[0] == 0) {
        input = torch::stable::select(input, 0, 0);
        job.step_strides[b] = 0;
      }
      input = dense(input, dtype, element_bytes);
      job.inputs[b] = static_cast<const T*>(input.const_data_ptr());
    }
    if (buffer.has_output()) {
      const bool recycled = buffer.kind == Kind::kReserve;
      results.push_back(recycled ? allocate_recycled(sizes, dtype) : allocate_result(sizes, dtype));
      job.outputs[b] = static_cast<T*>(results.back().mutable_data_ptr());
      result_bytes += recycled ? 0 : results.back().numel() * element_bytes;
    }
  }
  RNN_CHECK(used == inputs.size(), "inputs: expected ", used, " tensors, got ", inputs.size());
  expect_results(result_bytes);
  run(job, torch_threads());
  return results;
}

std::vector<Tensor> run_program(Tensor words, std::vector<Tensor> inputs, int64_t steps,
                                bool reverse, bool in_float64) {
  check_tensor("program", words, aoti_torch_dtype_int64());
  words = dense(words, aoti_torch_dtype_int64(), alignof(int64_t));
  const auto program =
      Program::of({static_cast<const int64_t*>(words.const_data_ptr()), size_t(words.numel())});
  RNN_CHECK(0 < steps && steps <= int64_t{1} << 40, "steps: expected from 1 to 2^40, got ", steps);
  if (in_float64)
    return run_on<double>(*program, inputs, steps, reverse, aoti_torch_dtype_float64());
  return run_on<float>(*program, inputs, steps, reverse, aoti_torch_dtype_float32());
}

// With no probability the numbers are uniform, and otherwise 1 or 0.
Tensor draw_noise(std::vector<int64_t> shape, std::optional<double> probability, int64_t seed,
                  bool in_float64) {
  RNN_CHECK(!probability || (0 <= *probability && *probability <= 1),
            "p: expected a number from 0 to 1, got ", probability.value_or(0));
  const Sizes sizes(shape.data(), shape.size());
  RNN_CHECK(std::ranges::all_of(shape, [](int64_t size) { return size >= 0; }),
            "shape: expected no negative size, got ", describe_sizes(sizes));
  Tensor noise = allocate_recycled(
      sizes, in_float64 ? aoti_torch_dtype_float64() : aoti_torch_dtype_float32());
  const auto fill = [&](auto* data) {
    if (probability) return fill_bernoulli(data, noise.numel(), *probability, seed);
    fill_uniform(data, noise.numel(), seed);
  };
  if (in_float64) {
    fill(static_cast<double*>(noise.mutable_data_ptr()));
  } else {
    fill(static_cast<float*>(noise.mutable_data_ptr()));
  }
  return noise;
}

std::vector<std::string> program_operations() {
  std::vector<std::string> names;
  for (const Operation& operation : kOperations) names.push_back(operation.name);
  return names;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(torch_cudnnrnn, CPU, m) {
  m.impl("run_program", guarded<TORCH_BOX(&run_program)>);
}

STABLE_TORCH_LIBRARY_IMPL(torch_cudnnrnn, CompositeExplicitAutograd, m) {
  m.impl("draw_noise", guarded<TORCH_BOX(&draw_noise)>);
  m.impl("program_operations", guarded<TORCH_BOX(&program_operations)>);
}

}  // namespace cudnnrnn::cpu::scan
