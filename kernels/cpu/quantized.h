// How a quantized matrix is stored, and reading its codes and scales. packing.py writes this layout.
//
// Each strip of 16 outputs is a series of slices. A slice is a header with its scales, and then its codes, in units of
// 32 inputs. A unit reads as 8 lines, and a line has 4 inputs of each output, as uint8 [16][4], which is what a dot
// instruction takes. Codes of under 8 bits are split into planes of 4, 2 and 1 bits, and several lines of a plane share
// their bytes. FP8 codes are simply [inputs][16].
#pragma once

#include "inputs.h"
#include "product.h"

constexpr int UNIT = 32, UNIT_LINES = UNIT / 4;
typedef uint8_t Bytes __attribute__((vector_size(LANES * 4)));

struct Quantized {  // A byte of a quantized matrix.
  uint8_t bits;
};

// FP8 (E4M3). It loads as 1 / FLOAT8_FACTOR of its value, since its bits then make a float16 with only a shift.
struct Float8 {
  uint8_t bits;
};
constexpr float FLOAT8_FACTOR = 256;

INLINE Vec load(const Float8* from) {
  Halves halves;
#if defined(__AVX512F__)
  halves = Halves(_mm256_cvtepi8_epi16(read<__m128i>(from)));
#elif defined(__AVX2__)
  halves = Halves(_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)from)));
#else
  for (int i = 0; i < LANES; i++) halves[i] = int8_t(from[i].bits);
#endif
  halves = halves << 7 & 0xbfff;
  return load((const F16*)&halves);
}

// An array in a slice's header, with a line of 16 numbers for each group, or one line for the slice.
struct Field {
  enum Type : Int { ABSENT, INT8, UINT8, FLOAT8, FLOAT16, BFLOAT16, FLOAT32 } type;  // _FIELD_TYPES in packing.py.
  Int offset;

  // A vector of a field that is FLOAT16 or BFLOAT16.
  INLINE Vec load_16_bits(const Quantized* slice, Int i) const {
    return type == FLOAT16 ? load((const F16*)(slice + offset) + i) : load((const BF16*)(slice + offset) + i);
  }

  // Call `use(numbers)`, where `numbers(i)` is the vector that starts at the i-th number. An absent field is all ones.
  template <class Use>
  INLINE void visit(const Quantized* slice, Use use) const {
    const void* at = slice + offset;
    switch (type) {
      case ABSENT: return use([](Int) { return splat(1); });
      case INT8: return use([at](Int i) { return load((const int8_t*)at + i); });
      case UINT8: return use([at](Int i) { return __builtin_convertvector(load_bytes((const uint8_t*)at + i), Vec); });
      case FLOAT8: return use([at](Int i) { return load((const Float8*)at + i) * FLOAT8_FACTOR; });
      case FLOAT16: return use([at](Int i) { return load((const F16*)at + i); });
      case BFLOAT16: return use([at](Int i) { return load((const BF16*)at + i); });
      case FLOAT32: return use([at](Int i) { return load((const float*)at + i); });
    }
  }
};

// A weight is its code times `scales` plus `offsets`, at its group and its output.
struct alignas(64) Factors {
  float scales[MOST_GROUPS][STRIP], offsets[MOST_GROUPS][STRIP];
  float super_scales[STRIP];  // Set only for the integer product's steps, which `scales` then holds.
};

// See QuantizedWeight for what the fields mean.
struct Format {
  enum Kind : Int { INTEGERS, LEVELS, FLOAT8 } kind;
  Int bits;
  Int group;  // The inputs in one of the kernels' groups. 2^group_shift of those share their stored scales.
  Int group_shift;
  Int has_steps;  // Whether each scale is an int8 (its step) times one number for the slice, and each offset likewise.
  Int columns, header_bytes, slice_bytes, strip_bytes;
  Int zero;
  Field scales, zeros, mins, super_scales, super_mins;
  uint8_t levels[16];  // Each plus 128, which `zero` takes back.

  Int depth(Int slice) const { return std::min(SLICE_COLUMNS, columns - slice * SLICE_COLUMNS); }
  Int slices() const { return ceil_div(columns, SLICE_COLUMNS); }

