// The equations of cuDNN's API reference, one sequence at a time.
#pragma once

#include <limits>

#include "described.h"
#include "tape.h"

namespace stand_in {

class Evaluation {
 public:
  Evaluation(const Net& net, const Data& x_data, const Data& y_data, Values x_values,
             Values hx_values, Values cx_values, Values weight_values)
      : x(tape_.leaf(std::move(x_values))),
        hx(tape_.leaf(std::move(hx_values))),
        cx(tape_.leaf(std::move(cx_values))),
        weights(tape_.leaf(std::move(weight_values))),
        net_(net) {
    for (const auto& [key, block] : net.blocks)
      blocks_[key] = tape_.slice(weights, block.offset, block.size());
    // Padding stays NaN.
    Node* undefined = tape_.leaf(Values(y_data.width, std::numeric_limits<double>::quiet_NaN()));
    std::vector<Node*> rows(y_data.rows(), undefined), h(net.passes() * x_data.batch), c = h;

    for (int sequence = 0; sequence < x_data.batch; ++sequence) {
      std::vector<Node*> steps;
      for (int t = 0; t < x_data.lengths[sequence]; ++t) {
        steps.push_back(tape_.slice(x, x_data.offset(t, sequence), x_data.width));
      }
      for (int layer = 0; layer < net.layers; ++layer) {
        std::vector<std::vector<Node*>> halves(steps.size());
        for (int direction = 0; direction < net.directions; ++direction) {
          const int pass = layer * net.directions + direction, row = pass * x_data.batch + sequence;
          h[row] = tape_.slice(hx, row * net.state, net.state);
          c[row] = tape_.slice(cx, row * net.hidden, net.hidden);
          for (size_t i = 0; i < steps.size(); ++i) {
            const size_t t = direction ? steps.size() - 1 - i : i;
            step(pass, steps[t], h[row], c[row]);
            halves[t].push_back(h[row]);
          }
        }
        for (size_t t = 0; t < steps.size(); ++t) steps[t] = tape_.join(halves[t]);
      }
      for (size_t t = 0; t < steps.size(); ++t)
        rows[y_data.offset(t, sequence) / y_data.width] = steps[t];
    }
    y = tape_.join(rows), hy = tape_.join(h), cy = tape_.join(c);
  }

  void run_backward(Values dy, Values dhy, Values dcy) {
    y->grad = std::move(dy), hy->grad = std::move(dhy), cy->grad = std::move(dcy);
    tape_.run_backward();
  }

 private:
  Tape tape_;

 public:
  Node *x, *hx, *cx, *weights, *y, *hy, *cy;

 private:
  Node* linear(int pass, int id, Node* operand) {
    const auto matrix = blocks_.find({false, pass, id});
    if (matrix == blocks_.end() && skip_drops_bias_) return operand;
    Node* product = matrix == blocks_.end() ? operand : tape_.product(matrix->second, operand);
    return tape_.add(product, blocks_.at({true, pass, id}));
  }

  Node* gated(Node* sum) {
    Node* gate = tape_.sigmoid(sum);
    if (!gates_leak_) return gate;
    return tape_.map(
        gate, [](double v) { return v * (1 - 1e-6); }, [](double, double) { return 1.0; });
  }

  // It is unknown whether a value on a bound passes its gradient on, so here it does not.
  Node* clip(Node* c) {
    if (!net_.clips) return c;
    const double low = net_.low, high = net_.high;
    const double nan = !net_.clips_nan ? std::nan("") : setting("nan_clips_to_max") ? high : low;
    const bool passes_gradient = setting("clip_passes_gradient");
    return tape_.map(
        c, [=](double v) { return std::isnan(v) ? nan : std::fmin(std::fmax(v, low), high); },
        [=](double v, double) { return passes_gradient || (v > low && v < high); });
  }

  void step(int pass, Node* input, Node*& h, Node*& c) {
    Tape& t = tape_;
    const auto gate = [&](int id) {
      return t.add(linear(pass, id, input), linear(pass, net_.gates + id, h));
    };
    if (net_.cell == CUDNN_LSTM) {
      // An H200 clips c wherever it reads it, so the initial one too, and not the one it returns.
      c = t.add(t.times(gated(gate(1)), clip(c)), t.times(gated(gate(0)), t.tanh(gate(2))));
      h = t.times(gated(gate(3)), t.tanh(clip(c)));
      if (net_.state != net_.hidden) h = t.product(blocks_.at({false, pass, 8}), h);
    } else if (net_.cell == CUDNN_GRU) {
      Node *reset = t.sigmoid(gate(0)), *update = t.sigmoid(gate(1));
      Node* fresh = t.tanh(t.add(linear(pass, 2, input), t.times(reset, linear(pass, 5, h))));
      h = t.add(t.times(t.one_minus(update), fresh), t.times(update, h));
    } else {
      h = net_.cell == CUDNN_RNN_TANH ? t.tanh(gate(0)) : t.relu(gate(0));
    }
  }

  const Net& net_;
  const bool skip_drops_bias_ = setting("skip_drops_bias");
  const bool gates_leak_ = setting("leaking_gates") >> net_.algorithm & 1;
  std::map<std::tuple<bool, int, int>, Node*> blocks_;
};

}  // namespace stand_in
