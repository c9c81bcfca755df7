// The product of int8 inputs and integer weights. Each group's dot product is exact, and the groups are then scaled and
// summed in order, so a row's result does not depend on the rows beside it.
#pragma once

#include "quantized.h"

// Without VNNI, x86 multiplies bytes into 16-bit sums of two products. Those are added up for as long as they cannot
// overflow, and only then widened, so narrower codes are faster: 4-bit ones nearly twice as fast as 8-bit ones.
#if defined(__AVX2__) && !defined(__AVX512VNNI__)
constexpr bool SUMS_IN_16_BITS = true;
typedef int16_t Shorts __attribute__((vector_size(LANES * 4)));
#if defined(__AVX512F__)
INLINE Shorts pair_sums(Bits w, Ints x) { return Shorts(_mm512_maddubs_epi16(__m512i(w), __m512i(x))); }
INLINE Ints widen_pairs(Shorts x, Shorts by) { return Ints(_mm512_madd_epi16(__m512i(x), __m512i(by))); }
INLINE Shorts signed_pair_sums(Bits w, Ints x) {
  __m512i signed_x = _mm512_mask_sub_epi8(__m512i(x), _mm512_movepi8_mask(__m512i(w)), __m512i{}, __m512i(x));
  return pair_sums(Bits(_mm512_abs_epi8(__m512i(w))), Ints(signed_x));
}
#else
INLINE Shorts pair_sums(Bits w, Ints x) { return Shorts(_mm256_maddubs_epi16(__m256i(w), __m256i(x))); }
INLINE Ints widen_pairs(Shorts x, Shorts by) { return Ints(_mm256_madd_epi16(__m256i(x), __m256i(by))); }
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

// How a group of GROUP inputs is multiplied by codes of VALUE_BITS. With STEPS (see Format::has_steps), the inputs have
// one scale for a slice, so the slice's groups are summed before they are scaled. That is up to a third faster.
template <int VALUE_BITS, int GROUP_SIZE, bool HAS_STEPS>
struct Method {
  static constexpr int GROUP = GROUP_SIZE, LINES = GROUP / 4;
  static constexpr bool STEPS = HAS_STEPS;
  // The instruction that widens 16-bit sums also multiplies them, so it applies a step at no cost.
  static constexpr bool FOLDS_STEPS = STEPS && SUMS_IN_16_BITS;
  // Two products of 8-bit codes could overflow 16 bits, unless the codes are signed. CENTRE is taken from them.
  static constexpr int CENTRE = SUMS_IN_16_BITS && VALUE_BITS == 8 ? 128 : 0;
  // The lines whose products fit in 16 bits.
  static constexpr int RUN = SUMS_IN_16_BITS ? std::min(LINES, std::max(128 >> VALUE_BITS, 1)) : 1;
  // A tile has fewer rows where it needs registers for both widths of sums, or for signs.
  static constexpr int ROWS = !SUMS_IN_16_BITS ? TILE_ROWS : RUN == 2 ? 3 : 4;

  static INLINE void read(const Format& format, Factors& to, const Quantized* slice, Int depth) {
    if constexpr (!STEPS) return format.read_factors(to, slice, depth / GROUP, CENTRE);
    const int8_t* steps = (const int8_t*)slice + format.scales.offset;
    const int8_t* offset_steps = format.mins.type ? (const int8_t*)slice + format.mins.offset : steps;
    const Field& offset_field = format.mins.type ? format.super_mins : format.super_scales;
    const float factor = format.mins.type ? -1 : CENTRE - format.zero;
#pragma GCC unroll 4
    for (int lane = 0; lane < STRIP; lane += LANES) {
      store(to.super_scales + lane, format.super_scales.load_16_bits(slice, lane));
      const Vec offset = offset_field.load_16_bits(slice, lane) * factor;
#pragma GCC unroll 16
      for (int g = 0; g < SLICE_COLUMNS / GROUP; g++) {
        const Ints step = load_bytes(steps + g * STRIP + lane);
        const Bits twice = Bits(step) << 16 | (Bits(step) & 0xffff);
        store(to.scales[g] + lane, FOLDS_STEPS ? Vec(twice) : __builtin_convertvector(step, Vec));
        store(to.offsets[g] + lane, __builtin_convertvector(load_bytes(offset_steps + g * STRIP + lane), Vec) * offset);
      }
    }
  }

