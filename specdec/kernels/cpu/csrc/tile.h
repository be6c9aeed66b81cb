// The one inner loop: a few groups of one panel times any number of rows.
//
// Each output is a single chain of operations in channel order, the same in a tile of any shape.
// That is what makes every kernel built on it row-invariant.
#pragma once

#include "factors.h"
#include "fetching.h"
#include "formats.h"
#include "row_pairs.h"

namespace specdec::SPECDEC_ISA {

constexpr Spacing kLinesInOrder{kLineBytes, kPlanes * kLineBytes};

// Neighbouring channels whose products one instruction may add up in an order of its own.
template <class Format>
inline constexpr int kChannelsPerInstruction = kGroup / Format::kWords;

// Whether each group has a table of its own.
template <class Format>
inline constexpr bool kHasTables = requires { Format::kTableBytes; };

// Another format's weights once they are fp32. Three rows of a whole panel then take the fewest loads.
template <class Format>
struct Widened : Fp32 {
  static constexpr int kMaxRows = 3;
  using Input = typename Format::Input;
};

template <class Format>
inline constexpr bool kIsWidened = false;
template <class Format>
inline constexpr bool kIsWidened<Widened<Format>> = true;

// Groups of packed weights, whose lines are dealt out to the planes in turn.
template <class Format>
struct Groups {
  static constexpr int kRounds = Format::kWords / Format::kNumPlanes;  // of one group

  uint8_t* lines;
  Spacing spacing;
  const uint8_t* table = nullptr;

  SPECDEC_INLINE uint8_t* line(int index) const {
    return lines + spacing.to_plane(index % Format::kNumPlanes) + index / Format::kNumPlanes * spacing.round;
  }
  SPECDEC_INLINE Lines round(int index) const { return {lines + index * spacing.round, spacing, table}; }
  SPECDEC_INLINE Groups from(int64_t group) const {
    Groups later{lines + group * kRounds * spacing.round, spacing, table};
    if constexpr (kHasTables<Format>) later.table += group * Format::kTableBytes;
    return later;
  }
};

// Floats that have been worked out, or bf16 numbers where they are stored.
struct Scales {
  const void* values;
  bool are_bf16;

