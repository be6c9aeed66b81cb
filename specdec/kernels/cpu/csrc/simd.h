// Vectors as wide as the target's registers, and the few operations that differ between targets.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define SPECDEC_INLINE inline __attribute__((always_inline))
#define SPECDEC_UNROLL _Pragma("GCC unroll 16")

namespace specdec::SPECDEC_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

using F32 = float __attribute__((vector_size(4 * kLanes)));
using I32 = int32_t __attribute__((vector_size(4 * kLanes)));
using U32 = uint32_t __attribute__((vector_size(4 * kLanes)));
using I16 = int16_t __attribute__((vector_size(4 * kLanes)));
using U16 = uint16_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));  // one for each lane

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

template <class T>
SPECDEC_INLINE T load(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof(T));
  return value;
}

template <class T>
SPECDEC_INLINE void store(void* target, T value) {
  std::memcpy(target, &value, sizeof(T));
}

SPECDEC_INLINE F32 splat(float value) { return value - F32{}; }
SPECDEC_INLINE F32 to_float(I32 v) { return __builtin_convertvector(v, F32); }
SPECDEC_INLINE F32 abs(F32 v) { return F32(U32(v) & 0x7fffffff); }
SPECDEC_INLINE F32 max(F32 a, F32 b) { return a > b ? a : b; }
SPECDEC_INLINE F32 min(F32 a, F32 b) { return a < b ? a : b; }

SPECDEC_INLINE U32 splat_word(const void* source) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return U32(_mm256_set1_ps(load<float>(source)));  // the integer form is a little slower on Zen
#else
  return U32{} + load<uint32_t>(source);
#endif
}

// The word that every lane is multiplied by. Arm's products read it from the first lane, and filling the others
// would take an arithmetic unit's turn.
SPECDEC_INLINE U32 load_operand(const void* source) {
#if defined(__ARM_FEATURE_DOTPROD)
  using Word = uint32_t __attribute__((may_alias));
  U32 operand;
  asm("ldr %s0, %1" : "=w"(operand) : "m"(*static_cast<const Word*>(source)));  // GCC would insert it into zeros
  return operand;
#else
  return splat_word(source);
#endif
}

// Makes the compiler finish `v` here. Left alone, it regroups sums until they spill.
template <class Vector>
SPECDEC_INLINE void pin([[maybe_unused]] Vector& v) {
#if defined(__x86_64__)
  asm("" : "+v"(v));
#elif defined(__aarch64__) && !defined(__ARM_FEATURE_DOTPROD)
  Vector copy = v;  // or GCC keeps the whole array of sums in memory
  asm("" : "+w"(copy));
  v = copy;
#endif
}

// Loads up to a vector of floats; lanes past `count` hold `filler`.
SPECDEC_INLINE F32 load_some(const float* source, int count, float filler = 0) {
  if (count >= kLanes) return load<F32>(source);
  F32 v = splat(filler);
  for (int i = 0; i < count; ++i) v[i] = source[i];
  return v;
}

SPECDEC_INLINE void store_some(float* target, int count, F32 v) {
  if (count >= kLanes) return store(target, v);
  for (int i = 0; i < count; ++i) target[i] = v[i];
}

// What each target supplies:
//   fma         a * b + c
//   load_bf16   a vector of floats from as many bfloat16 numbers
//   from_fp16   the same from the bits of float16 numbers
//   load_int8   the same from signed bytes; `load_signed_bytes` only widens them
//   dot_pairs   per 32-bit lane, the sum of two int16 products, added to `sum`; `b` is from `load_operand`
//   look_up     each byte, which is below 16, replaced by that entry of a table
//   zip_bytes   within every 16 bytes, the first or last 8 of `a` and of `b`, in turn
//   transpose   of a square of 32-bit words
#if defined(__AVX512F__)

SPECDEC_INLINE F32 fma(F32 a, F32 b, F32 c) { return F32(_mm512_fmadd_ps(__m512(a), __m512(b), __m512(c))); }
SPECDEC_INLINE F32 load_bf16(const void* source) {
  return F32(U32(_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(source))) << 16);
}
SPECDEC_INLINE F32 from_fp16(Halves bits) { return F32(_mm512_maskz_cvtph_ps(0xffff, __m256i(bits))); }
SPECDEC_INLINE F32 load_int8(const void* source) {
  return to_float(I32(_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(source))));
}
SPECDEC_INLINE Halves load_signed_bytes(const void* source) { return Halves(_mm256_cvtepi8_epi16(load<__m128i>(source))); }
SPECDEC_INLINE I32 dot_pairs(I32 sum, U32 a, U32 b) {
#if defined(__AVX512VNNI__)
  return I32(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
#else
  return sum + I32(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#endif
}
SPECDEC_INLINE U32 look_up(const uint8_t* table, U32 bytes) {
  return U32(_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(table)), __m512i(bytes)));
}
SPECDEC_INLINE U32 zip_bytes(U32 a, U32 b, int half) {
  return U32(half ? _mm512_unpackhi_epi8(__m512i(a), __m512i(b)) : _mm512_unpacklo_epi8(__m512i(a), __m512i(b)));
}
SPECDEC_INLINE U32 zip(U32 a, U32 b, uint32_t half) {
  const U32 lanes = U32{0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23} + 8 * half;
  return U32(_mm512_permutex2var_epi32(__m512i(a), __m512i(lanes), __m512i(b)));
}

