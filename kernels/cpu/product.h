// The matrix product under both linear layers and attention.
//
// The right-hand matrix is cut into strips of 16 columns. A strip is stored as [depth][16], but in bfloat16 as
// [depth / 2][16][2], which a bfloat16 dot instruction takes as it is. Otherwise 16 bits are widened in registers.
// Every sum runs in order of depth, so a row's result does not depend on the rows beside it.
#pragma once

#include "simd.h"

constexpr int STRIP = 16, STRIP_VECS = STRIP / LANES, TILE_ROWS = 6;
constexpr int LINE_BYTES = 64;  // The size of a cache line, and of one line of a strip (16 columns of 32 bits).

// Where an element sits in its strip.
template <class T>
constexpr Int strip_index(Int depth, Int column) {
  return IS_BF16<T> ? (depth & ~1) * STRIP + column * 2 + (depth & 1) : depth * STRIP + column;
}

// What a product prefetches. AHEAD is the memory at `ahead` and TWINS the lines at `to_twin`, both for a later product.
// NEXT_RUN is each strip's next run, where the runs lie too far apart for the hardware prefetcher.
enum class Fetch { NOTHING, AHEAD, TWINS, NEXT_RUN };

template <class A>
struct Product {
  float* c;  // [rows, strips * STRIP]
  Int c_stride;
  const A* a;  // [rows, depth]
  Int a_stride;
  Int depth;  // Even, for bfloat16 strips.
  Int run;    // How much of a strip's depth is contiguous. The KV cache breaks it into blocks.
  bool add;   // Whether to add to c.
  // For Fetch::AHEAD: memory that a later product needs. For each line read, `ahead_step` bytes are prefetched.
  const char* ahead = nullptr;
  Int ahead_step = 0;
  Int to_twin = 0;  // For Fetch::TWINS: the distance in elements from each line read to the line to prefetch.
};

// A mask for the high bfloat16 of a pair. It is not a constant, so that the compiler reads it from memory at each use:
// AVX2 has no register to spare for it.
inline uint32_t HIGH_HALF = 0xffff0000;

// Add one line of each strip (two depths in bfloat16, and otherwise one) to sums held in registers.
template <int ROWS, int VECS, class A, class B>
INLINE void add_line(Vec (&sums)[ROWS][VECS], const A* const* rows, const B* const* strips, Int k) {
  auto line = [&](int v) {
    const B* start = strips[v / STRIP_VECS] + k * STRIP;
    if constexpr (IS_BF16<B>) return read<Bits>(start + v % STRIP_VECS * LANES * 2);
    else return Bits(load(start + v % STRIP_VECS * LANES));
  };
#if defined(__AVX512BF16__)
  if constexpr (IS_BF16<A> && IS_BF16<B>) {
#pragma GCC unroll 8
    for (int r = 0; r < ROWS; r++) {
      Bits pair = read<uint32_t>(rows[r] + k) + Bits{};
#pragma GCC unroll 16
      for (int v = 0; v < VECS; v++) sums[r][v] = _mm512_dpbf16_ps(sums[r][v], (__m512bh)pair, (__m512bh)line(v));
    }
    return;
  }
#endif
#pragma GCC unroll 2
  for (int half = 0; half <= IS_BF16<B>; half++) {
    Vec b[VECS];
#pragma GCC unroll 16
    for (int v = 0; v < VECS; v++) b[v] = Vec(!IS_BF16<B> ? line(v) : half ? line(v) & HIGH_HALF : line(v) << 16);
#pragma GCC unroll 8
    for (int r = 0; r < ROWS; r++) {
      Vec x = splat(widen(rows[r][k + half]));
#pragma GCC unroll 16
      for (int v = 0; v < VECS; v++) sums[r][v] += x * b[v];
    }
    // Make the compiler reload the line for its second half. Keeping it in registers would spill the sums.
    asm volatile("" ::: "memory");
  }
}

