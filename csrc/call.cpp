#include "call.h"

#include <algorithm>
#include <cmath>

#include "error.h"

namespace cudnnrnn {
namespace {

constexpr const char* kAlgorithms[] = {
    "auto", "standard", "persist_static", "persist_static_small_h", "persist_dynamic", "autotune"};

template <class Items, class NameOf>
size_t index_by_name(const char* argument, const std::string& name, const Items& items,
                     NameOf name_of) {
  for (size_t i = 0; i < std::size(items); ++i) {
    if (name == name_of(items[i])) return i;
  }
  std::string names;
  for (const auto& item : items) names += (names.empty() ? "" : ", ") + std::string(name_of(item));
  fail(argument, ": expected one of ", names, ", got '", name, "'");
}

// `name` is a function, so that a name is only built for a message.
template <class Name>
void check_data(const Tensor& tensor, Name name) {
  RNN_CHECK(tensor.defined(), name(), ": expected a tensor, got None");
  RNN_CHECK(has_its_data(tensor), name(), ": expected a storage that holds the shape ",
            describe_sizes(tensor.sizes()), ", got one that was freed or shrunk");
}

template <class Name>
void check_tensor(const Tensor& tensor, Name name, Sizes sizes, int32_t dtype, Device device) {
  check_data(tensor, name);
  RNN_CHECK(tensor.sizes().equals(sizes), name(), ": expected shape ", describe_sizes(sizes),
            ", got ", describe_sizes(tensor.sizes()));
  RNN_CHECK(dtype_of(tensor) == dtype, name(), ": expected dtype ", describe_dtype(dtype), ", got ",
            describe_dtype(dtype_of(tensor)));
  RNN_CHECK(device_of(tensor) == device, name(), ": expected the input's device ",
            describe_device(device), ", got ", describe_device(device_of(tensor)));
}

bool is_complex(int32_t dtype) {
  return dtype == aoti_torch_dtype_complex32() || dtype == aoti_torch_dtype_complex64() ||
         dtype == aoti_torch_dtype_complex128();
}

bool is_integral(int32_t dtype) {
  return dtype == aoti_torch_dtype_int64() || dtype == aoti_torch_dtype_int32() ||
         dtype == aoti_torch_dtype_int16() || dtype == aoti_torch_dtype_int8() ||
         dtype == aoti_torch_dtype_uint8() || dtype == aoti_torch_dtype_bool();
}

auto named(const char* name) {
  return [name] { return name; };
}

std::string weight_name(const Model& model, const WeightSlot& slot, bool is_cell) {
  constexpr const char* kNames[] = {"weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr"};
  if (is_cell) return kNames[static_cast<int>(slot.role)];
  return std::string(kNames[static_cast<int>(slot.role)]) + "_l" +
         std::to_string(slot.pass / model.directions) +
         (slot.pass % model.directions ? "_reverse" : "");
}

std::optional<Clip> read_clip(const Arguments& given, CellKind cell) {
  if (!given.clip_min && !given.clip_max) {
    RNN_CHECK(!given.clip_nan, "clip_nan: expected clipping bounds to go with it, got none");
    return std::nullopt;
  }
  RNN_CHECK(cell == CellKind::kLstm, "clip_min, clip_max: expected the cell lstm, got ",
            given.cell);
  RNN_CHECK(given.clip_min && given.clip_max,
            "clip_min, clip_max: expected both or neither, got one");
  RNN_CHECK(*given.clip_min <= *given.clip_max, "clip_min, clip_max: expected min <= max, got ",
            *given.clip_min, " and ", *given.clip_max);
  return Clip{*given.clip_min, *given.clip_max, given.clip_nan};
}

Model read_model(const Arguments& given) {
  const CellKind cell = cell_named(given.cell);
  if (given.algorithm != kUnderAutocast) {
    index_by_name("algorithm", given.algorithm, kAlgorithms, [](const char* name) { return name; });
  }
  RNN_CHECK(given.hidden_size > 0, "hidden_size: expected at least 1, got ", given.hidden_size);
  RNN_CHECK(given.num_layers > 0, "num_layers: expected at least 1, got ", given.num_layers);
  RNN_CHECK(given.proj_size >= 0 && given.proj_size <= given.hidden_size,
            "proj_size: expected 0 to hidden_size = ", given.hidden_size, ", got ",
            given.proj_size);
  RNN_CHECK(!given.proj_size || cell == CellKind::kLstm, "proj_size: expected 0 for the cell ",
            given.cell, ", got ", given.proj_size);
  checked_product("num_layers * hidden_size", {given.num_layers, given.hidden_size, 16});

  Model model{cell,
              given.hidden_size,
              given.hidden_size,
              given.proj_size,
              given.num_layers,
              given.bidirectional ? 2 : 1,
              given.bias,
              given.skip_input,
              read_clip(given, cell)};
  RNN_CHECK(static_cast<int64_t>(given.weights.size()) == model.weight_count(),
            "weights: expected ", model.weight_count(), " tensors for these options, got ",
            given.weights.size());
  if (!given.skip_input) {
    const Tensor& first = given.weights[0];
    check_data(first, named("weight_ih_l0"));
    RNN_CHECK(first.dim() == 2 && first.size(1) > 0, "weight_ih_l0: expected shape [",
              model.gate_rows(), ", input_size], got ", describe_sizes(first.sizes()));
    model.input_size = first.size(1);
  }
  return model;
}

// Calls read(index, value) for each element of a tensor of any real dtype, device and strides.
template <class Read>
void read_values(const Tensor& tensor, const char* name, Read read) {
  const int32_t dtype = dtype_of(tensor);
  RNN_CHECK(!is_complex(dtype), name, ": expected a real dtype, got ", describe_dtype(dtype));
  const auto read_as = [&]<class T>(T, int32_t host_dtype) {
    const Tensor values = device_of(tensor) == host_device()
                              ? dense(tensor, host_dtype, alignof(T))
                              : copy_of(tensor, host_dtype, host_device());
    const T* data = static_cast<const T*>(values.const_data_ptr());
    for (int64_t i = 0, count = values.numel(); i < count; ++i)
      read(i, static_cast<double>(data[i]));
  };
  if (dtype == aoti_torch_dtype_int64()) return read_as(int64_t{}, dtype);
  if (dtype == aoti_torch_dtype_bool()) return read_as(uint8_t{}, dtype);
  read_as(double{}, aoti_torch_dtype_float64());
}

std::vector<int64_t> read_counts(const Tensor& tensor, const char* name, int64_t least,
                                 int64_t most) {
  RNN_CHECK(dtype_of(tensor) != aoti_torch_dtype_bool(), name,
            ": expected integers, got dtype bool");
  std::vector<int64_t> counts;
  read_values(tensor, name, [&](int64_t i, double value) {
    RNN_CHECK(value >= least && value <= most && value == std::floor(value), name, "[", i,
              "]: expected an integer from ", least, " to ", most, ", got ", value);
    counts.push_back(static_cast<int64_t>(value));
  });
  return counts;
}

std::vector<int64_t> read_lengths(const Tensor& lengths, int64_t steps, int64_t batch) {
  check_data(lengths, named("lengths"));
  RNN_CHECK(lengths.dim() == 1 && lengths.size(0) == batch, "lengths: expected shape [", batch,
            "], one per sequence, got ", describe_sizes(lengths.sizes()));
  return read_counts(lengths, "lengths", 0, steps);
}

std::vector<int64_t> lengths_of_packed(const Tensor& batch_sizes, int64_t rows) {
  check_data(batch_sizes, named("batch_sizes"));
  RNN_CHECK(batch_sizes.dim() == 1 && batch_sizes.size(0) > 0 && batch_sizes.size(0) <= rows,
            "batch_sizes: expected one entry per step, from 1 to ", rows, " of them, got shape ",
            describe_sizes(batch_sizes.sizes()));
  const std::vector<int64_t> running = read_counts(batch_sizes, "batch_sizes", 1, rows);
  int64_t total = 0;
  for (size_t t = 0; t < running.size() && total <= rows; total += running[t++]) {
    RNN_CHECK(t == 0 || running[t] <= running[t - 1],
              "batch_sizes: expected sizes that never grow, got ", running[t - 1], " and then ",
              running[t]);
  }
  RNN_CHECK(total == rows, "batch_sizes: expected them to add up to the input's ", rows,
            " rows, got ", total > rows ? "at least " : "", total);
  std::vector<int64_t> lengths(running[0]);
  for (size_t t = 0; t < running.size(); ++t) {
    const int64_t continuing = t + 1 < running.size() ? running[t + 1] : 0;
    std::fill(lengths.begin() + continuing, lengths.begin() + running[t], t + 1);
  }
  return lengths;
}

std::vector<uint8_t> read_resets(const Tensor& resets, Sizes input_sizes, Device device) {
  check_data(resets, named("resets"));
  const Sizes expected = input_sizes.slice(0, input_sizes.size() - 1);
  RNN_CHECK(resets.sizes().equals(expected), "resets: expected shape ", describe_sizes(expected),
            ", the time-major input's without its last dimension, got ",
            describe_sizes(resets.sizes()));
  std::vector<uint8_t> flags;
  // Booleans cannot be out of range, and only the CPU engine uses the flags: spare a GPU the wait.
  if (dtype_of(resets) == aoti_torch_dtype_bool() && device != host_device()) return flags;
  read_values(resets, "resets", [&](int64_t, double value) {
    RNN_CHECK(value == 0 || value == 1, "resets: expected only 0 and 1, got ", value);
    flags.push_back(value == 1);
  });
  return flags;
}

Tensor first_of(const std::vector<Tensor>& tensors) {
  RNN_CHECK(!tensors.empty(), "tensors: expected the input first, got an empty list");
  return tensors[0];
}

}  // namespace

CellKind cell_named(const std::string& name) {
  return static_cast<CellKind>(
      index_by_name("cell", name, kCells, [](const CellInfo& info) { return info.name; }));
}

void check_bytes(const Tensor& tensor, const char* name, Device device) {
  check_data(tensor, named(name));
  check_tensor(tensor, named(name), {tensor.numel()}, aoti_torch_dtype_uint8(), device);
}

Arguments::Arguments(ArgumentReader& reader)
    : input(reader.take<Tensor>()),
      states(reader.take<std::vector<Tensor>>()),
      weights(reader.take<std::vector<Tensor>>()),
      batch_sizes(reader.take<std::optional<Tensor>>()),
      lengths(reader.take<std::optional<Tensor>>()),
      resets(reader.take<std::optional<Tensor>>()),
      cell(reader.take<std::string>()),
      hidden_size(reader.take<int64_t>()),
      num_layers(reader.take<int64_t>()),
      bidirectional(reader.take<bool>()),
      bias(reader.take<bool>()),
      proj_size(reader.take<int64_t>()),
      skip_input(reader.take<bool>()),
      clip_min(reader.take<std::optional<double>>()),
      clip_max(reader.take<std::optional<double>>()),
      clip_nan(reader.take<bool>()),
      algorithm(reader.take<std::string>()) {}

Arguments::Arguments(ArgumentReader& reader, OfCell) : input(reader.take<Tensor>()), is_cell(true) {
  const auto take_if_given = [&](std::vector<Tensor>& list) {
    if (auto tensor = reader.take<std::optional<Tensor>>()) list.push_back(std::move(*tensor));
  };
  states.reserve(2), weights.reserve(4);
  take_if_given(states), take_if_given(states);
  for (int i = 0; i < 2; ++i) weights.push_back(reader.take<Tensor>());
  take_if_given(weights), take_if_given(weights);
  cell = reader.take<std::string>();
  bias = weights.size() > 2;
  check_data(weights[1], named("weight_hh"));
  RNN_CHECK(weights[1].dim() == 2, "weight_hh: expected a matrix, got shape ",
            describe_sizes(weights[1].sizes()));
  hidden_size = weights[1].size(1);
}

Arguments::Arguments(ArgumentReader& reader, OfLayer)
    : Arguments(reader.take<std::vector<Tensor>>(), reader) {}

Arguments::Arguments(std::vector<Tensor> tensors, ArgumentReader& reader)
    : input(first_of(tensors)) {
  const auto index = reader.take<uint64_t>();
  hidden_size = reader.take<int64_t>(), num_layers = reader.take<int64_t>();
  bidirectional = reader.take<bool>(), bias = reader.take<bool>();
  proj_size = reader.take<int64_t>();
  RNN_CHECK(index < std::size(kCells), "cell: expected a place in the table, got ", index);
  cell = kCells[index].name;
  // Wrong sizes only make a wrong division here, which validation then refuses.
  const uint64_t weight_count =
      static_cast<uint64_t>(num_layers) * (1 + bidirectional) * (2 + 2 * bias + (proj_size > 0));
  const auto first_weight = tensors.end() - std::min<uint64_t>(weight_count, tensors.size() - 1);
  states.assign(std::move_iterator(tensors.begin() + 1), std::move_iterator(first_weight));
  tensors.erase(tensors.begin(), first_weight);
  weights = std::move(tensors);
}

BackwardArguments::BackwardArguments(ArgumentReader& reader, bool has_output, bool has_grad_output)
    : output(has_output ? reader.take<std::optional<Tensor>>() : std::nullopt),
      reserve_space(reader.take<Tensor>()),
      grad_output(has_grad_output ? reader.take<std::optional<Tensor>>() : std::nullopt),
      grad_h(reader.take<std::optional<Tensor>>()),
      grad_c(reader.take<std::optional<Tensor>>()),
      wants_input(reader.take<bool>()),
      wants_states(reader.take<bool>()),
      wants_weights(reader.take<bool>()) {}

Call::Call(const Arguments& given) : Call(given, read_model(given)) {}

Call::Call(const Arguments& given, const Model& checked_model)
    : arguments(given),
      model(checked_model),
      weight_slots(given.weights.empty() ? std::vector<WeightSlot>() : model.weight_slots()),
      packed(given.batch_sizes || given.is_cell) {
  const Tensor& input = given.input;
  check_data(input, named("input"));
  dtype = dtype_of(input);
  device = device_of(input);
  RNN_CHECK(!is_integral(dtype), "input: expected a floating-point dtype, got ",
            describe_dtype(dtype), "; token ids need an embedding first");
  const Sizes sizes = input.sizes();
  RNN_CHECK(sizes.size() == (packed ? 2 : 3), "input: expected ",
            packed ? "2 dimensions when packed" : "3 dimensions", ", got shape ",
            describe_sizes(sizes));
  RNN_CHECK(sizes.back() == model.input_size,
            "input.size(-1) must be equal to input_size. Expected ", model.input_size, ", got ",
            sizes.back());
  rows = checked_product("input", {sizes[0], packed ? 1 : sizes[1]});
  // Nothing that a back end allocates is more than a few times one of these.
  checked_product("input", {rows, model.input_size});
  checked_product("steps * batch * layers * hidden_size",
                  {rows, model.passes(), model.gate_rows()});

  for (size_t i = 0; i < weight_slots.size(); ++i) {
    const WeightSlot& slot = weight_slots[i];
    const int64_t shape[] = {slot.rows, slot.columns};
    checked_product("a weight", {slot.rows, slot.columns});
    check_tensor(
        given.weights[i], [&] { return weight_name(model, slot, given.is_cell); },
        Sizes(shape, slot.columns ? 2 : 1), dtype, device);
  }

  if (given.is_cell) {
    steps = 1;
    batch = rows;
  } else if (packed) {
    RNN_CHECK(!given.lengths, "lengths: expected None with packed input, which has its own");
    RNN_CHECK(!given.states.empty(), "states: expected initial states with packed input, got none");
    lengths = lengths_of_packed(*given.batch_sizes, rows);
    steps = lengths[0];
    batch = lengths.size();
  } else {
    steps = sizes[0];
    batch = sizes[1];
    RNN_CHECK(steps > 0,
              "Expected sequence length to be larger than 0 in RNN, got an input of shape ",
              describe_sizes(sizes));
    if (given.lengths) lengths = read_lengths(*given.lengths, steps, batch);
  }
  if (given.resets) resets = read_resets(*given.resets, sizes, device);

  const int state_count = static_cast<int>(given.states.size());
  RNN_CHECK(state_count == 0 || state_count == model.info().states, "states: expected none or ",
            model.info().states, " for the cell ", model.info().name, ", got ", state_count);
  for (int i = 0; i < state_count; ++i) {
    const char* name = state_count == 1 ? "hx" : i == 0 ? "hx[0]" : "hx[1]";
    check_tensor(given.states[i], named(name), state_sizes(i), dtype, device);
  }
}

void Call::check_backward(const BackwardArguments& backward) const {
  const auto check = [&](const std::optional<Tensor>& tensor, const char* name, Sizes sizes) {
    if (tensor) check_tensor(*tensor, named(name), sizes, dtype, device);
  };
  check(backward.output, "output", output_sizes());
  check(backward.grad_output, "grad_output", output_sizes());
  check(backward.grad_h, "grad_h", state_sizes(0));
  RNN_CHECK(!backward.grad_c || model.info().states == 2, "grad_c: expected None for the cell ",
            arguments.cell, ", got a tensor");
  check(backward.grad_c, "grad_c", state_sizes(1));

  // Its size is for the back end to check.
  check_bytes(backward.reserve_space, "reserve_space", device);
}

std::vector<int64_t> Call::output_sizes() const {
  if (packed) return {rows, model.output_size()};
  return {steps, batch, model.output_size()};
}

std::vector<int64_t> Call::state_sizes(int state) const {
  const int64_t width = state == 0 ? model.state_size() : model.hidden_size;
  if (arguments.is_cell) return {batch, width};
  return {model.passes(), batch, width};
}

}  // namespace cudnnrnn
