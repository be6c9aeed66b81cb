#pragma once

#include "ops.h"
#include "simd.h"

namespace specdec::SPECDEC_ISA {

// Copies a row, RMS-normalised if `norm` has a gain, and pads it with zeros to whole groups.
inline void normalize(const float* x, int size, Norm norm, float* out) {
  const int padded = ceil_div(size, kGroup) * kGroup;
  F32 squares{};
  for (int i = 0; i < padded; i += kLanes) {
    const F32 v = load_some(x + i, size - i);
    if (norm.gain) squares = fma(v, v, squares);
    store(out + i, v);
  }
  if (!norm.gain) return;
  const float inverse = 1 / std::sqrt(sum_lanes(squares) / size + norm.eps);
  for (int i = 0; i < size; ++i) out[i] = out[i] * inverse * norm.gain[i];
}

}  // namespace specdec::SPECDEC_ISA
