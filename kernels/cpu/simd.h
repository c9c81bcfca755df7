// Vectors of the width that this build targets, and the little mathematics that the kernels need on them.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))

#if defined(__AVX512F__)
constexpr int LANES = 16, ACCUMULATORS = 24;
#elif defined(__AVX2__)
constexpr int LANES = 8, ACCUMULATORS = 12;
#else
constexpr int LANES = 4, ACCUMULATORS = 24;
#endif

using Int = int64_t;
typedef float Vec __attribute__((vector_size(LANES * 4)));
typedef int32_t Ints __attribute__((vector_size(LANES * 4)));
typedef uint32_t Bits __attribute__((vector_size(LANES * 4)));
typedef uint16_t Halves __attribute__((vector_size(LANES * 2)));

struct BF16 {
  uint16_t bits;
};
struct F16 {  // Float16, which is used only for weights.
  uint16_t bits;
};
template <class T>
constexpr bool IS_BF16 = std::is_same_v<T, BF16>;

constexpr Int ceil_div(Int a, Int b) { return (a + b - 1) / b; }
constexpr Int round_up(Int a, Int b) { return ceil_div(a, b) * b; }

template <class T>
INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

INLINE Vec splat(float x) { return x - Vec{}; }
INLINE float widen(float x) { return x; }
INLINE float widen(BF16 x) {
  uint32_t bits = uint32_t(x.bits) << 16;
  return read<float>(&bits);
}

INLINE Vec load(const float* from) { return read<Vec>(from); }
INLINE Vec load(const BF16* from) {
#if defined(__AVX512F__)
  return Vec(Bits(_mm512_maskz_cvtepu16_epi32(-1, read<__m256i>(from))) << 16);
#else
  return Vec(__builtin_convertvector(read<Halves>(from), Bits) << 16);
#endif
}
INLINE Vec load(const F16* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(-1, read<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read<__m128i>(from));
#else
  Bits bits = __builtin_convertvector(read<Halves>(from), Bits);  // This conversion is exact for any finite number.
  return Vec((bits & 0x7fff) << 13 | (bits & 0x8000) << 16) * 0x1p112f;
#endif
}

// LANES bytes, each widened to a lane.
template <class Byte>
INLINE Ints load_bytes(const Byte* from) {
  constexpr bool SIGNED = std::is_signed_v<Byte>;
#if defined(__AVX512F__)
  __m128i bytes = read<__m128i>(from);
  return Ints(SIGNED ? _mm512_maskz_cvtepi8_epi32(-1, bytes) : _mm512_maskz_cvtepu8_epi32(-1, bytes));
#elif defined(__AVX2__)
  __m128i bytes = _mm_loadl_epi64((const __m128i*)from);
  return Ints(SIGNED ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#else
  Ints lanes;
  for (int i = 0; i < LANES; i++) lanes[i] = SIGNED ? int8_t(from[i]) : uint8_t(from[i]);
  return lanes;
#endif
}
INLINE Vec load(const int8_t* from) { return __builtin_convertvector(load_bytes(from), Vec); }

INLINE void store(float* to, Vec x) { std::memcpy(to, &x, sizeof x); }
INLINE void store(BF16* to, Vec x) {
#if defined(__AVX512BF16__)
  auto halves = _mm512_cvtneps_pbh(x);
#else
  Bits bits = Bits(x);
  bits = x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;  // To nearest even, and NaN stays NaN.
  auto halves = __builtin_convertvector(bits >> 16, Halves);
#endif
  std::memcpy(to, &halves, sizeof halves);
}

// For the end of a row: only `left` elements remain, and the other lanes read as zero.
template <class T>
INLINE Vec load(const T* from, Int left) {
  if (__builtin_expect(left >= LANES, 1)) return load(from);
  T padded[LANES] = {};
  std::memcpy(padded, from, left * sizeof(T));
  return load(padded);
}

template <class T>
INLINE void store(T* to, Vec x, Int left) {
  if (__builtin_expect(left >= LANES, 1)) return store(to, x);
  T padded[LANES];
  store(padded, x);
  std::memcpy(to, padded, left * sizeof(T));
}

// If either argument is NaN, max and min both return b.
#if defined(__AVX512F__)
INLINE Vec max(Vec a, Vec b) { return _mm512_maskz_max_ps(-1, a, b); }
INLINE Vec min(Vec a, Vec b) { return _mm512_maskz_min_ps(-1, a, b); }
#elif defined(__AVX2__)
INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
#else
INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
#endif

INLINE Ints lane_numbers() {
  Ints numbers;
  for (int i = 0; i < LANES; i++) numbers[i] = i;
  return numbers;
}

template <class Combine>
INLINE float reduce(Vec x, Combine combine) {
  for (int distance = LANES / 2; distance; distance /= 2)
    x = combine(x, __builtin_shuffle(x, lane_numbers() ^ distance));
  return x[0];
}
INLINE float sum(Vec x) { return reduce(x, [](Vec a, Vec b) { return a + b; }); }
INLINE float max(Vec x) { return reduce(x, [](Vec a, Vec b) { return max(a, b); }); }

constexpr float ROUNDER = 12582912.f;  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits.

// 2^f, to T's precision, for |f| <= 1/2.
template <class T>
INLINE Vec exp2_near_zero(Vec f) {
  if constexpr (IS_BF16<T>)  // Within 8e-5.
    return ((0.05517167f * f + 0.24261115f) * f + 0.69326099f) * f + 0.99992807f;
  Vec p = splat(1.5403530e-4f);  // The Taylor series.
  for (float c : {1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, 2.4022651e-1f, 6.9314718e-1f, 1.f}) p = p * f + c;
  return p;
}

// 2^x for x in [-100, 100]. It saturates outside, so no result is subnormal and slow.
template <class T = float>
INLINE Vec exp2(Vec x) {
  x = min(splat(100), max(splat(-100), x));
#if defined(__AVX512F__)
  Vec whole = _mm512_maskz_roundscale_ps(-1, x, _MM_FROUND_TO_NEAREST_INT);
  return _mm512_maskz_scalef_ps(-1, exp2_near_zero<T>(x - whole), whole);
#else
  Vec shifted = x + ROUNDER;
  return exp2_near_zero<T>(x - (shifted - ROUNDER)) * Vec((Bits(shifted) + 127) << 23);
#endif
}

constexpr float LOG2_E = 1.44269504f;
