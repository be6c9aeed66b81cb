// The small operators between products. Every element goes through a vector's arithmetic, wherever it lies.
#pragma once

#include "norm.h"

namespace specdec::SPECDEC_ISA {

constexpr int kElementsPerTask = 16384;

SPECDEC_INLINE F32 sigmoid(F32 x) { return 1.0f / (1.0f + exp(-x)); }

SPECDEC_INLINE F32 activate(F32 x, const Activation& activation) {
  x = min(splat(activation.limit), x);
  return x / (1.0f + exp(-x * (activation.slope + activation.cubic * x * x)));
}

template <class Visit>
void for_each_row(int rows, int width, Runtime& runtime, const Visit& visit) {
  const int task_rows = ceil_div(kElementsPerTask, width);
  runtime.parallel_for(ceil_div(rows, task_rows), [&](int task, Scratch& scratch) {
    for (int64_t row = task * task_rows; row < std::min(rows, (task + 1) * task_rows); ++row) visit(row, scratch);
  });
}

inline void rescale(const Rescale& op, Runtime& runtime) {
  for_each_row(op.rows, op.width, runtime, [&](int64_t row, Scratch& scratch) {
    float *x = scratch.reserve<float>(op.width + kGroup), *out = op.out + row * op.width;
    normalize(op.x + row * op.width, op.width, op.norm, x);
    for (int i = 0; i < op.width; ++i) out[i] = op.accumulate ? out[i] + x[i] * op.scale : x[i] * op.scale;
  });
}

inline void gate(const Gate& op, Runtime& runtime) {
  for_each_row(op.rows, op.width, runtime, [&](int64_t row, Scratch&) {
    float* gates = op.gates + row * op.width;
    const float* values = op.values + row * op.value_stride;
    for (int i = 0; i < op.width; i += kLanes) {
      const F32 x = load_some(gates + i, op.width - i);
      const F32 factor = op.activation ? activate(x, *op.activation) : sigmoid(x);
      store_some(gates + i, op.width - i, factor * load_some(values + i, op.width - i));
    }
  });
}

inline void soft_cap(const SoftCap& op, Runtime& runtime) {
  for_each_row(op.rows, op.width, runtime, [&](int64_t row, Scratch&) {
    float* x = op.x + row * op.width;
    for (int i = 0; i < op.width; i += kLanes) {
      const F32 tanh = 2.0f * sigmoid(load_some(x + i, op.width - i) * (2 / op.cap)) - 1.0f;
      store_some(x + i, op.width - i, op.cap * tanh);
    }
  });
}

}  // namespace specdec::SPECDEC_ISA
