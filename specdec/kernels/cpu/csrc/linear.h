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
constexpr int kRowsWorthABand = 24, kGroupsWorthAPart = 8;

// Weights are fetched a block ahead. Where rows are so few that they wait for the memory, Zen 3 reads up to a tenth
// faster at half the distance.
constexpr int fetched_groups(int usual, int rows) { return kLanes == 8 && rows <= 3 ? ceil_div(usual, 2) : usual; }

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
  if (op.addend)
    for (int i = 0; i < count; ++i) sums[i] += op.addend[int64_t(row) * op.matrix.outputs + first + i];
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
  const Groups<Format> all{matrix.planes, matrix.spacing, matrix.codebook ? matrix.codebook->low : nullptr};
  return all.from(int64_t(panel) * matrix.groups);
}

// The floats that `encode_row` works in: the row as it is stored, and if that is another order, as it came.
inline int row_room(const Matrix& matrix) { return (matrix.order ? 2 : 1) * matrix.groups * kGroup; }

// Puts a row's groups from `begin` to `end` into `inputs`, whose groups lie `stride` apart.
template <class Format>
void encode_row(const Linear& op, int row, int begin, int end, float* x, typename Format::Input* inputs, int stride) {
  const Matrix& matrix = op.matrix;
  const float* source = op.x + int64_t(row) * matrix.inputs;
  if (matrix.order) {
    float* normalized = x + matrix.groups * kGroup;
    normalize(source, matrix.inputs, op.norm, normalized);
    for (int i = begin * kGroup; i < end * kGroup; ++i) x[i] = matrix.order[i] < 0 ? 0 : normalized[matrix.order[i]];
  } else {
    normalize(source, matrix.inputs, op.norm, x, begin * kGroup, end * kGroup);
  }
  for (int group = begin; group < end; ++group) {
    if (matrix.rotated) rotate_group(x + group * kGroup);
    Format::encode(x + group * kGroup, matrix.encoding, inputs[group * stride]);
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

  // The usual scales need no working out, and a tile that widens them itself is about 5% faster.
  SPECDEC_INLINE Scales read_for_tile(const Matrix& matrix, int panel, int group, int count) {
    const auto& [first, second] = matrix.scale;
    const bool has_one_for_each_part = Format::kScales << first.span_bits == kGroup && first.count == matrix.groups * Format::kScales;
    if (Format::kScales > 0 && first.type == FactorType::kBf16 && has_one_for_each_part && !second.values && !matrix.offset[0].values)
      return {first.values + (int64_t(panel) * first.count + group * Format::kScales) * kPanel * sizeof(uint16_t), true};
    read(matrix, panel, group, count);
    return {scales, false};
  }
};

// What to fetch during the block that starts at this group of the whole matrix.
template <class Format>
const uint8_t* upcoming_lines(const Matrix& matrix, int64_t group, int block_groups) {
  const Groups<Format> all = panel_of<Format>(matrix, 0);
  if (!std::is_same_v<Format, Nibbles<8>> || !matrix.spacing.is_one_stream()) return all.from(group + block_groups).lines;
  // Split bytes are two streams, so it fetches a long run of the high nibbles, and then the same run of the low ones.
  constexpr int kRunGroups = 64;
  const int64_t within = group % kRunGroups, next_run = group - within + kRunGroups;
  if (2 * within < kRunGroups) return all.from(next_run + 2 * within).lines;
  return all.from(next_run + 2 * within - kRunGroups).lines + matrix.spacing.fifth_plane;
}

// Each tile puts the weights together for itself, unless the tiles are so many that they gain by sharing a copy in the
// L1 cache. The matrix unit needs that copy, and so do Arm's tiles without bfdot, which have no registers to spare.
inline void multiply_compressed_panel(const Matrix& matrix, int panel, const Bf16::Input* inputs, int stride, int rows, float* sums) {
  constexpr int kBlockGroups = kBlockBytes / kExpandedBytes;
  constexpr int kMaxDirectTiles = kLanes == 16 ? 3 : kLanes == 4 && std::is_base_of_v<Floats<2>, Bf16> ? 0 : 1;
  constexpr int kMaxDirectRows = kChannelsPerInstruction<Bf16> < kGroup ? kMaxDirectTiles * Compressed::kMaxRows : 0;
  const Tiling<Bf16> tiling(rows, Expander::kBytesLeftPerLine);
  const Tiling<Compressed> direct(rows);
  const int groups_ahead = fetched_groups(Expander::kGroupsAhead, rows);
  Expander expander(matrix, panel);
  alignas(64) uint8_t expanded[kBlockBytes];
  add_in_pairs(matrix.leaves, rows * kPanel, sums, [&](int begin, int end, float* leaf) {
    for (int group = begin, count; group < end; group += count) {
      count = std::min(kBlockGroups, end - group);
      if (kMaxDirectRows > 0 && rows <= kMaxDirectRows) {
        if ((count = std::min({groups_ahead, end - group, expander.groups_before_an_escape()})) > 0) {
          const Product<Compressed> product{expander.take(count), count, inputs + group * stride, stride, leaf};
          direct.multiply(product, product.weights.from(groups_ahead).lines, matrix.spacing);
          continue;
        }
        count = 1;  // the group with the escape
      }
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
  // Offsets are taken off block by block, so their blocks must not follow the rows.
  const int block_groups = offsets ? kBlockGroups : fetched_groups(kBlockGroups, rows);
  add_in_pairs(matrix.leaves, rows * kPanel, sums, [&](int begin, int end, float* leaf) {
    for (int group = begin; group < end; group += block_groups) {
      const int count = std::min(block_groups, end - group);
      const Scales scales = factors.read_for_tile(matrix, panel, group, count);
      const uint8_t* upcoming = upcoming_lines<Format>(matrix, int64_t(panel) * matrix.groups + group, block_groups);
      const Product<Format> product{weights.from(group), count, inputs + group * stride, stride, leaf, scales, offsets};
      tiling.multiply(product, upcoming, matrix.spacing);
    }
  });
}

template <class Format>
void linear_as(const Linear& op, Runtime& runtime) {
  using Input = typename Format::Input;
  const int groups = op.matrix.groups, panels = ceil_div(op.matrix.outputs, kPanel);
  // Where the panels are too few for the threads, the rows are cut into more bands, and then the leaves into parts.
  const int wanted = ceil_div(runtime.enough_tasks(), panels);
  const int band_rows = ceil_div(op.rows, std::max(ceil_div(op.rows, kRowsPerTask), std::min(wanted, op.rows / kRowsWorthABand)));
  const int bands = ceil_div(op.rows, band_rows), size = band_rows * kPanel;
  // As [band][group][row]. With all the rows between two groups, those would often fall into the same cache sets.
  Input* inputs = runtime.shared.reserve<Input>(size_t(bands) * groups * band_rows);
  const auto inputs_of = [&](int row) { return inputs + int64_t(row - row % band_rows) * groups + row % band_rows; };

  const int least_groups = kChannelsWorthATask / (kGroup * std::min(op.rows, kRowsPerEncoding));
  runtime.for_each_run(ceil_div(op.rows, kRowsPerEncoding) * groups, least_groups, [&](int begin, int end, Scratch& scratch) {
    float* x = scratch.reserve<float>(row_room(op.matrix));
    for (int row = begin / groups * kRowsPerEncoding; row < std::min(op.rows, ceil_div(end, groups) * kRowsPerEncoding); ++row) {
      const int passed = row / kRowsPerEncoding * groups;
      encode_row<Format>(op, row, std::max(0, begin - passed), std::min(groups, end - passed), x, inputs_of(row), band_rows);
    }
  });

  const int parts = std::bit_floor<unsigned>(std::max(1, std::min({wanted / bands, op.matrix.leaves.count, groups / kGroupsWorthAPart})));
  float* handed_over = parts > 1 ? runtime.between.reserve<float>(size_t(bands) * panels * parts * size) : nullptr;
  if (parts > 1) runtime.arrivals.reserve(bands * panels);
  runtime.parallel_for(bands * panels * parts, [&](int task, Scratch&) {
    const int tile = task / parts, panel = tile % panels, first_row = tile / panels * band_rows;
    const int rows = std::min(band_rows, op.rows - first_row);
    alignas(64) float sums[kSumsPerTask];
    if (parts == 1) {
      multiply_panel<Format>(op.matrix, panel, inputs_of(first_row), band_rows, rows, sums);
    } else {
      Matrix part = op.matrix;
      part.leaves = subtree(op.matrix.leaves, task % parts, parts);
      multiply_panel<Format>(part, panel, inputs_of(first_row), band_rows, rows, sums);
      std::copy_n(sums, rows * kPanel, handed_over + task * size);
      if (!runtime.arrivals.is_last(tile, parts)) return;
      add_in_pairs({parts, {0, 1, 2, 3, 4, 5, 6, 7, 8}}, rows * kPanel, sums,
                   [&](int index, int, float* leaf) { std::copy_n(handed_over + (tile * parts + index) * size, rows * kPanel, leaf); });
    }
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
