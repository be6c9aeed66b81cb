// Matrix products, fused with the normalisation before them and the bias, gate or residual after.
#pragma once

#include "elementwise.h"
#include "norm.h"
#include "tile.h"

namespace specdec::SPECDEC_ISA {

constexpr int kBlockBytes = 8192;  // of weights, kept in the L1 cache while every row tile uses them
constexpr int kRowsPerTask = 144;  // their sums share that cache
constexpr int kRowsPerEncoding = 4;

// The orthonormal Hadamard transform. Five rounds of sums and differences of neighbours make it up.
inline void rotate_group(float* x) {
  float halves[kGroup];
  for (int width = 1; width < kGroup; width *= 2) {
    for (int i = 0; i < kGroup / 2; ++i) {
      halves[i] = x[2 * i] + x[2 * i + 1];
      halves[i + kGroup / 2] = x[2 * i] - x[2 * i + 1];
    }
    std::copy_n(halves, kGroup, x);
  }
  for (int i = 0; i < kGroup; ++i) x[i] *= float(1 / std::sqrt(double(kGroup)));
}

inline void write_outputs(const Linear& op, int row, int panel, float* sums) {
  int first = panel * kPanel, count = std::min(kPanel, op.matrix.outputs - first), width = op.matrix.outputs;
  if (op.bias)
    for (int i = 0; i < count; ++i) sums[i] += op.bias[first + i];
  if (op.gated) {
    float gates[kPanel / 2], ups[kPanel / 2];
    for (int i = 0; i < kPanel / 2; ++i) gates[i] = sums[2 * i], ups[i] = sums[2 * i + 1];
    for (int i = 0; i < kPanel / 2; i += kLanes) {
      const F32 limit = splat(op.activation.limit);
      const F32 up = max(-limit, min(limit, load<F32>(ups + i))) + op.activation.up_offset;
      store(sums + i, activate(load<F32>(gates + i), op.activation) * up);
    }
    first /= 2, count /= 2, width /= 2;
  }
  float* out = op.out + int64_t(row) * width + first;
  for (int i = 0; i < count; ++i) out[i] = op.accumulate ? out[i] + sums[i] * op.scale : sums[i] * op.scale;
}

template <class Format>
Groups<Format> panel_of(const Matrix& matrix, int panel) {
  const Groups<Format> all{matrix.planes, matrix.plane_stride, matrix.scales, matrix.codebook ? &*matrix.codebook : nullptr};
  return all.from(int64_t(panel) * ceil_div(matrix.inputs, kGroup));
}

// Puts a row of `op.x` into `inputs`, whose groups lie `stride` apart. `x` is room for the row.
template <class Format>
void encode_row(const Linear& op, int row, float* x, typename Format::Input* inputs, int stride) {
  normalize(op.x + int64_t(row) * op.matrix.inputs, op.matrix.inputs, op.norm, x);
  for (int group = 0, groups = ceil_div(op.matrix.inputs, kGroup); group < groups; ++group, inputs += stride) {
    if (op.matrix.rotated) rotate_group(x + group * kGroup);
    Format::encode(x + group * kGroup, op.matrix.activation_bits, *inputs);
    if constexpr (std::is_same_v<Format, Indexed>) inputs->scale /= op.matrix.codebook->unit;
  }
}

// A panel times at most kRowsPerTask rows. `sums` is [row][kPanel].
template <class Format>
void multiply_panel(const Matrix& matrix, int panel, const typename Format::Input* inputs, int stride, int rows, float* sums) {
  constexpr int kBlockGroups = kBlockBytes / (Format::kWords * kLineBytes);
  const int groups = ceil_div(matrix.inputs, kGroup);
  const Tiling<Format> tiling(rows);
  const Groups<Format> weights = panel_of<Format>(matrix, panel);
  std::fill_n(sums, rows * kPanel, 0.0f);
  for (int group = 0; group < groups; group += kBlockGroups) {
    const int count = std::min(kBlockGroups, groups - group);
    tiling.multiply({weights.from(group), count, inputs + group * stride, stride, sums}, kBlockGroups);
  }
}

template <class Format>
void linear_as(const Linear& op, Runtime& runtime) {
  using Input = typename Format::Input;
  const int groups = ceil_div(op.matrix.inputs, kGroup), panels = ceil_div(op.matrix.outputs, kPanel);
  Input* inputs = runtime.shared.reserve<Input>(size_t(groups) * op.rows);

  runtime.parallel_for(ceil_div(op.rows, kRowsPerEncoding), [&](int task, Scratch& scratch) {
    float* x = scratch.reserve<float>(groups * kGroup);
    for (int row = task * kRowsPerEncoding; row < std::min(op.rows, (task + 1) * kRowsPerEncoding); ++row)
      encode_row<Format>(op, row, x, inputs + row, op.rows);
  });

  const int bands = ceil_div(op.rows, kRowsPerTask), band_rows = ceil_div(op.rows, bands);
  runtime.parallel_for(bands * panels, [&](int task, Scratch&) {
    const int panel = task % panels, first_row = task / panels * band_rows;
    const int rows = std::min(band_rows, op.rows - first_row);
    alignas(64) float sums[kRowsPerTask * kPanel];
    multiply_panel<Format>(op.matrix, panel, inputs + first_row, op.rows, rows, sums);
    for (int row = 0; row < rows; ++row) write_outputs(op, first_row + row, panel, sums + row * kPanel);
  });
}

template <class Visit>
void with_format(const Matrix& matrix, Visit visit) {
  if (matrix.weight_bits == 32) return visit(Fp32{});
  if (matrix.weight_bits == 16) return visit(Bf16{});
  if (matrix.weight_bits == 8) return visit(W8A8{});
  if (matrix.codebook) return visit(Indexed{});
  return matrix.activation_bits == 16 ? visit(W4A16{}) : visit(W4A8{});
}

inline void linear(const Linear& op, Runtime& runtime) {
  with_format(op.matrix, [&]<class Format>(Format) { linear_as<Format>(op, runtime); });
}

// One weight of a packed group, of 8 bits or more.
template <class Format>
float weight_at(const Groups<Format>& group, int output, int channel) {
  constexpr int kChannelsPerWord = kGroup / Format::kWords;
  const auto widen = [](const void* bf16) { return __builtin_bit_cast(float, uint32_t(load<uint16_t>(bf16)) << 16); };
  const uint8_t* word = group.line(channel / kChannelsPerWord) + 4 * output;
  const int index = channel % kChannelsPerWord;
  if constexpr (kChannelsPerWord == 1) return load<float>(word);
  if constexpr (kChannelsPerWord == 2) return widen(word + 2 * index);
  return int8_t(word[index]) * widen(group.scales + output);
}

inline void embed(const Embed& op, Runtime&) {
  with_format(op.matrix, [&]<class Format>(Format) {
    const int width = op.matrix.inputs;
    for (int row = 0; row < op.rows; ++row) {
      const int token = op.token_ids[row];
      const Groups<Format> panel = panel_of<Format>(op.matrix, token / kPanel);
      for (int i = 0; i < width; ++i)
        op.out[int64_t(row) * width + i] = weight_at(panel.from(i / kGroup), token % kPanel, i % kGroup);
    }
  });
}

}  // namespace specdec::SPECDEC_ISA
