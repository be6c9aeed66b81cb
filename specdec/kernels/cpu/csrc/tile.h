// The one inner loop: a few groups of one panel times any number of rows.
//
// Each output is a single chain of operations in channel order, the same in a tile of any shape.
// That is what makes every kernel built on it row-invariant.
#pragma once

#include "formats.h"

namespace specdec::SPECDEC_ISA {

template <class Format>
struct Product {
  const uint8_t* weights;
  int groups;
  const typename Format::Input* inputs;  // [group][row]
  int inputs_per_group;
  float* sums;  // [row][kPanel], added to
};

// Spreads the reads for a later block evenly over the arithmetic of this one.
struct Prefetcher {
  const uint8_t* next = nullptr;
  int stride = 0;

  SPECDEC_INLINE void step() {
    __builtin_prefetch(next);
    next += stride;
  }
};

// Short tiles are wide, so that enough independent sums hide the instructions' latency.
constexpr int tile_vectors(int rows) { return std::min(kPanel / kLanes, rows == 1 ? 8 : rows == 2 ? 4 : 2); }

template <class Format>
constexpr int prefetches_per_line(int vectors) {
  return ceil_div(kGroupBytes<Format> * vectors * kLanes, Format::kWords * kPanel * 64);
}

template <class Format, int Rows, int Vectors>
SPECDEC_INLINE void multiply_group(const uint8_t* weights, const typename Format::Input* inputs,
                                   typename Format::Sum (&sums)[Rows][Vectors], Prefetcher& prefetcher) {
#pragma GCC unroll 1
  for (int line = 0; line < Format::kWords; ++line) {
    for (int i = 0; i < prefetches_per_line<Format>(Vectors); ++i) prefetcher.step();
    SPECDEC_UNROLL
    for (int part = 0; part < Format::kParts; ++part) {
      U32 unpacked[Vectors];
      SPECDEC_UNROLL
      for (int v = 0; v < Vectors; ++v)
        unpacked[v] = Format::unpack(load<U32>(weights + line * kLineBytes + v * sizeof(U32)), part);
      SPECDEC_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const U32 x = splat_word(reinterpret_cast<const uint8_t*>(inputs + row) + 4 * (line * Format::kParts + part));
        SPECDEC_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[row][v] = Format::multiply(sums[row][v], unpacked[v], x);
      }
      // Reloading the words from the cache is cheaper than the registers that would keep them.
      asm volatile("" ::: "memory");
    }
  }
}

template <class Format, int Rows>
__attribute__((noinline)) void multiply_tile(const Product<Format> product, Prefetcher& shared_prefetcher) {
  constexpr int kVectors = tile_vectors(Rows);
  Prefetcher prefetcher = shared_prefetcher;
  for (int column = 0; column < kPanel; column += kVectors * kLanes) {
    const uint8_t* weights = product.weights;
    const typename Format::Input* inputs = product.inputs;
    const auto each = [&](auto visit) __attribute__((always_inline)) {
      SPECDEC_UNROLL
      for (int row = 0; row < Rows; ++row) {
        SPECDEC_UNROLL
        for (int v = 0; v < kVectors; ++v) visit(row, v, product.sums + row * kPanel + column + v * kLanes);
      }
    };
    typename Format::Sum sums[Rows][kVectors];
    if constexpr (!Format::kQuantized) each([&](int row, int v, float* out) { sums[row][v] = load<F32>(out); });
    for (int group = 0; group < product.groups; ++group) {
      if constexpr (Format::kQuantized) each([&](int row, int v, float*) { sums[row][v] = typename Format::Sum{}; });
      multiply_group<Format>(weights + 4 * column, inputs, sums, prefetcher);
      if constexpr (Format::kQuantized) {
        F32 scales[kVectors];
        for (int v = 0; v < kVectors; ++v)
          scales[v] = load_bf16(weights + Format::kWords * kLineBytes + 2 * (column + v * kLanes));
        each([&](int row, int v, float* out) {
          const F32 exact = to_float(Format::total(sums[row][v]) + inputs[row].correction);
          store(out, fma(exact, scales[v] * inputs[row].scale, load<F32>(out)));
        });
      }
      weights += kGroupBytes<Format>;
      inputs += product.inputs_per_group;
    }
    if constexpr (!Format::kQuantized) each([&](int row, int v, float* out) { store(out, sums[row][v]); });
  }
  shared_prefetcher = prefetcher;
}

template <class Format, int Rows = Format::kMaxRows>
SPECDEC_INLINE void multiply_tile_of(int rows, const Product<Format>& product, Prefetcher& prefetcher) {
  if (rows == Rows) return multiply_tile<Format, Rows>(product, prefetcher);
  if constexpr (Rows > 1) multiply_tile_of<Format, Rows - 1>(rows, product, prefetcher);
}

// Cuts the rows into tiles of even height, once for all the blocks that they are multiplied by.
template <class Format>
class Tiling {
 public:
  explicit Tiling(int rows) : tiles_(ceil_div(rows, Format::kMaxRows)), height_(rows / tiles_), taller_(rows % tiles_) {
    const auto steps = [](int height) {
      const int vectors = tile_vectors(height);
      return Format::kWords * prefetches_per_line<Format>(vectors) * kPanel / (vectors * kLanes);
    };
    prefetch_stride_ = ceil_div(kGroupBytes<Format>, taller_ * steps(height_ + 1) + (tiles_ - taller_) * steps(height_));
  }

  // While it multiplies, fetches as many bytes from `upcoming` as it reads from the weights.
  SPECDEC_INLINE void multiply(Product<Format> product, const uint8_t* upcoming) const {
    Prefetcher prefetcher{upcoming, prefetch_stride_};
    for (int tile = 0; tile < tiles_; ++tile) {
      const int rows = height_ + (tile < taller_);
      multiply_tile_of<Format>(rows, product, prefetcher);
      product.inputs += rows;
      product.sums += rows * kPanel;
    }
  }

 private:
  int tiles_, height_, taller_, prefetch_stride_;
};

}  // namespace specdec::SPECDEC_ISA
