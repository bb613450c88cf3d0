// The matrix product under everything: C = A B + (a row, or C).
//
// A and C are lists of row pointers, so the rows can be tokens anywhere in memory. B is packed into
// panels a few vectors wide, each stored depth-first.
#pragma once

#include "simd.h"

namespace cudnnrnn::cpu::RNN_TARGET {

inline constexpr int kMostTileRows = 8, kMostTileVectors = 8;
inline constexpr int kUsualTileVectors = RNN_REGISTERS == 32 ? 4 : 2;

// A tile keeps its sums, one row of B and one element of A in registers.
constexpr int tile_rows(int vectors) {
  return std::clamp((RNN_REGISTERS - 1 - vectors) / vectors, 1, kMostTileRows);
}

// A few rows get the widest tile that takes them all at once, so B is read once, and fast.
constexpr int tile_vectors_for(int64_t rows) {
  for (int vectors = kMostTileVectors; vectors >= kUsualTileVectors - 1 && vectors > 1; --vectors) {
    if (tile_rows(vectors) >= rows) return vectors;
  }
  // Two tiles of four rows and two vectors would wait for their own sums.
  return RNN_REGISTERS == 16 && rows <= 8 ? 3 : kUsualTileVectors;
}

// A tile of one vector loads more than it multiplies, so an odd vector joins a pair.
inline EvenSplit into_panels(int64_t vectors, int widest) {
  return widest == 2 && vectors > 2 ? EvenSplit(vectors, vectors / 2)
                                    : EvenSplit::at_most(vectors, widest);
}

// A product's sides are made of *words* along the depth. Usually a word is one number.
template <class T>
struct PlainWords {
  static constexpr int kNumbers = 1;

  static RNN_INLINE Vec<T> multiply_add(Vec<T> sum, Vec<T> a, Vec<T> b) { return sum + a * b; }

  // The words that a line's next numbers make. At least `extent` of them are left.
  template <class Stored, class Extent>
  static RNN_INLINE Vec<T> along(const Stored* line, int64_t, Extent extent) {
    return load(line, extent);
  }

  // Makes a word of each of `width` columns, from lines that are `stride` apart.
  template <class Stored>
  static RNN_INLINE void across(const Stored* lines, int64_t, int64_t, int64_t width, T* to) {
    copy_row(lines, width, to);
  }
};

template <class T>
struct LeftRows {
  const T* const* rows;
  int64_t count;
  int64_t depth_stride = 1;  // other than 1 where the rows are a matrix's columns
};

template <class T>
struct ResultRows {
  T* const* rows;
  bool accumulate = false;
  const T* bias = nullptr;  // added to every row when not accumulating
};

// What the tiles down one panel have in common.
template <class T>
struct TileColumn {
  const T* panel;
  int64_t depth;
  int64_t first_index;  // into each row of A
  int64_t depth_stride;
  int64_t column;  // into each row of C
  int last_lanes;
  const T* addend;  // null to add to C itself
};

// While it works, it prefetches one vector per unit of depth from `upcoming`.
template <class T, class Words, int kRows, int kVectors>
void multiply_tile(const TileColumn<T>& job, const T* const* left, T* const* result,
                   const T* upcoming) {
  Vec<T> sums[kRows][kVectors];
  const T* rows[kRows];
  RNN_UNROLL
  for (int r = 0; r < kRows; ++r) {
    rows[r] = left[r];
    prefetch_row(result[r] + job.column, kVectors * kLanes<T>);
    RNN_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[r][v] = Vec<T>{};
  }

  const T* panel = job.panel;
  const T* const panel_end = panel + job.depth * kVectors * kLanes<T>;
  const int64_t stride = job.depth_stride;
  int64_t index = job.first_index;

  do {
    Vec<T> right[kVectors];
    RNN_UNROLL
    for (int v = 0; v < kVectors; ++v) right[v] = load(panel + v * kLanes<T>);
    RNN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vec<T> element = splat(rows[r][index]);
      RNN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = Words::multiply_add(sums[r][v], element, right[v]);
      }
    }
    if constexpr (kRows > 2) prefetch(upcoming);
    upcoming += kLanes<T>;
    index += stride;
    panel += kVectors * kLanes<T>;
  } while (panel != panel_end);

  const int64_t column = job.column;
  const T* const shared_addend = job.addend;
  const auto finish = [&](auto last_extent) RNN_INLINE_LAMBDA {
    constexpr int kLast = (kVectors - 1) * kLanes<T>;
    RNN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      T* out = result[r] + column;
      const T* addend = shared_addend ? shared_addend : out;
      RNN_UNROLL
      for (int v = 0; v < kVectors - 1; ++v) {
        store(out + v * kLanes<T>, sums[r][v] + load(addend + v * kLanes<T>));
      }
      store(out + kLast, sums[r][kVectors - 1] + load(addend + kLast, last_extent), last_extent);
    }
  };
  if (job.last_lanes == kLanes<T>) {
    finish(Whole{});
  } else {
    finish(Part{job.last_lanes});
  }
}

