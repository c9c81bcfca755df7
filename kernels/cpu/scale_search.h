// The search for each group's scale when a weight is quantized. `best_scales` in rounding.py defines it.
#pragma once

#include "simd.h"
#include "work_sharing.h"

struct BestScales {
  static constexpr Int LARGEST_GROUP = 64;
  float* scales;
  const float* groups;  // [rows, size]
  const float* candidates;
  Int candidate_count, size, half;

  void operator()(Worker& worker, Int rows) const {
    worker.each(ceil_div(rows, LANES), [&](Int i) { search(i * LANES, std::min<Int>(LANES, rows - i * LANES)); });
  }

  // Each lane has a group of its own.
  void search(Int first, Int count) const {
    Vec values[LARGEST_GROUP] = {}, low{}, high{};
    for (Int lane = 0; lane < count; lane++)
      for (Int i = 0; i < size; i++) values[i][lane] = groups[(first + lane) * size + i];
    for (Int i = 0; i < size; i++) low = min(low, values[i]), high = max(high, values[i]);
    const Vec largest = high > -low ? max(high, splat(1e-30f)) : min(low, splat(-1e-30f)), inverse = -1 / largest;
    for (Int i = 0; i < size; i++) values[i] *= inverse;

    const Vec lowest = splat(-half), highest = splat(half - 1);
    Vec best = splat(1.f / half), best_gain{};
    for (Int c = 0; c < candidate_count; c++) {
      const float stretch = half + candidates[c];
      Vec dot{}, squares{};
      for (Int i = 0; i < size; i++) {
        const Vec level = min(highest, max(lowest, values[i] * stretch + ROUNDER - ROUNDER));
        dot += level * values[i];
        squares += level * level;
      }
      const Vec scale = dot / squares, gain = dot * scale;
      best = gain > best_gain ? scale : best;
      best_gain = max(gain, best_gain);
    }
    store(scales + first, best * -largest, count);
  }
};
