// The frozen kernels of one instruction set: the usual time loop, on packed matrices.
#pragma once

#include "../../kernels/table.h"
#include "floats.h"
#include "int8.h"
#include "widened.h"

namespace cudnnrnn::cpu::RNN_TARGET {

template <class ByteInstructions = PairedBytes>
inline constexpr frozen::WeightFormats kWeightFormats{
    record_of<FloatFormat<float>>("float32"),
    record_of<FloatFormat<Float16>>("float16"),
    record_of<FloatFormat<BFloat16>>("bfloat16"),
    record_of<Int8Format<ByteInstructions>>("int8"),
};

// Takes the place of Linear.
class PackedLinear {
 public:
  static constexpr bool kWritesPadding = true;
  static int64_t result_width(int gates, int64_t units) {
    return gates * round_up(units, kBandRows);
  }
  static int64_t adjacent_units(int64_t) { return kBandRows; }
  static RNN_INLINE int64_t column(int gates, int64_t, int gate, int64_t unit) {
    const int64_t lane = kBandVectors > 1 ? unit % kBandRows : 0;
    return (unit - lane) * gates + gate * kBandRows + lane;
  }

  PackedLinear(Carver& memory, int gates, Range units, int64_t depth, int64_t total_rows,
               int64_t most_rows)
      : first_strip_(units.begin / kStripRows * gates),
        widened_(memory, result_width(gates, units.size()), depth, total_rows, most_rows) {
    product_.gates = gates;
    product_.strip_count = gates * ceil_div(units.size(), kStripRows);
    product_.band_count = gates * ceil_div(units.size(), kBandRows);
    product_.depth = depth;
    product_.scratch = memory.take<std::byte>(most_rows * frozen::scratch_bytes(depth));
    product_.operands = memory.take<const void*>(most_rows);
  }

  void set_weights(const float* matrix, MatrixForm form, const float* = nullptr, int64_t = 0) {
    format_ = form.packed;
    product_.strips = reinterpret_cast<const std::byte*>(matrix) +
                      first_strip_ * format_->strip_bytes(product_.depth);
    is_widened_ = widened_.take(*format_, product_);
  }

  void apply(const float* const* inputs, int64_t count, float* const* results) {
    if (!product_.strip_count) return;
    if (is_widened_) return widened_.apply(inputs, count, results);
    product_.inputs = inputs, product_.rows = count, product_.results = results;
    format_->multiply(product_);
    product_.backwards = !product_.backwards;
  }

 private:
  int64_t first_strip_;
  WidenedStrips widened_;
  bool is_widened_ = false;
  const frozen::WeightFormat* format_ = nullptr;
  frozen::Product product_{};
};

inline Kernel<ForwardPass<float>> frozen_loop_for(CellKind cell) {
  return with_cell(cell, []<class Cell>(Cell) -> Kernel<ForwardPass<float>> {
    return run_loop<ForwardLoop<float, Cell, PackedLinear>>;
  });
}

}  // namespace cudnnrnn::cpu::RNN_TARGET
