// All of a frozen stack in one array of bytes: a header, then the packed matrices in torch's order.
#pragma once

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

int64_t image_bytes(const Model& model, const WeightFormat& format);

// `weights` are dense, in the order of the model's slots.
void pack_image(const Model& model, const std::vector<const float*>& weights,
                const WeightFormats& formats, int64_t format, std::byte* image);

}  // namespace cudnnrnn::cpu::frozen
