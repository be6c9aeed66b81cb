// The one inner loop: a few groups of one panel times any number of rows.
//
// Each output is a single chain of operations in channel order, the same in a tile of any shape.
// That is what makes every kernel built on it row-invariant.
#pragma once

#include "formats.h"

namespace specdec::SPECDEC_ISA {

// Groups of packed weights. Their lines are dealt out to kPlanes regions in turn, because a core
// reads several streams from memory faster than one.
template <class Format>
struct Groups {
  static constexpr int kBytesPerPlane = Format::kWords / kPlanes * kLineBytes;  // of one group

  uint8_t* lines;
  int64_t plane_stride;
  const uint16_t* scales = nullptr;  // [group][kPanel] in bfloat16
  const Codebook* codebook = nullptr;

  SPECDEC_INLINE uint8_t* line(int index) const {
    return lines + index % kPlanes * plane_stride + index / kPlanes * kLineBytes;
  }
  SPECDEC_INLINE Groups from(int64_t group) const {
    const uint16_t* later_scales = Format::kQuantized ? scales + group * kPanel : nullptr;
    return {lines + group * kBytesPerPlane, plane_stride, later_scales, codebook};
  }
};

template <class Format>
struct Product {
  Groups<Format> weights;
  int groups;
  const typename Format::Input* inputs;  // [group][row]
  int inputs_per_group;
  float* sums;  // [row][kPanel], added to
};

// Spreads the reads for a later block evenly over the arithmetic of this one.
struct Prefetcher {
  const uint8_t* next;
  int stride;
};

constexpr int kScaleLookahead = 16;  // groups
// The L1 cache can wait for only a few lines at once. When other programs make memory slow, that halves the bandwidth.
constexpr int kIntoL2 = 2;

// Short tiles are wide, so that enough independent sums hide the instructions' latency.
constexpr int tile_vectors(int rows) { return std::min(kPanel / kLanes, rows == 1 ? 8 : rows == 2 ? 4 : 2); }

template <class Format, int Rows, int Vectors>
SPECDEC_INLINE void multiply_group(const Groups<Format>& weights, int column, const typename Format::Input* inputs,
                                   typename Format::Sum (&sums)[Rows][Vectors], Prefetcher& prefetcher) {
  const uint8_t *lines = weights.lines + 4 * column, *x = reinterpret_cast<const uint8_t*>(inputs);
#pragma GCC unroll 1
  for (int line = 0; line < Format::kWords; line += kPlanes, lines += kLineBytes) {
    SPECDEC_UNROLL
    for (int plane = 0; plane < kPlanes; ++plane) {
      for (size_t byte = 0; byte < Vectors * sizeof(U32); byte += 64)
        __builtin_prefetch(prefetcher.next + plane * weights.plane_stride + byte, 0, kIntoL2);
      SPECDEC_UNROLL
      for (int part = 0; part < Format::kParts; ++part, x += 4) {
        U32 unpacked[Vectors];
        SPECDEC_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          const U32 words = load<U32>(lines + plane * weights.plane_stride + v * sizeof(U32));
          unpacked[v] = Format::unpack(words, part, weights.codebook);
        }
        SPECDEC_UNROLL
        for (int row = 0; row < Rows; ++row) {
          const U32 activations = splat_word(x + row * sizeof(*inputs));
          SPECDEC_UNROLL
          for (int v = 0; v < Vectors; ++v) {
            sums[row][v] = Format::multiply(sums[row][v], unpacked[v], activations);
            pin(sums[row][v]);
          }
        }
        // Reloading the words from the cache is cheaper than the registers that would keep them.
        asm volatile("" ::: "memory");
      }
    }
    prefetcher.next += prefetcher.stride;
  }
}

template <class Format, int Rows>
__attribute__((noinline)) void multiply_tile(const Product<Format>& shared_product, Prefetcher& shared_prefetcher) {
  constexpr int kVectors = tile_vectors(Rows);
  const Product<Format> product = shared_product;
  Prefetcher prefetcher = shared_prefetcher;
#pragma GCC unroll 1
  for (int column = 0; column < kPanel; column += kVectors * kLanes) {
    Groups<Format> weights = product.weights;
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
      if constexpr (Format::kQuantized)
        each([&](int row, int v, float*) { sums[row][v] = typename Format::Sum(splat_word(&inputs[row].correction)); });
      multiply_group<Format>(weights, column, inputs, sums, prefetcher);
      if constexpr (Format::kQuantized) {
        F32 scales[kVectors];
        for (int v = 0; v < kVectors; ++v) scales[v] = load_bf16(weights.scales + column + v * kLanes);
        __builtin_prefetch(weights.from(kScaleLookahead).scales);
        each([&](int row, int v, float* out) {
          const F32 exact = to_float(Format::total(sums[row][v]));
          store(out, fma(exact, scales[v] * inputs[row].scale, load<F32>(out)));
        });
      }
      weights = weights.from(1);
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
    const auto sweeps = [](int height) { return kPanel / (tile_vectors(height) * kLanes); };
    prefetch_stride_ = ceil_div(kLineBytes, taller_ * sweeps(height_ + 1) + (tiles_ - taller_) * sweeps(height_));
  }

  // While it multiplies, fetches as many groups, starting `lookahead` groups further on.
  SPECDEC_INLINE void multiply(Product<Format> product, int lookahead = 0) const {
    Prefetcher prefetcher{product.weights.from(lookahead).lines, prefetch_stride_};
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
