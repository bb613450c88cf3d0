// Everything that the kernels use from outside. A target includes this *before* it switches its
// instruction set on, so shared inline functions never contain instructions that others lack.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <new>
#include <string_view>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "../platform.h"
#include "../scan/nest.h"
#include "../target.h"

#define RNN_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define RNN_BEGIN_TARGET(features) \
  RNN_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define RNN_END_TARGET RNN_PRAGMA(clang attribute pop)
#define RNN_UNROLL RNN_PRAGMA(unroll)
#else
#define RNN_BEGIN_TARGET(features) RNN_PRAGMA(GCC push_options) RNN_PRAGMA(GCC target(features))
#define RNN_END_TARGET RNN_PRAGMA(GCC pop_options)
#define RNN_UNROLL RNN_PRAGMA(GCC unroll 16)
#endif

// Unrolled and instrumented, the kernels take minutes to compile.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#undef RNN_UNROLL
#define RNN_UNROLL
#endif

#define RNN_INLINE inline __attribute__((always_inline))
#define RNN_INLINE_LAMBDA __attribute__((always_inline))
