// Preparing the inputs of a product with quantized weights: rounding them to int8, and putting them in another order.
#pragma once

#include "simd.h"
#include "work_sharing.h"

// Quantized weights and their inputs are stored in slices of this many columns. It is SUPER_GROUP in weight.py.
constexpr Int SLICE_COLUMNS = 256, MOST_GROUPS = SLICE_COLUMNS / 16;

// ROTATED and SIGNS must match hadamard.py.
constexpr Int ROTATED = 64, ROTATED_VECS = ROTATED / LANES;
constexpr uint64_t SIGNS = 0x9E3779B97F4A7C15;

// Flip some signs, and multiply by the Hadamard matrix.
INLINE void rotate_group(Vec (&parts)[ROTATED_VECS]) {
#pragma GCC unroll 16
  for (Int i = 0; i < ROTATED_VECS; i++) {
    Vec x = (uint32_t(SIGNS >> i * LANES) >> Bits(lane_numbers()) & 1) != 0 ? -parts[i] : parts[i];
#pragma GCC unroll 4
    for (int apart = 1; apart < LANES; apart *= 2)
      x = __builtin_shuffle(x, lane_numbers() ^ apart) + ((lane_numbers() & apart) != 0 ? -x : x);
    parts[i] = x;
  }
  for (Int apart = 1; apart < ROTATED_VECS; apart *= 2)
    for (Int i = 0; i < ROTATED_VECS; i++)
      if (i & apart) {
        Vec low = parts[i - apart], high = parts[i];
        parts[i - apart] = low + high, parts[i] = low - high;
      }
}

// A slice of one row. Each group of 16, 32 or 64 values has a scale, and the sum of its rounded inputs. For weights
// with super-groups, all the groups have the same scale.
struct InputSlice {
  int8_t values[SLICE_COLUMNS];
  float scales[MOST_GROUPS], sums[MOST_GROUPS];
};

// Store the low byte of each lane.
INLINE void store_bytes(int8_t* to, Ints x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  __m256i bytes = _mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi32(0x0c080400));
  bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_set1_epi64x(int64_t(4) << 32));
#else
  typedef int8_t Narrow __attribute__((vector_size(LANES)));
  Narrow bytes = __builtin_convertvector(x, Narrow);
#endif
  std::memcpy(to, &bytes, LANES);
}

template <class T>
struct Quantize {
  InputSlice* out;
  const T* x;
  Int stride, width, group, rotated, one_scale;

  void operator()(Worker& worker, Int rows) const {
    worker.each(rows, [this](Int r) {
      InputSlice* slice = out + r * ceil_div(width, SLICE_COLUMNS);
      for (Int first = 0; first < width; first += SLICE_COLUMNS, slice++) {
        Vec parts[SLICE_COLUMNS / LANES];
        const Int count = gather(parts, x + r * stride + first, std::min(SLICE_COLUMNS, width - first));
        if (group == 16) round<16>(*slice, parts, count);
        if (group == 32) round<32>(*slice, parts, count);
        if (group == 64) round<64>(*slice, parts, count);
      }
    });
  }

  // Widen, pad and rotate `columns` inputs. Returns the number of vectors.
  INLINE Int gather(Vec* to, const T* from, Int columns) const {
    for (Int first = 0; first < columns; first += ROTATED) {
      Vec parts[ROTATED_VECS];
#pragma GCC unroll 16
      for (Int i = 0, at = first; i < ROTATED_VECS; i++, at += LANES)
        parts[i] = at < columns ? load(from + at, columns - at) : Vec{};
      if (rotated) rotate_group(parts);
      std::copy_n(parts, ROTATED_VECS, to + first / LANES);
    }
    return ceil_div(columns, ROTATED) * ROTATED_VECS;
  }

  template <int GROUP>
  INLINE void round(InputSlice& slice, const Vec* parts, Int count) const {
    constexpr int VECS = GROUP / LANES;
    const Int together = one_scale ? count : VECS;
    for (Int first = 0; first < count; first += together) {
      Vec high = splat(1e-30f), low{};
      for (Int i = first; i < first + together; i++) high = max(high, parts[i]), low = min(low, parts[i]);
      const float top = max(max(high, -low)), scale = top * (1.f / 127), inverse = 127 / top;
      for (Int g = first / VECS; g < (first + together) / VECS; g++) {
        Vec total{};
        for (Int i = g * VECS; i < (g + 1) * VECS; i++) {
          const Vec shifted = parts[i] * inverse + ROUNDER;
          store_bytes(slice.values + i * LANES, Ints(shifted));
          total += shifted - ROUNDER;
        }
        slice.scales[g] = scale;
        slice.sums[g] = sum(total) * scale;  // A NaN among the inputs reaches the product through this.
      }
    }
  }
};

// out[r][i] = x[r][order[i]], or 0 where order[i] is negative.
template <class T>
struct Reorder {
  T* out;
  const T* x;
  Int stride;
  const int32_t* order;
  Int columns;

  void operator()(Worker& worker, Int rows) const {
    worker.each(rows, [this](Int r) { row(r, order); });
  }

  void row(Int r, const int32_t* order) const {
    T* to = out + r * columns;
    const T* from = x + r * stride;
    for (Int i = 0, count = columns; i < count; i++) to[i] = order[i] < 0 ? T{} : from[order[i]];
  }
};