#elif defined(__AVX2__)

SPECDEC_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
SPECDEC_INLINE F32 load_bf16(const void* source) {
  return F32(U32(_mm256_cvtepu16_epi32(load<__m128i>(source))) << 16);
}
SPECDEC_INLINE F32 from_fp16(Halves bits) { return _mm256_cvtph_ps(__m128i(bits)); }
SPECDEC_INLINE F32 load_int8(const void* source) { return to_float(I32(_mm256_cvtepi8_epi32(_mm_loadu_si64(source)))); }
SPECDEC_INLINE Halves load_signed_bytes(const void* source) { return Halves(_mm_cvtepi8_epi16(_mm_loadu_si64(source))); }
SPECDEC_INLINE I32 dot_pairs(I32 sum, U32 a, U32 b) { return sum + I32(_mm256_madd_epi16(__m256i(a), __m256i(b))); }
SPECDEC_INLINE U32 look_up(const uint8_t* table, U32 bytes) {
  return U32(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(bytes)));
}
SPECDEC_INLINE U32 zip_bytes(U32 a, U32 b, int half) {
  return U32(half ? _mm256_unpackhi_epi8(__m256i(a), __m256i(b)) : _mm256_unpacklo_epi8(__m256i(a), __m256i(b)));
}
SPECDEC_INLINE void transpose(U32 (&v)[8]) {
  __m256i pairs[8], quads[8];
  for (int i = 0; i < 8; i += 2) {
    pairs[i] = _mm256_unpacklo_epi32(__m256i(v[i]), __m256i(v[i + 1]));
    pairs[i + 1] = _mm256_unpackhi_epi32(__m256i(v[i]), __m256i(v[i + 1]));
  }
  for (int i = 0; i < 8; i += 4)
    for (int j = 0; j < 2; ++j) {
      quads[i + 2 * j] = _mm256_unpacklo_epi64(pairs[i + j], pairs[i + j + 2]);
      quads[i + 2 * j + 1] = _mm256_unpackhi_epi64(pairs[i + j], pairs[i + j + 2]);
    }
  for (int i = 0; i < 4; ++i) {
    v[i] = U32(_mm256_permute2x128_si256(quads[i], quads[i + 4], 0x20));
    v[i + 4] = U32(_mm256_permute2x128_si256(quads[i], quads[i + 4], 0x31));
  }
}

#elif defined(__aarch64__)

