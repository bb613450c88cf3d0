#include "image.h"

#include <bit>
#include <cstring>

#include "../../error.h"
#include "../platform.h"

namespace cudnnrnn::cpu::frozen {
namespace {

static_assert(std::endian::native == std::endian::little);

// _frontend/frozen.py knows its size, and where the format is.
struct Header {
  char magic[8];  // the last byte is the version
  int64_t format, cell, input_size, hidden_size, proj_size, layers, directions, clips, nan_to_min;
  double clip_min, clip_max;
  int64_t unused[4];
};
static_assert(sizeof(Header) == 128);
constexpr char kMagic[] = "crfrozn1";

struct Matrix {
  int64_t pass;
  WeightRole role;
  int64_t gates, units, depth;

  int64_t strips() const { return gates * ceil_div(units, kStripRows); }
};

// Calls visit(matrix, offset) for each, and returns the size of the image.
template <class Visit>
int64_t for_each_matrix(const Model& model, const WeightFormat& format, int64_t most_bytes,
                        Visit visit) {
  int64_t offset = sizeof(Header);
  const auto next = [&](const Matrix& matrix) {
    const int64_t bytes =
        checked_product("a weight", {matrix.strips(), format.strip_bytes(matrix.depth)});
    if (offset + bytes <= most_bytes) visit(matrix, offset);
    offset += round_up(bytes, kCacheLine);
  };
  const int64_t gates = model.info().gates, hidden = model.hidden_size;
  for (int64_t pass = 0; pass < model.passes() && offset <= most_bytes; ++pass) {
    next(
        {pass, WeightRole::kInput, gates, hidden, model.layer_input_size(pass / model.directions)});
    next({pass, WeightRole::kRecurrent, gates, hidden, model.state_size()});
    if (model.proj_size) next({pass, WeightRole::kProjection, 1, model.proj_size, hidden});
  }
  return offset;
}

constexpr int64_t kMostBytes = int64_t{1} << 56;

int64_t largest_depth(const Model& model) {
  return std::max({model.input_size, model.hidden_size, model.layer_input_size(model.layers - 1)});
}

Header read_header(const std::byte* data, int64_t bytes) {
  Header header{};
  if (bytes >= static_cast<int64_t>(sizeof header)) std::memcpy(&header, data, sizeof header);
  RNN_CHECK(std::memcmp(header.magic, kMagic, sizeof header.magic) == 0,
            "packed_weights: expected what freeze made in this or an earlier release, got ", bytes,
            " other bytes");
  const auto within = [](int64_t value, int64_t least, int64_t most) {
    return value >= least && value <= most;
  };
  const bool is_lstm = header.cell == static_cast<int64_t>(CellKind::kLstm);
  RNN_CHECK(within(header.format, 0, std::tuple_size_v<WeightFormats> - 1) &&
                within(header.cell, 0, std::size(kCells) - 1) &&
                within(header.input_size, 1, bytes) && within(header.hidden_size, 1, bytes) &&
                within(header.proj_size, 0, is_lstm * header.hidden_size) &&
                within(header.layers, 1, bytes) && within(header.directions, 1, 2),
            "packed_weights: expected what freeze made, got a damaged header");
  return header;
}

}  // namespace

Image::Image(const std::byte* data, int64_t bytes, const WeightFormats& formats) {
  const Header header = read_header(data, bytes);
  model = {static_cast<CellKind>(header.cell),
           header.input_size,
           header.hidden_size,
           header.proj_size,
           header.layers,
           header.directions,
           true,
           false,
           {}};
  if (header.clips) model.clip = {header.clip_min, header.clip_max, header.nan_to_min != 0};
  const WeightFormat* format = &formats[header.format];
  const int64_t expected =
      for_each_matrix(model, *format, bytes, [&](const Matrix& matrix, int64_t offset) {
        weights.resize(matrix.pass + 1);
        weights.back()[matrix.role] = reinterpret_cast<const float*>(data + offset);
        weights.back().form(matrix.role).packed = format;
      });
  RNN_CHECK(expected == bytes && static_cast<int64_t>(weights.size()) == model.passes(),
            "packed_weights: expected as many bytes as their header says, got ", bytes);
}

int64_t image_bytes(const Model& model, const WeightFormat& format) {
  RNN_CHECK(!model.skip_input, "the frozen kernels have no input_mode='skip_input'");
  RNN_CHECK(largest_depth(model) <= format.most_depth, format.name, " takes at most ",
            format.most_depth, " features, got ", largest_depth(model));
  return for_each_matrix(model, format, kMostBytes, [](const Matrix&, int64_t) {});
}

void pack_image(const Model& model, const std::vector<const float*>& weights,
                const WeightFormats& formats, int64_t format_index, std::byte* image) {
  const WeightFormat& format = formats[format_index];
  const Clip clip = model.clip.value_or(Clip{});
  Header header{{},
                format_index,
                static_cast<int64_t>(model.cell),
                model.input_size,
                model.hidden_size,
                model.proj_size,
                model.layers,
                model.directions,
                model.clip.has_value(),
                clip.nan_to_min,
                clip.min,
                clip.max,
                {}};
  std::memcpy(header.magic, kMagic, sizeof header.magic);
  std::memset(image, 0, image_bytes(model, format));
  std::memcpy(image, &header, sizeof header);

  std::vector<PassWeights<const float>> passes(model.passes());
  for (auto weight = weights.begin(); const WeightSlot& slot : model.weight_slots()) {
    passes[slot.pass][slot.role] = *weight++;
  }
  const FloatMode mode(Subnormals::kKept);
  for_each_matrix(model, format, kMostBytes, [&](const Matrix& matrix, int64_t offset) {
    using enum WeightRole;
    const PassWeights<const float>& pass = passes[matrix.pass];
    const float* bias = matrix.role == kInput       ? pass[kInputBias]
                        : matrix.role == kRecurrent ? pass[kRecurrentBias]
                                                    : nullptr;
    for (int64_t strip = 0; strip < matrix.strips(); ++strip) {
      StripSource source{{}, {}, matrix.depth};
      const int64_t first = strip / matrix.gates * kStripRows, gate = strip % matrix.gates;
      for (int64_t i = 0; i < std::min<int64_t>(kStripRows, matrix.units - first); ++i) {
        const int64_t row = gate * matrix.units + first + i;
        source.rows[i] = pass[matrix.role] + row * matrix.depth;
        source.biases[i] = bias ? bias[row] : 0;
      }
      RNN_CHECK(format.pack(source, image + offset + strip * format.strip_bytes(matrix.depth)),
                "expected weights that ", format.name,
                " can hold, got one that is too large or not finite");
    }
  });
}

}  // namespace cudnnrnn::cpu::frozen
