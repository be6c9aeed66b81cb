// Matrix products, fused with the normalisation before them and the bias, gate or residual after.
#pragma once

#include "amx.h"
#include "compressed.h"
#include "elementwise.h"
#include "factors.h"
#include "leaves.h"
#include "norm.h"
#include "tile.h"

namespace specdec::SPECDEC_ISA {

constexpr int kBlockBytes = 8192;  // of weights, kept in the L1 cache while every row tile uses them
constexpr int kRowsPerTask = 144;  // their sums share that cache
constexpr int kSumsPerTask = kOpenSums * kRowsPerTask * kPanel;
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
  int first = panel * kPanel, count = std::min(kPanel, op.matrix.outputs - first);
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
    first /= 2, count /= 2;
  }
  float* out = op.out + row * op.out_stride + first;
  for (int i = 0; i < count; ++i) out[i] = op.accumulate ? out[i] + sums[i] * op.scale : sums[i] * op.scale;
}

template <class Format>
Groups<Format> panel_of(const Matrix& matrix, int panel) {
  const Groups<Format> all{matrix.planes, matrix.spacing, matrix.codebook ? &*matrix.codebook : nullptr};
  return all.from(int64_t(panel) * matrix.groups);
}

// The floats that `encode_row` works in: the row as it is stored, and if that is another order, as it came.
inline int row_room(const Matrix& matrix) { return (matrix.order ? 2 : 1) * matrix.groups * kGroup; }

// Puts a row of `op.x` into `inputs`, whose groups lie `stride` apart.
template <class Format>
void encode_row(const Linear& op, int row, float* x, typename Format::Input* inputs, int stride) {
  const Matrix& matrix = op.matrix;
  const int channels = matrix.groups * kGroup;
  float* normalized = matrix.order ? x + channels : x;
  normalize(op.x + int64_t(row) * matrix.inputs, matrix.inputs, op.norm, normalized);
  if (matrix.order)
    for (int i = 0; i < channels; ++i) x[i] = matrix.order[i] < 0 ? 0 : normalized[matrix.order[i]];
  for (int group = 0; group < matrix.groups; ++group, inputs += stride) {
    if (matrix.rotated) rotate_group(x + group * kGroup);
    Format::encode(x + group * kGroup, matrix.encoding, *inputs);
  }
}

// The scales and offsets of up to `Count` groups of a panel.
template <class Format, int Count>
struct BlockFactors {
  alignas(64) float scales[Count * std::max(1, Format::kScales) * kPanel], offsets[Count * kPanel];

  void read(const Matrix& matrix, int panel, int group, int count) {
    if constexpr (Format::kScales > 0) {
      multiply_out(matrix.scale, {panel, group * kGroup, kGroup / Format::kScales, count * Format::kScales}, scales);
      if (matrix.offset[0].values) multiply_out(matrix.offset, {panel, group * kGroup, kGroup, count}, offsets);
    }
  }
};

// What to fetch during the block that starts at this group of the whole matrix.
template <class Format>
const uint8_t* upcoming_lines(const Matrix& matrix, int64_t group, int block_groups) {
  const Groups<Format> all = panel_of<Format>(matrix, 0);
  if (Format::kNumPlanes < 2 * kPlanes || !matrix.spacing.is_one_stream()) return all.from(group + block_groups).lines;
  // Split bytes are two streams, so it fetches a long run of the high nibbles, and then the same run of the low ones.
  constexpr int kRunGroups = 64;
  const int64_t within = group % kRunGroups, next_run = group - within + kRunGroups;
  if (2 * within < kRunGroups) return all.from(next_run + 2 * within).lines;
  return all.from(next_run + 2 * within - kRunGroups).lines + matrix.spacing.fifth_plane;
}

inline void multiply_compressed_panel(const Matrix& matrix, int panel, const Bf16::Input* inputs, int stride, int rows, float* sums) {
  constexpr int kBlockGroups = kBlockBytes / kExpandedBytes;
  const Tiling<Bf16> tiling(rows, Expander::kBytesLeftPerLine);
  Expander expander(matrix, panel);
  alignas(64) uint8_t expanded[kBlockBytes];
  add_in_pairs(matrix.leaves, rows * kPanel, sums, [&](int begin, int end, float* leaf) {
    for (int group = begin; group < end; group += kBlockGroups) {
      const int count = std::min(kBlockGroups, end - group);
      const uint8_t* upcoming = expander.expand(count, expanded);
      tiling.multiply({{expanded, kLinesInOrder}, count, inputs + group * stride, stride, leaf}, upcoming, matrix.spacing);
    }
  });
}

