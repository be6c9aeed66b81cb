// Converts, quantises and lays out weights in one pass. kernels/cpu/packing.py has the layout, and the
// numbers are those of `quantize_weights` in kernels/quantization.py, bit for bit.
//
// A tile is one group of kLanes rows. It is transposed as it is read, so that each lane is one output.
#pragma once

#include "compressed.h"
#include "ops.h"
#include "simd.h"

namespace specdec::SPECDEC_ISA {

constexpr float kPeakCodes[] = {-8, -7, -7.25, -7.5, -7.75, -8.25, -8.5, -8.75};

// One group of each of a tile's rows, as words. Whatever lies past the matrix's edges is zero.
template <int kWords>
SPECDEC_INLINE void read_words(const SourceRow* rows, int group, int row_bytes, U32 (&words)[kWords]) {
  constexpr int kBytes = 4 * kWords;
  const int offset = group * kBytes, available = row_bytes - offset;
  alignas(64) uint8_t padded[kLanes][kBytes];
  const uint8_t* starts[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) {
    const uint8_t* row = rows[lane];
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

template <int kBits>
SPECDEC_INLINE F32 nearest_codes(F32 weights, F32 scales) {
  constexpr float kLargest = (1 << (kBits - 1)) - 1, kSmallest = kBits == 8 ? -127 : -kLargest - 1;
  const F32 exact = weights / (scales == 0.0f ? splat(1) : scales);
  return min(max(exact, splat(kSmallest)), splat(kLargest)) + kRounder - kRounder;
}

// `_clip_scales` of kernels/quantization.py.
SPECDEC_INLINE F32 clip_scales(const F32 (&channels)[kGroup], F32 peaks) {
  F32 best_scales{}, best_errors{};
  for (float peak_code : kPeakCodes) {
    const F32 scales = F32(bf16_bits(peaks / peak_code));
    F32 errors[kGroup];
    for (int i = 0; i < kGroup; ++i) {
      const F32 miss = (nearest_codes<4>(channels[i], scales) * scales - channels[i]) * channels[i];
      errors[i] = miss * miss;
    }
    SPECDEC_UNROLL
    for (int width = kGroup / 2; width > 0; width /= 2)
      for (int i = 0; i < width; ++i) errors[i] += errors[i + width];
    const I32 is_better = peak_code == kPeakCodes[0] ? I32{} - 1 : errors[0] < best_errors;
    best_scales = is_better ? scales : best_scales;
    best_errors = is_better ? errors[0] : best_errors;
  }
  return best_scales;
}

// Gives the codes as bytes, four channels to a word, and returns the scales.
template <int kBits>
SPECDEC_INLINE U32 quantize_tile(const F32 (&channels)[kGroup], U32 (&codes)[kGroup / 4]) {
  const F32 peaks = peak_of(channels);
  const F32 scales = kBits == 4 ? clip_scales(channels, peaks) : F32(bf16_bits(peaks / (kBits == 5 ? -16.0f : -127.0f)));
  for (int word = 0; word < kGroup / 4; ++word) {
    U32 bytes{};
    SPECDEC_UNROLL
    for (int byte = 0; byte < 4; ++byte)
      bytes |= (U32(round_to_int(nearest_codes<kBits>(channels[4 * word + byte], scales))) & 0xff) << 8 * byte;
    codes[word] = bytes;
  }
  return U32(scales) >> 16;
}

// The lines of `Nibbles`, from signed codes.
SPECDEC_INLINE void split_codes(const U32 (&codes)[kGroup / 4], int bits, U32 (&lines)[kGroup / 4]) {
  const int low_bits = bits - 4;
  const auto in_every_byte = [](uint32_t value) { return value * 0x01010101; };
  std::fill_n(lines, kGroup / 4, U32{});
  for (int step = 0; step < kGroup / 4; ++step) {
    const U32 from_zero = codes[step] ^ in_every_byte(1 << (bits - 1));
    lines[step / 2] |= (from_zero >> low_bits & in_every_byte(15)) << 4 * (step % 2);
    lines[4 + step * low_bits / 8] |= (from_zero & in_every_byte((1 << low_bits) - 1)) << step * low_bits % 8;
  }
}

// A group takes as many words as a weight takes bits. Sources of 8 bits are codes, whose scales are laid out already.
template <int kSourceBits>
SPECDEC_INLINE void pack_tile(const Matrix& matrix, const SourceRow* rows, int panel, int group, int output) {
  const int planes = matrix.bits <= 8 ? matrix.bits : kPlanes;
  const int64_t index = int64_t(panel) * matrix.groups + group;
  const auto write = [&](const U32* lines) {
    uint8_t* target = matrix.planes + index * (matrix.bits / planes) * matrix.spacing.round + 4 * output;
    for (int first = 0; first < matrix.bits; first += planes, target += matrix.spacing.round)
      for (int plane = 0; plane < planes; ++plane) store(target + matrix.spacing.to_plane(plane), lines[first + plane]);
  };
  U32 words[kSourceBits], codes[kGroup / 4];
  read_words(rows, group, matrix.inputs * (kSourceBits / 8), words);

  if constexpr (kSourceBits == 8) {
    std::copy_n(words, kGroup / 4, codes);
  } else {
    if (matrix.bits == kSourceBits) return write(words);
    F32 channels[kGroup];
    widen(words, channels);
    if (matrix.bits > 8) {
      U32 lines[kGroup];
      for (int line = 0; line < matrix.bits; ++line)
        lines[line] = matrix.bits == 32 ? U32(channels[line]) : bf16_bits(channels[2 * line]) >> 16 | bf16_bits(channels[2 * line + 1]);
      return write(lines);
    }
    const U32 found = matrix.bits == 4   ? quantize_tile<4>(channels, codes)
                      : matrix.bits == 5 ? quantize_tile<5>(channels, codes)
                                         : quantize_tile<8>(channels, codes);
    uint16_t* scales = reinterpret_cast<uint16_t*>(matrix.scale[0].values) + index * kPanel + output;
    for (int lane = 0; lane < kLanes; ++lane) scales[lane] = rows[lane] ? found[lane] : 0;
  }
  if (matrix.layout == Layout::kBytes) return write(codes);
  U32 lines[kGroup / 4];
  split_codes(codes, matrix.bits, lines);
  write(lines);
}

template <int kSourceBits>
void pack_panel(const Matrix& matrix, const SourceRow* rows, int panel) {
  for (int group = 0; group < matrix.groups; ++group)
    for (int output = 0; output < kPanel; output += kLanes) pack_tile<kSourceBits>(matrix, rows + output, panel, group, output);
}

template <int kSourceBits>
void pack_from(const Pack& op, Runtime& runtime) {
  runtime.parallel_for(op.panels, [&](int panel, Scratch& scratch) {
    const SourceRow* rows = op.rows + int64_t(panel) * kPanel;
    if (!op.matrix.high_bytes.tables) return pack_panel<kSourceBits>(op.matrix, rows, op.first_panel + panel);
    Matrix expanded = op.matrix;
    expanded.planes = scratch.reserve<uint8_t>(size_t(expanded.groups) * kExpandedBytes);
    expanded.spacing = kLinesInOrder;
    pack_panel<kSourceBits>(expanded, rows, 0);
    compress_panel(expanded.planes, op.matrix, op.first_panel + panel, op.escapes[panel]);
  });
}

inline void pack(const Pack& op, Runtime& runtime) {
  if (op.source_bits == 32) return pack_from<32>(op, runtime);
  if (op.source_bits == 16) return pack_from<16>(op, runtime);
  return pack_from<8>(op, runtime);
}

}  // namespace specdec::SPECDEC_ISA
