// The product of int8 inputs and integer weights. Each group's dot product is exact, and the groups are then scaled and
// summed in order, so a row's result does not depend on the rows beside it.
#pragma once

#include "quantized.h"

// Without VNNI, x86 multiplies bytes into 16-bit sums of two products. Those are added up for as long as they cannot
// overflow, and only then widened, so narrower codes are faster: 4-bit ones by a factor of two or more over 8-bit ones.
#if defined(__AVX2__) && !defined(__AVX512VNNI__)
constexpr bool SUMS_IN_16_BITS = true;
typedef int16_t Shorts __attribute__((vector_size(LANES * 4)));
#if defined(__AVX512F__)
INLINE Shorts pair_sums(Bits w, Ints x) { return Shorts(_mm512_maddubs_epi16(__m512i(w), __m512i(x))); }
INLINE Ints widen_pairs(Shorts x) { return Ints(_mm512_madd_epi16(__m512i(x), _mm512_set1_epi16(1))); }
INLINE Shorts signed_pair_sums(Bits w, Ints x) {
  __m512i signed_x = _mm512_mask_sub_epi8(__m512i(x), _mm512_movepi8_mask(__m512i(w)), __m512i{}, __m512i(x));
  return pair_sums(Bits(_mm512_abs_epi8(__m512i(w))), Ints(signed_x));
}
#else
INLINE Shorts pair_sums(Bits w, Ints x) { return Shorts(_mm256_maddubs_epi16(__m256i(w), __m256i(x))); }
INLINE Ints widen_pairs(Shorts x) { return Ints(_mm256_madd_epi16(__m256i(x), _mm256_set1_epi16(1))); }
INLINE Shorts signed_pair_sums(Bits w, Ints x) {
  return pair_sums(Bits(_mm256_abs_epi8(__m256i(w))), Ints(_mm256_sign_epi8(__m256i(x), __m256i(w))));
}
#endif
#else
constexpr bool SUMS_IN_16_BITS = false;
#endif

// Keep a sum in its register. The compiler would otherwise reorder the integer additions, and run out of registers.
template <class V>
INLINE void pin(V& sum) {
#if defined(__AVX2__)
  asm("" : "+v"(sum));
#endif
}

// How a group of GROUP inputs is multiplied by codes of VALUE_BITS.
template <int VALUE_BITS, int GROUP>
struct Dots {
  static constexpr int LINES = GROUP / 4;
  // Two products of 8-bit codes could overflow 16 bits, unless the codes are signed. CENTRE is taken from them.
  static constexpr int CENTRE = SUMS_IN_16_BITS && VALUE_BITS == 8 ? 128 : 0;
  // The lines whose products fit in 16 bits.
  static constexpr int RUN = SUMS_IN_16_BITS ? std::min(LINES, std::max(128 >> VALUE_BITS, 1)) : 1;
  // A tile has fewer rows if it needs registers for both widths of sums, or for signs.
  static constexpr int ROWS = RUN > 1 && RUN < LINES ? TILE_ROWS / 2 : CENTRE ? 4 : TILE_ROWS;

  // `line(k, v)` gives the weights of line k, and `inputs(r, k)` a row's four inputs for it in every lane.
  template <int HEIGHT, int VECS, class Line, class Inputs>
  static INLINE void compute(Ints (&dots)[HEIGHT][VECS], Line line, Inputs inputs) {
#if defined(__AVX2__) && !defined(__AVX512VNNI__)
    Shorts shorts[HEIGHT][VECS];
#endif
#pragma GCC unroll 16
    for (int k = 0; k < LINES; k++) {
      Bits w[VECS];
#pragma GCC unroll 4
      for (int v = 0; v < VECS; v++) w[v] = line(k, v) ^ 0x01010101u * CENTRE;
#pragma GCC unroll 24
      for (int i = 0; i < HEIGHT * VECS; i++) {
        const int r = i / VECS, v = i % VECS;
        const Ints x = inputs(r, k);
#if defined(__AVX512VNNI__)
        dots[r][v] = Ints(_mm512_dpbusd_epi32(__m512i(k ? dots[r][v] : Ints{}), __m512i(w[v]), __m512i(x)));
#elif defined(__AVX2__)
        const Shorts pairs = CENTRE ? signed_pair_sums(w[v], x) : pair_sums(w[v], x);
        shorts[r][v] = k % RUN ? shorts[r][v] + pairs : pairs;
        pin(shorts[r][v]);
        if ((k + 1) % RUN) continue;
        dots[r][v] = k < RUN ? widen_pairs(shorts[r][v]) : dots[r][v] + widen_pairs(shorts[r][v]);
#else
        if (!k) dots[r][v] = Ints{};
        for (int at : {0, 8, 16, 24}) dots[r][v] += Ints(w[v] >> at & 255) * (Ints(Bits(x) << (24 - at)) >> 24);
#endif
        pin(dots[r][v]);
      }
    }
  }
};

