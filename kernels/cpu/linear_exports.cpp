// The operations of linear.py.
#include "experts.h"
#include "export.h"
#include "linear.h"
#include "rows.h"

#pragma GCC visibility push(default)

#define EXPORTS(dtype, T) \
  EXPORT(linear_bfloat16_##dtype, Linear<T, T, BF16>)              \
  EXPORT(linear_uint8_##dtype, Linear<T, InputGroup, WeightGroup>) \
  EXPORT(quantize_##dtype, Quantize<T>)                            \

EXPORTS(float32, float)
EXPORTS(bfloat16, BF16)
EXPORT(linear_float16_float32, Linear<float, float, F16>)
EXPORT(linear_float32_float32, Linear<float, float, float>)

#define EXPERT_EXPORTS(dtype, T)                                                  \
  EXPORT(route_##dtype, Route<T>)                                                 \
  EXPORT(sort_##dtype, Sort)                                                      \
  EXPORT(dispatch_##dtype, Dispatch<T>)                                           \
  EXPORT(grouped_linear_bfloat16_##dtype, GroupedLinear<T, T, BF16>)              \
  EXPORT(grouped_linear_uint8_##dtype, GroupedLinear<T, InputGroup, WeightGroup>) \
  EXPORT(quantize_choices_##dtype, ForChoices<Quantize<T>>)                       \
  EXPORT(gate_choices_##dtype, ForChoices<Gate<T>>)                               \
  EXPORT(weighted_sum_##dtype, WeightedSum<T>)

EXPERT_EXPORTS(float32, float)
EXPERT_EXPORTS(bfloat16, BF16)
EXPORT(grouped_linear_float16_float32, GroupedLinear<float, float, F16>)
EXPORT(grouped_linear_float32_float32, GroupedLinear<float, float, float>)
