// How each precision multiplies a vector of packed weight words by one row's activations.
//
// A group of a panel is kWords lines of kPanel 32-bit words, with a bfloat16 scale per output if it
// is quantised. A word holds kParts runs of channels. A format supplies:
//   Input, encode   one row's activations for one group, and how to make them from floats, in `bits` bits
//   unpack          a part of a word, ready to multiply; done once for all rows
//   multiply        adds that part's products to a running sum
//   kMaxRows        the tallest tile whose sums stay in registers
#pragma once

#include "ops.h"
#include "simd.h"

namespace specdec::SPECDEC_ISA {

constexpr int kLineBytes = 4 * kPanel;
constexpr int kGroupVectors = kGroup / kLanes;

// Weights of one or two to a word, times fp32 activations.
template <int Parts>
struct Floats {
  static constexpr bool kQuantized = false;
  static constexpr int kWords = kGroup / Parts, kParts = Parts, kMaxRows = kLanes == 16 ? 12 : 6;
  using Sum = F32;
  struct Input {
    float values[kGroup];
  };

  static SPECDEC_INLINE void encode(const float* x, int, Input& input) {
    for (int i = 0; i < kGroup; i += kLanes) {
      const F32 v = load<F32>(x + i);
      store(input.values + i, Parts == 1 ? v : round_to_bf16(v));
    }
  }
  static SPECDEC_INLINE U32 unpack(U32 word, int part, const Codebook*) {
    return Parts == 1 ? word : part == 0 ? word << 16 : word & 0xffff0000;
  }
  static SPECDEC_INLINE Sum multiply(Sum sum, U32 weights, U32 x) { return fma(F32(weights), F32(x), sum); }
};

using Fp32 = Floats<1>;

#if defined(__AVX512BF16__)
struct Bf16 {
  static constexpr bool kQuantized = false;
  static constexpr int kWords = kGroup / 2, kParts = 1, kMaxRows = 12;
  using Sum = F32;
  struct Input {
    uint16_t values[kGroup];
  };

  static SPECDEC_INLINE void encode(const float* x, int, Input& input) {
    store(input.values, _mm512_cvtne2ps_pbh(load<__m512>(x + kLanes), load<__m512>(x)));
  }
  static SPECDEC_INLINE U32 unpack(U32 word, int, const Codebook*) { return word; }
  static SPECDEC_INLINE Sum multiply(Sum sum, U32 weights, U32 x) {
    return F32(_mm512_dpbf16_ps(__m512(sum), __m512bh(weights), __m512bh(x)));
  }
};
#else
using Bf16 = Floats<2>;
#endif

// Activations as integers with a scale. `unpack` yields weights that are too large by Bias, because
// the byte instructions want one side unsigned; a sum starts from `correction`, which takes that out again.
template <class Code, int Bias>
struct Integers {
  static constexpr bool kQuantized = true;
  static constexpr int kMaxRows = kLanes == 16 ? 8 : kLanes == 8 ? 6 : 4;
  struct Input {
    Code values[kGroup];
    float scale;
    int32_t correction;
  };

  static SPECDEC_INLINE void encode(const float* x, int bits, Input& input) {
    F32 peaks{};
    for (int i = 0; i < kGroup; i += kLanes) peaks = max(peaks, abs(load<F32>(x + i)));
    input.scale = max_lane(peaks) / float((1 << (bits - 1)) - 1);
    const float divisor = input.scale > 0 ? input.scale : 1;
    int32_t codes[kGroup];
    I32 total{};
    for (int i = 0; i < kGroup; i += kLanes) {
      const I32 rounded = round_to_int(load<F32>(x + i) / divisor);
      store(codes + i, rounded);
      total += rounded;
    }
    for (int i = 0; i < kGroup; ++i) input.values[i] = Code(codes[i]);
    input.correction = -Bias * sum_lanes(total);
  }
};

// 4-bit weights times bf16 activations, which int16 holds to within 2^-16 of the group's peak and
// multiplies twice as fast as fp32.
struct W4A16 : Integers<int16_t, 8> {
  static constexpr int kWords = 4, kParts = 4;
  using Sum = I32;

