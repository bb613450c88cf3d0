// The operators of frozen layers.
#include "../../error.h"
#include "../../registration.h"
#include "../operands.h"
#include "../target.h"
#include "image.h"

namespace cudnnrnn::cpu::frozen {
namespace {

void pack_kernel(StableIValue* stack, uint64_t, uint64_t) {
  ArgumentReader reader(stack);
  const Arguments arguments(reader);
  const auto format = reader.take<int64_t>();
  const auto of_matrices = reader.take<std::vector<int64_t>>();
  const Precision precision{format, of_matrices};
  const Call call(arguments);
  const WeightFormats& formats = *current_target().frozen->formats;
  format_at(formats, format);
  Operands<float> operands(call);
  std::vector<const float*> weights;
  for (const Tensor& weight : arguments.weights) weights.push_back(operands.read(weight));
  const Tensor image =
      allocate_result({image_bytes(call.model, formats, precision)}, aoti_torch_dtype_uint8());
  pack_image(call.model, weights, formats, precision,
             static_cast<std::byte*>(image.mutable_data_ptr()));
  stack[0] = boxed(image);
}

// One matrix of a step program, as its strips alone.
Tensor pack_product(Tensor weight, Tensor bias, int64_t index) {
  RNN_CHECK(
      weight.dim() == 2 && weight.numel() && bias.dim() == 1 && bias.size(0) == weight.size(0),
      "weight: expected a matrix with a row for each bias, got shapes ",
      describe_sizes(weight.sizes()), " and ", describe_sizes(bias.sizes()));
  for (Tensor* tensor : {&weight, &bias}) {
    RNN_CHECK(device_of(*tensor) == host_device() && has_its_data(*tensor),
              "weight: expected a CPU tensor that holds its shape");
    *tensor = dense(*tensor, aoti_torch_dtype_float32(), alignof(float));
  }
  const WeightFormat& format = format_at(*current_target().frozen->formats, index);
  const MatrixShape shape{1, weight.size(0), weight.size(1)};
  const Tensor packed = allocate_result({shape.bytes(format)}, aoti_torch_dtype_uint8());
  auto* const strips = static_cast<std::byte*>(packed.mutable_data_ptr());
  std::fill_n(strips, packed.numel(), std::byte{});
  pack_matrix(shape, static_cast<const float*>(weight.const_data_ptr()),
              static_cast<const float*>(bias.const_data_ptr()), format, strips);
  return packed;
}

// Returns the output, unless the call is a cell's, and then the final states.
std::vector<Tensor> run(const Arguments& arguments, const FrozenKernels& kernels, Image image) {
  const Call call(arguments, image.model);
  RNN_CHECK(call.device == host_device(),
            "input: expected a CPU tensor for a frozen layer, got one on ",
            describe_device(call.device));
  RNN_CHECK(call.dtype == aoti_torch_dtype_float32(),
            "input: expected dtype float32 for a frozen layer, got ", describe_dtype(call.dtype));
  Operands<float> operands(call);
  Sequence<float> output;
  if (!arguments.is_cell) output = operands.make_sequence(call.output_sizes());
  const States<float> final = operands.make_states();
  if (arguments.is_cell) output = {final.h, call.model.hidden_size};
  const Schedule schedule(call.steps, call.batch, call.lengths, call.resets, call.packed);
  forward_frozen({call.model, schedule, operands.read_sequence(arguments.input),
                  std::move(image.weights), operands.read_initial(), output, nullptr},
                 final, kernels, torch_threads());
  return operands.take_results();
}

// `check(model)` may refuse what the packed weights turn out to hold.
template <class Check>
StableIValue run_packed(const Tensor& packed, const Arguments& arguments, Check check) {
  check_bytes(packed, "packed_weights", host_device());
  const Tensor bytes = dense(packed, aoti_torch_dtype_uint8(), alignof(float));
  const FrozenKernels& kernels = *current_target().frozen;
  Image image(static_cast<const std::byte*>(bytes.const_data_ptr()), bytes.numel(),
              *kernels.formats);
  check(image.model);
  return boxed(run(arguments, kernels, std::move(image)));
}

void rnn_kernel(StableIValue* stack, uint64_t, uint64_t) {
  ArgumentReader reader(stack);
  const auto packed = reader.take<Tensor>();
  Arguments arguments(reader.take<Tensor>());
  arguments.states = reader.take<std::vector<Tensor>>();
  for (auto* steps : {&arguments.batch_sizes, &arguments.lengths, &arguments.resets}) {
    *steps = reader.take<std::optional<Tensor>>();
  }
  const auto cell = reader.take<std::string>();
  const auto hidden = reader.take<int64_t>(), layers = reader.take<int64_t>();
  const bool bidirectional = reader.take<bool>();
  const auto proj_size = reader.take<int64_t>();
  stack[0] = run_packed(packed, arguments, [&](const Model& model) {
    RNN_CHECK(cell == model.info().name && hidden == model.hidden_size && layers == model.layers &&
                  bidirectional == (model.directions == 2) && proj_size == model.proj_size,
              "packed_weights: expected those of this layer, got those of a ", model.info().name,
              " with hidden_size=", model.hidden_size, ", num_layers=", model.layers,
              ", proj_size=", model.proj_size, " and ", model.directions, " directions");
  });
}

template <bool kIsCell>
void short_kernel(StableIValue* stack, uint64_t, uint64_t) {
  ArgumentReader reader(stack);
  const auto packed = reader.take<Tensor>();
  Arguments arguments(reader.take<Tensor>());
  arguments.is_cell = kIsCell;
  arguments.states.reserve(2);
  for (int i = 0; i < 2; ++i) {
    if (auto state = reader.take<std::optional<Tensor>>())
      arguments.states.push_back(std::move(*state));
  }
  stack[0] = run_packed(packed, arguments, [](const Model& model) {
    RNN_CHECK(!kIsCell || (model.passes() == 1 && !model.proj_size),
              "packed_weights: expected those of a cell, got those of a layer");
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(torch_cudnnrnn, CPU, m) {
  m.impl("pack_weights", guarded<pack_kernel>);
  m.impl("pack_product", guarded<TORCH_BOX(&pack_product)>);
}

// For every device, so that the others get our error.
STABLE_TORCH_LIBRARY_IMPL(torch_cudnnrnn, CompositeExplicitAutograd, m) {
  m.impl("frozen_rnn", guarded<rnn_kernel>);
  m.impl("frozen_layer", guarded<short_kernel<false>>);
  m.impl("frozen_cell", guarded<short_kernel<true>>);
}

}  // namespace cudnnrnn::cpu::frozen