  // One group's dot products. `line(k, v)` gives the weights of line k, and `inputs(r, k)` a row's four inputs for it
  // in every lane. With FOLDS_STEPS, the products are multiplied by `steps(v)` and added to `dots`.
  template <int HEIGHT, int VECS, class Line, class Inputs, class Steps>
  static INLINE void multiply(Ints (&dots)[HEIGHT][VECS], Line line, Inputs inputs, Steps steps) {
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
        const Ints wide = widen_pairs(shorts[r][v], FOLDS_STEPS ? Shorts(steps(v)) : 1 + Shorts{});
        dots[r][v] = k < RUN && !FOLDS_STEPS ? wide : dots[r][v] + wide;
#else
        if (!k) dots[r][v] = Ints{};
        for (int at : {0, 8, 16, 24}) dots[r][v] += Ints(w[v] >> at & 255) * (Ints(Bits(x) << (24 - at)) >> 24);
#endif
        pin(dots[r][v]);
      }
    }
  }
};

// Call `work(r, v)` for each sum of a tile, unrolled.
template <int HEIGHT, int VECS, class Work>
INLINE void for_each_sum(Work work) {
#pragma GCC unroll 24
  for (int i = 0; i < HEIGHT * VECS; i++) work(i / VECS, i % VECS);
}

#define ALWAYS_INLINE __attribute__((always_inline))

// What a tile prefetches as it goes: for each of its strips, an address every `step` bytes from `first` on.
struct Ahead {
  const Quantized* first;
  Int step, strip_stride;
};

// Add the product of one slice to a tile of sums. The strips' codes are `codes_stride` bytes apart. Each unit
// prefetches FETCHES addresses for each strip.
template <class Stored, class Method, int HEIGHT, int STRIPS, int FETCHES>
INLINE void add_slice(PanelRow* sums, const InputSlice* x, Int x_stride, const Quantized* codes, Int codes_stride,
                      const Factors* factors, Int depth, const uint8_t* levels, Ahead ahead) {
  constexpr int GROUP = Method::GROUP, STRIDE = std::max(GROUP, UNIT), VECS = STRIPS * STRIP_VECS;
  constexpr int BYTES = STRIDE / UNIT * Stored::UNIT_BYTES;
  auto scales = [&](Int g, int v) { return load(factors[v / STRIP_VECS].scales[g] + v % STRIP_VECS * LANES); };
  auto offsets = [&](Int g, int v) { return load(factors[v / STRIP_VECS].offsets[g] + v % STRIP_VECS * LANES); };
  Ints dots[HEIGHT][VECS];
  Vec totals[HEIGHT][VECS];
  for_each_sum<HEIGHT, VECS>([&](int r, int v) ALWAYS_INLINE { dots[r][v] = Ints{}, totals[r][v] = Vec{}; });
#pragma GCC unroll 1
  for (Int first = 0; first < depth; first += STRIDE, codes += BYTES) {
#pragma GCC unroll 16
    for (int i = 0; i < STRIDE / UNIT * FETCHES; i++, ahead.first += ahead.step)
      for (int s = 0; s < STRIPS; s++) __builtin_prefetch(ahead.first + s * ahead.strip_stride);
#pragma GCC unroll 2
    for (int part = 0; part < STRIDE; part += GROUP) {
      const Int g = size_t(first + part) / GROUP;
      auto line = [&](int k, int v) ALWAYS_INLINE {
        return Stored::line(codes + v / STRIP_VECS * codes_stride, part / 4 + k, v % STRIP_VECS, levels);
      };
      auto inputs = [&](int r, int k) ALWAYS_INLINE {
        return read<int32_t>(x[r * x_stride].values + first + part + 4 * k) + Ints{};
      };
      Method::multiply(dots, line, inputs, [&](int v) ALWAYS_INLINE { return scales(g, v); });
      if constexpr (Method::FOLDS_STEPS) continue;
      for_each_sum<HEIGHT, VECS>([&](int r, int v) ALWAYS_INLINE {
        const Vec dot = __builtin_convertvector(dots[r][v], Vec);
        totals[r][v] += dot * (Method::STEPS ? scales(g, v) : scales(g, v) * x[r * x_stride].scales[g]);
      });
    }
  }
  for_each_sum<HEIGHT, VECS>([&](int r, int v) ALWAYS_INLINE {
    const Vec total = Method::FOLDS_STEPS ? __builtin_convertvector(dots[r][v], Vec) : totals[r][v];
    const float* super_scales = factors[v / STRIP_VECS].super_scales + v % STRIP_VECS * LANES;
    const Vec scale = Method::STEPS ? load(super_scales) * x[r * x_stride].scales[0] : splat(1);
    totals[r][v] = total * scale + load(sums[r] + v * LANES);
  });
#pragma GCC unroll 1
  for (Int g = 0; g < depth / GROUP; g++)
    for_each_sum<HEIGHT, VECS>([&](int r, int v) ALWAYS_INLINE {
      totals[r][v] += offsets(g, v) * x[r * x_stride].sums[g];
    });
  for_each_sum<HEIGHT, VECS>([&](int r, int v) ALWAYS_INLINE { store(sums[r] + v * LANES, totals[r][v]); });
}