// A panel times at most kRowsPerTask rows. `sums` has kSumsPerTask floats, and gets [row][kPanel].
template <class Format>
void multiply_panel(const Matrix& matrix, int panel, const typename Format::Input* inputs, int stride, int rows, float* sums) {
  if constexpr (std::is_same_v<Format, Bf16>)
    if (matrix.high_bytes.tables) return multiply_compressed_panel(matrix, panel, inputs, stride, rows, sums);
  constexpr int kBlockGroups = kBlockBytes / (Format::kWords * kLineBytes);
  const Tiling<Format> tiling(rows);
  const Groups<Format> weights = panel_of<Format>(matrix, panel);
  BlockFactors<Format, kBlockGroups> factors;
  const float* offsets = matrix.offset[0].values ? factors.offsets : nullptr;
  add_in_pairs(matrix.leaves, rows * kPanel, sums, [&](int begin, int end, float* leaf) {
    for (int group = begin; group < end; group += kBlockGroups) {
      const int count = std::min(kBlockGroups, end - group);
      factors.read(matrix, panel, group, count);
      const uint8_t* upcoming = upcoming_lines<Format>(matrix, int64_t(panel) * matrix.groups + group, kBlockGroups);
      const Product<Format> product{weights.from(group), count, inputs + group * stride, stride, leaf, factors.scales, offsets};
      tiling.multiply(product, upcoming, matrix.spacing);
    }
  });
}

template <class Format>
void linear_as(const Linear& op, Runtime& runtime) {
  using Input = typename Format::Input;
  const int groups = op.matrix.groups, panels = ceil_div(op.matrix.outputs, kPanel);
  Input* inputs = runtime.shared.reserve<Input>(size_t(groups) * op.rows);

  runtime.parallel_for(ceil_div(op.rows, kRowsPerEncoding), [&](int task, Scratch& scratch) {
    float* x = scratch.reserve<float>(row_room(op.matrix));
    for (int row = task * kRowsPerEncoding; row < std::min(op.rows, (task + 1) * kRowsPerEncoding); ++row)
      encode_row<Format>(op, row, x, inputs + row, op.rows);
  });

  const int bands = ceil_div(op.rows, kRowsPerTask), band_rows = ceil_div(op.rows, bands);
  runtime.parallel_for(bands * panels, [&](int task, Scratch&) {
    const int panel = task % panels, first_row = task / panels * band_rows;
    const int rows = std::min(band_rows, op.rows - first_row);
    alignas(64) float sums[kSumsPerTask];
    multiply_panel<Format>(op.matrix, panel, inputs + first_row, op.rows, rows, sums);
    for (int row = 0; row < rows; ++row) write_outputs(op, first_row + row, panel, sums + row * kPanel);
  });
}

template <class Visit>
void with_format(const Matrix& matrix, Visit visit) {
  if (matrix.layout == Layout::kFp32) return visit(Fp32{});
  if (matrix.layout == Layout::kBf16) return visit(Bf16{});
  if (matrix.layout == Layout::kFp16) return visit(Fp16{});
  if (matrix.layout == Layout::kFp8) return visit(Fp8{});
  if (matrix.layout == Layout::kBytes) return visit(Bytes{});
  if (matrix.bits == 8) return visit(Nibbles<8>{});
  if (matrix.bits == 6) return visit(Nibbles<6>{});
  if (matrix.bits == 5) return visit(Nibbles<5>{});
  if (matrix.codebook) return visit(Indexed{});
  return matrix.encoding.bits == 16 ? visit(W4A16{}) : visit(Nibbles<4>{});
}

inline void linear(const Linear& op, Runtime& runtime) {
  with_format(op.matrix, [&]<class Format>(Format) { linear_as<Format>(op, runtime); });
}

}  // namespace specdec::SPECDEC_ISA
