// The library's entry point, and the operations that read no weight matrix.
#include <omp.h>

#include "attention.h"
#include "deltanet.h"
#include "export.h"
#include "rows.h"

#pragma GCC visibility push(default)

// Run calls one after another, on the first `rows` rows of their tensors.
extern "C" void run(const Call* calls, Int count, Int rows) {
  Counter done, taken[omp_get_max_threads()];
#pragma omp parallel
  {
    Worker worker{&done, taken, omp_get_thread_num(), omp_get_num_threads()};
    for (Int i = 0; i < count; i++) calls[i].operation(calls[i].arguments, worker, rows);
  }
}

#define EXPORTS(dtype, T)                                          \
  EXPORT(gate_##dtype, Gate<T>)                                    \
  EXPORT(sigmoid_gate_##dtype, SigmoidGate<T>)                     \
  EXPORT(add_##dtype, Add<T>)                                      \
  EXPORT(multiply_##dtype, Multiply<T>)                            \
  EXPORT(norm_##dtype, Norm<T>)                                    \
  EXPORT(rotate_##dtype, Rotate<T>)                                \
  EXPORT(causal_conv_##dtype, CausalConv<T>)                       \
  EXPORT(gated_delta_rule_##dtype, GatedDeltaRule<T>)              \
  EXPORT(norm_and_gate_##dtype, NormAndGate<T>)                    \
  EXPORT(write_kv_##dtype, WriteKV<T>)                             \
  EXPORT(write_kv_int8_##dtype, WriteKV<T, int8_t>)                \
  EXPORT(attention_##dtype, Attention<T>)                          \
  EXPORT(attention_int8_##dtype, Attention<T, int8_t>)

EXPORTS(float32, float)
EXPORTS(bfloat16, BF16)