template <int LINES>
INLINE void fetch(const char*& ahead, Int step) {
#pragma GCC unroll 4
  for (int i = 0; i < LINES; i++, ahead += step) __builtin_prefetch(ahead);
}

template <int ROWS, int STRIPS, Fetch FETCH, class A, class Locate>
__attribute__((noinline)) void multiply_tile(const Product<A> p, Int first, Locate locate) {
  using B = std::remove_const_t<std::remove_pointer_t<decltype(locate(0, 0))>>;
  constexpr int VECS = STRIPS * STRIP_VECS;
  float* c = p.c + first * STRIP;
  const Int step = p.ahead_step / (1 + std::is_same_v<B, F16>);  // A line of float16 is half as long.
  const char* ahead = p.ahead + first * p.depth / (1 + IS_BF16<B>) * step;
  Vec sums[ROWS][VECS];
#pragma GCC unroll 32
  for (int i = 0; i < ROWS * VECS; i++)
    sums[i / VECS][i % VECS] = p.add ? load(c + i / VECS * p.c_stride + i % VECS * LANES) : Vec{};
  for (Int start = 0, run = 0; start < p.depth; start += p.run, run++) {
    const A* rows[ROWS];
    const B* strips[STRIPS];
#pragma GCC unroll 8
    for (int r = 0; r < ROWS; r++) {
      rows[r] = p.a + r * p.a_stride + start;
      asm("" : "+r"(rows[r]));  // Keeps the compiler from deriving each row's address from the last, at every line.
    }
#pragma GCC unroll 4
    for (int s = 0; s < STRIPS; s++) strips[s] = locate(first + s, run);
    const B* next[STRIPS];
    if constexpr (FETCH == Fetch::NEXT_RUN)
      for (int s = 0; s < STRIPS; s++) next[s] = start + p.run < p.depth ? locate(first + s, run + 1) : strips[s];
    Int length = std::min(p.run, p.depth - start);
    for (Int k = 0; k < length; k += 1 + IS_BF16<B>) {
      if constexpr (FETCH == Fetch::AHEAD) fetch<STRIPS>(ahead, step);
#pragma GCC unroll 4
      for (int s = 0; s < STRIPS; s++) {
        if constexpr (FETCH == Fetch::TWINS) __builtin_prefetch(strips[s] + k * STRIP + p.to_twin);
        if constexpr (FETCH == Fetch::NEXT_RUN) __builtin_prefetch(next[s] + k * STRIP);
      }
      add_line(sums, rows, strips, k);
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < ROWS * VECS; i++) store(c + i / VECS * p.c_stride + i % VECS * LANES, sums[i / VECS][i % VECS]);
}

// Multiply at most TILE_ROWS rows by `strips` strips. `locate(strip, run)` gives the address of a run of a strip.
template <Fetch FETCH = Fetch::NOTHING, int ROWS = TILE_ROWS, class A, class Locate>
INLINE void multiply(const Product<A>& p, Int rows, Int strips, Locate locate) {
  if constexpr (ROWS > 1)
    if (rows < ROWS) return multiply<FETCH, ROWS - 1>(p, rows, strips, locate);
  // Without AVX-512, three rows of two strips leave too few registers for elements that must be widened.
  constexpr bool SPILLS = ROWS == 3 && LANES < 16 && !std::is_same_v<decltype(locate(0, 0)), const float*>;
  constexpr int FIT = SPILLS ? 1 : ACCUMULATORS / (ROWS * STRIP_VECS), WIDE = FIT >= 4 ? 4 : FIT >= 2 ? 2 : 1;
  Int s = 0;
  for (; s + WIDE <= strips; s += WIDE) multiply_tile<ROWS, WIDE, FETCH>(p, s, locate);
  for (; WIDE > 2 && s + 2 <= strips; s += 2) multiply_tile<ROWS, 2, FETCH>(p, s, locate);
  for (; s < strips; s++) multiply_tile<ROWS, 1, FETCH>(p, s, locate);
}
