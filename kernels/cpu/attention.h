// Attention that reads the paged KV cache in place.
//
// The cache is [heads][blocks][block], or [blocks][heads][block] if layers of other shapes share its memory. Blocks are
// laid out in the strips of product.h. A block of keys is one strip, with a column for each token. A block of values is
// head_dim / 16 strips, each 16 tokens deep. So both the scores and the outputs are plain matrix products.
//
// An 8-bit cache has the same layout, and its codes are widened in registers. A key's scale multiplies its score, and a
// value's scale multiplies its weight.
#pragma once

#include <vector>

#include "product.h"
#include "work_sharing.h"

constexpr Int BLOCK = STRIP;
constexpr Int QUERY_ROWS = 16 * TILE_ROWS;  // Query rows in one task. A row is one head of one token.
constexpr Int CHUNK = 32 * BLOCK;           // Keys scored between two updates of the running softmax.
// On AVX2 a tile is one strip wide, so it reads only a piece of each block of values, and would wait for the L2 cache
// at every block. The wider tiles of AVX-512 have no registers to spare for the next block's addresses.
constexpr Fetch FETCH_VALUES = LANES == 8 ? Fetch::NEXT_RUN : Fetch::NOTHING;

// Mirrors AttentionMetadata in layout.py. `describe` in calls.py fills it in.
struct AttentionMetadata {
  const int32_t *query_starts, *context_lengths, *tables;
  const Int* slots;
  const int32_t* horizons;
  Int sequences, table_stride;
  const int32_t* run_starts;
};

template <class T>
constexpr bool IS_INT8 = std::is_same_v<T, int8_t>;

template <class T>
struct Cache {
  T *keys, *values;
  Int heads, head_stride, head_dim;  // `head_stride` is in blocks. It is 1 for [blocks][heads][block].
  // Only for int8. Each head's block has `scales_size` floats, which begin with its keys' and then its values' scales.
  float* scales;
  Int scales_size;

  Int padded_dim() const { return round_up(head_dim, STRIP); }
  Int block_size() const { return padded_dim() * BLOCK; }
  Int block_stride() const { return (head_stride == 1 ? heads : 1) * block_size(); }
  Int head_start(Int head) const { return head * head_stride * block_size(); }
  float* key_scales(Int head, Int block) const {
    return scales + (head * head_stride + block * (head_stride == 1 ? heads : 1)) * scales_size;
  }
  float* value_scales(Int head, Int block) const { return key_scales(head, block) + BLOCK; }
};

// Round a head to 8 bits, and return its scale. `place(d)` is where element d goes. Its padding gets zeros.
template <class T, class Place>
INLINE float round_head(const T* x, Int head_dim, Place place) {
  constexpr float MAX_CODE = 127;
  Vec tops{};
  for (Int d = 0; d < head_dim; d += LANES) {
    Vec part = load(x + d, head_dim - d);
    tops = max(tops, max(part, -part));
  }
  float scale = max(tops) / MAX_CODE, divisor = scale > 0 ? scale : 1;
  for (Int d = 0; d < round_up(head_dim, STRIP); d += LANES) {
    Bits codes = d < head_dim ? Bits(load(x + d, head_dim - d) / divisor + ROUNDER) : Bits{};
    for (int i = 0; i < LANES; i++) *place(d + i) = int8_t(codes[i]);
  }
  return scale;
}

// T is the dtype of activations, and Stored that of the cache.
template <class T, class Stored = T>
struct WriteKV {
  Cache<Stored> cache;
  const AttentionMetadata* metadata;
  const T* k;
  Int k_stride;
  const T* v;
  Int v_stride;

  void operator()(Worker& worker, Int tokens) const {
    // In bfloat16, the values of two adjacent slots share 32-bit words, so one thread must write both tokens.
    auto edge = [&](Int t) { return t + (0 < t && t < tokens && (metadata->slots[t - 1] ^ 1) == metadata->slots[t]); };
    worker.share(tokens, BLOCK, [&, self = *this](Int first, Int last, bool) {
      for (Int head = 0; head < self.cache.heads; head++)
        for (Int t = edge(first), end = edge(last); t < end; t++) self.write(head, t);
    });
  }

  INLINE void write(Int head, Int t) const {
    Int slot = metadata->slots[t], token = slot % BLOCK;
    if (slot < 0) return;
    Int block = cache.head_start(head) + slot / BLOCK * cache.block_stride();
    const T *key = k + t * k_stride + head * cache.head_dim, *value = v + t * v_stride + head * cache.head_dim;
    if constexpr (IS_INT8<Stored>) {
      int8_t *keys = cache.keys + block + token, *values = cache.values + block + token * STRIP;
      cache.key_scales(head, slot / BLOCK)[token] =
          round_head(key, cache.head_dim, [=](Int d) { return keys + d * STRIP; });
      cache.value_scales(head, slot / BLOCK)[token] =
          round_head(value, cache.head_dim, [=](Int d) { return values + d / STRIP * STRIP * BLOCK + d % STRIP; });
    } else {
      copy(block, token, key, value);
    }
  }

