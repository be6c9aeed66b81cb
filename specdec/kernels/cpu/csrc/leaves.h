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

// The leaves of one of `parts` equal subtrees.
inline Leaves subtree(const Leaves& leaves, int part, int parts) {
  Leaves own{leaves.count / parts, {}};
  std::copy_n(leaves.borders.begin() + part * own.count, own.count + 1, own.borders.begin());
  return own;
}

// The same tree over any run of leaves, as if the others were empty. `make(leaf, target)` fills `size` floats, for each
// leaf in turn, and `merge(left, right)` leaves its result on the left. `levels` has room for each level of the tree.
template <class Make, class Merge>
void merge_in_pairs(int first, int end, float* levels, int size, const Make& make, const Merge& merge) {
  if (end - first == 1) return make(first, levels);
  const int middle = (end - 1) & -std::bit_floor(unsigned(first ^ (end - 1)));
  merge_in_pairs(first, middle, levels, size, make, merge);
  merge_in_pairs(middle, end, levels + size, size, make, merge);
  merge(levels, levels + size);
}

}  // namespace specdec::SPECDEC_ISA
