// What the real library's descriptors say, read back through its public getters.
#pragma once

#include <cudnn.h>

#include <map>
#include <numeric>
#include <tuple>
#include <vector>

namespace stand_in {

struct Refusal {
  cudnnStatus_t status;
  const char* reason;
};

inline void require(bool condition, const char* reason,
                    cudnnStatus_t status = CUDNN_STATUS_BAD_PARAM) {
  if (!condition) throw Refusal{status, reason};
}

// A test's switch or counter, by name.
long setting(const char* name);

struct Block {
  size_t offset = 0, rows = 0, columns = 0;  // in elements
  size_t size() const { return rows * columns; }
};

struct Net {
  explicit Net(cudnnRNNDescriptor_t descriptor) {
    cudnnRNNBiasMode_t bias;
    cudnnDirectionMode_t direction;
    cudnnRNNInputMode_t input_mode;
    cudnnDataType_t precision;
    cudnnDropoutDescriptor_t dropout;
    require(!cudnnGetRNNDescriptor_v8(descriptor, &algorithm, &cell, &bias, &direction, &input_mode,
                                      &type, &precision, &math, &input, &hidden, &state, &layers,
                                      &dropout, &flags),
            "unreadable RNN descriptor");
    cudnnRNNClipMode_t clip_mode;
    cudnnNanPropagation_t nan;
    require(!cudnnRNNGetClip_v8(descriptor, &clip_mode, &nan, &low, &high), "unreadable clip");
    clips = clip_mode == CUDNN_RNN_CLIP_MINMAX;
    clips_nan = nan == CUDNN_NOT_PROPAGATE_NAN;
    directions = direction == CUDNN_BIDIRECTIONAL ? 2 : 1;
    skips = input_mode == CUDNN_SKIP_INPUT;
    gates = cell == CUDNN_LSTM ? 4 : cell == CUDNN_GRU ? 3 : 1;
    require(bias == CUDNN_RNN_DOUBLE_BIAS, "only both biases are modelled");
    require(!skips || input == hidden, "skip input needs inputSize == hiddenSize");
    require(!clips || cell == CUDNN_LSTM, "only LSTM clips");
    require(math != CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION, "this math type rounds to float16");
    require(precision != CUDNN_DATA_HALF, "float16 must accumulate in float32");
    lay_out_weights();
  }

  size_t element_bytes() const {
    return type == CUDNN_DATA_DOUBLE ? 8 : type == CUDNN_DATA_FLOAT ? 4 : 2;
  }
  int passes() const { return layers * directions; }

  // Empty where the model has no such block.
  Block block(int pass, int id, bool bias) const {
    const auto found = blocks.find({bias, pass, id});
    return found == blocks.end() ? Block{} : found->second;
  }

  cudnnRNNAlgo_t algorithm;
  cudnnRNNMode_t cell;
  cudnnDataType_t type;
  cudnnMathType_t math;
  int input, hidden, state, layers, directions, gates;
  uint32_t flags;
  bool skips, clips, clips_nan;
  double low, high;
  size_t weight_elements = 0;
  std::map<std::tuple<bool, int, int>, Block> blocks;

 private:
  void lay_out_weights() {
    const size_t units = hidden;
    for (int pass = 0; pass < passes(); ++pass) {
      for (int id = 0; id < 2 * gates; ++id) {
        const size_t columns = id >= gates          ? state
                               : pass >= directions ? directions * state
                               : skips              ? 0
                                                    : input;
        if (columns) blocks[{false, pass, id}] = {0, units, columns};
        blocks[{true, pass, id}] = {0, units, 1};
      }
      if (state != hidden)
        blocks[{false, pass, 2 * gates}] = {0, static_cast<size_t>(state), units};
    }
    std::vector<Block*> order;
    for (auto& entry : blocks) order.push_back(&entry.second);
    // Descriptors are cached with their layouts, so the layout must follow from the descriptor.
    const bool shuffled = hidden % 2 == 1;
    for (size_t i = 0; shuffled && i < order.size(); ++i)
      std::swap(order[i], order[(i * 7 + 3) % order.size()]);
    for (Block* next : order) {
      next->offset = weight_elements + (shuffled ? 3 : 0);
      weight_elements = next->offset + next->size();
    }
  }
};

struct Data {
  explicit Data(cudnnRNNDataDescriptor_t descriptor) {
    // The getter wants room for the lengths before it says how many there are, and clears it all.
    thread_local std::vector<int> buffer(1 << 14);
    double fill;
    const auto get = [&](int room) {
      return !cudnnGetRNNDataDescriptor(descriptor, &type, &layout, &steps, &batch, &width, room,
                                        buffer.data(), &fill);
    };
    require((get(64) && batch <= 64) || get(buffer.size()), "unreadable data descriptor");
    lengths.assign(buffer.begin(), buffer.begin() + batch);
    require(layout != CUDNN_RNN_DATA_LAYOUT_BATCH_MAJOR_UNPACKED,
            "batch-major data is not modelled");
    first_rows.assign(steps + 1, 0);
    for (int length : lengths) {
      require(length > 0, "a length of 0 is undefined");
      for (int t = 0; t < (packed() ? length : steps); ++t) ++first_rows[t + 1];
    }
    std::partial_sum(first_rows.begin(), first_rows.end(), first_rows.begin());
  }

  bool packed() const { return layout == CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_PACKED; }
  bool ragged() const { return lengths != std::vector<int>(batch, steps); }
  size_t rows() const { return first_rows.back(); }
  size_t elements() const { return rows() * width; }
  size_t offset(int t, int sequence) const { return (first_rows[t] + sequence) * width; }

  cudnnDataType_t type;
  cudnnRNNDataLayout_t layout;
  int steps, batch, width;
  std::vector<int> lengths;
  std::vector<size_t> first_rows;
};

inline void require_state(cudnnTensorDescriptor_t descriptor, const Net& net, int batch,
                          int width) {
  cudnnDataType_t type;
  int rank;
  std::vector<int> sizes(3), strides(3);
  require(descriptor && !cudnnGetTensorNdDescriptor(descriptor, 3, &type, &rank, sizes.data(),
                                                    strides.data()),
          "unreadable state descriptor");
  require(type == net.type && rank == 3 && sizes == std::vector{net.passes(), batch, width} &&
              strides == std::vector{batch * width, width, 1},
          "state descriptor does not match the network");
}

}  // namespace stand_in
