// The order of a sum that ranks may share. See kernels/leaves.py.
#pragma once

#include <bit>

#include "ops.h"
#include "simd.h"

namespace specdec::SPECDEC_ISA {

constexpr int kOpenSums = std::bit_width(unsigned(kMaxLeaves));  // that wait for their partners, at the most

// `add_leaf(begin, end, target)` adds a leaf's terms to `size` floats, which are whole vectors.
// `sums` has room for kOpenSums times as many, and ends up with the total at its front.
SPECDEC_INLINE void add_in_pairs(const Leaves& leaves, int size, float* sums, auto add_leaf) {
  for (int leaf = 0; leaf < leaves.count; ++leaf, sums += size) {
    std::fill_n(sums, size, 0.0f);
    add_leaf(leaves.borders[leaf], leaves.borders[leaf + 1], sums);
    for (int done = leaf + 1; done % 2 == 0; done /= 2) {
      sums -= size;
      for (int i = 0; i < size; i += kLanes) store(sums + i, load<F32>(sums + i) + load<F32>(sums + size + i));
    }
  }
}

}  // namespace specdec::SPECDEC_ISA
