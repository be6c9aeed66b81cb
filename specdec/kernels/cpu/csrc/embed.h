// Looks up rows of a packed matrix, so that a tied embedding needs no copy of its own.
#pragma once

#include "linear.h"

namespace specdec::SPECDEC_ISA {

// One weight of a packed group, before its scale and offset. The format multiplies floats or bytes.
template <class Format>
float value_at(const Groups<Format>& group, const Encoding& encoding, int output, int channel) {
  constexpr int kPerStep = kGroup / (Groups<Format>::kRounds * Format::kSteps);
  const int step = channel / kPerStep, index = channel % kPerStep, lane = output % kLanes;
  const uint32_t word = Format::unpack(group.round(step / Format::kSteps), step % Format::kSteps, output - lane)[lane];
  if constexpr (kPerStep == 4) return (int8_t((word >> 8 * index) - Format::kBias) + encoding.center) * encoding.unit;
  if constexpr (kPerStep == 2) return __builtin_bit_cast(float, word >> 16 * index << 16);
  return __builtin_bit_cast(float, word) * (std::is_same_v<Format, Fp8> ? kFp8Unit : 1);
}

template <class Format>
void embed_row(const Matrix& matrix, int token, float* out) {
  const int panel = token / kPanel, output = token % kPanel;
  BlockFactors<Format, 1> factors;
  for (int group = 0; group < matrix.groups; ++group) {
    const Groups<Format> weights = panel_of<Format>(matrix, panel).from(group);
    factors.read(matrix, panel, group, 1);
    for (int i = 0; i < std::min(kGroup, matrix.inputs - group * kGroup); ++i) {
      float weight = value_at(weights, matrix.encoding, output, i);
      if (Format::kScales) weight *= factors.scales[i * Format::kScales / kGroup * kPanel + output];
      *out++ = matrix.offset[0].values ? weight - factors.offsets[output] : weight;
    }
  }
}

inline void embed_compressed_row(const Matrix& matrix, int token, float* out) {
  Expander expander(matrix, token / kPanel);
  alignas(64) uint8_t expanded[kExpandedBytes];
  for (int first = 0; first < matrix.inputs; first += kGroup) {
    expander.expand(1, expanded);
    for (int i = 0; i < std::min(kGroup, matrix.inputs - first); ++i)
      out[first + i] = value_at<Bf16>({expanded, kLinesInOrder}, matrix.encoding, token % kPanel, i);
  }
}

inline void embed(const Embed& op, Runtime& runtime) {
  Matrix table = op.matrix;
  table.encoding.bits = 8;  // which picks a format that unpacks to bytes
  with_format(table, [&]<class Format>(Format) {
    const auto look_up_row = table.high_bytes.tables ? embed_compressed_row : embed_row<Format>;
    runtime.parallel_for(op.rows, [&](int row, Scratch&) { look_up_row(table, op.token_ids[row], op.out + int64_t(row) * table.inputs); });
  });
}

}  // namespace specdec::SPECDEC_ISA
