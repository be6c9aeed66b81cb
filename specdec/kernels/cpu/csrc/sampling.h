// Sampling of one row of logits. kernels/noise.py defines the noise.
#pragma once

#include "ops.h"
#include "simd.h"

namespace specdec::SPECDEC_ISA {

constexpr float kLargestNoise = 16.7f;

inline uint32_t mix(uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6b;
  x = (x ^ x >> 13) * 0xc2b2ae35;
  return x ^ x >> 16;
}

inline float gumbel_noise(uint64_t key, uint32_t token) {
  const uint32_t bits = mix(mix(token ^ uint32_t(key)) + uint32_t(key >> 32));
  return -std::log(-std::log(((bits >> 9) + 0.5f) * 0x1p-23f));
}

inline float peak_of(const float* logits, int size) {
  F32 peaks = splat(-INFINITY);
  for (int i = 0; i < size; i += kLanes) peaks = max(load_some(logits + i, size - i, -INFINITY), peaks);
  return max_lane(peaks);
}

inline float log_sum_exp(const float* logits, int size) {
  const float peak = peak_of(logits, size);
  F32 totals{};
  for (int i = 0; i < size; i += kLanes) totals += exp(load_some(logits + i, size - i, -INFINITY) - peak);
  return peak + std::log(sum_lanes(totals));
}

// The sum of `weight(vector index)` over the tokens whose gap is at most `limit`.
template <class Weight>
float total_within(const F32* gaps, int vectors, float limit, Weight weight) {
  F32 totals{};
  for (int i = 0; i < vectors; ++i) totals += gaps[i] <= limit ? weight(i) : F32{};
  return sum_lanes(totals);
}

// The smallest limit, up to `limit`, whose total reaches `target`. Non-negative floats sort as their
// bits do, so a bisection finds it exactly, with no sort.
template <class Weight>
float limit_reaching(const F32* gaps, int vectors, float limit, float target, Weight weight) {
  uint32_t low = 0, high = __builtin_bit_cast(uint32_t, limit);
  while (low < high) {
    const uint32_t middle = low + (high - low) / 2;
    if (total_within(gaps, vectors, __builtin_bit_cast(float, middle), weight) >= target) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return __builtin_bit_cast(float, high);
}

// Fills `ranking` from `score(token)`. `bound(vector index)` is at least its tokens' scores, which
// spares nearly all of them a call.
template <class Bound, class Score>
void keep_best(int size, Ranking ranking, Bound bound, Score score) {
  const int last = ranking.count - 1;
  for (int first = 0; first < size; first += kLanes) {
    if (first > last && max_lane(bound(first / kLanes)) <= ranking.scores[last]) continue;
    for (int token = first; token < std::min(size, first + kLanes); ++token) {
      const float value = score(token);
      if (token > last && !(value > ranking.scores[last])) continue;
      int place = std::min(token, last);
      for (; place > 0 && value > ranking.scores[place - 1]; --place)
        ranking.scores[place] = ranking.scores[place - 1], ranking.tokens[place] = ranking.tokens[place - 1];
      ranking.scores[place] = value, ranking.tokens[place] = token;
    }
  }
}

inline void top_tokens(const float* logits, int size, const Draw& draw, Ranking ranking, Scratch& scratch) {
  const auto vector = [&](int i) { return load_some(logits + i * kLanes, size - i * kLanes, -INFINITY); };
  if (draw.temperature == 0) return keep_best(size, ranking, vector, [&](int token) { return logits[token]; });

  // A token's gap is how far its tempered logit lies below the best one. Each filter bounds it.
  const int vectors = ceil_div(size, kLanes);
  const float peak = peak_of(logits, size);
  F32 *gaps = scratch.reserve<F32>(2 * vectors), *masses = gaps + vectors;
  for (int i = 0; i < vectors; ++i) gaps[i] = (peak - vector(i)) / draw.temperature;
  float limit = INFINITY;
  if (draw.top_k > 0) limit = limit_reaching(gaps, vectors, limit, draw.top_k, [](int) { return splat(1); });
  if (draw.top_p < 1) {
    for (int i = 0; i < vectors; ++i) masses[i] = exp(-gaps[i]);
    const auto mass = [&](int i) { return masses[i]; };
    limit = limit_reaching(gaps, vectors, limit, draw.top_p * total_within(gaps, vectors, limit, mass), mass);
  }
  if (draw.min_p > 0) limit = std::min(limit, -std::log(draw.min_p));

  keep_best(
      size, ranking, [&](int i) { return gaps[i] > limit ? splat(-INFINITY) : kLargestNoise - gaps[i]; },
      [&](int token) {
        const float gap = gaps[token / kLanes][token % kLanes];
        return gap > limit ? -INFINITY : gumbel_noise(draw.noise_key, token) - gap;
      });
}

}  // namespace specdec::SPECDEC_ISA