  INLINE void copy(Int block, Int token, const T* key, const T* value) const {
    constexpr Int PAIR = 1 + IS_BF16<T>;
    for (Int d = 0; d < cache.head_dim; d += PAIR)
      std::memcpy(cache.keys + block + strip_index<T>(d, token), key + d, PAIR * sizeof(T));
    for (Int d = 0; d < cache.padded_dim(); d += LANES) {
      Vec x = d < cache.head_dim ? load(value + d, cache.head_dim - d) : Vec{};
      T* line = cache.values + block + d / STRIP * STRIP * BLOCK + strip_index<T>(token & -PAIR, d % STRIP);
      // In bfloat16, tokens' values are read in pairs. Writing the first token zeroes the second's slot, because a
      // stale NaN there would survive an attention weight of zero.
      if constexpr (IS_BF16<T>) x = Vec(token % 2 ? Bits(x) | (read<Bits>(line) & 0xffff) : Bits(x) >> 16);
      store((float*)line, x);
    }
  }
};

// The online softmax of one query row, over the keys scored so far.
struct Softmax {
  // A score may exceed the running maximum `top` by this much before the sums are rescaled, which makes that rare.
  static constexpr float SLACK = 8;
  float top = -INFINITY;
  Vec totals{};

  // Turn `visible` scores into weights, and zero the rest of `width`. `sums` are the row's `dim` outputs so far.
  template <class T>
  INLINE void update(float* scores, T* weights, Int visible, Int width, float scale, float* sums, Int dim) {
    Int last = round_up(visible, LANES) - LANES;
    for (Int i = last + LANES; i < round_up(width, BLOCK); i += LANES) store(weights + i, Vec{});
    if (!visible) return;
    Ints shown = lane_numbers() < int(visible - last);
    Vec tops = shown ? load(scores + last) : splat(-INFINITY);
    for (Int i = 0; i < last; i += 2 * LANES)  // Two at a time, to halve the chain of dependent steps.
      tops = max(tops, max(load(scores + i), load(scores + std::min(i + LANES, last - LANES))));
    if (float highest = max(tops) * scale; __builtin_expect(highest > top + SLACK, 0)) {
      Vec rescale = exp2(splat(top - highest));
      for (Int d = 0; d < dim; d += LANES) store(sums + d, load(sums + d) * rescale);
      totals *= rescale, top = highest;
    }
    auto weight = [scores, scale, top = top](Int i) { return exp2<T>(load(scores + i) * scale - top); };
    Vec total = totals;
    auto keep = [&](Int i, Vec x) { total += x, store(weights + i, x); };
#pragma GCC unroll 2
    for (Int i = 0; i < last; i += LANES) keep(i, weight(i));
    keep(last, shown ? weight(last) : Vec{});
    totals = total;
  }
};

// The keys that a query sees. HORIZONS is causal for a batch that has none.
enum Mask { WHOLE_CONTEXT, HORIZONS, CAUSAL };

template <class T, class Stored = T>
struct Attention {
  // The dtype of the softmax's weights. With a value's scale in it, a weight would lose too much in bfloat16.
  using Weight = std::conditional_t<IS_INT8<Stored>, float, T>;

  Cache<Stored> cache;
  const AttentionMetadata* metadata;
  T* out;
  const T* q;
  Int q_stride, heads, mask, window;
  double scale;

  struct Task {
    Int sequence, head, top, rows;  // Some rows of one KV head of one sequence.
  };

  void operator()(Worker& worker, Int) const {
    thread_local std::vector<Task> tasks;
    tasks.clear();
    for (Int s = 0; s < metadata->sequences; s++) {
      Int rows = (metadata->query_starts[s + 1] - metadata->query_starts[s]) * (heads / cache.heads);
      for (Int head = 0; head < cache.heads; head++)
        for (Int top = 0; top < rows; top += QUERY_ROWS)
          tasks.push_back({s, head, top, std::min(QUERY_ROWS, rows - top)});
    }
    worker.share(tasks.size(), 1, [&](Int task, Int, bool) { run(tasks[task]); });
  }

