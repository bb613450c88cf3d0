// The shape of a recurrent stack. Free of torch; shared by both back ends.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace cudnnrnn {

enum class CellKind { kLstm, kGru, kTanh, kRelu };

struct CellInfo {
  const char* name;
  int gates;
  int states;  // h, and c where the cell has a memory
  int saved;   // values per hidden unit and step that the CPU engine keeps for backward
};

// In the order of CellKind.
inline constexpr CellInfo kCells[] = {
    {"lstm", 4, 2, 5},
    {"gru", 3, 1, 4},
    {"rnn_tanh", 1, 1, 0},
    {"rnn_relu", 1, 1, 0},
};

constexpr const CellInfo& cell_info(CellKind kind) { return kCells[static_cast<int>(kind)]; }

struct Clip {
  double min;
  double max;
  bool nan_to_min;
  bool operator==(const Clip&) const = default;
};

enum class WeightRole { kInput, kRecurrent, kInputBias, kRecurrentBias, kProjection };
inline constexpr int kWeightRoles = 5;

// One entry of a call's weight list.
struct WeightSlot {
  int64_t pass;  // layer * directions + direction
  WeightRole role;
  int64_t rows;
  int64_t columns;  // 0 for a bias

  int64_t size() const { return columns ? rows * columns : rows; }
};

struct Model {
  CellKind cell;
  int64_t input_size;
  int64_t hidden_size;
  int64_t proj_size;  // 0 without projection
  int64_t layers;
  int64_t directions;
  bool bias;
  bool skip_input;
  std::optional<Clip> clip;

  bool operator==(const Model&) const = default;

  const CellInfo& info() const { return cell_info(cell); }
  int64_t passes() const { return layers * directions; }
  int64_t gate_rows() const { return info().gates * hidden_size; }
  int64_t state_size() const { return proj_size ? proj_size : hidden_size; }
  int64_t output_size() const { return directions * state_size(); }
  int64_t layer_input_size(int64_t layer) const { return layer ? output_size() : input_size; }
  bool has_input_matrix(int64_t layer) const { return layer > 0 || !skip_input; }

  int64_t weight_count() const {
    return passes() * (2 + 2 * bias + (proj_size > 0)) - skip_input * directions;
  }

  // In the order of torch.nn's parameters.
  std::vector<WeightSlot> weight_slots() const {
    std::vector<WeightSlot> slots;
    slots.reserve(weight_count());
    for (int64_t pass = 0; pass < passes(); ++pass) {
      const int64_t layer = pass / directions;
      if (has_input_matrix(layer)) {
        slots.push_back({pass, WeightRole::kInput, gate_rows(), layer_input_size(layer)});
      }
      slots.push_back({pass, WeightRole::kRecurrent, gate_rows(), state_size()});
      if (bias) {
        slots.push_back({pass, WeightRole::kInputBias, gate_rows(), 0});
        slots.push_back({pass, WeightRole::kRecurrentBias, gate_rows(), 0});
      }
      if (proj_size) slots.push_back({pass, WeightRole::kProjection, proj_size, hidden_size});
    }
    return slots;
  }
};

}  // namespace cudnnrnn
