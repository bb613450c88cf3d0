// Vectors, on the compiler's vector extension. Only partial loads and stores, minimum, maximum and
// multiply-add are written per instruction set.
#pragma once

namespace cudnnrnn::cpu::RNN_TARGET {

template <class T>
struct VectorOf {
  typedef T type __attribute__((vector_size(RNN_VECTOR_BYTES)));
};
template <class T>
using Vec = typename VectorOf<T>::type;
template <class V>
using Scalar = std::remove_cvref_t<decltype(std::declval<V>()[0])>;
template <class T>
inline constexpr int kLanes = RNN_VECTOR_BYTES / sizeof(T);

template <class T>
RNN_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

// How much of a vector lies inside a row.
struct Whole {};
struct Part {
  int lanes;
};

template <class T>
RNN_INLINE int lanes_in(Whole) {
  return kLanes<T>;
}
template <class T>
RNN_INLINE int lanes_in(Part part) {
  return part.lanes;
}

template <std::floating_point T>
RNN_INLINE auto load(const T* from, Whole = {}) {
  typedef Vec<T> Unaligned __attribute__((aligned(alignof(T))));
  const Vec<T> value = *reinterpret_cast<const Unaligned*>(from);
  return value;
}

template <class T>
RNN_INLINE void store(T* to, Vec<T> value, Whole = {}) {
  typedef Vec<T> Unaligned __attribute__((aligned(alignof(T))));
  *reinterpret_cast<Unaligned*>(to) = value;
}

// Partial loads fill the other lanes with zeros. at_least and at_most pass a NaN in x through.
#if RNN_VECTOR_BYTES == 64

RNN_INLINE __mmask16 mask(Part part) { return static_cast<__mmask16>((1u << part.lanes) - 1); }
RNN_INLINE Vec<float> load(const float* from, Part p) {
  return _mm512_maskz_loadu_ps(mask(p), from);
}
RNN_INLINE Vec<double> load(const double* from, Part p) {
  return _mm512_maskz_loadu_pd(mask(p), from);
}
RNN_INLINE void store(float* to, Vec<float> v, Part p) { _mm512_mask_storeu_ps(to, mask(p), v); }
RNN_INLINE void store(double* to, Vec<double> v, Part p) { _mm512_mask_storeu_pd(to, mask(p), v); }
// The masked forms, because GCC 12 warns about its own definition of the plain ones.
RNN_INLINE Vec<float> at_least(Vec<float> x, float low) {
  return _mm512_maskz_max_ps(0xFFFF, splat(low), x);
}
RNN_INLINE Vec<float> at_most(Vec<float> x, float high) {
  return _mm512_maskz_min_ps(0xFFFF, splat(high), x);
}

#elif RNN_VECTOR_BYTES == 32

RNN_INLINE __m256i mask(int words) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(words), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
RNN_INLINE Vec<float> load(const float* from, Part p) {
  return _mm256_maskload_ps(from, mask(p.lanes));
}
RNN_INLINE Vec<double> load(const double* from, Part p) {
  return _mm256_maskload_pd(from, mask(2 * p.lanes));
}
RNN_INLINE void store(float* to, Vec<float> v, Part p) {
  _mm256_maskstore_ps(to, mask(p.lanes), v);
}
RNN_INLINE void store(double* to, Vec<double> v, Part p) {
  _mm256_maskstore_pd(to, mask(2 * p.lanes), v);
}
RNN_INLINE Vec<float> at_least(Vec<float> x, float low) { return _mm256_max_ps(splat(low), x); }
RNN_INLINE Vec<float> at_most(Vec<float> x, float high) { return _mm256_min_ps(splat(high), x); }

#else

template <std::floating_point T>
RNN_INLINE auto load(const T* from, Part part) {
  Vec<T> value{};
  RNN_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) {
    if (i < part.lanes) value[i] = from[i];
  }
  return value;
}

template <class T>
RNN_INLINE void store(T* to, Vec<T> value, Part part) {
  RNN_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) {
    if (i < part.lanes) to[i] = value[i];
  }
}

#endif

