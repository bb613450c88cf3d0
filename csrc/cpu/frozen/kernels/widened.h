// One call's copy of a matrix's strips, as the plain panels of floats that trainable layers use.
//
// Where a vector takes two strips, joining them costs a sixth of each product. With many rows it
// is cheaper to do that once. The sums keep their order, and so their bits.
#pragma once

#include "panel.h"

namespace cudnnrnn::cpu::RNN_TARGET {

class WidenedStrips {
 public:
  WidenedStrips(Carver& memory, int64_t width, int64_t depth, int64_t total_rows, int64_t most_rows)
      : depth_(depth),
        most_rows_(most_rows),
        has_room_(kBandRows > kStripRows && width && total_rows >= kLeastRows),
        is_reused_(total_rows > most_rows),
        layout_(has_room_ ? width : 0, most_rows),
        biases_(memory.take<float>(layout_.padded_width())),
        panels_(memory.take<float>(
            depth * (is_reused_ ? layout_.padded_width() : has_room_ * kPanelColumns))) {}

  // Returns whether the products should come here.
  bool take(const frozen::WeightFormat& format, const frozen::Product& strips) {
    // A product with few rows is bound by reading the weights, whose bytes would double.
    const bool is_half = format.element_bytes < 4;
    if (!has_room_ || !format.widen || (is_half && most_rows_ < kLeastRowsForHalves)) return false;
    format_ = &format, strips_ = &strips;
    for (int64_t p = 0; is_reused_ && p < layout_.count(); ++p) {
      widen(layout_.columns(p), panels_ + layout_.columns(p).begin * depth_);
    }
    return true;
  }

  void apply(const float* const* inputs, int64_t count, float* const* results) {
    layout_.sweep(count, [&](Range columns) {
      if (!is_reused_) widen(columns, panels_);
      const int64_t present = is_reused_ ? layout_.padded_width() : columns.size();
      multiply_panel<float>({inputs, count}, panels_ + is_reused_ * columns.begin * depth_,
                            panels_ + present * depth_, depth_, columns, {results, false, biases_},
                            frozen::kLongestFloatRun);
    });
  }

 private:
  static constexpr int64_t kLeastRows = 48, kLeastRowsForHalves = 4;
  static constexpr int64_t kPanelColumns = kMostTileVectors * kLanes<float>;

  void widen(Range columns, float* panel) const {
    format_->widen(*strips_, {columns.begin / kBandRows, columns.end / kBandRows},
                   biases_ + columns.begin, panel);
  }

  int64_t depth_, most_rows_;
  bool has_room_, is_reused_;
  PanelLayout<float> layout_;
  float *biases_, *panels_;
  const frozen::WeightFormat* format_ = nullptr;
  const frozen::Product* strips_ = nullptr;
};

}  // namespace cudnnrnn::cpu::RNN_TARGET