using IntegerPanel = QuantizedPanel<InputSlice>;
constexpr Int EXPANDED_BYTES = SLICE_COLUMNS * STRIP;
constexpr int TILE_FETCHES = 3;

// A tile of at most HEIGHT rows, on codes that were expanded to bytes. Returns the rows that it took.
template <class Method, int HEIGHT = Method::ROWS>
__attribute__((noinline)) Int add_tile(Int rows, PanelRow* sums, const InputSlice* x, Int x_stride,
                                       const Quantized* codes, const Factors* factors, Int depth, const Ahead& ahead) {
  if constexpr (HEIGHT > 1)
    if (rows < HEIGHT)
      return add_tile<Method, HEIGHT == 6 ? 4 : HEIGHT / 2>(rows, sums, x, x_stride, codes, factors, depth, ahead);
  add_slice<Codes<8>, Method, HEIGHT, TILE_STRIPS, TILE_FETCHES>(sums, x, x_stride, codes, EXPANDED_BYTES, factors,
                                                                 depth, nullptr, ahead);
  return HEIGHT;
}

using Expand = decltype(&Codes<8>::expand);

// For many rows: each slice is expanded once, into the L1 cache.
template <class Method>
__attribute__((noinline)) void multiply_expanded(const IntegerPanel& p, Expand expand) {
  const Format& format = p.format;
  alignas(64) Quantized codes[PANEL_STRIPS][EXPANDED_BYTES];
  Factors factors[PANEL_STRIPS];
  for (Int s = p.strips; s < round_up(p.strips, TILE_STRIPS); s++) {  // Strips that only fill a tile.
    std::memset(codes[s], 0, EXPANDED_BYTES);
    factors[s] = {};
  }
  // The tiles of rows share the prefetching of the next slice. In bursts between tiles, it would stall them.
  constexpr Int FETCHES = TILE_FETCHES * SLICE_COLUMNS / UNIT;
  const Int step = std::min<Int>(ceil_div(format.slice_bytes, FETCHES * ceil_div(p.height, Method::ROWS)), LINE_BYTES);
  for (Int slice = 0; slice < format.slices(); slice++) {
    const Int depth = format.depth(slice);
    for (Int s = 0; s < p.strips; s++) {
      expand(codes[s], p.slice(s, slice) + format.header_bytes, depth, format.levels);
      Method::read(format, factors[s], p.slice(s, slice), depth);
    }
    for (Int top = 0, tile = 0, taken = 0; top < p.height; top += taken, tile++) {
      const InputSlice* x = p.x + top * p.x_stride + slice;
      for (Int r = Method::ROWS; r < std::min<Int>(2 * Method::ROWS, p.height - top); r++)
        for (Int at = 0; at < Int(sizeof *x); at += LINE_BYTES) __builtin_prefetch((char*)(x + r * p.x_stride) + at);
      for (Int s = 0; s < p.strips; s += TILE_STRIPS) {
        const Ahead ahead{p.after(s, slice) + tile * FETCHES * step, step, format.strip_bytes};
        PanelRow* sums = (PanelRow*)(p.sums[top] + s * STRIP);
        taken = add_tile<Method>(p.height - top, sums, x, p.x_stride, codes[s], factors + s, depth, ahead);
      }
    }
  }
}

