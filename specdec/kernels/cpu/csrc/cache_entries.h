// How the KV cache holds keys and values, and how a panel of them becomes the weights of a product.
#pragma once

#include "tile.h"

namespace specdec::SPECDEC_ISA {

// A panel of one head's keys or values. `Format` reads their elements as weights.
// An int8 cache (see kernels/cache_rows.py) is read as bf16, which holds its codes exactly.
template <class Format, bool IsInt8>
struct CacheEntries {
  static constexpr int kPerWord = kGroup / Format::kWords, kElementBytes = IsInt8 ? 1 : 4 / kPerWord;

  const uint8_t* cache;
  const int32_t* slots;
  int64_t bytes;

  static int64_t bytes_for(int dim) { return dim * kElementBytes + IsInt8 * sizeof(float); }

  static void write(const float* x, int dim, uint8_t* entry) {
    if constexpr (IsInt8) {
      F32 peaks{};
      for (int i = 0; i < dim; i += kLanes) peaks = max(peaks, abs(load<F32>(x + i)));
      const float scale = max_lane(peaks) / 127, divisor = scale > 0 ? scale : 1;
      for (int i = 0; i < dim; i += kLanes) {
        const I32 codes = round_to_int(load<F32>(x + i) / divisor);
        for (int lane = 0; lane < kLanes; ++lane) entry[i + lane] = uint8_t(codes[lane]);
      }
      store(entry + dim, scale);
    } else {
      for (int i = 0; i < dim; i += kLanes)
        kElementBytes == 2 ? store_bf16(entry + 2 * i, load<F32>(x + i)) : store(entry + 4 * i, load<F32>(x + i));
    }
  }

  const uint8_t* operator[](int lane) const { return cache + slots[lane] * bytes; }
  SPECDEC_INLINE void prefetch(int lane, int byte) const { fetch<kIntoL2>((*this)[lane] + byte); }
  // The memory would stand idle during the products, so gathering fetches only a later block's first half. The tiles
  // fetch the second, which is one page of the cache, and so lies in one piece.
  SPECDEC_INLINE void prefetch_first_half(int lane, int byte) const {
    if (lane % 2) prefetch(lane / 2, byte);
  }
  const uint8_t* second_half() const { return (*this)[kPanel / 2]; }
  SPECDEC_INLINE void read_scales(float* scales) const {
    for (int lane = 0; lane < kPanel; ++lane) scales[lane] = load<float>((*this)[lane] + bytes - sizeof(float));
  }

  // Lays the keys of these lanes out as a panel of weights: one output per key.
  void gather_keys(int begin, int end, int groups, const CacheEntries later, const Groups<Format> panel) const {
    const CacheEntries keys = *this;  // which no store can alias
    for (int lane = begin / kLanes * kLanes; lane < end; lane += kLanes)
      for (int word = 0, words = groups * Format::kWords; word < words; word += kLanes) {
        U32 square[kLanes];
        SPECDEC_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          square[i] = load_words(keys[lane + i] + kPerWord * kElementBytes * word);
          later.prefetch_first_half(lane + i, IsInt8 ? 2 * (word + kLanes) : 4 * word);  // up to the scale
        }
        transpose(square);
        SPECDEC_UNROLL
        for (int i = 0; i < kLanes; ++i) store(panel.lines + (word + i) * kLineBytes + 4 * lane, square[i]);
      }
  }

  // Lays their values out as panels of weights: one input channel per key.
  void gather_values(int begin, int end, int groups, const CacheEntries later, const Groups<Format> panels) const {
    const CacheEntries values = *this;
    for (int lane = begin / kPerWord * kPerWord; lane < end; lane += kPerWord) {
      const uint8_t *first = values[lane], *last = values[lane + kPerWord - 1];
      for (int byte = 0; byte < values.bytes; byte += 64)
        for (int i = 0; i < kPerWord; ++i) later.prefetch_first_half(lane + i, byte);
      for (int group = 0; group < groups; ++group)
        for (int i = 0; i < kPanel; i += kLanes) {
          const int byte = (group * kPanel + i) * kElementBytes;
          const auto widen = [&](const uint8_t* value) { return IsInt8 ? load_int8(value + byte) : load_bf16(value + byte); };
          const U32 words = kPerWord == 1 ? load<U32>(first + byte) : pair_up(widen(first), widen(last));
          store(panels.from(group).line(lane / kPerWord) + 4 * i, words);
        }
    }
  }

 private:
  // A vector of words, each with the two bf16 numbers that these floats hold exactly.
  static SPECDEC_INLINE U32 pair_up(F32 first, F32 second) { return U32(first) >> 16 | U32(second); }

  static SPECDEC_INLINE U32 load_words(const uint8_t* key) {
    if (!IsInt8) return load<U32>(key);
    const I32 codes = I32(load_bf16(key));  // two in the upper half of each word
    return pair_up(to_float(codes << 8 >> 24), to_float(codes >> 24));
  }
};

}  // namespace specdec::SPECDEC_ISA