// a * b + c, rounded alike wherever it is inlined. Left to itself a compiler fuses it in some
// places only, or fuses a product in c instead, and the last bits then differ between kernels.
#if RNN_VECTOR_BYTES == 64
RNN_INLINE Vec<float> fused(Vec<float> a, Vec<float> b, Vec<float> c) {
  return _mm512_fmadd_ps(a, b, c);
}
RNN_INLINE Vec<double> fused(Vec<double> a, Vec<double> b, Vec<double> c) {
  return _mm512_fmadd_pd(a, b, c);
}
#elif RNN_VECTOR_BYTES == 32
RNN_INLINE Vec<float> fused(Vec<float> a, Vec<float> b, Vec<float> c) {
  return _mm256_fmadd_ps(a, b, c);
}
RNN_INLINE Vec<double> fused(Vec<double> a, Vec<double> b, Vec<double> c) {
  return _mm256_fmadd_pd(a, b, c);
}
#elif defined(__aarch64__)
RNN_INLINE Vec<float> fused(Vec<float> a, Vec<float> b, Vec<float> c) { return vfmaq_f32(c, a, b); }
RNN_INLINE Vec<double> fused(Vec<double> a, Vec<double> b, Vec<double> c) {
  return vfmaq_f64(c, a, b);
}
#else
template <class V>
RNN_INLINE V fused(V a, V b, V c) {
  return a * b + c;
}
#endif

typedef uint16_t Halves __attribute__((vector_size(RNN_VECTOR_BYTES / 2)));

template <class Half, class Extent>
RNN_INLINE Halves load_halves(const Half* from, Extent extent) {
  Halves bits{};
  std::memcpy(&bits, from, lanes_in<float>(extent) * sizeof(Half));
  return bits;
}

#if RNN_VECTOR_BYTES >= 32
// One shuffle, where widening and shifting would be two.
RNN_INLINE __m256 widen_bfloat16(__m128i bits) {
  const __m256i places = _mm256_setr_epi32(0x01008080, 0x03028080, 0x05048080, 0x07068080,
                                           0x09088080, 0x0B0A8080, 0x0D0C8080, 0x0F0E8080);
  return (__m256)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bits), places);
}
#endif

template <class Extent>
RNN_INLINE Vec<float> load(const BFloat16* from, Extent extent) {
  const Halves bits = load_halves(from, extent);
#if RNN_VECTOR_BYTES == 64
  return (Vec<float>)((Vec<uint32_t>)_mm512_maskz_cvtepu16_epi32(0xFFFF, (__m256i)bits) << 16);
#elif RNN_VECTOR_BYTES == 32
  return widen_bfloat16((__m128i)bits);
#else
  return (Vec<float>)(__builtin_convertvector(bits, Vec<uint32_t>) << 16);
#endif
}

template <class Extent>
RNN_INLINE Vec<float> load(const Float16* from, Extent extent) {
  const Halves bits = load_halves(from, extent);
#if RNN_VECTOR_BYTES == 64
  return _mm512_maskz_cvtph_ps(0xFFFF, (__m256i)bits);
#elif RNN_VECTOR_BYTES == 32
  return _mm256_cvtph_ps((__m128i)bits);
#else
  using Bits = Vec<uint32_t>;
  const Bits wide = __builtin_convertvector(bits, Bits), magnitude = wide & 0x7FFF;
  const Bits normal = (magnitude << 13) + ((127 - 15) << 23);
  const Bits subnormal =
      (Bits)(__builtin_convertvector((Vec<int32_t>)magnitude, Vec<float>) * 0x1p-24f);
  const Bits finite = magnitude < 0x400 ? subnormal : normal;
  return (Vec<float>)((magnitude < 0x7C00 ? finite : normal | 0x7F800000) | (wide & 0x8000) << 16);
#endif
}

// Calls visit with a pointer to a matrix in the type that it is stored in.
template <class T, class Visit>
RNN_INLINE void as_stored(const T* matrix, Element element, Visit visit) {
  if constexpr (std::is_same_v<T, float>) {
    if (element == Element::kBFloat16) return visit(reinterpret_cast<const BFloat16*>(matrix));
    if (element == Element::kFloat16) return visit(reinterpret_cast<const Float16*>(matrix));
  }
  visit(matrix);
}

template <class V>
RNN_INLINE V at_least(V x, Scalar<V> low) {
  return splat(low) > x ? splat(low) : x;
}

template <class V>
RNN_INLINE V at_most(V x, Scalar<V> high) {
  return splat(high) < x ? splat(high) : x;
}

template <class V>
RNN_INLINE V smaller(V a, V b) {
  return a < b ? a : b;
}

template <class V>
RNN_INLINE V larger(V a, V b) {
  return a > b ? a : b;
}

// Calls visit(offset, extent) for each vector of a row, where extent is a Whole or a Part.
template <class T, class Visit>
RNN_INLINE void for_each_vector(int64_t width, Visit visit) {
  int64_t offset = 0;
  for (; offset + kLanes<T> <= width; offset += kLanes<T>) visit(offset, Whole{});
  if (offset < width) visit(offset, Part{static_cast<int>(width - offset)});
}

template <class Stored, class T>
RNN_INLINE void copy_row(const Stored* from, int64_t width, T* to) {
  for_each_vector<T>(width, [&](int64_t i, auto extent) RNN_INLINE_LAMBDA {
    store(to + i, load(from + i, extent), extent);
  });
}

