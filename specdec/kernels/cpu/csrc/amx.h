// tile.h's bf16 product on Intel's matrix unit, where one instruction multiplies 16 rows by a group of 16 outputs.
//
// The unit rounds a group's sum in its own way, but alike for any number of rows. So even one row goes through it.
// Integers stay on the vector unit: each group has its own scale, and fetching the sums to apply it costs all the gain.
#pragma once

#include "tile.h"

#if defined(__AMX_BF16__)

namespace specdec::SPECDEC_ISA {

constexpr int kAmxRows = 16, kAmxRowBytes = 64;

template <>
inline constexpr int kChannelsPerInstruction<Bf16> = kGroup;

// The unit's registers. The rows come in an upper and a lower tile, and a panel in a left and a right half.
enum Register { kUpperLeft, kUpperRight, kLowerLeft, kLowerRight, kUpperInputs, kLowerInputs, kLeftWeights, kRightWeights };

// Fits the registers to at most two tiles of rows, so that they touch no memory past the last.
inline void shape_registers(int rows) {
  struct alignas(64) Shapes {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t widths[16] = {};
    uint8_t heights[16] = {};
  } wanted, current;
  std::fill_n(wanted.widths, kRightWeights + 1, kAmxRowBytes);
  std::fill_n(wanted.heights, kRightWeights + 1, kAmxRows);
  if (rows < kAmxRows)
    for (Register upper : {kUpperLeft, kUpperRight, kUpperInputs}) wanted.heights[upper] = rows;
  if (rows > kAmxRows)
    for (Register lower : {kLowerLeft, kLowerRight, kLowerInputs}) wanted.heights[lower] = rows - kAmxRows;
  // Setting them takes ten times as long as asking. A note of the last shapes would miss those that torch sets.
  asm volatile("sttilecfg %0" : "=m"(current));
  if (std::memcmp(&wanted, &current, sizeof(Shapes)) != 0) asm volatile("ldtilecfg %0" ::"m"(wanted));
}

// GCC's intrinsics take no template arguments, and hide from the compiler that they touch memory.
template <Register Target>
SPECDEC_INLINE void load_register(const void* source, int64_t stride) {
  asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(source), "r"(stride), "n"(int(Target)) : "memory");
}

template <Register Source>
SPECDEC_INLINE void store_register(void* target, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(target), "r"(stride), "n"(int(Source)) : "memory");
}

template <Register Sums, Register Inputs, Register Weights>
SPECDEC_INLINE void multiply_registers() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"n"(int(Sums)), "n"(int(Inputs)), "n"(int(Weights)));
}

template <>
class Tiling<Bf16> {
 public:
  explicit Tiling(int rows, int line_bytes = kLineBytes)
      : rows_(rows), prefetch_stride_(ceil_div(line_bytes, ceil_div(rows, kRowsPerSweep))) {}

  SPECDEC_INLINE void multiply(Product<Bf16> product, const uint8_t* upcoming, const Spacing& stored) const {
    Prefetcher prefetcher = spread<Bf16>(upcoming, stored, prefetch_stride_);
    for (int row = 0; row < rows_; row += kRowsPerSweep) {
      const int rows = std::min(rows_ - row, kRowsPerSweep);
      shape_registers(rows);
      multiply_tiles(product, rows > kAmxRows, prefetcher);
      product.inputs += rows;
      product.sums += rows * kPanel;
    }
  }

 private:
  static constexpr int kRowsPerSweep = 2 * kAmxRows;

  SPECDEC_INLINE void multiply_tiles(const Product<Bf16>& product, bool has_lower, Prefetcher& prefetcher) const {
    float *upper = product.sums, *lower = upper + kAmxRows * kPanel;
    load_register<kUpperLeft>(upper, kLineBytes);
    load_register<kUpperRight>(upper + kLanes, kLineBytes);
    if (has_lower) {
      load_register<kLowerLeft>(lower, kLineBytes);
      load_register<kLowerRight>(lower + kLanes, kLineBytes);
    }
    for (int group = 0; group < product.groups; ++group) {
      const Bf16::Input* inputs = product.inputs + group * product.inputs_per_group;
      load_register<kUpperInputs>(inputs, sizeof(*inputs));
      load_weights(product.weights.from(group));
      multiply_registers<kUpperLeft, kUpperInputs, kLeftWeights>();
      multiply_registers<kUpperRight, kUpperInputs, kRightWeights>();
      if (has_lower) {
        load_register<kLowerInputs>(inputs + kAmxRows, sizeof(*inputs));
        multiply_registers<kLowerLeft, kLowerInputs, kLeftWeights>();
        multiply_registers<kLowerRight, kLowerInputs, kRightWeights>();
      }
      for (int round = 0; round < Groups<Bf16>::kRounds; ++round, prefetcher.next += prefetcher.spacing.round)
        fetch_round(prefetcher.next, prefetcher.spacing, prefetch_stride_);
    }
    store_register<kUpperLeft>(upper, kLineBytes);
    store_register<kUpperRight>(upper + kLanes, kLineBytes);
    if (has_lower) {
      store_register<kLowerLeft>(lower, kLineBytes);
      store_register<kLowerRight>(lower + kLanes, kLineBytes);
    }
  }

  // A register's lines must lie evenly apart, which those of four planes do not.
  static SPECDEC_INLINE void load_weights(const Groups<Bf16>& weights) {
    alignas(64) uint8_t gathered[Bf16::kWords][kLineBytes];
    const uint8_t* lines = weights.lines;
    if (!weights.spacing.is_one_stream()) {
      for (int line = 0; line < Bf16::kWords; ++line) std::memcpy(gathered[line], weights.line(line), kLineBytes);
      lines = gathered[0];
    }
    load_register<kLeftWeights>(lines, kLineBytes);
    load_register<kRightWeights>(lines + kAmxRowBytes, kLineBytes);
  }

  int rows_, prefetch_stride_;
};

}  // namespace specdec::SPECDEC_ISA

#endif