template <class T>
using TileFunction = void (*)(const TileColumn<T>&, const T* const*, T* const*, const T*);

template <class T, class Words, size_t... kIndex>
constexpr auto make_tile_table(std::index_sequence<kIndex...>) {
  constexpr auto vectors = [](size_t index) { return static_cast<int>(index / kMostTileRows + 1); };
  return std::array<TileFunction<T>, sizeof...(kIndex)>{
      multiply_tile<T, Words, std::min<int>(kIndex % kMostTileRows + 1, tile_rows(vectors(kIndex))),
                    vectors(kIndex)>...};
}

// Indexed by (vectors - 1) * kMostTileRows + (rows - 1).
template <class T, class Words>
inline constexpr auto kTiles =
    make_tile_table<T, Words>(std::make_index_sequence<kMostTileRows * kMostTileVectors>{});

// Multiplies by one panel, which holds `columns` of B. The packed panels end at `packed_end`.
// Given `longest_sum`, the order of the sums depends on the depth alone.
template <class T, class Words = PlainWords<T>>
RNN_INLINE void multiply_panel(const LeftRows<T>& left, const T* panel, const T* packed_end,
                               int64_t depth, Range columns, const ResultRows<T>& result,
                               int64_t longest_sum = 0) {
  alignas(kCacheLine) static constexpr T kZeros[kMostTileVectors * kLanes<T>] = {};
  // Every tile reads the same stretch of the panel before any moves on, so that it stays close.
  constexpr int64_t kStretchVectors = (48 << 10) / RNN_VECTOR_BYTES;
  constexpr int64_t kLongestStretch = 1024;  // longer running sums lose accuracy

  const int vectors = static_cast<int>(ceil_div(columns.size(), kLanes<T>));
  const TileFunction<T>* functions = &kTiles<T, Words>[(vectors - 1) * kMostTileRows];
  const EvenSplit tiles = EvenSplit::at_most(left.count, tile_rows(vectors));
  if (!longest_sum) longest_sum = tiles.parts() > 1 ? kStretchVectors / vectors : kLongestStretch;
  const EvenSplit stretches = EvenSplit::at_most(depth, longest_sum);
  const T* first_addend = result.bias ? result.bias + columns.begin : kZeros;

  for (int64_t s = 0; s < stretches.parts(); ++s) {
    const Range stretch = stretches[s];
    const TileColumn<T> job{panel + stretch.begin * vectors * kLanes<T>,
                            stretch.size(),
                            stretch.begin * left.depth_stride,
                            left.depth_stride,
                            columns.begin,
                            static_cast<int>(columns.size() - (vectors - 1) * kLanes<T>),
                            s || result.accumulate ? nullptr : first_addend};
    for (int64_t i = 0; i < tiles.parts(); ++i) {
      const Range rows = tiles[i];
      // The first few tiles share the fetching of the next stretch.
      const int64_t share = stretch.size() * kLanes<T>, ahead = (vectors + i) * share;
      const T* upcoming =
          job.panel + (i < vectors && ahead + share <= packed_end - job.panel ? ahead : 0);
      functions[rows.size() - 1](job, left.rows + rows.begin, result.rows + rows.begin, upcoming);
    }
  }
}

