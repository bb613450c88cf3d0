// Values laid out across sequences: a *plane* holds one feature of many, so a vector does too.
#pragma once

#include "simd.h"

namespace cudnnrnn::cpu::RNN_TARGET {

// Evenly spaced rows, taken in their own order or in a given one.
template <class T>
struct SpacedRows {
  SpacedRows(T* data, int64_t spacing, const int64_t* order, int64_t first)
      : base(order ? data : data + first * spacing),
        stride(spacing),
        indices(order ? order + first : nullptr) {}
  SpacedRows(const Sequence<T>& sequence, const Schedule& schedule, int64_t t, int64_t first_slot)
      : SpacedRows(sequence.data + (sequence.packed ? schedule.token(t, 0) * sequence.row_stride
                                                    : t * sequence.step_stride),
                   sequence.row_stride, sequence.packed ? nullptr : schedule.order(), first_slot) {}

  T* operator[](int64_t i) const { return base + (indices ? indices[i] : i) * stride; }
  bool is_one_column() const { return !indices && stride == 1; }

  // Fetches the vector of rows after the one at `first`. Each is too short for the processor to see
  // where the next ones lie.
  RNN_INLINE void prefetch_after(int64_t first, int64_t end, int64_t width) const {
    constexpr int kRows = kLanes<std::remove_const_t<T>>;
    for (int64_t i = first + kRows; i < std::min(first + 2 * kRows, end); ++i) {
      prefetch_row((*this)[i], width);
    }
  }

  T* base;
  int64_t stride;
  const int64_t* indices;
};

template <class T>
class Planes {
 public:
  Planes(Carver& memory, int64_t count, int64_t most_rows)
      : stride_(round_up(most_rows, kRun) + kLanes<T>), data_(memory.take<T>(count * stride_)) {
    // Products run over whole runs of lanes, which should hold nothing slow to compute with.
    if (data_) std::fill_n(data_, count * stride_, T{0});
  }

  T* operator[](int64_t plane) const { return data_ + plane * stride_; }

  // Fills the first planes from the first `count` columns of the rows in `lanes`.
  template <class Given>
  void gather(const SpacedRows<Given>& rows, Range lanes, int64_t count) const {
    if (count == 1 && rows.is_one_column()) {
      return copy_row(rows[lanes.begin], lanes.size(), data_ + lanes.begin);
    }
    int64_t i = lanes.begin;
    for (; count >= kLeastToTranspose && i + kLanes<T> <= lanes.end; i += kLanes<T>) {
      if (count >= kLanes<T>) rows.prefetch_after(i, lanes.end, count);
      for_each_vector<T>(count, [&](int64_t first, auto extent) RNN_INLINE_LAMBDA {
        Vec<T> square[kLanes<T>];
        RNN_UNROLL
        for (int r = 0; r < kLanes<T>; ++r) square[r] = load(rows[i + r] + first, extent);
        transpose(square);
        RNN_UNROLL
        for (int c = 0; c < kLanes<T>; ++c) {
          if (c < lanes_in<T>(extent)) store((*this)[first + c] + i, square[c]);
        }
      });
    }
    for (int64_t c = 0; c < count; ++c) {
      T* const plane = (*this)[c];
      for (int64_t r = i; r < lanes.end; ++r) plane[r] = rows[r][c];
    }
  }

  void scatter(const SpacedRows<T>& rows, int64_t lanes, int64_t count) const {
    if (count == 1 && rows.is_one_column()) return copy_row(data_, lanes, rows[0]);
    int64_t i = 0;
    for (; count >= kLeastToTranspose && i + kLanes<T> <= lanes; i += kLanes<T>) {
      for_each_vector<T>(count, [&](int64_t first, auto extent) RNN_INLINE_LAMBDA {
        Vec<T> square[kLanes<T>];
        RNN_UNROLL
        for (int c = 0; c < kLanes<T>; ++c) {
          square[c] = c < lanes_in<T>(extent) ? load((*this)[first + c] + i) : Vec<T>{};
        }
        transpose(square);
        RNN_UNROLL
        for (int r = 0; r < kLanes<T>; ++r) store(rows[i + r] + first, square[r], extent);
      });
    }
    for (int64_t c = 0; c < count; ++c) {
      const T* const plane = (*this)[c];
      for (int64_t r = i; r < lanes; ++r) rows[r][c] = plane[r];
    }
  }

  void fill(int64_t planes, Range lanes, const T* values = nullptr) const {
    for (int64_t p = 0; p < planes; ++p) {
      const Vec<T> value = splat(values ? values[p] : T{0});
      T* const to = (*this)[p] + lanes.begin;
      for_each_vector<T>(lanes.size(), [&](int64_t i, auto extent)
                                           RNN_INLINE_LAMBDA { store(to + i, value, extent); });
    }
  }

  // Adds factor(p, q) * terms[q] to each plane p. It also writes to the lanes just past `lanes`.
  template <class Factor>
  void add_products(int64_t planes, const Planes& terms, int64_t term_count, int64_t lanes,
                    Factor factor) const {
    for (int64_t p = 0; p < planes; ++p) {
      for (int64_t i = 0; i < lanes; i += kRun) {
        T* const to = (*this)[p] + i;
        Vec<T> sums[kRunVectors] = {};
        for (int64_t q = 0; q < term_count; ++q) {
          const Vec<T> weight = splat<T>(factor(p, q));
          RNN_UNROLL
          for (int v = 0; v < kRunVectors; ++v)
            sums[v] += weight * load(terms[q] + i + v * kLanes<T>);
        }
        RNN_UNROLL
        for (int v = 0; v < kRunVectors; ++v)
          store(to + v * kLanes<T>, sums[v] + load(to + v * kLanes<T>));
      }
    }
  }

 private:
  static constexpr int kRunVectors = 4, kRun = kRunVectors * kLanes<T>;
  static constexpr int64_t kLeastToTranspose = 4;

  int64_t stride_;
  T* data_;
};

}  // namespace cudnnrnn::cpu::RNN_TARGET
