// A weight matrix of a few rows, whose products are planes.
#pragma once

#include "planes.h"

namespace cudnnrnn::cpu::RNN_TARGET {

// Its inputs are planes too, unless they are so wide that they fill vectors as they lie.
template <class T>
class NarrowLinear {
 public:
  NarrowLinear(Carver& memory, const Model& model, int64_t width, bool takes_rows, bool backward)
      : units_(model.hidden_size),
        height_(model.gate_rows()),
        width_(width),
        plane_columns_(takes_rows ? 0 : width),
        matrix_(memory.take<T>(height_ * width)),
        unpacked_bias_(memory.take<T>(height_)),
        lane_sums_(memory.take<T>(backward * lane_sums_size())),
        row_sums_(memory.take<T>(backward * takes_rows * height_ * width)),
        step_sums_(memory.take<T>(backward * takes_rows * height_ * width)) {}

  bool takes_rows() const { return !plane_columns_; }

  void set_weights(const T* matrix, MatrixForm form, const T* bias) {
    if (form.packed) return unpack(reinterpret_cast<const std::byte*>(matrix), *form.packed);
    bias_ = bias;
    as_stored(matrix, form.element, [&](const auto* stored) {
      for (int64_t r = 0; r < height_; ++r) {
        for (int64_t k = 0; k < width_; ++k)
          row(r)[k] = load(stored + form.offset(r, k), Part{1})[0];
      }
    });
  }

  void apply(const Planes<T>& inputs, int64_t lanes, const Planes<T>& results) const {
    results.fill(height_, {0, lanes}, bias_);
    results.add_products(height_, inputs, width_, lanes,
                         [&](int64_t r, int64_t k) { return row(r)[k]; });
  }

  void apply(const SpacedRows<const T>& inputs, int64_t lanes, const Planes<T>& results) const {
    for (int64_t first = 0; first < lanes; first += kLanes<T>) {
      int64_t offsets[kLanes<T>];
      for (int i = 0; i < kLanes<T>; ++i)
        offsets[i] = inputs[std::min(first + i, lanes - 1)] - inputs.base;
      inputs.prefetch_after(first, lanes, width_);
      for (int64_t r = 0; r < height_; ++r) {
        store(results[r] + first,
              dot_products(inputs.base, offsets, row(r), width_) + (bias_ ? bias_[r] : 0));
      }
    }
  }

  void add_input_gradients(const Planes<T>& grads, int64_t lanes, const Planes<T>& sums) const {
    sums.add_products(width_, grads, height_, lanes,
                      [&](int64_t k, int64_t r) { return row(r)[k]; });
  }

  void write_input_gradients(const Planes<T>& grads, int64_t lanes,
                             const SpacedRows<T>& results) const {
    for (int64_t i = 0; i < lanes; ++i) {
      T* const result = results[i];
      for_each_vector<T>(width_, [&](int64_t k, auto extent) RNN_INLINE_LAMBDA {
        Vec<T> sum{};
        for (int64_t r = 0; r < height_; ++r) sum += grads[r][i] * load(row(r) + k, extent);
        store(result + k, sum, extent);
      });
    }
  }

  void clear_gradient() {
    std::fill_n(lane_sums_, lane_sums_size(), T{0});
    if (takes_rows()) std::fill_n(row_sums_, height_ * width_, T{0});
  }

  void add_to_gradient(const Planes<T>& grads, int64_t lanes, const Planes<T>& inputs) {
    for (int64_t r = 0; r < height_; ++r) {
      for (int64_t k = 0; k < width_; ++k) {
        add_lanes(grads[r], lanes, r, k, [&](int64_t i, auto extent) RNN_INLINE_LAMBDA {
          return load(inputs[k] + i, extent);
        });
      }
    }
    add_to_bias(grads, lanes);
  }