// How the columns of B are cut into panels.
template <class T>
class PanelLayout {
 public:
  PanelLayout(int64_t width, int64_t usual_rows)
      : width_(width),
        vectors_(into_panels(ceil_div(width, kLanes<T>), tile_vectors_for(usual_rows))) {}

  int64_t count() const { return vectors_.parts(); }
  int64_t padded_width() const { return round_up(width_, kLanes<T>); }
  Range columns(int64_t panel) const {
    return {vectors_[panel].begin * kLanes<T>, std::min(vectors_[panel].end * kLanes<T>, width_)};
  }

  // A product with few rows is bound by reading B, so every other one goes backwards, starting
  // with the panels that are still in cache. With more rows, tiles prefetch what lies ahead.
  template <class Visit>
  RNN_INLINE void sweep(int64_t rows, Visit visit) {
    backwards_ = !backwards_ && rows <= kMostTileRows;
    for (int64_t i = 0; i < count(); ++i) visit(columns(backwards_ ? count() - 1 - i : i));
  }

 private:
  int64_t width_;
  EvenSplit vectors_;
  bool backwards_ = false;
};

// A B whose rows are rows in memory.
template <class T, class Words = PlainWords<T>>
class PackedRows {
 public:
  PackedRows(Carver& memory, int64_t most_depth, int64_t width, int64_t usual_rows)
      : layout_(width, usual_rows),
        data_(memory.take<T>(most_depth * round_up(width, kLanes<T>))) {}

  // row_at(k) gives row k of B.
  template <class RowAt>
  void pack(int64_t depth, RowAt row_at) {
    depth_ = depth;
    for (int64_t k = 0; k < depth; ++k) {
      const auto* row = row_at(k);
      for (int64_t p = 0; p < layout_.count(); ++p) {
        const Range columns = layout_.columns(p);
        T* to = data_ + columns.begin * depth + k * round_up(columns.size(), kLanes<T>);
        for_each_vector<T>(columns.size(), [&](int64_t i, auto extent) RNN_INLINE_LAMBDA {
          store(to + i, load(row + columns.begin + i, extent));
        });
      }
    }
  }

  void multiply(const LeftRows<T>& left, const ResultRows<T>& result) {
    layout_.sweep(left.count, [&](Range columns) {
      multiply_panel<T, Words>(left, data_ + columns.begin * depth_,
                               data_ + layout_.padded_width() * depth_, depth_, columns, result);
    });
  }

 private:
  PanelLayout<T> layout_;
  T* data_;
  int64_t depth_ = 0;
};

// Scratch rows, with the list of pointers that the products take.
template <class T>
class RowBuffer {
 public:
  // An odd number of cache lines per row spreads a column over all the cache's sets.
  RowBuffer(Carver& storage, Carver& own, int64_t rows, int64_t width)
      : stride_((ceil_div(width * sizeof(T), kCacheLine) | 1) * kCacheLine / sizeof(T)),
        data_(storage.take<T>(rows * stride_)),
        rows_(own.take<T*>(rows)) {
    for (int64_t i = 0; rows_ && i < rows; ++i) rows_[i] = data_ + i * stride_;
  }

  T* operator[](int64_t row) const { return data_ + row * stride_; }
  T* const* rows(int64_t first = 0) const { return rows_ + first; }
  int64_t stride() const { return stride_; }

 private:
  int64_t stride_;
  T* data_;
  T** rows_;
};

}  // namespace cudnnrnn::cpu::RNN_TARGET
