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

// A slice of one row. Each group of 16, 32 or 64 values has a scale, and the sum of its rounded inputs.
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
  Int stride, width, group, rotated;

  void operator()(Worker& worker, Int rows) const {
    worker.each(rows, [this](Int r) { group == 16 ? row<16>(r) : group == 32 ? row<32>(r) : row<64>(r); });
  }

  template <int GROUP>
  void row(Int r) const {
    const Quantize self = *this;  // The compiler knows that no store changes a local copy.
    InputSlice* slices = out + r * ceil_div(width, SLICE_COLUMNS);
    for (Int first = 0; first < self.width; first += ROTATED) {
      Vec parts[ROTATED_VECS];
#pragma GCC unroll 16
      for (Int i = 0; i < ROTATED_VECS; i++) {
        Int at = first + i * LANES;
        parts[i] = at < self.width ? load(self.x + r * self.stride + at, self.width - at) : Vec{};
      }
      if (self.rotated) rotate_group(parts);
#pragma GCC unroll 4
      for (Int at = 0; at < ROTATED; at += GROUP)
        round<GROUP>(slices[first / SLICE_COLUMNS], first % SLICE_COLUMNS + at, parts + at / LANES);
    }
  }

  template <int GROUP>
  static INLINE void round(InputSlice& slice, Int column, const Vec* parts) {
    Vec largest = splat(1e-30f), total{};
    for (int i = 0; i < GROUP / LANES; i++) largest = max(largest, max(parts[i], -parts[i]));
    const float top = max(largest), scale = top * (1.f / 127), inverse = 127 / top;
    for (int i = 0; i < GROUP / LANES; i++) {
      Vec shifted = parts[i] * inverse + ROUNDER;
      store_bytes(slice.values + column + i * LANES, Ints(shifted));
      total += shifted - ROUNDER;
    }
    slice.scales[column / GROUP] = scale;
    slice.sums[column / GROUP] = sum(total) * scale;  // A NaN among the inputs reaches the product through this.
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
