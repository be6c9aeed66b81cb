// How each layout of kernels/formats.py multiplies a vector of packed weights by one row's activations.
//
// A group of a panel is kWords lines of kPanel 32-bit words, dealt out to kNumPlanes regions. A *round* takes one line
// of each region, in kSteps steps, and a step multiplies four bytes of activations. A format supplies:
//   Input, encode   one row's activations for one group, and how to make them from floats
//   unpack          a step's weights, ready to multiply; done once for all rows
//   multiply        adds that step's products to a running sum
//   multiply_pairs  where the processor has it, the same for two steps of two rows: see row_pairs.h
//   kScales         how many scales a group has for each output: none, one, or one for each half
//   kMaxRows        the tallest tile whose sums stay in registers
#pragma once

#include "ops.h"
#include "simd.h"

namespace specdec::SPECDEC_ISA {

constexpr int kLineBytes = 4 * kPanel;
constexpr int kGroupVectors = kGroup / kLanes;

// The lines of one round.
struct Lines {
  const uint8_t* first;
  Spacing spacing;
  const uint8_t* table;  // that nibbles index, in the formats that have one

  SPECDEC_INLINE const uint8_t* in_plane(int plane) const { return first + spacing.to_plane(plane); }
  SPECDEC_INLINE U32 words(int plane, int column) const { return load<U32>(in_plane(plane) + 4 * column); }
};

// Weights of `Bytes` bytes that are widened to fp32, times fp32 activations.
template <int Bytes>
struct Floats {
  static constexpr int kScales = 0, kNumPlanes = kPlanes, kWords = 8 * Bytes, kSteps = 4 * kPlanes / Bytes;
  static constexpr int kMaxRows = kLanes == 16 ? 12 : 6;
  using Sum = F32;
  struct Input {
    float values[kGroup];
  };

  static SPECDEC_INLINE void encode(const float* x, const Encoding&, auto& input) {
    for (int i = 0; i < kGroup; i += kLanes) {
      const F32 v = load<F32>(x + i);
      store(input.values + i, Bytes == 4 ? v : round_to_bf16(v));
    }
  }
  static SPECDEC_INLINE Sum multiply(Sum sum, U32 weights, U32 x) {
#if defined(__AVX2__)
    // Given the choice, GCC takes the forms that overwrite a factor, and then copies and spills the sums.
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
    return sum;
#else
    return fma_operand(F32(weights), x, sum);
#endif
  }
};

struct Fp32 : Floats<4> {
  static SPECDEC_INLINE U32 unpack(const Lines& lines, int step, int column) { return lines.words(step, column); }
};

struct Fp16 : Floats<2> {
  static SPECDEC_INLINE U32 unpack(const Lines& lines, int step, int column) {
    return U32(from_fp16(load<Halves>(lines.in_plane(step / 2) + 2 * (step % 2 * kPanel + column))));
  }
};

// E4M3's bits, moved into fp16's places, stand for 1 / kFp8Unit of its value.
struct Fp8 : Floats<1> {
  static constexpr int kScales = 1, kMaxRows = kLanes == 16 ? 6 : 4;
  struct Input {
    float values[kGroup], scale, total;
    int32_t corrections[1];
  };

  static SPECDEC_INLINE void encode(const float* x, const Encoding& encoding, Input& input) {
    Floats::encode(x, encoding, input);
    input.scale = kFp8Unit, input.total = 0, input.corrections[0] = 0;
  }
  static SPECDEC_INLINE U32 unpack(const Lines& lines, int step, int column) {
    const Halves extended = load_signed_bytes(lines.in_plane(step / 4) + step % 4 * kPanel + column);
    return U32(from_fp16(extended << 7 & 0xbf80));
  }
  static SPECDEC_INLINE F32 total(Sum sum, const auto&) { return sum; }
};

// The first or second bf16 number of each word, as fp32.
SPECDEC_INLINE U32 widen_half(U32 pairs, int half) { return half ? pairs & 0xffff0000 : pairs << 16; }

#if defined(__AVX512BF16__)
struct Bf16 {
  static constexpr int kScales = 0, kNumPlanes = kPlanes, kWords = kGroup / 2, kSteps = kPlanes, kMaxRows = 12;
  using Sum = F32;
  struct Input {
    uint16_t values[kGroup];
  };

