// tile.h's steps on Arm's matrix instructions, which multiply two steps of two rows by two outputs.
//
// Which rows are paired changes no bit. Integer sums are exact, and Arm defines bfmmla as two bfdot in turn,
// each with its own rounding. So short tiles, and the last row of an odd one, go by the dot products.
#pragma once

#include "formats.h"

namespace specdec::SPECDEC_ISA {

#if defined(__ARM_FEATURE_MATMUL_INT8)

// With fewer rows, putting the weights in order costs as much as the instructions save.
template <class Format, int Rows>
constexpr bool kPairsRows = Rows >= 4 && requires { Format::multiply_pairs; };

// From four outputs of each row to two outputs of both, or back.
template <class Format, int Rows, int Vectors>
SPECDEC_INLINE void transpose_row_pairs([[maybe_unused]] typename Format::Sum (&sums)[Rows][Vectors]) {
  if constexpr (kPairsRows<Format, Rows>) {
    SPECDEC_UNROLL
    for (int row = 0; row + 1 < Rows; row += 2) {
      SPECDEC_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const uint64x2_t upper = uint64x2_t(sums[row][v]), lower = uint64x2_t(sums[row + 1][v]);
        sums[row][v] = typename Format::Sum(vzip1q_u64(upper, lower));
        sums[row + 1][v] = typename Format::Sum(vzip2q_u64(upper, lower));
      }
    }
  }
}

// This step and the next, into sums that are transposed.
template <class Format, int Rows, int Vectors>
SPECDEC_INLINE void multiply_row_pairs(const Lines& lines, int step, int column, const uint8_t* x,
                                       typename Format::Sum (&sums)[Rows][Vectors]) {
  constexpr int kRowBytes = sizeof(typename Format::Input);
  const uint8_t* last = x + (Rows - 1) * kRowBytes;
  U32 pairs[Rows / 2];
  SPECDEC_UNROLL
  for (int pair = 0; pair < Rows / 2; ++pair, x += 2 * kRowBytes)
    pairs[pair] = U32(uint64x2_t{load<uint64_t>(x), load<uint64_t>(x + kRowBytes)});
  SPECDEC_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    const U32 first = Format::unpack(lines, step, column + v * kLanes), second = Format::unpack(lines, step + 1, column + v * kLanes);
    SPECDEC_UNROLL
    for (int row = 0; row < Rows; ++row) {
      auto& sum = sums[row][v];
      if (row / 2 < Rows / 2) sum = Format::multiply_pairs(sum, zip(first, second, row % 2), pairs[row / 2]);
      else sum = Format::multiply(Format::multiply(sum, first, load_operand(last)), second, load_operand(last + 4));
    }
  }
  asm volatile("" ::: "memory");  // as in tile.h
}

#else

template <class Format, int Rows>
constexpr bool kPairsRows = false;

template <class Format>
SPECDEC_INLINE void transpose_row_pairs(auto&) {}

#endif

}  // namespace specdec::SPECDEC_ISA