template <class T>
RNN_INLINE void add_rows(const T* a, const T* b, int64_t width, T* sum) {
  for_each_vector<T>(width, [&](int64_t i, auto extent) RNN_INLINE_LAMBDA {
    store(sum + i, load(a + i, extent) + load(b + i, extent), extent);
  });
}

// Only for memory that is in use. On a page that was never touched, some processors walk the page
// tables anew for every prefetch, so the sanitized build makes it a read that it can check.
RNN_INLINE void prefetch(const void* address) {
#ifdef __SANITIZE_ADDRESS__
  [[maybe_unused]] const char byte = *static_cast<const volatile char*>(address);
#else
  __builtin_prefetch(address, 0, 2);
#endif
}

template <class T>
RNN_INLINE void prefetch_row(const T* row, int64_t width) {
  for (int64_t i = 0; i < width; i += kCacheLine / sizeof(T)) prefetch(row + i);
}

template <int kFirst, class V, size_t... kLane>
RNN_INLINE V interleave(V a, V b, std::index_sequence<kLane...>) {
  constexpr int kCount = sizeof...(kLane);
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kCount)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){(kFirst + kLane / 2 + kLane % 2 * kCount)...});
#endif
}

template <int kApart, class V, size_t... kLane>
RNN_INLINE V swap_lanes(V v, std::index_sequence<kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(v, v, (kLane ^ kApart)...);
#else
  return __builtin_shuffle(v, decltype(v < v){(kLane ^ kApart)...});
#endif
}

// a[0], b[0], a[1], b[1], ... from the lower (0) or upper (1) halves.
template <int kHalf, class V>
RNN_INLINE V zip(V a, V b) {
  constexpr int kCount = kLanes<Scalar<V>>;
  return interleave<kHalf * kCount / 2>(a, b, std::make_index_sequence<kCount>{});
}

template <class V, int kCount>
RNN_INLINE void transpose(V (&rows)[kCount]) {
  RNN_UNROLL
  for (int round = 0; round < __builtin_ctz(kCount); ++round) {
    V zipped[kCount];
    RNN_UNROLL
    for (int i = 0; i < kCount / 2; ++i) {
      zipped[2 * i] = zip<0>(rows[i], rows[i + kCount / 2]);
      zipped[2 * i + 1] = zip<1>(rows[i], rows[i + kCount / 2]);
    }
    RNN_UNROLL
    for (int i = 0; i < kCount; ++i) rows[i] = zipped[i];
  }
}

// Combines all the lanes, by a function of two vectors whose order does not matter.
template <int kApart = 1, class V, class Combine>
RNN_INLINE Scalar<V> fold_lanes(V v, Combine combine) {
  constexpr int kCount = kLanes<Scalar<V>>;
  if constexpr (kApart == kCount) {
    return v[0];
  } else {
    const V swapped = swap_lanes<kApart>(v, std::make_index_sequence<kCount>{});
    return fold_lanes<2 * kApart>(combine(v, swapped), combine);
  }
}

// Lane i of the result is the sum of rows[i].
template <class V, int kCount>
RNN_INLINE V sum_each(const V (&rows)[kCount]) {
  if constexpr (kCount == 1) {
    return rows[0];
  } else {
    V folded[kCount / 2];
    RNN_UNROLL
    for (int i = 0; i < kCount / 2; ++i) {
      folded[i] = zip<0>(rows[i], rows[i + kCount / 2]) + zip<1>(rows[i], rows[i + kCount / 2]);
    }
    return sum_each(folded);
  }
}

// Lane i is the product of `input` with the row that starts at matrix[rows[i]].
template <class Stored, class T>
RNN_INLINE Vec<T> dot_products(const Stored* matrix, const int64_t* rows, const T* input,
                               int64_t depth) {
  constexpr int kWidth = kLanes<T>;
  constexpr int kTogether = std::min(kWidth, 8);
  Vec<T> sums[kWidth];
  RNN_UNROLL
  for (int first = 0; first < kWidth; first += kTogether) {
    RNN_UNROLL
    for (int i = 0; i < kTogether; ++i) sums[first + i] = Vec<T>{};
    for_each_vector<T>(depth, [&](int64_t k, auto extent) RNN_INLINE_LAMBDA {
      const Vec<T> x = load(input + k, extent);
      RNN_UNROLL
      for (int i = 0; i < kTogether; ++i)
        sums[first + i] += x * load(matrix + rows[first + i] + k, extent);
    });
  }
  return sum_each(sums);
}

}  // namespace cudnnrnn::cpu::RNN_TARGET