  static SPECDEC_INLINE void encode(const float* x, const Encoding&, Input& input) {
    store(input.values, _mm512_cvtne2ps_pbh(load<__m512>(x + kLanes), load<__m512>(x)));
  }
  static SPECDEC_INLINE U32 unpack(const Lines& lines, int step, int column) { return lines.words(step, column); }
  static SPECDEC_INLINE Sum multiply(Sum sum, U32 weights, U32 x) {
    return F32(_mm512_dpbf16_ps(__m512(sum), __m512bh(weights), __m512bh(x)));
  }
};
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
struct Bf16 {
  static constexpr int kScales = 0, kNumPlanes = kPlanes, kWords = kGroup / 2, kSteps = kPlanes, kMaxRows = 6;
  using Sum = F32;
  struct Input {
    uint16_t values[kGroup];
  };

  static SPECDEC_INLINE void encode(const float* x, const Encoding&, Input& input) {
    for (int i = 0; i < kGroup; i += kLanes) store(input.values + i, vcvt_bf16_f32(load<F32>(x + i)));
  }
  static SPECDEC_INLINE U32 unpack(const Lines& lines, int step, int column) { return lines.words(step, column); }
  static SPECDEC_INLINE Sum multiply(Sum sum, U32 weights, U32 x) {
    return vbfdotq_laneq_f32(sum, bfloat16x8_t(weights), bfloat16x8_t(x), 0);
  }
  static SPECDEC_INLINE Sum multiply_pairs(Sum sums, U32 weights, U32 x) {
    return vbfmmlaq_f32(sums, bfloat16x8_t(x), bfloat16x8_t(weights));
  }
};
#else
struct Bf16 : Floats<2> {
  static SPECDEC_INLINE U32 unpack(const Lines& lines, int step, int column) {
    return widen_half(lines.words(step / 2, column), step % 2);
  }
};
#endif

// Activations as integers with a scale. `unpack` yields codes that are too large by Bias, because the byte
// instructions want one side unsigned. A sum starts from a correction, which takes that out and puts the center in.
template <class Code, int Bias, int Scales = 1>
struct Integers {
  static constexpr int kScales = Scales, kBias = Bias;
  static constexpr int kMaxRows = kLanes >= 8 ? 6 : 4;
  struct Input {
    Code values[kGroup];
    float scale;
    float total;  // of the activations, which an offset multiplies
    int32_t corrections[Scales];
  };

  static SPECDEC_INLINE void encode(const float* x, const Encoding& encoding, Input& input) {
    F32 peaks{};
    for (int i = 0; i < kGroup; i += kLanes) peaks = max(peaks, abs(load<F32>(x + i)));
    const float scale = max_lane(peaks) / float((1 << (encoding.bits - 1)) - 1);
    const float divisor = scale > 0 ? scale : 1;
    int32_t codes[kGroup];
    I32 totals[Scales] = {};
    for (int i = 0; i < kGroup; i += kLanes) {
      const I32 rounded = round_to_int(load<F32>(x + i) / divisor);
      store(codes + i, rounded);
      totals[i * Scales / kGroup] += rounded;
    }
    for (int i = 0; i < kGroup; ++i) input.values[i] = Code(codes[i]);
    int32_t total = 0;
    for (int part = 0; part < Scales; ++part) {
      const int32_t part_total = sum_lanes(totals[part]);
      input.corrections[part] = int32_t(std::lrint(encoding.center * part_total)) - Bias * part_total;
      total += part_total;
    }
    input.scale = scale * encoding.unit;
    input.total = scale * total;
  }
};

// 4-bit weights times bf16 activations, which int16 holds to within 2^-16 of the group's peak and
// multiplies twice as fast as fp32.
template <int Bias>
struct NibblesByPairs : Integers<int16_t, Bias> {
  static constexpr int kNumPlanes = kPlanes, kWords = 4, kSteps = 16;
  using Sum = I32;

