// All of a frozen stack in one array of bytes: a header, then the packed matrices in torch's order.
// In version 2 a table lies between the two, with one byte for the format of each matrix.
#pragma once

#include <span>
#include <vector>

#include "../pass.h"
#include "format.h"

namespace cudnnrnn::cpu::frozen {

struct Image {
  // Throws unless the bytes are as many as their own header says.
  Image(const std::byte* data, int64_t bytes, const WeightFormats& formats);

  Model model;
  std::vector<PassWeights<const float>> weights;
};

// Throws unless there is one.
const WeightFormat& format_at(const WeightFormats& formats, int64_t index);

struct Precision {
  int64_t format;
  std::span<const int64_t> of_matrices;  // empty if they all have that format

  int64_t of(int64_t matrix) const { return of_matrices.empty() ? format : of_matrices[matrix]; }
};

int64_t image_bytes(const Model& model, const WeightFormats& formats, const Precision& precision);

// `weights` are dense, in the order of the model's slots.
void pack_image(const Model& model, const std::vector<const float*>& weights,
                const WeightFormats& formats, const Precision& precision, std::byte* image);

struct MatrixShape {
  int64_t gates, units, depth;

  int64_t strips() const { return gates * ceil_div(units, kStripRows); }
  // Throws if the format cannot take such a matrix.
  int64_t bytes(const WeightFormat& format) const;
};

// Into zeros. `bias` may be null.
void pack_matrix(const MatrixShape& shape, const float* weights, const float* bias,
                 const WeightFormat& format, std::byte* strips);

}  // namespace cudnnrnn::cpu::frozen