  // `less` is subtracted from every zero point.
  __attribute__((flatten, noinline)) void read_factors(Factors& to, const Quantized* slice, Int groups,
                                                       Int less = 0) const {
    const Int shift = group_shift;
    Vec whole[STRIP_VECS];
    auto read_whole = [&](const Field& field) {
      field.visit(slice, [&](auto numbers) {
        for (int v = 0; v < STRIP_VECS; v++) whole[v] = numbers(v * LANES);
      });
    };
    auto for_each = [&](const Field& field, auto use) {
      field.visit(slice, [&](auto numbers) {
        for (Int g = 0; g < groups; g++)
#pragma GCC unroll 4
          for (int v = 0; v < STRIP_VECS; v++)
            use(to.scales[g] + v * LANES, to.offsets[g] + v * LANES, numbers((g >> shift) * STRIP + v * LANES), v);
      });
    };
    read_whole(super_scales);
    for_each(scales, [&, minus_zero = float(less - zero)](float* scale, float* offset, Vec x, int v) {
      store(scale, x * whole[v]);
      store(offset, x * whole[v] * minus_zero);
    });
    if (zeros.type)
      for_each(zeros, [](float* scale, float* offset, Vec x, int) { store(offset, load(offset) - load(scale) * x); });
    if (!mins.type) return;
    read_whole(super_mins);
    for_each(mins, [&](float*, float* offset, Vec x, int v) { store(offset, load(offset) - x * whole[v]); });
  }
};

// The integer codes of a slice, with BITS bits each.
template <int BITS, bool HAS_LEVELS = false>
struct Codes {
  static constexpr int UNIT_BYTES = BITS * LINE_BYTES;
  static constexpr int VALUE_BITS = HAS_LEVELS ? 8 : BITS;

  // Vector v of line k, counted from the start of `unit`.
  static INLINE Bits line(const Quantized* unit, int k, int v, const uint8_t* levels) {
    unit += k / UNIT_LINES * UNIT_BYTES + v * sizeof(Bits);
    k %= UNIT_LINES;
    if constexpr (BITS == 8) return read<Bits>(unit + k * LINE_BYTES);
    Bits codes{};
    int low = 0;
#pragma GCC unroll 3
    for (int width = 4; width; width /= 2) {
      if (!(BITS & width)) continue;
      const Bits word = read<Bits>(unit + (low + k * width / 8) * LINE_BYTES);
      const int shift = k * width % 8 - low;
      codes |= (shift >= 0 ? word >> shift : word << -shift) & 0x01010101u * (((1 << width) - 1) << low);
      low += width;
    }
    return HAS_LEVELS ? look_up(levels, codes) : codes;
  }

  static INLINE Bits look_up(const uint8_t* levels, Bits codes) {
#if defined(__AVX512F__)
    return Bits(_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(-1, read<__m128i>(levels)), __m512i(codes)));
#elif defined(__AVX2__)
    return Bits(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(levels)), __m256i(codes)));
#else
    return Bits(__builtin_shuffle(read<Bytes>(levels), Bytes(codes)));
#endif
  }

  // Write `depth` inputs' codes with a byte for each, as Codes<8> reads them.
  static void expand(Quantized* __restrict to, const Quantized* from, Int depth, const uint8_t* levels) {
    for (Int at = 0; at < depth; at += UNIT, from += UNIT_BYTES)
#pragma GCC unroll 32
      for (int i = 0; i < UNIT_LINES * STRIP_VECS; i++, to += sizeof(Bits)) {
        Bits codes = line(from, i / STRIP_VECS, i % STRIP_VECS, levels);
        std::memcpy(to, &codes, sizeof codes);
      }
  }
};

// A panel of a product: `sums` = `height` rows of inputs times `strips` strips of a quantized matrix.
constexpr int PANEL_STRIPS = 4;
using PanelRow = float[PANEL_STRIPS * STRIP];
// The strips in a tile of TILE_ROWS rows.
constexpr int TILE_STRIPS = ACCUMULATORS / (TILE_ROWS * STRIP_VECS);

template <class A>
struct QuantizedPanel {
  PanelRow* sums;
  const A* x;
  Int x_stride, height;
  const Quantized* weight;
  const Format& format;
  Int strips;

  const Quantized* slice(Int strip, Int index) const {
    return weight + strip * format.strip_bytes + index * format.slice_bytes;
  }

  void clear() const { std::fill_n(sums[0], height * PANEL_STRIPS * STRIP, 0.f); }

  // What is read after a strip's slice: its next slice, or the first of a strip in the next panel.
  const Quantized* after(Int strip, Int index) const {
    return index + 1 < format.slices() ? slice(strip, index + 1) : slice(strip + strips, 0);
  }
};