  template <int Vectors>
  SPECDEC_INLINE void read(int first, F32 (&out)[Vectors]) const {
    if (are_bf16) {
      const uint16_t* stored = static_cast<const uint16_t*>(values) + first;
      __builtin_prefetch(stored + kFactorBytesAhead / sizeof(*stored));
      for (int v = 0; v < Vectors; ++v) out[v] = load_bf16(stored + v * kLanes);
    } else {
      for (int v = 0; v < Vectors; ++v) out[v] = load<F32>(static_cast<const float*>(values) + first + v * kLanes);
    }
  }
};

template <class Format>
struct Product {
  Groups<Format> weights;
  int groups;
  const typename Format::Input* inputs;  // [group][row]
  int inputs_per_group;
  float* sums;                     // [row][kPanel], added to
  Scales scales = {};              // [group][Format::kScales][kPanel]
  const float* offsets = nullptr;  // [group][kPanel], if there are any
};

// Spreads the reads for a later block evenly over the arithmetic of this one.
struct Prefetcher {
  const uint8_t* next;
  Spacing spacing;
};

// One that moves on by `line_bytes` for each line that is multiplied.
template <class Format>
SPECDEC_INLINE Prefetcher spread(const uint8_t* upcoming, const Spacing& stored, int line_bytes) {
  const Spacing in_order{line_bytes, Format::kNumPlanes * line_bytes};
  const Spacing side_by_side{stored.plane, line_bytes, stored.fifth_plane};
  return {upcoming, stored.is_one_stream() ? in_order : side_by_side};
}

// The next `line_bytes` of each plane.
SPECDEC_INLINE void fetch_round(const uint8_t* first, const Spacing& spacing, int line_bytes) {
  SPECDEC_UNROLL
  for (int plane = 0; plane < kPlanes; ++plane) fetch(first + spacing.to_plane(plane), line_bytes);
}

// Short tiles are wide, so that enough independent sums hide the instructions' latency.
template <class Format>
constexpr int tile_vectors(int rows) {
  return std::min(kPanel / kLanes, rows == 1 ? 8 : rows == 2 || kRegisters == 32 || kIsWidened<Format> ? 4 : 2);
}

// The channels of a group that share a scale: all of them, or the half of this number.
template <class Format, bool Fetches, int Rows, int Vectors>
SPECDEC_INLINE void multiply_part(const Groups<Format>& weights, int part, int column, const typename Format::Input* inputs,
                                  typename Format::Sum (&sums)[Rows][Vectors], Prefetcher& prefetcher) {
  constexpr int kPartSteps = Format::kSteps / std::max(1, Format::kScales);
  const uint8_t* x = reinterpret_cast<const uint8_t*>(inputs) + 4 * part * kPartSteps;
  int rounds = Groups<Format>::kRounds;
  if (rounds > 1) asm("" : "+r"(rounds));  // hidden, or GCC unrolls two rounds and runs out of registers
  if (rounds < 1) __builtin_unreachable();
  for (int round = 0; round < rounds; ++round) {
    Lines lines = weights.round(round);  // GCC would keep a const one in memory
    SPECDEC_UNROLL
    for (int step = part * kPartSteps; step < (part + 1) * kPartSteps; ++step, x += 4) {
      const int plane = step * Format::kNumPlanes / Format::kSteps;
      if (Fetches && step * Format::kNumPlanes % Format::kSteps < Format::kNumPlanes)  // the plane's first step
        fetch(prefetcher.next + prefetcher.spacing.to_plane(plane), Vectors * sizeof(U32));
      if constexpr (kPairsRows<Format, Rows>) {
        if (step % 2) multiply_row_pairs<Format>(lines, step - 1, column, x - 4, sums);
        continue;
      }
      if constexpr (kIsWidened<Format>) {  // it has registers for a step's activations, but not for its weights
        U32 activations[Rows];
        for (int row = 0; row < Rows; ++row) activations[row] = load_operand(x + row * sizeof(*inputs));
        SPECDEC_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          const U32 own = Format::unpack(lines, step, column + v * kLanes);
          for (int row = 0; row < Rows; ++row) sums[row][v] = Format::multiply(sums[row][v], own, activations[row]);
        }
        continue;
      }
      U32 unpacked[Vectors];
      SPECDEC_UNROLL
      for (int v = 0; v < Vectors; ++v) unpacked[v] = Format::unpack(lines, step, column + v * kLanes);
      SPECDEC_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const U32 activations = load_operand(x + row * sizeof(*inputs));
        SPECDEC_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          sums[row][v] = Format::multiply(sums[row][v], unpacked[v], activations);
          if constexpr (Format::kScales > 0 || kLanes == 4) pin(sums[row][v]);
        }
      }
      // Where registers are short, reloading the words is cheaper than keeping them. Looking them up again is dearer, so
      // it waits until the sums leave no choice.
      const bool is_crowded = kRegisters == 16 && Rows * Vectors > (step % 2 ? 8 : 10);
      if (kLanes < 16 && (!kHasTables<Format> || is_crowded)) asm volatile("" ::: "memory");
    }
    if ((part + 1) * kPartSteps == Format::kSteps) prefetcher.next += prefetcher.spacing.round;
  }
}

// Calls `visit(row, vector, where its sums lie)`.
template <int Rows, int Vectors>
SPECDEC_INLINE void for_each_vector(float* sums, auto visit) {
  SPECDEC_UNROLL
  for (int row = 0; row < Rows; ++row) {
    SPECDEC_UNROLL
    for (int v = 0; v < Vectors; ++v) visit(row, v, sums + row * kPanel + v * kLanes);
  }
}

