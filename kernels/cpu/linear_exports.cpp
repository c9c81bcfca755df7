// The operations of linear.py.
#include "experts.h"
#include "export.h"
#include "linear.h"
#include "rows.h"
#include "scale_search.h"

#pragma GCC visibility push(default)

// `linear` and `grouped_linear` for inputs of A and weights of W.
#define PRODUCTS(name, dtype, T, A, W)             \
  EXPORT(linear_##name##_##dtype, Linear<T, A, W>) \
  EXPORT(grouped_linear_##name##_##dtype, GroupedLinear<T, A, W>)

#define EXPORTS(dtype, T)                                   \
  PRODUCTS(bfloat16, dtype, T, T, BF16)                     \
  PRODUCTS(integers, dtype, T, InputSlice, Quantized)       \
  PRODUCTS(dequantized, dtype, T, T, Quantized)             \
  EXPORT(quantize_##dtype, Quantize<T>)                     \
  EXPORT(best_scales_##dtype, BestScales)                   \
  EXPORT(reorder_##dtype, Reorder<T>)                       \
  EXPORT(route_##dtype, Route<T>)                           \
  EXPORT(sort_##dtype, Sort)                                \
  EXPORT(dispatch_##dtype, Dispatch<T>)                     \
  EXPORT(quantize_choices_##dtype, ForChoices<Quantize<T>>) \
  EXPORT(reorder_choices_##dtype, GroupedReorder<T>)        \
  EXPORT(gate_choices_##dtype, ForChoices<Gate<T>>)         \
  EXPORT(weighted_sum_##dtype, WeightedSum<T>)

EXPORTS(float32, float)
EXPORTS(bfloat16, BF16)
PRODUCTS(float16, float32, float, float, F16)
PRODUCTS(float32, float32, float, float, float)