// Add the product of one slice to a tile of sums. The strips' codes are `codes_stride` bytes apart.
template <class Stored, class Method, int HEIGHT, int STRIPS, Int FETCH_DISTANCE = 0>
INLINE void add_slice(PanelRow* sums, const InputSlice* x, Int x_stride, const Quantized* codes, Int codes_stride,
                      const Factors* factors, Int depth, const uint8_t* levels) {
  constexpr int GROUP = Method::LINES * 4, STRIDE = std::max(GROUP, UNIT), VECS = STRIPS * STRIP_VECS;
  constexpr int BYTES = STRIDE / UNIT * Stored::UNIT_BYTES;
#pragma GCC unroll 1
  for (Int first = 0; first < depth; first += STRIDE, codes += BYTES) {
    if constexpr (FETCH_DISTANCE)  // One line more than the codes, so that the headers are covered too.
      for (int at = 0; at <= BYTES; at += LINE_BYTES) __builtin_prefetch(codes + FETCH_DISTANCE + at);
#pragma GCC unroll 2
    for (int part = 0; part < STRIDE; part += GROUP) {
      Ints dots[HEIGHT][VECS];
      Method::compute(
          dots,
          [&](int k, int v) __attribute__((always_inline)) {
            return Stored::line(codes + v / STRIP_VECS * codes_stride, part / 4 + k, v % STRIP_VECS, levels);
          },
          [&](int r, int k) __attribute__((always_inline)) {
            return read<int32_t>(x[r * x_stride].values + first + part + 4 * k) + Ints{};
          });
      const Int g = size_t(first + part) / GROUP;
#pragma GCC unroll 24
      for (int i = 0; i < HEIGHT * VECS; i++) {
        const int r = i / VECS, v = i % VECS, lane = v % STRIP_VECS * LANES;
        const Factors& strip = factors[v / STRIP_VECS];
        const Vec scale = load(strip.scales[g] + lane) * x[r * x_stride].scales[g];
        const Vec sum = __builtin_convertvector(dots[r][v], Vec) * scale + load(sums[r] + v * LANES);
        store(sums[r] + v * LANES, load(strip.offsets[g] + lane) * x[r * x_stride].sums[g] + sum);
      }
    }
  }
}

using IntegerPanel = QuantizedPanel<InputSlice>;
constexpr Int EXPANDED_BYTES = SLICE_COLUMNS * STRIP;

// A tile of at most HEIGHT rows, on codes that were expanded to bytes. Returns the rows that it took.
template <class Method, int HEIGHT = Method::ROWS>
__attribute__((noinline)) Int add_tile(Int rows, PanelRow* sums, const InputSlice* x, Int x_stride,
                                       const Quantized* codes, const Factors* factors, Int depth) {
  if constexpr (HEIGHT > 1)
    if (rows < HEIGHT)
      return add_tile<Method, HEIGHT == 6 ? 4 : HEIGHT / 2>(rows, sums, x, x_stride, codes, factors, depth);
  add_slice<Codes<8>, Method, HEIGHT, TILE_STRIPS>(sums, x, x_stride, codes, EXPANDED_BYTES, factors, depth, nullptr);
  return HEIGHT;
}

using Expand = decltype(&Codes<8>::expand);
using AddTile = decltype(&add_tile<Dots<8, 32>>);

