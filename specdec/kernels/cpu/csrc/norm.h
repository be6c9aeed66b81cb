#pragma once

#include "ops.h"
#include "simd.h"

namespace specdec::SPECDEC_ISA {

constexpr int kChannelsWorthATask = 2048;  // to normalise and round them takes about as long as to hand them to a thread

// Copies a row's channels from `begin` to `end`, RMS-normalised if `norm` has a gain, to the same places in `out`.
// Both are whole groups, and what lies past the row's end is zero.
inline void normalize(const float* x, int size, Norm norm, float* out, int begin, int end) {
  if (!norm.gain) {
    for (int i = begin; i < end; i += kLanes) store(out + i, load_some(x + i, size - i));
    return;
  }
  F32 squares{};
  for (int i = 0; i < size; i += kLanes) {
    const F32 v = load_some(x + i, size - i);
    squares = fma(v, v, squares);
  }
  const float inverse = 1 / std::sqrt(sum_lanes(squares) / size + norm.eps);
  const int stop = std::min(end, size);
  for (int i = begin; i < stop; ++i) out[i] = x[i] * inverse * norm.gain[i];
  std::fill(out + stop, out + end, 0.0f);
}

inline void normalize(const float* x, int size, Norm norm, float* out) {
  normalize(x, size, norm, out, 0, ceil_div(size, kGroup) * kGroup);
}

}  // namespace specdec::SPECDEC_ISA