  void run(const Task task) const {
    const Int group = heads / cache.heads, head_dim = cache.head_dim, dim = cache.padded_dim();
    const int32_t* starts = metadata->query_starts + task.sequence;
    auto token = [&](Int r) { return starts[0] + (task.top + r) / group; };
    auto head = [&](Int r) { return task.head * group + (task.top + r) % group; };
    alignas(64) Weight queries[task.rows * dim];
    alignas(64) float sums[task.rows * dim];
    Int past[task.rows], seen[task.rows];
    Softmax softmax[task.rows];
    for (Int r = 0; r < task.rows; r++) {
      const T* query = q + token(r) * q_stride + head(r) * head_dim;
      if constexpr (std::is_same_v<Weight, T>) std::copy_n(query, head_dim, queries + r * dim);
      else std::transform(query, query + head_dim, queries + r * dim, [](T x) { return widen(x); });
      Int context = metadata->context_lengths[task.sequence], own = context - (starts[1] - token(r));
      if (mask == HORIZONS && metadata->horizons) seen[r] = metadata->horizons[token(r)];
      else seen[r] = mask == WHOLE_CONTEXT ? context : own + 1;
      past[r] = window ? std::max<Int>(own + 1 - window, 0) : 0;
      if (mask == HORIZONS && metadata->run_starts) past[r] = std::min<Int>(past[r], metadata->run_starts[token(r)]);
    }
    std::fill_n(sums, task.rows * dim, 0.f);
    attend(task, sums, softmax, queries, past, seen);
    for (Int r = 0; r < task.rows; r++) {
      float share = 1 / sum(softmax[r].totals);
      for (Int d = 0; d < head_dim; d += LANES)
        store(out + (token(r) * heads + head(r)) * head_dim + d, load(sums + r * dim + d) * share, head_dim - d);
    }
  }

  // Row r attends to the keys in [past[r], seen[r]). Neither bound decreases from one row to the next.
  void attend(
      const Task task, float* sums, Softmax* softmax, const Weight* queries, const Int* past, const Int* seen) const {
    const Int head_dim = cache.head_dim, dim = cache.padded_dim(), stride = cache.block_stride();
    const Int head_start = cache.head_start(task.head);
    const Stored *keys = cache.keys + head_start, *values = cache.values + head_start;
    alignas(64) float scores[TILE_ROWS][CHUNK];
    alignas(64) Weight weights[TILE_ROWS][CHUNK];
    for (Int start = past[0] / CHUNK * CHUNK; start < seen[task.rows - 1]; start += CHUNK) {
      const int32_t* blocks = metadata->tables + task.sequence * metadata->table_stride + start / BLOCK;
      auto key_strip = [=](Int strip, Int) { return keys + blocks[strip] * stride; };
      auto value_strip = [=](Int strip, Int run) { return values + blocks[run] * stride + strip * STRIP * BLOCK; };
      for (Int top = 0; top < task.rows; top += TILE_ROWS) {
        Int height = std::min<Int>(TILE_ROWS, task.rows - top), width = std::min(CHUNK, seen[top + height - 1] - start);
        if (width <= 0) continue;
        Product<Weight> score{scores[0], CHUNK, queries + top * dim, dim, head_dim, head_dim, false};
        // The first tile of rows reads the keys from main memory, so it prefetches the matching values as it goes.
        score.to_twin = values - keys;
        if (top == 0) multiply<Fetch::TWINS>(score, height, ceil_div(width, BLOCK), key_strip);
        else multiply<Fetch::NOTHING>(score, height, ceil_div(width, BLOCK), key_strip);
        if constexpr (IS_INT8<Stored>)
          scale_columns(scores, height, width, [&](Int b) { return cache.key_scales(task.head, blocks[b]); });
        for (Int r = 0; r < height; r++) {
          Int visible = std::clamp<Int>(seen[top + r] - start, 0, width), hidden = past[top + r] - start;
          if (hidden >= visible) visible = 0;
          else if (hidden > 0) std::fill_n(scores[r], hidden, -INFINITY);
          softmax[top + r].update(scores[r], weights[r], visible, width, scale * LOG2_E, sums + (top + r) * dim, dim);
        }
        if constexpr (IS_INT8<Stored>)
          scale_columns(weights, height, width, [&](Int b) { return cache.value_scales(task.head, blocks[b]); });
        Int depth = round_up(width, 1 + IS_BF16<Weight>);
        Product<Weight> mix{sums + top * dim, dim, weights[0], CHUNK, depth, BLOCK, true};
        multiply<FETCH_VALUES>(mix, height, dim / STRIP, value_strip);
      }
    }
  }

  // Multiply each column by its token's scale. Columns past `width` may get a stale NaN, and are never used.
  template <class Scales>
  static INLINE void scale_columns(float (*rows)[CHUNK], Int height, Int width, Scales scales_of_block) {
    for (Int block = 0; block * BLOCK < width; block++) {
      const float* scales = scales_of_block(block);
      for (Int r = 0; r < height; r++)
        for (Int i = 0; i < BLOCK; i += LANES) {
          float* at = rows[r] + block * BLOCK + i;
          store(at, load(at) * load(scales + i));
        }
    }
  }
};
