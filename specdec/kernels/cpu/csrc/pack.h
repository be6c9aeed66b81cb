// Converts, quantises and lays out weights in one pass. kernels/cpu/packing.py has the layout, and the
// numbers are those of `quantize_weights` in kernels/quantization.py, bit for bit.
//
// A tile is one group of kLanes rows. It is transposed as it is read, so that each lane is one output.
#pragma once

#include "ops.h"
#include "simd.h"

namespace specdec::SPECDEC_ISA {

// One group of each of a tile's rows, as words. Whatever lies past the matrix's edges is zero.
template <int kWords>
SPECDEC_INLINE void read_words(const SourceRow* rows, int group, int row_bytes, U32 (&words)[kWords]) {
  constexpr int kBytes = 4 * kWords;
  const int offset = group * kBytes, available = row_bytes - offset;
  alignas(64) uint8_t padded[kLanes][kBytes];
  const uint8_t* starts[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) {
    const uint8_t* row = rows[lane].values;
    if (row && available >= kBytes) {
      starts[lane] = row + offset;
      __builtin_prefetch(starts[lane] + 4 * kBytes);
    } else {
      std::memset(padded[lane], 0, kBytes);
      if (row) std::memcpy(padded[lane], row + offset, available);
      starts[lane] = padded[lane];
    }
  }
  for (int first = 0; first < kWords; first += kLanes) {
    const int count = std::min(kLanes, kWords);
    U32 square[kLanes] = {};
    SPECDEC_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) std::memcpy(&square[lane], starts[lane] + 4 * first, 4 * count);
    transpose(square);
    std::copy_n(square, count, words + first);
  }
}

template <int kSourceBits>
SPECDEC_INLINE void widen(const U32 (&words)[kSourceBits], F32 (&channels)[kGroup]) {
  for (int i = 0; i < kGroup; ++i) {
    if constexpr (kSourceBits == 32) channels[i] = F32(words[i]);
    else channels[i] = F32(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
  }
}

// In the high half of each lane. Rounding alone could carry a NaN over into a number.
SPECDEC_INLINE U32 bf16_bits(F32 v) { return v == v ? U32(round_to_bf16(v)) : U32{} + 0x7fc00000; }

// The channel of the largest magnitude: the negative one of a tie, and a NaN before any number.
SPECDEC_INLINE F32 peak_of(const F32 (&channels)[kGroup]) {
  U32 best{};
  for (F32 channel : channels) {
    const U32 sign_last = U32(channel) << 1 | U32(channel) >> 31;
    best = sign_last > best ? sign_last : best;
  }
  return F32(best >> 1 | best << 31);
}

// Gives the codes as bytes, four channels to a word, and returns the scales.
template <int kBits>
SPECDEC_INLINE U32 quantize_tile(const F32 (&channels)[kGroup], U32 (&codes)[kGroup / 4]) {
  constexpr float kSmallest = kBits == 4 ? -8 : -127, kLargest = kBits == 4 ? 7 : 127;
  const U32 scales = bf16_bits(peak_of(channels) / kSmallest);
  const F32 divisor = F32(scales) == 0.0f ? splat(1) : F32(scales);
  for (int word = 0; word < kGroup / 4; ++word) {
    U32 bytes{};
    SPECDEC_UNROLL
    for (int byte = 0; byte < 4; ++byte) {
      const I32 code = round_to_int(channels[4 * word + byte] / divisor);
      const I32 raised = code < int(kSmallest) ? I32{} + int(kSmallest) : code;
      const I32 clamped = raised > int(kLargest) ? I32{} + int(kLargest) : raised;
      bytes |= (U32(clamped) & 0xff) << 8 * byte;
    }
    codes[word] = bytes;
  }
  return scales >> 16;
}

// A group takes as many words as a weight takes bits. Sources of 8 bits are codes, and bring their scales.
template <int kSourceBits, int kBits>
SPECDEC_INLINE void pack_tile(const Matrix& matrix, const SourceRow* rows, int group, uint8_t* first_line, uint16_t* scales) {
  const auto write = [&](int line, U32 words) {
    store(first_line + line % kPlanes * matrix.plane_stride + line / kPlanes * 4 * kPanel, words);
  };
  U32 words[kSourceBits];
  const int channels_per_row = kSourceBits == 8 ? ceil_div(matrix.inputs, kGroup) * kGroup : matrix.inputs;
  read_words(rows, group, channels_per_row * (kSourceBits / 8), words);

  if constexpr (kBits > 8 && kBits == kSourceBits) {
    for (int line = 0; line < kBits; ++line) write(line, words[line]);
  } else if constexpr (kBits > 8) {
    F32 channels[kGroup];
    widen(words, channels);
    for (int line = 0; line < kBits; ++line) {
      if constexpr (kBits == 32) write(line, U32(channels[line]));
      else write(line, bf16_bits(channels[2 * line]) >> 16 | bf16_bits(channels[2 * line + 1]));
    }
  } else {
    U32 codes[kGroup / 4];
    if constexpr (kSourceBits == 8) {
      std::copy_n(words, kGroup / 4, codes);
      for (int lane = 0; lane < kLanes; ++lane) scales[lane] = rows[lane].values ? rows[lane].scales[group] : 0;
    } else {
      F32 channels[kGroup];
      widen(words, channels);
      const U32 found = quantize_tile<kBits>(channels, codes);
      for (int lane = 0; lane < kLanes; ++lane) scales[lane] = rows[lane].values ? found[lane] : 0;
    }
    const auto plus_8 = [](U32 bytes) { return (bytes ^ 0x08080808) & 0x0f0f0f0f; };
    for (int line = 0; line < kBits; ++line) {
      if constexpr (kBits == 8) write(line, codes[line]);
      else write(line, plus_8(codes[2 * line]) | plus_8(codes[2 * line + 1]) << 4);
    }
  }
}

template <int kSourceBits, int kBits>
void pack_as(const Pack& op, Runtime& runtime) {
  constexpr int kGroupBytes = kPanel * kGroup * kBits / 8 / kPlanes;  // in each plane
  const int groups = ceil_div(op.matrix.inputs, kGroup);
  runtime.parallel_for(op.panels, [&](int panel, Scratch&) {
    const SourceRow* rows = op.rows + int64_t(panel) * kPanel;
    for (int group = 0; group < groups; ++group) {
      const int64_t index = int64_t(op.first_panel + panel) * groups + group;
      for (int output = 0; output < kPanel; output += kLanes) {
        uint16_t* scales = kBits <= 8 ? op.matrix.scales + index * kPanel + output : nullptr;
        pack_tile<kSourceBits, kBits>(op.matrix, rows + output, group, op.matrix.planes + index * kGroupBytes + 4 * output, scales);
      }
    }
  });
}

template <int kSourceBits>
void pack_from(const Pack& op, Runtime& runtime) {
  if (op.matrix.weight_bits == 4) return pack_as<kSourceBits, 4>(op, runtime);
  if (op.matrix.weight_bits == 8) return pack_as<kSourceBits, 8>(op, runtime);
  if constexpr (kSourceBits > 8) {
    if (op.matrix.weight_bits == 16) return pack_as<kSourceBits, 16>(op, runtime);
    return pack_as<kSourceBits, 32>(op, runtime);
  }
}

inline void pack(const Pack& op, Runtime& runtime) {
  if (op.source_bits == 32) return pack_from<32>(op, runtime);
  if (op.source_bits == 16) return pack_from<16>(op, runtime);
  return pack_from<8>(op, runtime);
}

}  // namespace specdec::SPECDEC_ISA
