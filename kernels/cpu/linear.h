// A linear layer on packed weights, with its bias, activation and residual applied while the sums are in cache.
#pragma once

#include "activation.h"
#include "float_product.h"
#include "integer_product.h"
#include "product.h"
#include "tall.h"
#include "work_sharing.h"

// A panel is the part of the output that is summed at once. Its weights, and its rows of one slice of the depth, stay
// in the L2 cache.
constexpr Int PANEL_COLUMNS = TALL_COLUMNS, PANEL_ROWS = 44 * TILE_ROWS, SLICE = 1024;
// A task is narrower than a panel, so that a narrow layer still divides evenly among threads.
constexpr Int TASK_COLUMNS = 2 * STRIP;
constexpr Int ROWS_AHEAD = 16;           // How many output rows are prefetched ahead of the one being written.
// The fewest rows for which the next panel's weights are prefetched. With fewer, there is little arithmetic to overlap
// with the prefetch, and an AVX2 processor's hardware prefetcher is faster.
constexpr Int FETCHING_ROWS = LANES == 8 ? 3 : 1;

// T is the output's type, A the input's and W the weights'. Only Quantized weights have a `format`.
template <class T, class A, class W>
struct Linear {
  T* out;
  const A* x;
  Int x_stride;
  const W* weight;
  const float* bias;
  const T* residual;
  Int inputs, outputs, activation;
  Int out_stride;  // Of the residual too.
  const Format* format;

  void operator()(Worker& worker, Int rows) const {
    Int across = ceil_div(outputs, TASK_COLUMNS), bands = ceil_div(rows, PANEL_ROWS);
    Int band_rows = round_up(ceil_div(rows, bands), TILE_ROWS);
    worker.share(bands * across, PANEL_COLUMNS / TASK_COLUMNS, [&](Int first, Int last, bool more) {
      // A band is a range of rows. This loop runs twice if the tasks cross from one band into the next.
      for (Int task = first, count; task < last; task += count) {
        Int top = task / across * band_rows, left = task % across * TASK_COLUMNS;
        count = std::min(last - task, across - task % across);
        panel(top, std::min(band_rows, rows - top), left, std::min(count * TASK_COLUMNS, outputs - left), more);
      }
    });
  }

  void panel(Int top, Int height, Int left, Int width, bool fetch_next) const {
    alignas(64) float sums[PANEL_ROWS][PANEL_COLUMNS];
    Int strips = ceil_div(width, STRIP);
    for (Int r = 0; r < std::min(height, ROWS_AHEAD); r++) fetch_row(top + r, left, width);
    if constexpr (std::is_same_v<W, Quantized>) {
      const W* first = weight + left / STRIP * format->strip_bytes;
      multiply_quantized(QuantizedPanel<A>{sums, x + top * x_stride, x_stride, height, first, *format, strips}, inputs);
    } else {
      multiply_dense(sums, top, height, left, strips, fetch_next);
    }
    finish(*this, sums, top, height, left, width);
  }

  INLINE void multiply_dense(PanelRow* sums, Int top, Int height, Int left, Int strips, bool fetch_next) const {
    if constexpr (TALL_FITS && std::is_same_v<A, float>)
      if (height >= TALL_ROWS && strips == TALL_STRIPS)
        return multiply_tall(sums, x + top * x_stride, x_stride, height, weight + left * inputs, inputs);
    // Prefetch the next panel's weights while this panel is computed, a part with each tile of rows.
    const char* ahead = (const char*)(weight + (left + strips * STRIP) * inputs);
    Int step = fetch_next && height >= FETCHING_ROWS ? ceil_div(LINE_BYTES, ceil_div(height, TILE_ROWS)) : 0;
    for (Int k = 0; k < inputs; k += SLICE) {
      Int depth = std::min(SLICE, inputs - k);
      auto locate = [slice = weight + left * inputs + k * STRIP, size = STRIP * inputs](Int strip, Int) {
        return slice + strip * size;
      };
      for (Int r = 0, tile; r < height; r += tile) {
        // The last two tiles share their rows evenly, because a tile of one or two rows is slow for its size.
        Int rest = height - r;
        tile = rest <= TILE_ROWS ? rest : std::min<Int>(TILE_ROWS, ceil_div(rest, 2));
        const A* rows = x + (top + r) * x_stride + k;
        Product<A> product{sums[r], PANEL_COLUMNS, rows, x_stride, depth, depth, k > 0, ahead, step};
        multiply<Fetch::AHEAD>(product, tile, strips, locate);
        ahead += strips * depth * STRIP * sizeof(W) / LINE_BYTES * step;
      }
    }
  }

  // Prefetch a row of the output and of the residual. Rows are too far apart for the hardware prefetcher, and another
  // core may hold their cache lines.
  INLINE void fetch_row(Int row, Int left, Int width) const {
    for (Int at = row * out_stride + left, end = at + width; at < end; at += LINE_BYTES / sizeof(T)) {
      __builtin_prefetch(out + at, 1);
      if (residual) __builtin_prefetch(residual + at);
    }
  }

  // Apply the bias, activation and residual, and store the panel. `layer` is passed by value, so that the compiler
  // knows that no store changes its fields.
  static void finish(const Linear layer, float (*sums)[PANEL_COLUMNS], Int top, Int height, Int left, Int width) {
    for (Int r = 0; r < height; r++) {
      if (r + ROWS_AHEAD < height) layer.fetch_row(top + r + ROWS_AHEAD, left, width);
      for (Int i = 0; i < width; i += LANES) {
        Int at = (top + r) * layer.out_stride + left + i;
        Vec y = load(sums[r] + i);
        if (layer.bias) y += load(layer.bias + left + i, width - i);
        if (layer.activation) y = activate<T>(y, layer.activation);
        if (layer.residual) y += load(layer.residual + at, width - i);
        store(layer.out + at, y, width - i);
      }
    }
  }
};