SPECDEC_INLINE F32 fma(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
SPECDEC_INLINE F32 load_bf16(const void* source) { return F32(vshll_n_u16(load<uint16x4_t>(source), 16)); }
SPECDEC_INLINE F32 from_fp16(Halves bits) { return vcvt_f32_f16(float16x4_t(bits)); }
SPECDEC_INLINE Halves load_signed_bytes(const void* source) {
  return Halves(vget_low_s16(vmovl_s8(int8x8_t(uint32x2_t{load<uint32_t>(source)}))));
}
SPECDEC_INLINE F32 load_int8(const void* source) { return to_float(vmovl_s16(int16x4_t(load_signed_bytes(source)))); }
SPECDEC_INLINE I32 dot_pairs(I32 sum, U32 a, U32 b) {
  constexpr uint8x16_t kFirstsThenSeconds{0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
  const I16 sorted = I16(vqtbl1q_u8(uint8x16_t(a), kFirstsThenSeconds));
  return vmlal_high_laneq_s16(vmlal_laneq_s16(sum, vget_low_s16(sorted), I16(b), 0), sorted, I16(b), 1);
}
SPECDEC_INLINE U32 look_up(const uint8_t* table, U32 bytes) { return U32(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(bytes))); }
SPECDEC_INLINE U32 zip_bytes(U32 a, U32 b, int half) {
  return U32(half ? vzip2q_u8(uint8x16_t(a), uint8x16_t(b)) : vzip1q_u8(uint8x16_t(a), uint8x16_t(b)));
}
SPECDEC_INLINE U32 zip(U32 a, U32 b, uint32_t half) { return half ? vzip2q_u32(a, b) : vzip1q_u32(a, b); }

#else

SPECDEC_INLINE F32 fma(F32 a, F32 b, F32 c) { return a * b + c; }
SPECDEC_INLINE F32 load_bf16(const void* source) {
  return F32(__builtin_convertvector(load<Halves>(source), U32) << 16);
}
SPECDEC_INLINE F32 from_fp16(Halves bits) {
  const U32 wide = __builtin_convertvector(bits, U32);
  return F32((wide & 0x8000) << 16 | (wide & 0x7fff) << 13) * 0x1p112f;  // the exponents' biases differ by 112
}
using SignedBytes = int8_t __attribute__((vector_size(kLanes)));
SPECDEC_INLINE F32 load_int8(const void* source) { return __builtin_convertvector(load<SignedBytes>(source), F32); }
SPECDEC_INLINE Halves load_signed_bytes(const void* source) {
  return __builtin_convertvector(load<SignedBytes>(source), Halves);
}
SPECDEC_INLINE I32 dot_pairs(I32 sum, U32 a, U32 b) {
  return sum + (I32(a << 16) >> 16) * (I32(b << 16) >> 16) + (I32(a) >> 16) * (I32(b) >> 16);
}
SPECDEC_INLINE U32 look_up(const uint8_t* table, U32 bytes) {
  for (int i = 0; i < kLanes; ++i) {
    const uint32_t word = bytes[i];
    bytes[i] = table[word & 15] | table[word >> 8 & 15] << 8 | table[word >> 16 & 15] << 16 | table[word >> 24] << 24;
  }
  return bytes;
}
SPECDEC_INLINE U32 zip_bytes(U32 a, U32 b, int half) {
  using Bytes = uint8_t __attribute__((vector_size(16)));
  Bytes zipped{};
  SPECDEC_UNROLL
  for (int i = 0; i < 16; ++i) zipped[i] = Bytes(i % 2 ? b : a)[8 * half + i / 2];
  return U32(zipped);
}
SPECDEC_INLINE U32 zip(U32 a, U32 b, uint32_t half) {
  return half ? U32{a[2], b[2], a[3], b[3]} : U32{a[0], b[0], a[1], b[1]};
}

#endif

#if defined(__AVX512F__) || !defined(__AVX2__)
SPECDEC_INLINE void transpose(U32 (&v)[kLanes]) {
  SPECDEC_UNROLL
  for (int width = 1; width < kLanes; width *= 2) {
    U32 zipped[kLanes];
    SPECDEC_UNROLL
    for (int i = 0; i < kLanes; ++i) zipped[i] = zip(v[i / 2], v[i / 2 + kLanes / 2], i % 2);
    SPECDEC_UNROLL
    for (int i = 0; i < kLanes; ++i) v[i] = zipped[i];
  }
}
#endif

SPECDEC_INLINE F32 fma_operand(F32 a, U32 operand, F32 c) {
#if defined(__aarch64__)
  asm("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(c) : "w"(a), "w"(operand));  // with the intrinsic, GCC shuffles the sums about
  return c;
#else
  return fma(a, F32(operand), c);
#endif
}

// Folds a vector's lanes by halves, an order that never varies.
template <class Vector, class Combine>
SPECDEC_INLINE auto fold(Vector v, Combine combine) {
  SPECDEC_UNROLL
  for (int width = kLanes / 2; width > 0; width /= 2) {
    Vector swapped = v;  // in every lane, so that it compiles to one shuffle
    SPECDEC_UNROLL
    for (int i = 0; i < kLanes; ++i) swapped[i] = v[i ^ width];
    v = combine(v, swapped);
  }
  return v[0];
}

template <class Vector>
SPECDEC_INLINE auto sum_lanes(Vector v) {
  return fold(v, [](Vector a, Vector b) { return a + b; });
}
SPECDEC_INLINE float max_lane(F32 v) {
  return fold(v, [](F32 a, F32 b) { return max(a, b); });
}

// Adding this leaves a float's nearest integer in its low mantissa bits.
constexpr float kRounder = 12582912.0f;
SPECDEC_INLINE I32 round_to_int(F32 v) { return I32(v + kRounder) - I32(splat(kRounder)); }

SPECDEC_INLINE F32 round_to_bf16(F32 v) { return F32((U32(v) + 0x7fff + (U32(v) >> 16 & 1)) & 0xffff0000); }

SPECDEC_INLINE void store_bf16(void* target, F32 v) {
  store(target, __builtin_convertvector(U32(round_to_bf16(v)) >> 16, Halves));
}

// e^x as 2^n times a Taylor polynomial. Exactly 0 below -80, which keeps products clear of denormals.
SPECDEC_INLINE F32 exp(F32 x) {
  const F32 bounded = x > 88.0f ? splat(88.0f) : max(x, splat(-80.0f));
  const I32 n = round_to_int(bounded * 1.44269504f);
  const F32 rest = fma(to_float(n), splat(-1.42860682e-6f), fma(to_float(n), splat(-0.693145752f), bounded));
  F32 series = splat(1.0f / 5040);
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = fma(series, rest, splat(term));
  return x < -80.0f ? F32{} : series * F32((n + 127) << 23);
}

}  // namespace specdec::SPECDEC_ISA
