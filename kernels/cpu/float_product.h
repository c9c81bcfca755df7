// The product of unrounded inputs and quantized weights, through the float product of product.h.
#pragma once

#include "quantized.h"

// Integer codes are dequantized a thin part at a time, into the L1 cache. This serves --dtype float32.
inline void multiply_dequantized(const QuantizedPanel<float>& p, Int inputs) {
  constexpr Int THIN = 64;
  constexpr decltype(&Codes<8>::expand) EXPANDS[] = {Codes<4, true>::expand, nullptr,          Codes<2>::expand,
                                                     Codes<3>::expand,       Codes<4>::expand, Codes<5>::expand,
                                                     Codes<6>::expand,       Codes<7>::expand, Codes<8>::expand};
  const Format& format = p.format;
  const auto expand = EXPANDS[format.kind == Format::LEVELS ? 0 : format.bits];
  alignas(64) Quantized codes[THIN * STRIP];
  alignas(64) float values[PANEL_STRIPS][THIN][STRIP];
  Factors factors[PANEL_STRIPS];
  for (Int first = 0; first < inputs; first += THIN) {
    const Int slice = first / SLICE_COLUMNS, start = first % SLICE_COLUMNS;
    const Int stored = std::min(THIN, format.columns - first), depth = std::min(THIN, inputs - first);
    for (Int s = 0; s < p.strips; s++) {
      const Quantized* at = p.slice(s, slice);
      if (!start) format.read_factors(factors[s], at, format.depth(slice) / format.group);
      for (Int i = start / THIN * LINE_BYTES; i < format.slice_bytes; i += SLICE_COLUMNS / THIN * LINE_BYTES)
        __builtin_prefetch(p.after(s, slice) + i);
      expand(codes, at + format.header_bytes + start / UNIT * format.bits * LINE_BYTES, stored, format.levels);
      for (Int k = 0; k < stored; k += 4)
        for (Int lane = 0, g = (start + k) >> __builtin_ctzll(format.group); lane < STRIP; lane += LANES) {
          const Bits word = read<Bits>(codes + k * STRIP + 4 * lane);
          const Vec scale = load(factors[s].scales[g] + lane), offset = load(factors[s].offsets[g] + lane);
          for (int i = 0; i < 4; i++)
            store(values[s][k + i] + lane, __builtin_convertvector(Ints(word >> 8 * i & 255), Vec) * scale + offset);
        }
    }
    for (Int top = 0; top < p.height; top += TILE_ROWS) {
      const float* x = p.x + top * p.x_stride + first;
      Product<float> product{p.sums[top], PANEL_STRIPS * STRIP, x, p.x_stride, depth, depth, first > 0};
      multiply(product, p.height - top, p.strips, [&](Int s, Int) -> const float* { return values[s][0]; });
    }
  }
}

// Write FP8 codes as a strip of T. That is exact.
template <class T>
INLINE void widen_float8(T* to, const Float8* from, Int depth) {
  for (Int k = 0; k < depth; k += 2, from += 2 * STRIP)
    for (Int lane = 0; lane < STRIP; lane += LANES) {
      const Vec even = load(from + lane), odd = load(from + STRIP + lane);
      if constexpr (IS_BF16<T>) {
        store((float*)(to + strip_index<T>(k, lane)), Vec(Bits(even) >> 16 | Bits(odd)));
      } else {
        store(to + strip_index<T>(k, lane), even);
        store(to + strip_index<T>(k + 1, lane), odd);
      }
    }
}

// Each group's codes are multiplied as they are, and the group's scale is applied to the result.
template <class T>
void multiply_float8(const QuantizedPanel<T>& p, Int inputs) {
  constexpr Int LARGEST_GROUP = 128;  // As in packing.py.
  const Format& format = p.format;
  // A few rows of float32 widen the codes in registers, which sums in the same order.
  const bool in_place = !IS_BF16<T> && p.height <= TILE_ROWS;
  const Int together = in_place ? PANEL_STRIPS : TILE_STRIPS;
  alignas(64) T widened[TILE_STRIPS][LARGEST_GROUP * STRIP];
  alignas(64) PanelRow part[TILE_ROWS];
  Factors factors[PANEL_STRIPS];
  p.clear();
  for (Int first = 0; first < inputs; first += format.group) {
    const Int slice = first / SLICE_COLUMNS, start = first % SLICE_COLUMNS, g = start / format.group;
    const Int depth = std::min(format.group, inputs - first);
    for (Int left = 0; left < p.strips; left += together) {
      const Int strips = std::min(together, p.strips - left);
      const Float8* codes[PANEL_STRIPS];
      for (Int s = 0; s < strips; s++) {
        const Quantized* at = p.slice(left + s, slice);
        if (!start) format.read_factors(factors[left + s], at, ceil_div(format.depth(slice), format.group));
        codes[s] = (const Float8*)(at + format.header_bytes) + start * STRIP;
        if (!in_place) widen_float8(widened[s], codes[s], depth);
      }
      for (Int top = 0; top < p.height; top += TILE_ROWS) {
        const Int rows = std::min<Int>(TILE_ROWS, p.height - top);
        Product<T> product{part[0], PANEL_STRIPS * STRIP, p.x + top * p.x_stride + first, p.x_stride, depth, depth};
        if constexpr (!IS_BF16<T>)
          if (in_place) multiply(product, rows, strips, [&](Int s, Int) { return codes[s]; });
        if (!in_place) multiply(product, rows, strips, [&](Int s, Int) -> const T* { return widened[s]; });
        for (Int r = 0; r < rows; r++)
          for (Int i = 0; i < strips * STRIP; i += LANES) {
            float* sum = p.sums[top + r] + left * STRIP + i;
            const Vec scale = load(factors[left + i / STRIP].scales[g] + i % STRIP) * FLOAT8_FACTOR;
            store(sum, load(part[r] + i) * scale + load(sum));
          }
      }
    }
  }
}

template <class T>
void multiply_quantized(const QuantizedPanel<T>& p, Int inputs) {
  if (p.format.kind == Format::FLOAT8) return multiply_float8(p, inputs);
  if constexpr (!IS_BF16<T>) multiply_dequantized(p, inputs);
}
