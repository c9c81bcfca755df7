// A mixture of experts: routing, sorting the tokens' choices by expert, a linear layer for each expert that was chosen,
// and the weighted sum of the results.
//
// Each token makes `choices` choices of an expert. From Dispatch to WeightedSum, a tensor has a row for each choice, in
// order of expert. Each expert's rows are then contiguous, so the product of linear.h runs on them unchanged.
#pragma once

#include <limits>

#include "linear.h"

// Softmax and top-k over the router's logits. See Kernels.route.
template <class T>
struct Route {
  int32_t* ids;    // [tokens, top_k + shared]
  float* weights;  // [tokens, top_k + shared]
  const T* logits;
  Int stride;
  const float* scales;
  Int experts, top_k, renormalize, shared, gated;

  void operator()(Worker& worker, Int rows) const {
    worker.each(rows, [this](Int r) {
      route(ids + r * (top_k + shared), weights + r * (top_k + shared), logits + r * stride);
    });
  }

  void route(int32_t* chosen, float* weight, const T* row) const {
    constexpr float LOWEST = std::numeric_limits<float>::lowest(), TAKEN = -std::numeric_limits<float>::infinity();
    // NaN and -inf count as LOWEST, so that any row chooses top_k different experts.
    float scores[round_up(experts, LANES)];
    for (Int i = 0; i < experts; i += LANES) {
      Vec score = max(load(row + i, experts - i), splat(LOWEST));
      store(scores + i, lane_numbers() < int(experts - i) ? score : splat(TAKEN));
    }
    for (Int k = 0; k < top_k; k++) {
      Vec best = splat(TAKEN);
      for (Int i = 0; i < experts; i += LANES) best = max(best, load(scores + i));
      chosen[k] = std::find(scores, scores + experts, max(best)) - scores;
      scores[chosen[k]] = TAKEN;
    }

    float top = widen(row[chosen[0]]), total = 0;
    for (Int k = 0; k < top_k; k++) total += weight[k] = std::exp(widen(row[chosen[k]]) - top);
    if (!renormalize) {
      Vec all{};
      for (Int i = 0; i < experts; i += LANES)
        all += lane_numbers() < int(experts - i) ? exp2((load(row + i, experts - i) - top) * LOG2_E) : Vec{};
      total = sum(all);
    }
    for (Int k = 0; k < top_k; k++) weight[k] = weight[k] / total * scales[chosen[k]];
    for (Int s = 0; s < shared; s++) {
      chosen[top_k + s] = experts + s;
      weight[top_k + s] = gated ? 1 / (1 + std::exp(-widen(row[experts]))) : 1;
    }
  }
};

// Up to PANEL_ROWS sorted rows that chose the same expert.
struct Band {
  static constexpr Int READ_COST = 4;  // Reading an expert's weights from memory takes about as long as this many rows.
  Int expert, top, height;
  Int cost_before;  // The total cost of the earlier bands.

  Int cost() const { return height + READ_COST; }
};

// The result of Sort.
struct Bands {
  Int count, cost;
  Band each[];

  // An upper bound on `count`, whatever the routing.
  static Int most(Int sorted_rows, Int experts) { return std::min(sorted_rows, experts) + sorted_rows / PANEL_ROWS; }
};

// A counting sort of the choices by expert, on one thread.
struct Sort {
  Bands* bands;
  int32_t* places;  // [tokens, choices]: the sorted row of each choice.
  const int32_t* ids;
  Int choices, experts;

  void operator()(Worker& worker, Int rows) const {
    worker.share(1, 1, [&](Int, Int, bool) { sort(rows * choices); });
  }

  void sort(Int sorted_rows) const {
    Int counts[experts], next[experts];
    std::fill_n(counts, experts, 0);
    for (Int i = 0; i < sorted_rows; i++) counts[ids[i]]++;
    bands->count = bands->cost = 0;
    for (Int expert = 0, top = 0; expert < experts; expert++) {
      next[expert] = top;
      for (Int left = counts[expert]; left > 0;) {  // An expert's bands have about the same height.
        Int height = std::min(left, round_up(ceil_div(left, ceil_div(left, PANEL_ROWS)), TILE_ROWS));
        Band band{expert, top, height, bands->cost};
        bands->each[bands->count++] = band;
        bands->cost += band.cost();
        top += height;
        left -= height;
      }
    }
    for (Int i = 0; i < sorted_rows; i++) places[i] = next[ids[i]]++;
  }
};