// An offset is the same for a group's channels, so it multiplies their sum.
template <class Format, int Rows, int Vectors>
SPECDEC_INLINE void subtract_offsets(const Product<Format>& product, int column) {
  F32 totals[Rows][Vectors] = {};
  for (int group = 0; group < product.groups; ++group) {
    const auto* inputs = product.inputs + group * product.inputs_per_group;
    const float* offsets = product.offsets + group * kPanel + column;
    for_each_vector<Rows, Vectors>(product.sums, [&](int row, int v, float*) {
      totals[row][v] = fma(load<F32>(offsets + v * kLanes), splat(inputs[row].total), totals[row][v]);
    });
  }
  for_each_vector<Rows, Vectors>(product.sums + column,
                                 [&](int row, int v, float* out) { store(out, load<F32>(out) - totals[row][v]); });
}

template <class Format, int Rows, bool Fetches = true>
__attribute__((noinline)) void multiply_tile(const Product<Format>& shared_product, Prefetcher& shared_prefetcher) {
  constexpr int kVectors = tile_vectors<Format>(Rows);
  const Product<Format> product = shared_product;
  Prefetcher prefetcher = shared_prefetcher;
  if (product.groups < 1) __builtin_unreachable();
#pragma GCC unroll 1
  for (int sweep = 0; sweep < kPanel / (kVectors * kLanes); ++sweep) {
    const int column = sweep * kVectors * kLanes;
    Groups<Format> weights = product.weights;
    const typename Format::Input* inputs = product.inputs;
    const auto each = [&](auto visit) __attribute__((always_inline)) {
      for_each_vector<Rows, kVectors>(product.sums + column, visit);
    };
    typename Format::Sum sums[Rows][kVectors];
    if constexpr (Format::kScales == 0) {
      each([&](int row, int v, float* out) { sums[row][v] = load<F32>(out); });
      transpose_row_pairs<Format>(sums);
      for (int group = 0; group < product.groups; ++group, weights = weights.from(1), inputs += product.inputs_per_group)
        multiply_part<Format, Fetches>(weights, 0, column, inputs, sums, prefetcher);
      transpose_row_pairs<Format>(sums);
      each([&](int row, int v, float* out) { store(out, sums[row][v]); });
    } else {
      int first_scale = column;
      constexpr bool kHoldsTotals = kLanes == 16;  // in registers
      F32 totals[Rows][kVectors];
      if (kHoldsTotals) each([&](int row, int v, float* out) { totals[row][v] = load<F32>(out); });
      for (int group = 0; group < product.groups; ++group, weights = weights.from(1), inputs += product.inputs_per_group) {
        SPECDEC_UNROLL
        for (int part = 0; part < Format::kScales; ++part, first_scale += kPanel) {
          each([&](int row, int v, float*) { sums[row][v] = typename Format::Sum(splat_word(inputs[row].corrections + part)); });
          transpose_row_pairs<Format>(sums);
          multiply_part<Format, Fetches>(weights, part, column, inputs, sums, prefetcher);
          transpose_row_pairs<Format>(sums);
          F32 own_scales[kVectors];
          product.scales.read(first_scale, own_scales);
          // Inlined any later, it would keep `sums` in memory.
          each([&](int row, int v, float* out) __attribute__((always_inline)) {
            const F32 total = kHoldsTotals ? totals[row][v] : load<F32>(out);
            totals[row][v] = fma(Format::total(sums[row][v], inputs[row]), own_scales[v] * inputs[row].scale, total);
            if (!kHoldsTotals) store(out, totals[row][v]);
          });
        }
      }
      if (kHoldsTotals) each([&](int row, int v, float* out) { store(out, totals[row][v]); });
      if (product.offsets) subtract_offsets<Format, Rows, kVectors>(product, column);
    }
  }
  shared_prefetcher.next = prefetcher.next;  // and no more, or GCC holds the rest in a vector register that the sums need
}

