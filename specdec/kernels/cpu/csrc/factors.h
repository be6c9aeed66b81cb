// Turns a matrix's scales and offsets, however they are stored, into floats for a few groups of one panel.
// So the inner loop knows only how the codes lie.
#pragma once

#include "ops.h"
#include "simd.h"

namespace specdec::SPECDEC_ISA {

constexpr int kFactorBytesAhead = 1024;  // are fetched

template <FactorType Type>
SPECDEC_INLINE F32 load_factor(const uint8_t* source) {
  if constexpr (Type == FactorType::kInt8) return load_int8(source);
  if constexpr (Type == FactorType::kFp16) return from_fp16(load<Halves>(source));
  if constexpr (Type == FactorType::kBf16) return load_bf16(source);
  return load<F32>(source);
}

// Runs of `length` channels of one panel.
struct Runs {
  int panel, first_channel, length, count;
};

template <FactorType Type, bool Multiplies>
SPECDEC_INLINE void read_factor(const Factor factor, const Runs runs, float* out) {
  constexpr int kBytes = Type == FactorType::kInt8 ? 1 : Type == FactorType::kFp32 ? 4 : 2;
  const uint8_t* own = factor.values + int64_t(runs.panel) * factor.count * kPanel * kBytes;
  for (int run = 0; run < runs.count; ++run, out += kPanel) {
    const int index = std::min((runs.first_channel + run * runs.length) >> factor.span_bits, factor.count - 1);
    const uint8_t* values = own + index * kPanel * kBytes;
    for (int byte = 0; byte < kPanel * kBytes; byte += 64) __builtin_prefetch(values + byte + kFactorBytesAhead);
    SPECDEC_UNROLL
    for (int i = 0; i < kPanel; i += kLanes) {
      const F32 value = load_factor<Type>(values + i * kBytes);
      store(out + i, Multiplies ? value * load<F32>(out + i) : value);
    }
  }
}

template <bool Multiplies>
SPECDEC_INLINE void read_any_factor(const Factor& factor, const Runs& runs, float* out) {
  switch (factor.type) {
    case FactorType::kInt8: return read_factor<FactorType::kInt8, Multiplies>(factor, runs, out);
    case FactorType::kFp16: return read_factor<FactorType::kFp16, Multiplies>(factor, runs, out);
    case FactorType::kBf16: return read_factor<FactorType::kBf16, Multiplies>(factor, runs, out);
    case FactorType::kFp32: return read_factor<FactorType::kFp32, Multiplies>(factor, runs, out);
  }
}

// `out` is [run][kPanel].
__attribute__((noinline)) inline void multiply_out(const Factors& factors, const Runs& runs, float* out) {
  read_any_factor<false>(factors[0], runs, out);
  if (factors[1].values) read_any_factor<true>(factors[1], runs, out);
}

}  // namespace specdec::SPECDEC_ISA