// Copy each token's row to the sorted rows of its choices.
template <class T>
struct Dispatch {
  T* out;
  const T* x;
  Int stride;
  const int32_t* places;
  Int choices, width;

  void operator()(Worker& worker, Int rows) const {
    worker.each(rows, [this](Int r) {
      for (Int k = 0; k < choices; k++)
        std::memcpy(out + places[r * choices + k] * width, x + r * stride, width * sizeof(T));
    });
  }
};

// Run a row operation on the sorted rows.
template <class Operation>
struct ForChoices {
  Int choices;
  Operation operation;

  void operator()(Worker& worker, Int rows) const { operation(worker, rows * choices); }
};

// Reorder each sorted row by its own expert's row of `order`.
template <class T>
struct GroupedReorder {
  Int choices;
  const Bands* bands;
  Reorder<T> reorder;

  void operator()(Worker& worker, Int rows) const {
    worker.each(rows * choices, [this](Int r) {
      auto ends_before = [r](const Band& band) { return band.top + band.height <= r; };
      const Band* band = std::partition_point(bands->each + 0, bands->each + bands->count, ends_before);
      reorder.row(r, reorder.order + band->expert * reorder.columns);
    });
  }
};

// Multiply each band by its expert's weights. An expert that no token chose is never read.
template <class T, class A, class W>
struct GroupedLinear {
  T* out;
  const A* x;
  const W* weight;  // [experts, strips, inputs, STRIP]
  const Bands* bands;
  Int choices, experts, inputs, outputs, x_stride;
  const Format* format;

  // The number of tasks must not depend on the routing. A thread that has fallen behind also counts the tasks of this
  // loop, and by then a later layer may have overwritten `bands`. So a task is an equal part of the total cost.
  void operator()(Worker& worker, Int rows) const {
    Int panels = ceil_div(outputs, PANEL_COLUMNS), tasks = Bands::most(rows * choices, experts) * panels;
    worker.share(tasks, 1, [&](Int first, Int last, bool) {
      Int cost = bands->cost * panels;
      run(first * cost / tasks, last * cost / tasks, panels);
    });
  }

  // Compute each panel for which the total cost of the panels before it is in [from, to).
  void run(Int from, Int to, Int panels) const {
    const Band* end = bands->each + bands->count;
    const Band* band = std::partition_point(bands->each + 0, end, [&](const Band& earlier) {
      return (earlier.cost_before + earlier.cost()) * panels <= from;
    });
    for (; band < end && band->cost_before * panels < to; band++) {
      const Int strip_size = format ? format->strip_bytes : STRIP * inputs;
      const W* matrix = weight + band->expert * ceil_div(outputs, STRIP) * strip_size;
      Linear<T, A, W> linear{out, x, x_stride, matrix, nullptr, nullptr, inputs, outputs, NONE, outputs, format};
      auto panel_at = [&](Int cost) {
        return std::min(ceil_div(std::max<Int>(cost - band->cost_before * panels, 0), band->cost()), panels);
      };
      for (Int panel = panel_at(from), last = panel_at(to); panel < last; panel++) {
        Int left = panel * PANEL_COLUMNS;
        linear.panel(band->top, band->height, left, std::min(PANEL_COLUMNS, outputs - left), panel + 1 < panels);
      }
    }
  }
};

// Each token's weighted sum of its sorted rows. It is summed in the token's own order, whatever else is in the batch.
template <class T>
struct WeightedSum {
  T* out;
  const T* x;
  const int32_t* places;
  const float* weights;
  Int choices, width;

  void operator()(Worker& worker, Int rows) const {
    worker.each(rows, [*this](Int r) {
      for (Int i = 0; i < width; i += LANES) {
        Vec total{};
        for (Int at = r * choices; at < (r + 1) * choices; at++)
          total += load(x + places[at] * width + i, width - i) * weights[at];
        store(out + r * width + i, total, width - i);
      }
    });
  }
};