template <class Format, int Rows = Format::kMaxRows>
SPECDEC_INLINE void multiply_tile_of(int rows, const Product<Format>& product, Prefetcher& prefetcher) {
  if (rows == Rows) return multiply_tile<Format, Rows>(product, prefetcher);
  if constexpr (Rows > 1) multiply_tile_of<Format, Rows - 1>(rows, product, prefetcher);
}

// Has full tiles share one widening of 16-bit weights, which stay in the L1 cache.
template <class Format>
void multiply_widened(const Product<Format>& product, int tiles) {
  using Wide = Widened<Format>;
  static_assert(Format::kMaxRows % Wide::kMaxRows == 0);
  constexpr int kGroupsAtOnce = 4;
  alignas(64) uint8_t lines[kGroupsAtOnce * Wide::kWords][kLineBytes];
  const int stride = product.inputs_per_group;
  Prefetcher idle{};
  for (int first = 0; first < product.groups; first += kGroupsAtOnce) {
    const int groups = std::min(kGroupsAtOnce, product.groups - first);
    for (int round = 0; round < groups * Groups<Format>::kRounds; ++round) {
      Lines packed = product.weights.from(first).round(round);
      SPECDEC_UNROLL
      for (int step = 0; step < Format::kSteps; ++step)
        for (int column = 0; column < kPanel; column += kLanes)
          store(lines[round * Format::kSteps + step] + 4 * column, Format::unpack(packed, step, column));
    }
    for (int row = 0; row < tiles * Format::kMaxRows; row += Wide::kMaxRows)
      multiply_tile<Wide, Wide::kMaxRows, false>(
          {{lines[0], kLinesInOrder}, groups, product.inputs + first * stride + row, stride, product.sums + row * kPanel}, idle);
  }
}

// Cuts the rows into tiles, once for all the blocks that they are multiplied by.
//
// The first tiles are of even height, and share the fetching. A tile of floats has no load to spare for that, and
// three of them give the memory time enough. So any others are full, and fetch nothing.
template <class Format>
class Tiling {
 public:
  // It fetches `line_bytes` for each line that it multiplies.
  explicit Tiling(int rows, int line_bytes = kLineBytes)
      : tiles_(ceil_div(rows, Format::kMaxRows)), fetching_(kSparesLoads ? std::min(tiles_, 3) : tiles_) {
    rows -= (tiles_ - fetching_) * Format::kMaxRows;
    height_ = rows / fetching_, taller_ = rows % fetching_;
    const auto sweeps = [](int height) { return kPanel / (tile_vectors<Format>(height) * kLanes); };
    prefetch_stride_ = ceil_div(line_bytes, taller_ * sweeps(height_ + 1) + (fetching_ - taller_) * sweeps(height_));
  }

  // While it multiplies, fetches as many groups, starting at `upcoming`.
  SPECDEC_INLINE void multiply(Product<Format> product, const uint8_t* upcoming, const Spacing& stored) const {
    Prefetcher prefetcher = spread<Format>(upcoming, stored, prefetch_stride_);
    for (int tile = 0; tile < tiles_; ++tile) {
      const int rows = tile < fetching_ ? height_ + (tile < taller_) : Format::kMaxRows;
      if constexpr (kSparesLoads && kLanes == 8 && std::is_base_of_v<Floats<2>, Format>)
        if (tile >= fetching_ && tiles_ - tile >= kTilesWorthWidening) return multiply_widened(product, tiles_ - tile);
      if (tile < fetching_) multiply_tile_of<Format>(rows, product, prefetcher);
      else multiply_tile<Format, Format::kMaxRows, !kSparesLoads>(product, prefetcher);
      product.inputs += rows;
      product.sums += rows * kPanel;
    }
  }

 private:
  static constexpr int kTilesWorthWidening = 8;  // with AVX2, whose registers barely hold a tile that widens for itself
  static constexpr bool kSparesLoads = Format::kScales == 0 && !kHasTables<Format>;

  int tiles_, fetching_, height_, taller_, prefetch_stride_;
};

}  // namespace specdec::SPECDEC_ISA
