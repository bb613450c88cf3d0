#include "image.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "../../error.h"
#include "../platform.h"

namespace cudnnrnn::cpu::frozen {
namespace {

static_assert(std::endian::native == std::endian::little);

// _frontend/frozen.py knows its size, and where the version and the format are.
struct Header {
  char magic[7], version;
  int64_t format, cell, input_size, hidden_size, proj_size, layers, directions, clips, nan_to_min;
  double clip_min, clip_max;
  int64_t skip_input, unused[3];
};
static_assert(sizeof(Header) == 128);
constexpr char kMagic[] = "crfrozn";
constexpr char kUniform = '1', kWithTable = '2';

struct Matrix {
  int64_t pass;
  WeightRole role;
  MatrixShape shape;
  const WeightFormat& format;
};

int64_t matrix_count(const Model& model) {
  return model.passes() * (model.proj_size ? 3 : 2) - model.skip_input * model.directions;
}

// Calls visit(matrix, offset) for each, and returns the size of the image.
template <class Visit>
int64_t for_each_matrix(const Model& model, const WeightFormats& formats,
                        const Precision& precision, int64_t most_bytes, Visit visit) {
  int64_t offset = sizeof(Header) + round_up(precision.of_matrices.size(), kCacheLine), index = 0;
  const auto next = [&](int64_t pass, WeightRole role, MatrixShape shape) {
    const WeightFormat& format = format_at(formats, shape.depth ? precision.of(index++) : 0);
    const int64_t bytes = shape.bytes(format);
    if (offset + bytes <= most_bytes) visit(Matrix{pass, role, shape, format}, offset);
    offset += round_up(bytes, kCacheLine);
  };
  using enum WeightRole;
  const int64_t gates = model.info().gates, hidden = model.hidden_size;
  for (int64_t pass = 0; pass < model.passes() && offset <= most_bytes; ++pass) {
    if (const int64_t layer = pass / model.directions; model.has_input_matrix(layer)) {
      next(pass, kInput, {gates, hidden, model.layer_input_size(layer)});
    } else {
      next(pass, kInputBias, {1, gates * hidden, 0});  // These strips are the plain biases.
    }
    next(pass, kRecurrent, {gates, hidden, model.state_size()});
    if (model.proj_size) next(pass, kProjection, {1, model.proj_size, hidden});
  }
  return offset;
}

constexpr int64_t kMostBytes = int64_t{1} << 56;

Header read_header(const std::byte* data, int64_t bytes) {
  Header header{};
  if (bytes >= static_cast<int64_t>(sizeof header)) std::memcpy(&header, data, sizeof header);
  RNN_CHECK(std::memcmp(header.magic, kMagic, sizeof header.magic) == 0 &&
                (header.version == kUniform || header.version == kWithTable),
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
                within(header.skip_input, 0, header.input_size == header.hidden_size) &&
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
           header.skip_input != 0,
           {}};
  if (header.clips) model.clip = {header.clip_min, header.clip_max, header.nan_to_min != 0};
  std::vector<int64_t> table;
  if (header.version == kWithTable) {
    RNN_CHECK(matrix_count(model) <= bytes - static_cast<int64_t>(sizeof header),
              "packed_weights: expected as many bytes as their header says, got ", bytes);
    const auto* first = reinterpret_cast<const uint8_t*>(data + sizeof header);
    table.assign(first, first + matrix_count(model));
  }
  const int64_t expected = for_each_matrix(
      model, formats, {header.format, table}, bytes, [&](const Matrix& matrix, int64_t offset) {
        weights.resize(matrix.pass + 1);
        weights.back()[matrix.role] = reinterpret_cast<const float*>(data + offset);
        if (matrix.shape.depth) weights.back().form(matrix.role).packed = &matrix.format;
      });
  RNN_CHECK(expected == bytes && static_cast<int64_t>(weights.size()) == model.passes(),
            "packed_weights: expected as many bytes as their header says, got ", bytes);
}

const WeightFormat& format_at(const WeightFormats& formats, int64_t index) {
  RNN_CHECK(index >= 0 && index < std::ssize(formats), "format: expected 0 to ", formats.size() - 1,
            ", got ", index);
  return formats[index];
}

int64_t MatrixShape::bytes(const WeightFormat& format) const {
  RNN_CHECK(depth <= format.most_depth, "expected at most ", format.most_depth, " features in ",
            format.name, ", got ", depth);
  return checked_product("a weight", {strips(), format.strip_bytes(depth)});
}

void pack_matrix(const MatrixShape& shape, const float* weights, const float* bias,
                 const WeightFormat& format, std::byte* strips) {
  const FloatMode mode(Subnormals::kKept);
  for (int64_t strip = 0; strip < shape.strips(); ++strip) {
    StripSource source{{}, {}, shape.depth};
    const int64_t first = strip / shape.gates * kStripRows, gate = strip % shape.gates;
    for (int64_t i = 0; i < std::min<int64_t>(kStripRows, shape.units - first); ++i) {
      const int64_t row = gate * shape.units + first + i;
      source.rows[i] = weights + row * shape.depth;
      source.biases[i] = bias ? bias[row] : 0;
    }
    RNN_CHECK(format.pack(source, strips + strip * format.strip_bytes(shape.depth)),
              "expected weights that ", format.name,
              " can hold, got one that is too large or not finite");
  }
}

int64_t image_bytes(const Model& model, const WeightFormats& formats, const Precision& precision) {
  const int64_t listed = std::ssize(precision.of_matrices);
  RNN_CHECK((!listed && !model.skip_input) || listed == matrix_count(model), "formats: expected ",
            matrix_count(model), ", one for each matrix, got ", listed);
  return for_each_matrix(model, formats, precision, kMostBytes, [](const Matrix&, int64_t) {});
}

void pack_image(const Model& model, const std::vector<const float*>& weights,
                const WeightFormats& formats, const Precision& precision, std::byte* image) {
  const Clip clip = model.clip.value_or(Clip{});
  Header header{{},
                precision.of_matrices.empty() ? kUniform : kWithTable,
                precision.format,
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
                model.skip_input,
                {}};
  std::memcpy(header.magic, kMagic, sizeof header.magic);
  std::memset(image, 0, image_bytes(model, formats, precision));
  std::memcpy(image, &header, sizeof header);
  std::ranges::copy(precision.of_matrices, reinterpret_cast<uint8_t*>(image + sizeof header));

  std::vector<PassWeights<const float>> passes(model.passes());
  for (auto weight = weights.begin(); const WeightSlot& slot : model.weight_slots()) {
    passes[slot.pass][slot.role] = *weight++;
  }
  for_each_matrix(model, formats, precision, kMostBytes, [&](const Matrix& matrix, int64_t offset) {
    using enum WeightRole;
    const PassWeights<const float>& pass = passes[matrix.pass];
    const float* bias = matrix.role == kProjection  ? nullptr
                        : matrix.role == kRecurrent ? pass[kRecurrentBias]
                                                    : pass[kInputBias];
    pack_matrix(matrix.shape, pass[matrix.role], bias, matrix.format, image + offset);
  });
}

}  // namespace cudnnrnn::cpu::frozen
