// One validated call of the `rnn` operator, which both back ends take.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "model.h"
#include "tensors.h"

namespace cudnnrnn {

// An algorithm that users never give. It lets the CPU engine round float32 matrices to bfloat16.
inline constexpr char kUnderAutocast[] = "bfloat16_autocast";

// The arguments of `rnn` as they came; see _core/schemas.py. The other operators start with the
// same.
struct Arguments {
  explicit Arguments(ArgumentReader& reader);
  // Those of `cell_forward`, whose tensors have neither a dimension of steps nor one of layers.
  struct OfCell {};
  Arguments(ArgumentReader& reader, OfCell);
  // Those of `layer_forward`, whose one list holds the input, any states and the weights.
  struct OfLayer {};
  Arguments(ArgumentReader& reader, OfLayer);
  // For a frozen layer, whose packed weights hold its options.
  explicit Arguments(Tensor input) : input(std::move(input)) {}

  Tensor input;
  std::vector<Tensor> states, weights;
  std::optional<Tensor> batch_sizes, lengths, resets;
  std::string cell;
  int64_t hidden_size = 0, num_layers = 1;
  bool bidirectional = false, bias = false;
  int64_t proj_size = 0;
  bool skip_input = false;
  std::optional<double> clip_min, clip_max;
  bool clip_nan = false;
  std::string algorithm = "auto";
  bool is_cell = false;

 private:
  Arguments(std::vector<Tensor> tensors, ArgumentReader& reader);
};

// What follows them in a backward operator.
struct BackwardArguments {
  explicit BackwardArguments(ArgumentReader& reader) : BackwardArguments(reader, true, true) {}
  BackwardArguments(ArgumentReader& reader, Arguments::OfLayer)
      : BackwardArguments(reader, false, true) {}
  BackwardArguments(ArgumentReader& reader, Arguments::OfCell)
      : BackwardArguments(reader, false, false) {}

  std::optional<Tensor> output;
  Tensor reserve_space;
  std::optional<Tensor> grad_output, grad_h, grad_c;
  bool wants_input, wants_states, wants_weights;

 private:
  BackwardArguments(ArgumentReader& reader, bool has_output, bool has_grad_output);
};

CellKind cell_named(const std::string& name);
// Throws unless it is a vector of bytes on that device.
void check_bytes(const Tensor& tensor, const char* name, Device device);

struct Call {
  // Throws unless every shape, dtype, device and length is in order.
  explicit Call(const Arguments& arguments);
  // Of a frozen layer, which has no list of weights.
  Call(const Arguments& arguments, const Model& model);
  void check_backward(const BackwardArguments& backward) const;

  std::vector<int64_t> output_sizes() const;
  std::vector<int64_t> state_sizes(int state) const;

  const Arguments& arguments;
  Model model;
  std::vector<WeightSlot> weight_slots;
  int32_t dtype;
  Device device;
  bool packed;
  int64_t steps, batch;
  int64_t rows;                  // of the input, padding included
  std::vector<int64_t> lengths;  // empty when every sequence has `steps`
  std::vector<uint8_t> resets;   // for the CPU engine: one per row, or none
};

}  // namespace cudnnrnn