// For many rows: each slice is expanded once, into the L1 cache.
inline void multiply_expanded(const IntegerPanel& p, Expand expand, AddTile add, Int tile_rows, Int centre) {
  const Format& format = p.format;
  alignas(64) Quantized codes[PANEL_STRIPS][EXPANDED_BYTES];
  Factors factors[PANEL_STRIPS];
  for (Int s = p.strips; s < round_up(p.strips, TILE_STRIPS); s++) {  // Strips that only fill a tile.
    std::memset(codes[s], 0, EXPANDED_BYTES);
    factors[s] = {};
  }
  const Int tiles = ceil_div(p.height, tile_rows);
  for (Int slice = 0; slice < format.slices(); slice++) {
    const Int depth = format.depth(slice);
    for (Int s = 0; s < p.strips; s++) {
      expand(codes[s], p.slice(s, slice) + format.header_bytes, depth, format.levels);
      format.read_factors(factors[s], p.slice(s, slice), depth / format.group, centre);
    }
    for (Int top = 0, tile = 0, taken = 0; top < p.height; top += taken, tile++) {
      const InputSlice* x = p.x + top * p.x_stride + slice;
      for (Int r = tile_rows; r < std::min(2 * tile_rows, p.height - top); r++)
        for (Int at = 0; at < Int(sizeof *x); at += LINE_BYTES) __builtin_prefetch((char*)(x + r * p.x_stride) + at);
      for (Int s = 0; s < p.strips; s += TILE_STRIPS) {
        for (Int i = s; i < s + TILE_STRIPS && tile < tiles; i++) p.fetch_after(i, slice, tile, tiles);
        PanelRow* sums = (PanelRow*)(p.sums[top] + s * STRIP);
        taken = add(p.height - top, sums, x, p.x_stride, codes[s], factors + s, depth);
      }
    }
  }
}

// For one or two rows, which wait for memory: the codes are unpacked in registers, and read in one stream.
template <class Stored, class Method, int HEIGHT>
__attribute__((noinline)) void multiply_in_place(const IntegerPanel& p) {
  constexpr Int FETCH_DISTANCE = 2048;
  const Format& format = p.format;
  Factors factors;
  for (Int s = 0; s < p.strips; s++) {
    PanelRow sums[HEIGHT] = {};
    for (Int slice = 0; slice < format.slices(); slice++) {
      const Int depth = format.depth(slice), header = format.header_bytes;
      const Quantized* at = p.slice(s, slice);
      for (Int i = 0; i < header; i += LINE_BYTES) __builtin_prefetch(at + FETCH_DISTANCE + i);
      format.read_factors(factors, at, depth / (Method::LINES * 4), Method::CENTRE);
      add_slice<Stored, Method, HEIGHT, 1, FETCH_DISTANCE>(sums, p.x + slice, p.x_stride, at + header, 0, &factors,
                                                           depth, format.levels);
    }
    for (int r = 0; r < HEIGHT; r++) std::copy_n(sums[r], STRIP, p.sums[r] + s * STRIP);
  }
}

template <int BITS, int GROUP, bool HAS_LEVELS = false>
void multiply_integers(const IntegerPanel& p) {
  using Stored = Codes<BITS, HAS_LEVELS>;
  // Widths that are multiplied alike share their code.
  constexpr int ALIKE = SUMS_IN_16_BITS ? std::max(Stored::VALUE_BITS, GROUP == 16 ? 5 : 4) : 8;
  using Method = Dots<ALIKE, GROUP>;
  if (p.height == 1) return multiply_in_place<Stored, Method, 1>(p);
  if (p.height == 2) return multiply_in_place<Stored, Method, 2>(p);
  p.clear();
  multiply_expanded(p, Stored::expand, add_tile<Method>, Method::ROWS, Method::CENTRE);
}

// The cases are KERNEL_GROUPS in packing.py.
inline void multiply_quantized(const IntegerPanel& p, Int) {
  const Format& format = p.format;
  if (format.kind == Format::LEVELS)
    return format.group == 16 ? multiply_integers<4, 16, true>(p) : multiply_integers<4, 32, true>(p);
#define CASE(BITS, GROUP) \
  if (format.bits == BITS && format.group == GROUP) return multiply_integers<BITS, GROUP>(p);
  CASE(4, 32) CASE(4, 16) CASE(2, 16) CASE(3, 16) CASE(5, 32) CASE(5, 64) CASE(6, 16) CASE(6, 64)
  CASE(7, 64) CASE(8, 16) CASE(8, 32) CASE(8, 64)
#undef CASE
}