// For one or two rows, which wait for memory: the codes are unpacked in registers.
template <class Stored, class Method, int HEIGHT>
__attribute__((noinline)) void multiply_in_place(const IntegerPanel& p) {
  constexpr Int FETCH_DISTANCE = 1536;
  constexpr int STRIPS = HEIGHT == 1 || LANES == 16 ? 2 : 1;
  const Format& format = p.format;
  Factors factors[STRIPS];
  for (Int s = 0; s < p.strips; s += STRIPS) {
    const Int apart = s + 1 < p.strips ? format.strip_bytes : 0;  // An odd last strip is paired with itself.
    for (Int slice = 0; slice < format.slices(); slice++) {
      const Int depth = format.depth(slice), header = format.header_bytes;
      const Quantized* first = p.slice(s, slice);
      for (int i = 0; i < STRIPS; i++) {
        for (Int at = 0; at < header; at += LINE_BYTES) __builtin_prefetch(first + i * apart + FETCH_DISTANCE + at);
        Method::read(format, factors[i], first + i * apart, depth);
      }
      add_slice<Stored, Method, HEIGHT, STRIPS, Stored::UNIT_BYTES / LINE_BYTES>(
          (PanelRow*)(p.sums[0] + s * STRIP), p.x + slice, p.x_stride, first + header, apart, factors, depth,
          format.levels, {first + header + FETCH_DISTANCE, LINE_BYTES, apart});
    }
  }
}

template <int BITS, int GROUP, bool STEPS, bool HAS_LEVELS = false>
void multiply_integers(const IntegerPanel& p) {
  using Stored = Codes<BITS, HAS_LEVELS>;
  // Widths that are multiplied alike share their code.
  constexpr int ALIKE = SUMS_IN_16_BITS ? std::max(Stored::VALUE_BITS, GROUP == 16 ? 5 : 4) : 8;
  using Chosen = Method<ALIKE, GROUP, STEPS>;
  p.clear();
  if (p.height == 1) return multiply_in_place<Stored, Chosen, 1>(p);
  if (p.height == 2) return multiply_in_place<Stored, Chosen, 2>(p);
  multiply_expanded<Chosen>(p, Stored::expand);
}

// The cases are KERNELS and STEP_KERNELS in packing.py.
inline void multiply_quantized(const IntegerPanel& p, Int) {
  const Format& format = p.format;
  const bool has_levels = format.kind == Format::LEVELS;
#define CASE(BITS, GROUP, STEPS, LEVELS)                                                                 \
  if (format.bits == BITS && format.group == GROUP && format.has_steps == STEPS && has_levels == LEVELS) \
    return multiply_integers<BITS, GROUP, STEPS, LEVELS>(p);
  CASE(2, 16, 1, 0) CASE(3, 16, 1, 0) CASE(4, 32, 1, 0) CASE(4, 32, 1, 1) CASE(5, 32, 1, 0)
  CASE(6, 16, 1, 0) CASE(6, 64, 1, 0) CASE(7, 64, 1, 0) CASE(8, 64, 1, 0)
  CASE(2, 16, 0, 0) CASE(3, 16, 0, 0) CASE(4, 16, 0, 0) CASE(4, 16, 0, 1) CASE(4, 32, 0, 0)
  CASE(4, 32, 0, 1) CASE(5, 32, 0, 0) CASE(6, 16, 0, 0) CASE(8, 16, 0, 0) CASE(8, 32, 0, 0)
#undef CASE
}
