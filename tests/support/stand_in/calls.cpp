// The cuDNN calls that need a handle, on host memory. The linker's --wrap sends the driver's here;
// descriptor calls go to the real library. Strict on purpose: what the contract leaves open is
// refused, poisoned or spoiled.
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <mutex>
#include <string>
#include <thread>

#include "network.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace stand_in {
namespace {

std::mutex settings_mutex;
std::map<std::string, long> settings;

void record(const char* name, long value, bool add = false) {
  const std::lock_guard lock(settings_mutex);
  settings[name] = value + (add ? settings[name] : 0);
}

struct Handle {
  std::atomic<bool> busy{false};
  bool has_stream = false;
  std::map<cudnnRNNDescriptor_t, int> compiled_batch;
  uint64_t ticket = 0;  // of the last BackwardData, whose weight gradients these are
  Values weight_grads;
};

template <class Body>
cudnnStatus_t with_handle(cudnnHandle_t opaque, Body body) {
  Handle& handle = *reinterpret_cast<Handle*>(opaque);
  if (handle.busy.exchange(true)) return CUDNN_STATUS_INTERNAL_ERROR;  // two threads share it
  cudnnStatus_t status = CUDNN_STATUS_SUCCESS;
  try {
    body(handle);
  } catch (const Refusal& refusal) {
    std::fprintf(stderr, "cuDNN stand-in: %s\n", refusal.reason);
    status = refusal.status;
  }
  handle.busy = false;
  return status;
}

template <class Visit>
void with_element_type(cudnnDataType_t type, Visit visit) {
  if (type == CUDNN_DATA_DOUBLE) return visit(double{});
  if (type == CUDNN_DATA_FLOAT) return visit(float{});
  if (type == CUDNN_DATA_HALF) return visit(torch::headeronly::Half{});
  visit(torch::headeronly::BFloat16{});
}

Values read(const Net& net, const void* data, size_t count) {
  require(reinterpret_cast<uintptr_t>(data) % 16 == 0, "misaligned tensor");
  Values values(count);
  with_element_type(net.type, [&]<class T>(T) {
    for (size_t i = 0; data && i < count; ++i) values[i] = static_cast<const T*>(data)[i];
  });
  return values;
}

void write(const Net& net, const Values& values, void* data) {
  with_element_type(net.type, [&]<class T>(T) {
    for (size_t i = 0; data && i < values.size(); ++i)
      static_cast<T*>(data)[i] = static_cast<T>(values[i]);
  });
}

uint64_t digest(const void* data, size_t bytes) {
  return std::hash<std::string_view>()({static_cast<const char*>(data), data ? bytes : 0});
}

// The start of a reserve. A copy of x follows, since BackwardData is not given it.
struct Reserve {
  enum Stage : uint64_t { kForward = 0xF0F0'1234'5678, kData, kSpent } stage;
  uint64_t settings, x, y, hx, cx, weights, ticket;
};

// Everything that the three big calls have in common, checked.
struct Problem {
  Problem(Handle& handle, cudnnRNNDescriptor_t rnn, const int32_t* device_lengths,
          cudnnRNNDataDescriptor_t x_descriptor, cudnnRNNDataDescriptor_t y_descriptor,
          cudnnTensorDescriptor_t h_descriptor, size_t weight_bytes, const char* failures)
      : net(rnn), x(x_descriptor), y(y_descriptor) {
    require(handle.has_stream, "no stream was set for this call");
    require(!device_lengths, "devSeqLengths is obsolete");
    require(x.type == net.type && y.type == net.type && x.layout == y.layout &&
                x.lengths == y.lengths && x.steps == y.steps && x.width == net.input &&
                y.width == net.directions * net.state,
            "data descriptors do not match the network");
    require(x.packed() || net.flags & CUDNN_RNN_PADDED_IO_ENABLED, "padded layouts need padded IO");
    require_state(h_descriptor, net, x.batch, net.state);
    require(weight_bytes == net.weight_elements * net.element_bytes(), "wrong weight space size");
    require(net.algorithm == CUDNN_RNN_ALGO_STANDARD || !x.ragged(),
            "variable lengths need STANDARD", CUDNN_STATUS_NOT_SUPPORTED);
    require(
        net.algorithm != CUDNN_RNN_ALGO_PERSIST_DYNAMIC || handle.compiled_batch[rnn] == x.batch,
        "PERSIST_DYNAMIC was not built for this batch size");
    require(!(setting(failures) >> net.algorithm & 1), "this algorithm was told to fail",
            CUDNN_STATUS_NOT_SUPPORTED);
    const long most_steps =
        setting(failures == std::string("failing_forward") ? "most_persistent_steps"
                                                           : "most_persistent_backward_steps");
    require(net.algorithm == CUDNN_RNN_ALGO_STANDARD || !most_steps || x.steps <= most_steps,
            "persistent algorithms were told to refuse this length", CUDNN_STATUS_NOT_SUPPORTED);
    if (setting("slow_algorithms") >> net.algorithm & 1) {
      // Autotune's clock charges for each such call. The pause only lets other threads overlap.
      record("slow_calls", 1, true);
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  }

  // A smaller problem can need more.
  static size_t workspace_bytes(const Data& x, bool training) {
    return 512 + 64 * (97 - x.rows() % 97) + 128 * training;
  }
  static size_t reserve_bytes(const Net& net, const Data& x) {
    return sizeof(Reserve) +
           size_t{1} * x.steps * x.batch *
               std::max(net.passes() * net.hidden * net.gates, x.width) * net.element_bytes() +
           setting("extra_reserve");
  }

  void check_memory_state(cudnnTensorDescriptor_t c_descriptor, const void* c) const {
    if (net.cell == CUDNN_LSTM) return require_state(c_descriptor, net, x.batch, net.hidden);
    require(!c_descriptor && !c, "only LSTM has a cell state");
  }

  void poison_workspace(void* workspace, size_t bytes, bool training) const {
    require(workspace && bytes >= workspace_bytes(x, training), "workspace too small");
    std::memset(workspace, 0xFF, bytes);
  }

  Reserve& open_reserve(void* reserve, size_t bytes) const {
    require(reserve && bytes >= reserve_bytes(net, x), "reserve too small");
    return *static_cast<Reserve*>(reserve);
  }

  uint64_t settings_digest() const {
    return digest(x.lengths.data(), x.batch * sizeof(int)) + net.algorithm * 16 + net.math;
  }
  uint64_t digest_of(const void* data, size_t elements) const {
    return digest(data, elements * net.element_bytes());
  }
  size_t h_elements() const { return size_t{1} * net.passes() * x.batch * net.state; }
  size_t c_elements() const { return size_t{1} * net.passes() * x.batch * net.hidden; }

  // A planted fault makes the results of the algorithms in the named mask half as large again.
  Values with_fault(const char* mask, Values values) const {
    const long type = setting("faulty_type"), hidden = setting("faulty_hidden_size");
    if (setting(mask) >> net.algorithm & 1 && (!type || type - 1 == net.type) &&
        (!hidden || hidden == net.hidden) && (x.ragged() || !setting("faulty_when_ragged"))) {
      for (double& value : values) value *= 1.5;
    }
    return values;
  }

  Evaluation evaluate(const void* input, const void* hx, const void* cx,
                      const void* weights) const {
    return {net,
            x,
            y,
            read(net, input, x.elements()),
            read(net, hx, h_elements()),
            read(net, cx, c_elements()),
            read(net, weights, net.weight_elements)};
  }

  Net net;
  Data x, y;
};

}  // namespace

long setting(const char* name) {
  const std::lock_guard lock(settings_mutex);
  return settings[name];
}

EXPORTED void stand_in_set(const char* name, long value) { record(name, value); }
EXPORTED long stand_in_get(const char* name) { return setting(name); }

EXPORTED cudnnStatus_t __wrap_cudnnCreate(cudnnHandle_t* handle) {
  *handle = reinterpret_cast<cudnnHandle_t>(new Handle);
  record("handles", 1, true);
  return CUDNN_STATUS_SUCCESS;
}

EXPORTED cudnnStatus_t __wrap_cudnnDestroy(cudnnHandle_t handle) {
  delete reinterpret_cast<Handle*>(handle);
  return CUDNN_STATUS_SUCCESS;
}

EXPORTED cudnnStatus_t __wrap_cudnnSetStream(cudnnHandle_t opaque, cudaStream_t) {
  return with_handle(opaque, [](Handle& handle) { handle.has_stream = true; });
}

EXPORTED cudnnStatus_t __wrap_cudnnSetDropoutDescriptor(cudnnDropoutDescriptor_t,
                                                        cudnnHandle_t opaque, float p, void* states,
                                                        size_t, unsigned long long) {
  return with_handle(opaque,
                     [&](Handle&) { require(p == 0 && !states, "dropout is not modelled"); });
}

EXPORTED cudnnStatus_t __wrap_cudnnBuildRNNDynamic(cudnnHandle_t opaque, cudnnRNNDescriptor_t rnn,
                                                   int batch) {
  return with_handle(opaque, [&](Handle& handle) {
    require(Net(rnn).algorithm == CUDNN_RNN_ALGO_PERSIST_DYNAMIC, "nothing to build");
    handle.compiled_batch[rnn] = batch;
    record("compilations", 1, true);
  });
}

EXPORTED cudnnStatus_t __wrap_cudnnGetRNNWeightSpaceSize(cudnnHandle_t opaque,
                                                         cudnnRNNDescriptor_t rnn, size_t* bytes) {
  return with_handle(opaque, [&](Handle&) {
    const Net net(rnn);
    *bytes = net.weight_elements * net.element_bytes();
    record("layouts_queried", 1, true);
  });
}

EXPORTED cudnnStatus_t __wrap_cudnnGetRNNWeightParams(
    cudnnHandle_t opaque, cudnnRNNDescriptor_t rnn, int32_t pass, size_t bytes, const void* space,
    int32_t id, cudnnTensorDescriptor_t matrix_descriptor, void** matrix,
    cudnnTensorDescriptor_t bias_descriptor, void** bias) {
  return with_handle(opaque, [&](Handle&) {
    const Net net(rnn);
    require(space && bytes >= net.weight_elements * net.element_bytes(), "weight space too small");
    require(pass >= 0 && pass < net.passes() && id >= 0 &&
                id < 2 * net.gates + (net.state != net.hidden),
            "no such pseudo-layer or linLayerID");
    const auto report = [&](const Block& block, cudnnTensorDescriptor_t descriptor,
                            void** address) {
      *address = block.size() ? (char*)space + block.offset * net.element_bytes() : nullptr;
      const int sizes[] = {1, int(block.rows), int(block.columns)};
      const int strides[] = {int(block.size()), int(block.columns), 1};
      require(!block.size() || !cudnnSetTensorNdDescriptor(descriptor, net.type, 3, sizes, strides),
              "bad descriptor");
    };
    report(net.block(pass, id, false), matrix_descriptor, matrix);
    report(net.block(pass, id, true), bias_descriptor, bias);
  });
}

EXPORTED cudnnStatus_t __wrap_cudnnGetRNNTempSpaceSizes(cudnnHandle_t opaque,
                                                        cudnnRNNDescriptor_t rnn,
                                                        cudnnForwardMode_t mode,
                                                        cudnnRNNDataDescriptor_t x,
                                                        size_t* workspace, size_t* reserve) {
  return with_handle(opaque, [&](Handle&) {
    const bool training = mode == CUDNN_FWD_MODE_TRAINING;
    *workspace = Problem::workspace_bytes(Data(x), training);
    *reserve = training ? Problem::reserve_bytes(Net(rnn), Data(x)) : 0;
  });
}

EXPORTED cudnnStatus_t __wrap_cudnnRNNForward(
    cudnnHandle_t opaque, cudnnRNNDescriptor_t rnn, cudnnForwardMode_t mode,
    const int32_t* device_lengths, cudnnRNNDataDescriptor_t x_descriptor, const void* x,
    cudnnRNNDataDescriptor_t y_descriptor, void* y, cudnnTensorDescriptor_t h_descriptor,
    const void* hx, void* hy, cudnnTensorDescriptor_t c_descriptor, const void* cx, void* cy,
    size_t weight_bytes, const void* weights, size_t workspace_bytes, void* workspace,
    size_t reserve_bytes, void* reserve_space) {
  return with_handle(opaque, [&](Handle& handle) {
    const Problem p(handle, rnn, device_lengths, x_descriptor, y_descriptor, h_descriptor,
                    weight_bytes, "failing_forward");
    const bool training = mode == CUDNN_FWD_MODE_TRAINING;
    handle.has_stream = false;  // the next call may be on another
    require(x && y && weights, "x, y and the weights are mandatory");
    p.check_memory_state(c_descriptor, cx);
    p.poison_workspace(workspace, workspace_bytes, training);
    record(training ? "training_forwards" : "inference_forwards", 1, true);
    record("algorithm", p.net.algorithm);
    record("math_type", p.net.math);
    if (setting("no_arithmetic")) return;

    const Evaluation result = p.evaluate(x, hx, cx, weights);
    write(p.net, p.with_fault("wrong_output", result.y->value), y);
    write(p.net, result.hy->value, hy);
    write(p.net, result.cy->value, cy);
    if (!training) return require(!reserve_space && !reserve_bytes, "inference takes no reserve");

    Reserve& reserve = p.open_reserve(reserve_space, reserve_bytes);
    std::memset(reserve_space, 0xFF, reserve_bytes);
    reserve = {Reserve::kForward,
               p.settings_digest(),
               p.digest_of(x, p.x.elements()),
               p.digest_of(y, p.y.elements()),
               p.digest_of(hx, p.h_elements()),
               p.digest_of(cx, p.c_elements()),
               digest(weights, weight_bytes),
               0};
    std::memcpy(&reserve + 1, x, p.x.elements() * p.net.element_bytes());
  });
}

EXPORTED cudnnStatus_t __wrap_cudnnRNNBackwardData_v8(
    cudnnHandle_t opaque, cudnnRNNDescriptor_t rnn, const int32_t* device_lengths,
    cudnnRNNDataDescriptor_t y_descriptor, const void* y, const void* dy,
    cudnnRNNDataDescriptor_t x_descriptor, void* dx, cudnnTensorDescriptor_t h_descriptor,
    const void* hx, const void* dhy, void* dhx, cudnnTensorDescriptor_t c_descriptor,
    const void* cx, const void* dcy, void* dcx, size_t weight_bytes, const void* weights,
    size_t workspace_bytes, void* workspace, size_t reserve_bytes, void* reserve_space) {
  return with_handle(opaque, [&](Handle& handle) {
    const Problem p(handle, rnn, device_lengths, x_descriptor, y_descriptor, h_descriptor,
                    weight_bytes, "failing_backward");
    require(y && dy && dx && weights, "y, dy, dx and the weights are mandatory");
    p.check_memory_state(c_descriptor, cx);
    p.poison_workspace(workspace, workspace_bytes, true);
    record("backward_data_calls", 1, true);
    if (setting("no_arithmetic")) return;
    Reserve& reserve = p.open_reserve(reserve_space, reserve_bytes);
    require(reserve.stage == Reserve::kForward, "the reserve is not fresh from a training forward");
    require(reserve.settings == p.settings_digest(),
            "lengths, algorithm or math type differ from forward's");
    require(reserve.y == p.digest_of(y, p.y.elements()) &&
                reserve.hx == p.digest_of(hx, p.h_elements()) &&
                reserve.cx == p.digest_of(cx, p.c_elements()) &&
                reserve.weights == digest(weights, weight_bytes),
            "y, hx, cx or the weights differ from forward's");

    Evaluation result = p.evaluate(&reserve + 1, hx, cx, weights);
    result.run_backward(read(p.net, dy, p.y.elements()), read(p.net, dhy, p.h_elements()),
                        read(p.net, dcy, p.c_elements()));
    for (int sequence = 0; !p.x.packed() && sequence < p.x.batch; ++sequence) {
      for (int t = p.x.lengths[sequence]; t < p.x.steps; ++t) {
        std::fill_n(&result.x->grad[p.x.offset(t, sequence)], p.x.width, std::nan(""));
      }
    }
    write(p.net, result.x->grad, dx);
    write(p.net, p.with_fault("wrong_state_gradient", result.hx->grad), dhx);
    write(p.net, result.cx->grad, dcx);

    handle.weight_grads = p.with_fault("wrong_weight_gradient", result.weights->grad);
    std::memset(static_cast<void*>(&reserve + 1), 0xFF, reserve_bytes - sizeof reserve);
    reserve.stage = Reserve::kData;
    reserve.ticket = ++handle.ticket;
  });
}

EXPORTED cudnnStatus_t __wrap_cudnnRNNBackwardWeights_v8(
    cudnnHandle_t opaque, cudnnRNNDescriptor_t rnn, cudnnWgradMode_t mode,
    const int32_t* device_lengths, cudnnRNNDataDescriptor_t x_descriptor, const void* x,
    cudnnTensorDescriptor_t h_descriptor, const void* hx, cudnnRNNDataDescriptor_t y_descriptor,
    const void* y, size_t weight_bytes, void* weight_grads, size_t workspace_bytes, void* workspace,
    size_t reserve_bytes, void* reserve_space) {
  return with_handle(opaque, [&](Handle& handle) {
    const Problem p(handle, rnn, device_lengths, x_descriptor, y_descriptor, h_descriptor,
                    weight_bytes, "failing_backward");
    handle.has_stream = false;
    require(mode == CUDNN_WGRAD_MODE_ADD, "only ADD works");
    p.poison_workspace(workspace, workspace_bytes, true);
    record("backward_weights_calls", 1, true);
    if (setting("no_arithmetic")) return;
    Reserve& reserve = p.open_reserve(reserve_space, reserve_bytes);
    require(reserve.stage == Reserve::kData && reserve.ticket == handle.ticket,
            "BackwardData must come first");
    require(reserve.settings == p.settings_digest() &&
                reserve.x == p.digest_of(x, p.x.elements()) &&
                reserve.y == p.digest_of(y, p.y.elements()) &&
                reserve.hx == p.digest_of(hx, p.h_elements()),
            "x, y, hx or the settings differ from forward's");

    Values sums = read(p.net, weight_grads, p.net.weight_elements);
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += handle.weight_grads[i];
    write(p.net, sums, weight_grads);
    reserve.stage = Reserve::kSpent;
  });
}

}  // namespace stand_in