  static SPECDEC_INLINE void encode(const float* x, const Encoding& encoding, auto& input) {
    constexpr int kChannelOrder[8] = {0, 2, 4, 6, 1, 3, 5, 7};  // as `unpack` meets them
    float ordered[kGroup];
    for (int i = 0; i < kGroup; ++i) ordered[i] = x[i / 8 * 8 + kChannelOrder[i % 8]];
    if (encoding.bits == 16)
      for (int i = 0; i < kGroup; i += kLanes) store(ordered + i, round_to_bf16(load<F32>(ordered + i)));
    Integers<int16_t, Bias>::encode(ordered, encoding, input);
  }
  static SPECDEC_INLINE U32 unpack(const Lines& lines, int step, int column) {
    return lines.words(step / 4, column) >> 4 * (step % 4) & 0x000f000f;
  }
  static SPECDEC_INLINE Sum multiply(Sum sum, U32 weights, U32 x) { return dot_pairs(sum, weights, x); }
  static SPECDEC_INLINE F32 total(Sum sum, const auto&) { return to_float(sum); }
};

using W4A16 = NibblesByPairs<8>;

// The same, with nibbles that index a codebook.
struct Indexed : NibblesByPairs<0> {
  static SPECDEC_INLINE U32 unpack(const Lines& lines, int step, int column) {
    const U32 indices = NibblesByPairs::unpack(lines, step, column);
    return U32(U16(look_up(lines.table, indices)) + (U16(look_up(lines.table + sizeof(Codebook::low), indices)) << 8));
  }
};

// Codes of `Bits` bits, one to a byte, times activations of 8 bits or fewer: no processor here multiplies narrower ones
// any faster. `from_unsigned` takes codes that count from zero.
#if defined(__AVX512VNNI__)

template <int Bits, int Scales>
struct ByteProducts : Integers<int8_t, 1 << (Bits - 1), Scales> {
  using Sum = I32;
  static SPECDEC_INLINE U32 from_unsigned(U32 codes) { return codes; }
  static SPECDEC_INLINE Sum multiply(Sum sum, U32 weights, U32 x) {
    return I32(_mm512_dpbusd_epi32(__m512i(sum), __m512i(weights), __m512i(x)));
  }
  static SPECDEC_INLINE F32 total(Sum sum, const auto&) { return to_float(sum); }
};

#elif defined(__ARM_FEATURE_DOTPROD)

template <int Bits, int Scales>
struct ByteProducts : Integers<int8_t, Bits == 8 ? 0 : 1 << (Bits - 1), Scales> {
  static constexpr int kMaxRows = 6;
  using Sum = I32;
  static SPECDEC_INLINE U32 from_unsigned(U32 codes) { return Bits == 8 ? codes ^ 0x80808080 : codes; }
  static SPECDEC_INLINE Sum multiply(Sum sum, U32 weights, U32 x) { return vdotq_laneq_s32(sum, int8x16_t(weights), int8x16_t(x), 0); }
#if defined(__ARM_FEATURE_MATMUL_INT8)
  static SPECDEC_INLINE Sum multiply_pairs(Sum sums, U32 weights, U32 x) { return vmmlaq_s32(sums, int8x16_t(x), int8x16_t(weights)); }
#endif
  static SPECDEC_INLINE F32 total(Sum sum, const auto&) { return to_float(sum); }
};

#else

// Per 16-bit lane, the sum of two byte products; `a` holds values up to 128, `b` from -127.
SPECDEC_INLINE I16 dot_bytes(U32 a, U32 b) {
#if defined(__AVX512F__)
  return I16(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return I16(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
#else
  return (I16(a) << 8 >> 8) * (I16(b) << 8 >> 8) + (I16(a) >> 8) * (I16(b) >> 8);
#endif
}

SPECDEC_INLINE I32 add_pairs(I32 sum, I16 pairs) { return dot_pairs(sum, U32(pairs), U32{} + 0x00010001); }

template <int Bits, int Scales>
struct ByteProducts : Integers<int8_t, Bits == 8 ? 0 : 1 << (Bits - 1), Scales> {
  using Sum = I32;
  static SPECDEC_INLINE U32 from_unsigned(U32 codes) { return Bits == 8 ? codes ^ 0x80808080 : codes; }
  static SPECDEC_INLINE Sum multiply(Sum sum, U32 weights, U32 x) {
    // Biased weights of 8 bits would saturate 16, so their signs move to the activations instead.
    if constexpr (Bits == 8) {
#if defined(__AVX512F__)
      x = U32(_mm512_mask_sub_epi8(__m512i(x), _mm512_movepi8_mask(__m512i(weights)), __m512i{}, __m512i(x)));
      weights = U32(_mm512_abs_epi8(__m512i(weights)));
#elif defined(__AVX2__)
      x = U32(_mm256_sign_epi8(__m256i(x), __m256i(weights)));
      weights = U32(_mm256_abs_epi8(__m256i(weights)));
#endif
    }
    return add_pairs(sum, dot_bytes(weights, x));
  }
  static SPECDEC_INLINE F32 total(Sum sum, const auto&) { return to_float(sum); }
};

// Each half of a word has its own sum of 16 products, which is widened only at the group's end.
template <int Bias>
struct HalfWordSums : Integers<int8_t, Bias> {
  using Sum = U16;
  static SPECDEC_INLINE U32 from_unsigned(U32 codes) { return codes; }
  static SPECDEC_INLINE Sum multiply(Sum sum, U32 weights, U32 x) { return sum + U16(dot_bytes(weights, x)); }
};

// The lower half takes the whole correction. With it, its sum is at most 32 * 8 * 127.
template <>
struct ByteProducts<4, 1> : HalfWordSums<8> {
  static SPECDEC_INLINE void encode(const float* x, const Encoding& encoding, Input& input) {
    Integers::encode(x, encoding, input);
    input.corrections[0] &= 0xffff;
  }
  static SPECDEC_INLINE F32 total(Sum sum, const Input&) { return to_float(add_pairs(I32{}, I16(sum))); }
};

// Each half takes out its own bias, which leaves at most 16 * 16 * 127. The center has to wait for the widening.
template <>
struct ByteProducts<5, 1> : HalfWordSums<16> {
  struct Input : Integers::Input {
    int32_t centering;
  };

  static SPECDEC_INLINE void encode(const float* x, const Encoding& encoding, Input& input) {
    Integers::encode(x, encoding, input);
    uint32_t halves = 0;  // of the activations, each raised by 128
    for (int i = 0; i < kGroup; i += 4) {
      const uint32_t raised = load<uint32_t>(input.values + i) ^ 0x80808080;
      halves += (raised & 0x00ff00ff) + (raised >> 8 & 0x00ff00ff);
    }
    const int lower = int(halves & 0xffff) - 16 * 128, upper = int(halves >> 16) - 16 * 128;
    input.centering = input.corrections[0] + kBias * (lower + upper);
    input.corrections[0] = (-kBias * lower & 0xffff) | -kBias * upper << 16;
  }
  static SPECDEC_INLINE F32 total(Sum sum, const Input& input) { return to_float(add_pairs(I32(splat_word(&input.centering)), I16(sum))); }
};

#endif

struct Bytes : ByteProducts<8, 1> {
  static constexpr int kNumPlanes = 8, kWords = 8, kSteps = 8;
  static SPECDEC_INLINE U32 unpack(const Lines& lines, int step, int column) {
    return from_unsigned(lines.words(step, column) ^ 0x80808080);
  }
};

// Each code's highest four bits lie in the first four planes, and its others in as many more.
// Six bits come with a scale for each half of a group, as llama.cpp's Q6_K has.
template <int Bits>
struct Nibbles : ByteProducts<Bits, Bits == 6 ? 2 : 1> {
  static constexpr int kNumPlanes = Bits, kWords = Bits, kSteps = 8, kLowBits = Bits - 4;
  static constexpr int kMaxRows = kLanes == 4 && kLowBits ? 4 : Nibbles::ByteProducts::kMaxRows;  // masks take registers

  static SPECDEC_INLINE U32 unpack(const Lines& lines, int step, int column) {
    const U32 highs = lines.words(step / 2, column);
    U32 codes = (step % 2 ? highs >> (4 - kLowBits) : highs << kLowBits) & (0x0f0f0f0fu << kLowBits);
    if constexpr (kLowBits > 0) {
      const U32 lows = lines.words(4 + step * kLowBits / 8, column) >> (step * kLowBits % 8);
      codes |= lows & (0x01010101u * ((1 << kLowBits) - 1));
    }
    return Nibbles::from_unsigned(codes);
  }
};

}  // namespace specdec::SPECDEC_ISA
