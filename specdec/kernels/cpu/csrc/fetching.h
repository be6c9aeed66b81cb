// How the weights and the KV cache, which a pass reads only once, are fetched ahead of their use.
#pragma once

#include "dispatch.h"
#include "simd.h"

namespace specdec::SPECDEC_ISA {

// For `__builtin_prefetch`: how far the lines come.
enum Locality { kIntoL1Alone = 0, kIntoL2 = 2, kIntoL1 = 3 };

// Most L1 caches can wait for only a few lines at once. When other programs make memory slow, that halves Zen 3's
// bandwidth, so weights are fetched as far as L2. But the Xeons that have AVX-512 and no BF16 read up to a tenth faster into L1.
#if defined(__AVX512F__) && !defined(__AVX512BF16__)
constexpr Locality kWeightLocality = kIntoL1;
#else
constexpr Locality kWeightLocality = kIntoL2;
#endif

// Zen 5 reads about a tenth faster when the lines stay out of its outer caches. Only its own set pays for the branch.
template <Locality Usual = kWeightLocality>
SPECDEC_INLINE void fetch(const uint8_t* first, int bytes = 64) {
#if defined(__AVX512BF16__) && !defined(__AMX_BF16__)
  if (is_zen5_or_later) {
    for (int byte = 0; byte < bytes; byte += 64) __builtin_prefetch(first + byte, 0, kIntoL1Alone);
    return;
  }
#endif
  for (int byte = 0; byte < bytes; byte += 64) __builtin_prefetch(first + byte, 0, Usual);
}

}  // namespace specdec::SPECDEC_ISA