  void add_to_gradient(const Planes<T>& grads, int64_t lanes, const SpacedRows<const T>& inputs) {
    // Summing each step apart keeps the rounding error down.
    std::fill_n(step_sums_, height_ * width_, T{0});
    int64_t i = 0;
    for (; i + 4 <= lanes; i += 4) add_scaled_rows<4>(grads, inputs, i);
    for (; i < lanes; ++i) add_scaled_rows<1>(grads, inputs, i);
    add_rows(row_sums_, step_sums_, height_ * width_, row_sums_);
    add_to_bias(grads, lanes);
  }

  void write_gradient(T* matrix, MatrixForm form, T* bias) const {
    for (int64_t r = 0; r < height_; ++r) {
      for (int64_t k = 0; k < width_; ++k) {
        matrix[form.offset(r, k)] = takes_rows() ? row_sums_[r * width_ + k] : total(r, k);
      }
      if (bias) bias[r] = total(r, plane_columns_);
    }
  }

 private:
  T* row(int64_t r) const { return matrix_ + r * width_; }

  // Each gate of a frozen matrix lies in one strip.
  void unpack(const std::byte* strips, const frozen::WeightFormat& format) {
    bias_ = unpacked_bias_;
    if constexpr (std::is_same_v<T, float>) {
      for (int64_t r = 0; r < height_; r += units_, strips += format.strip_bytes(width_)) {
        format.unpack(strips, units_, width_, unpacked_bias_ + r, row(r));
      }
    }
  }

  // A vector of partial sums for each weight that meets a plane. The bias is a last column.
  int64_t lane_sums_size() const { return height_ * (plane_columns_ + 1) * kLanes<T>; }
  T* lane_sums(int64_t r, int64_t k) const {
    return lane_sums_ + (r * (plane_columns_ + 1) + k) * kLanes<T>;
  }

  T total(int64_t r, int64_t k) const {
    T sum = 0;
    for (int lane = 0; lane < kLanes<T>; ++lane) sum += lane_sums(r, k)[lane];
    return sum;
  }

  template <class Factor>
  RNN_INLINE void add_lanes(const T* grads, int64_t lanes, int64_t r, int64_t k, Factor factor) {
    Vec<T> sum{};
    for_each_vector<T>(lanes, [&](int64_t i, auto extent) RNN_INLINE_LAMBDA {
      sum += load(grads + i, extent) * factor(i, extent);
    });
    store(lane_sums(r, k), load(lane_sums(r, k)) + sum);
  }

  void add_to_bias(const Planes<T>& grads, int64_t lanes) {
    for (int64_t r = 0; r < height_; ++r) {
      add_lanes(grads[r], lanes, r, plane_columns_,
                [](int64_t, auto) RNN_INLINE_LAMBDA { return T{1}; });
    }
  }

  template <int kRows>
  RNN_INLINE void add_scaled_rows(const Planes<T>& grads, const SpacedRows<const T>& inputs,
                                  int64_t first) {
    const T* rows[kRows];
    for (int i = 0; i < kRows; ++i) rows[i] = inputs[first + i];
    for (int64_t r = 0; r < height_; ++r) {
      Vec<T> factors[kRows];
      for (int i = 0; i < kRows; ++i) factors[i] = splat(grads[r][first + i]);
      T* const sums = step_sums_ + r * width_;
      for_each_vector<T>(width_, [&](int64_t k, auto extent) RNN_INLINE_LAMBDA {
        Vec<T> sum = factors[0] * load(rows[0] + k, extent);
        RNN_UNROLL
        for (int i = 1; i < kRows; ++i) sum += factors[i] * load(rows[i] + k, extent);
        store(sums + k, sum + load(sums + k, extent), extent);
      });
    }
  }

  int64_t units_, height_, width_, plane_columns_;
  T *matrix_, *unpacked_bias_, *lane_sums_, *row_sums_, *step_sums_;
  const T* bias_ = nullptr;
};

}  // namespace cudnnrnn::cpu::RNN_TARGET