  static SPECDEC_INLINE void encode(const float* x, int bits, Input& input) {
    constexpr int kChannelOrder[8] = {0, 2, 4, 6, 1, 3, 5, 7};  // as `unpack` meets them
    float ordered[kGroup];
    for (int i = 0; i < kGroup; ++i) ordered[i] = x[i / 8 * 8 + kChannelOrder[i % 8]];
    if (bits == 16)
      for (int i = 0; i < kGroup; i += kLanes) store(ordered + i, round_to_bf16(load<F32>(ordered + i)));
    Integers::encode(ordered, bits, input);
  }
  static SPECDEC_INLINE U32 unpack(U32 word, int part, const Codebook*) { return word >> 4 * part & 0x000f000f; }
  static SPECDEC_INLINE Sum multiply(Sum sum, U32 weights, U32 x) { return dot_pairs(sum, weights, x); }
  static SPECDEC_INLINE I32 total(Sum sum) { return sum; }
};

// The same, with nibbles that index a codebook.
struct Indexed : W4A16 {
  static SPECDEC_INLINE void encode(const float* x, int bits, Input& input) {
    W4A16::encode(x, bits, input);
    input.correction = 0;
  }
  static SPECDEC_INLINE U32 unpack(U32 word, int part, const Codebook* codebook) {
    const U32 indices = W4A16::unpack(word, part, codebook);
    return U32(U16(look_up(codebook->low, indices)) + (U16(look_up(codebook->high, indices)) << 8));
  }
};

// Per 16-bit lane, the sum of two byte products; `a` holds values up to 127, `b` from -127.
SPECDEC_INLINE I16 dot_bytes(U32 a, U32 b) {
#if defined(__AVX2__) && !defined(__AVX512VNNI__)
  return I16(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
#else
  return (I16(a) << 8 >> 8) * (I16(b) << 8 >> 8) + (I16(a) >> 8) * (I16(b) >> 8);
#endif
}

SPECDEC_INLINE I32 add_pairs(I32 sum, I16 pairs) { return dot_pairs(sum, U32(pairs), U32{} + 0x00010001); }

#if defined(__AVX512VNNI__)

template <int Bias>
struct Vnni : Integers<int8_t, Bias> {
  using Sum = I32;
  static SPECDEC_INLINE Sum multiply(Sum sum, U32 weights, U32 x) {
    return I32(_mm512_dpbusd_epi32(__m512i(sum), __m512i(weights), __m512i(x)));
  }
  static SPECDEC_INLINE I32 total(Sum sum) { return sum; }
};

struct W8A8 : Vnni<128> {
  static constexpr int kWords = 8, kParts = 1;
  static SPECDEC_INLINE U32 unpack(U32 word, int, const Codebook*) { return word ^ 0x80808080; }
};

using NibbleProducts = Vnni<8>;

#else

struct W8A8 : Integers<int8_t, 0> {
  static constexpr int kWords = 8, kParts = 1;
  using Sum = I32;

  static SPECDEC_INLINE U32 unpack(U32 word, int, const Codebook*) { return word; }
  static SPECDEC_INLINE Sum multiply(Sum sum, U32 weights, U32 x) {
#if defined(__AVX2__)
    // Biased weights would saturate 16 bits, so their signs move to the activations instead.
    x = U32(_mm256_sign_epi8(__m256i(x), __m256i(weights)));
    weights = U32(_mm256_abs_epi8(__m256i(weights)));
#endif
    return add_pairs(sum, dot_bytes(weights, x));
  }
  static SPECDEC_INLINE I32 total(Sum sum) { return sum; }
};

// A lane gathers 16 products of at most 15 * 127 in a group, so 16 bits suffice until its end.
struct NibbleProducts : Integers<int8_t, 8> {
  using Sum = I16;

  // Each half of a word has its own sum, and so its own correction.
  static SPECDEC_INLINE void encode(const float* x, int bits, Input& input) {
    Integers::encode(x, bits, input);
    I16 halves{};
    for (int i = 0; i < kGroup; i += sizeof(U32)) halves += dot_bytes(U32{} + 0x08080808, load<U32>(input.values + i));
    input.correction = fold(U32(-halves), [](U32 a, U32 b) { return U32(I16(a) + I16(b)); });
  }
  static SPECDEC_INLINE Sum multiply(Sum sum, U32 weights, U32 x) { return sum + dot_bytes(weights, x); }
  static SPECDEC_INLINE I32 total(Sum sum) { return add_pairs(I32{}, sum); }
};

#endif

// Also w4a4: no processor here multiplies narrower activations any faster.
struct W4A8 : NibbleProducts {
  static constexpr int kWords = 4, kParts = 2;
  static SPECDEC_INLINE U32 unpack(U32 word, int part, const Codebook*) { return word >> 4 * part & 0x0f0f0f0f; }
};

}  // namespace specdec::SPECDEC_ISA
