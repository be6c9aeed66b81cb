// The AVX-512 intrinsics that the kernels use, lane by lane. It is included before all else, and needs only AVX2.
#pragma once

#include <immintrin.h>

#include <bit>
#include <cmath>
#include <cstdint>

#include "ops.h"  // and the standard headers with it, while `asm` is still itself

namespace software {

template <class T, int Bytes = 64>
struct Lanes {
  static constexpr int kCount = Bytes / sizeof(T);
  T values[kCount];

  Lanes(const auto& vector) : Lanes(std::bit_cast<Lanes>(vector)) {}
  T operator[](int lane) const { return values[lane]; }
};

template <class T, class Vector = __m512i>
Vector each(auto of_lane) {
  T values[sizeof(Vector) / sizeof(T)];
  for (size_t lane = 0; lane < std::size(values); ++lane) values[lane] = T(of_lane(lane));
  return std::bit_cast<Vector>(values);
}

inline float from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t(bits) << 16); }
inline float flushed(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0f, x) : x; }
inline float add_product(float sum, uint16_t a, uint16_t b) { return flushed(std::fma(flushed(from_bf16(a)), flushed(from_bf16(b)), flushed(sum))); }

inline uint16_t to_bf16(float x) {
  const uint32_t bits = std::bit_cast<uint32_t>(flushed(x));
  return (std::isnan(x) ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

#define SOFTWARE inline __attribute__((noinline))  // or the unrolled tiles would take minutes to compile

SOFTWARE __m512 fmadd_ps(Lanes<float> a, Lanes<float> b, Lanes<float> c) {
  return each<float, __m512>([&](int i) { return std::fma(a[i], b[i], c[i]); });
}
SOFTWARE __m512i cvtepu16_epi32(uint16_t mask, Lanes<uint16_t, 32> a) {
  return each<int32_t>([&](int i) { return mask >> i & 1 ? a[i] : 0; });
}
SOFTWARE __m512i cvtepi8_epi32(uint16_t mask, Lanes<int8_t, 16> a) {
  return each<int32_t>([&](int i) { return mask >> i & 1 ? a[i] : 0; });
}
SOFTWARE __m512 cvtph_ps(uint16_t mask, Lanes<uint16_t, 32> a) {
  return each<float, __m512>([&](int i) { return mask >> i & 1 ? _cvtsh_ss(a[i]) : 0; });
}
SOFTWARE __m512i broadcast_i32x4(uint16_t mask, Lanes<int32_t, 16> a) {
  return each<int32_t>([&](int i) { return mask >> i & 1 ? a[i % 4] : 0; });
}
SOFTWARE __m512i shuffle_epi8(Lanes<int8_t> table, Lanes<int8_t> indices) {
  return each<int8_t>([&](int i) { return indices[i] < 0 ? 0 : table[i / 16 * 16 + indices[i] % 16]; });
}
SOFTWARE __m512i unpack_epi8(Lanes<int8_t> a, Lanes<int8_t> b, int first) {
  return each<int8_t>([&](int i) { return (i % 2 ? b : a)[i / 16 * 16 + first + i % 16 / 2]; });
}
SOFTWARE __m512i permutex2var_epi32(Lanes<int32_t> a, Lanes<int32_t> indices, Lanes<int32_t> b) {
  return each<int32_t>([&](int i) { return (indices[i] & 16 ? b : a)[indices[i] & 15]; });
}
SOFTWARE __m512i abs_epi8(Lanes<int8_t> a) {
  return each<int8_t>([&](int i) { return std::abs(a[i]); });
}
SOFTWARE uint64_t movepi8_mask(Lanes<int8_t> a) {
  uint64_t mask = 0;
  for (int i = 0; i < a.kCount; ++i) mask |= uint64_t(a[i] < 0) << i;
  return mask;
}
SOFTWARE __m512i mask_sub_epi8(Lanes<int8_t> others, uint64_t mask, Lanes<int8_t> a, Lanes<int8_t> b) {
  return each<int8_t>([&](int i) { return mask >> i & 1 ? a[i] - b[i] : others[i]; });
}
SOFTWARE __m512i maddubs_epi16(Lanes<uint8_t> a, Lanes<int8_t> b) {
  return each<int16_t>([&](int i) { return std::clamp(a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1], -32768, 32767); });
}
SOFTWARE __m512i dpwssd_epi32(Lanes<uint32_t> sums, Lanes<int16_t> a, Lanes<int16_t> b) {
  return each<uint32_t>([&](int i) { return sums[i] + a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1]; });
}
SOFTWARE __m512i dpbusd_epi32(Lanes<uint32_t> sums, Lanes<uint8_t> a, Lanes<int8_t> b) {
  return each<uint32_t>([&](int i) {
    uint32_t sum = sums[i];
    for (int byte = 4 * i; byte < 4 * i + 4; ++byte) sum += a[byte] * b[byte];
    return sum;
  });
}
SOFTWARE __m512bh cvtne2ps_pbh(Lanes<float> upper, Lanes<float> lower) {
  return each<uint16_t, __m512bh>([&](int i) { return to_bf16(i < 16 ? lower[i] : upper[i - 16]); });
}
SOFTWARE __m512 dpbf16_ps(Lanes<float> sums, Lanes<uint16_t> a, Lanes<uint16_t> b) {
  return each<float, __m512>([&](int i) { return add_product(add_product(sums[i], a[2 * i + 1], b[2 * i + 1]), a[2 * i], b[2 * i]); });
}

}  // namespace software

#define _mm512_abs_epi8 software::abs_epi8
#define _mm512_cvtne2ps_pbh software::cvtne2ps_pbh
#define _mm512_dpbf16_ps software::dpbf16_ps
#define _mm512_dpbusd_epi32 software::dpbusd_epi32
#define _mm512_dpwssd_epi32 software::dpwssd_epi32
#define _mm512_fmadd_ps software::fmadd_ps
#define _mm512_madd_epi16(a, b) software::dpwssd_epi32(__m512i{}, a, b)
#define _mm512_maddubs_epi16 software::maddubs_epi16
#define _mm512_mask_sub_epi8 software::mask_sub_epi8
#define _mm512_maskz_broadcast_i32x4 software::broadcast_i32x4
#define _mm512_maskz_cvtepi8_epi32 software::cvtepi8_epi32
#define _mm512_maskz_cvtepu16_epi32 software::cvtepu16_epi32
#define _mm512_maskz_cvtph_ps software::cvtph_ps
#define _mm512_movepi8_mask software::movepi8_mask
#define _mm512_permutex2var_epi32 software::permutex2var_epi32
#define _mm512_shuffle_epi8 software::shuffle_epi8
#define _mm512_unpackhi_epi8(a, b) software::unpack_epi8(a, b, 8)
#define _mm512_unpacklo_epi8(a, b) software::unpack_epi8(a, b, 0)

// What the compiler would define for each set, by its AGE.
#define __AVX512F__
#if AGE >= 1
#define __AVX512VNNI__
#endif
#if AGE >= 2
#define __AVX512BF16__
#endif
#if AGE >= 3
#define __AMX_BF16__
#endif

// Assembly that only steers the compiler needs registers of 64 bytes. AMX's is `asm volatile`, and stays.
#undef __AVX2__
#define asm(...) static_cast<void>(0)
