// Sampling. kernels/noise.py defines the noise.
//
// Threads share a row by *chunks* of the vocabulary, whose size decides them. Each chunk is summed from zero, and the
// chunks are added in order. All else is exact, so it does not matter who takes which.
#pragma once

#include <bit>

#include "ops.h"
#include "simd.h"

namespace specdec::SPECDEC_ISA {

constexpr int kTokensPerChunk = 2048;  // at least

template <class Bits>
SPECDEC_INLINE Bits mix(Bits x) {
  x = (x ^ x >> 16) * 0x85ebca6b;
  x = (x ^ x >> 13) * 0xc2b2ae35;
  return x ^ x >> 16;
}

template <class Tokens>
SPECDEC_INLINE Tokens noise_bits(uint64_t key, Tokens tokens) {
  return mix(mix(tokens ^ uint32_t(key)) + uint32_t(key >> 32)) >> 9;
}

inline float gumbel_noise(uint64_t key, uint32_t token) { return -std::log(-std::log((noise_bits(key, token) + 0.5f) * 0x1p-23f)); }

// The noise -log(-log(u)) is at most -log(1 - u), and that at most what the exponent of 1 - u says.
SPECDEC_INLINE F32 most_noise(uint64_t key, U32 tokens) {
  const F32 rest = 0x1p23f - (to_float(I32(noise_bits(key, tokens))) + 0.5f);
  return to_float(127 + 23 - (I32(rest) >> 23)) * 0.7f;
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

// Where to put a row's best tokens.
struct Ranking {
  int32_t* tokens;
  float* scores;
  int count, filled = 0;

  bool takes(float score) const { return filled < count || score > scores[count - 1]; }

  // Of equal scores the earlier one wins. A NaN counts as the lowest.
  void offer(int token, float score) {
    score = std::max(-INFINITY, score);
    if (!takes(score)) return;
    int place = filled < count ? filled++ : count - 1;
    for (; place > 0 && score > scores[place - 1]; --place) scores[place] = scores[place - 1], tokens[place] = tokens[place - 1];
    scores[place] = score, tokens[place] = token;
  }
};

// A few rows, which go through each stage together.
class SamplingKernel {
 public:
  SamplingKernel(const TopTokens& op, int first_row, int rows, Runtime& runtime)
      : op_(op),
        runtime_(runtime),
        vectors_(ceil_div(op.vocab_size, kLanes)),
        chunks_(std::max(1, op.vocab_size / kTokensPerChunk)),
        num_rows_(rows),
        parts_(2 * op.count > kTokensPerChunk ? 1 : std::min(chunks_, ceil_div(runtime.num_threads(), rows))) {
    F32* gaps;
    Tally* tallies;
    const size_t candidates = size_t(rows) * parts_ * op.count;
    runtime.shared.share_out(Share{rows_, size_t(rows)}, Share{gaps, 2ul * rows * vectors_}, Share{tallies, size_t(rows) * chunks_},
                             Share{tokens_, candidates}, Share{scores_, candidates});
    for (int64_t index = 0, row = first_row; index < rows; ++index, ++row, gaps += 2 * vectors_, tallies += chunks_)
      rows_[index] = {op.draws[row], row, op.logits + row * op.vocab_size, gaps, gaps + vectors_, tallies};
  }

  void run() {
    const auto is_random = [](const Row& row) { return row.draw.temperature != 0; };
    const auto has_top_k = [&](const Row& row) { return is_random(row) && row.draw.top_k > 0; };
    const auto has_top_p = [&](const Row& row) { return is_random(row) && row.draw.top_p < 1; };
    tally(is_random, [&](const Row& row, int begin, int end) {
      return Tally{0, peak_of(row.logits + begin * kLanes, std::min(end * kLanes, op_.vocab_size) - begin * kLanes), 0};
    }, [](Row& row, Tally all) { row.peak = all.highest; });

    tally(has_top_k, [&](const Row& row, int begin, int end) {
      for (int i = begin; i < end; ++i) row.gaps[i] = gaps_at(row, i), row.weights[i] = splat(1);
      return Tally{};
    }, [](Row& row, Tally) { row.target = row.draw.top_k, row.low = 0; });
    narrow();

    tally(has_top_p, [&](const Row& row, int begin, int end) {
      for (int i = begin; i < end; ++i) row.weights[i] = exp(-(row.gaps[i] = gaps_at(row, i)));
      return tally_within(row, begin, end, row.limit);
    }, [](Row& row, Tally all) { row.target = row.draw.top_p * all.total, row.low = 0, row.limit = all.highest; });
    narrow();
    rank();
  }

 private:
  // Of some tokens: the weight of those within a limit, their highest gap, and the lowest gap of the others.
  struct Tally {
    float total, highest, lowest;
  };

  // A token's gap is how far its tempered logit lies below the best one. Each filter bounds it.
  struct Row {
    Draw draw;
    int64_t index;
    const float* logits;
    F32 *gaps, *weights;
    Tally* tallies;  // for each chunk
    float peak = 0, target = 0, low = INFINITY, limit = INFINITY;
  };

  F32 logits_at(const Row& row, int i) const { return load_some(row.logits + i * kLanes, op_.vocab_size - i * kLanes, -INFINITY); }
  F32 gaps_at(const Row& row, int i) const { return (row.peak - logits_at(row, i)) / row.draw.temperature; }
  int first_chunk(int part) const { return chunks_ * part / parts_; }
  int first_vector(int chunk) const { return int64_t(vectors_) * chunk / chunks_; }

  // For the rows that are `wanted`: has the threads `measure` each chunk's vectors, then hands the whole to `conclude`.
  template <class Wanted, class Measure, class Conclude>
  bool tally(Wanted wanted, Measure measure, Conclude conclude) {
    if (std::none_of(rows_, rows_ + num_rows_, wanted)) return false;
    runtime_.parallel_for(num_rows_ * parts_, [&](int task, Scratch&) {
      const Row row = rows_[task / parts_];
      if (!wanted(row)) return;
      for (int chunk = first_chunk(task % parts_); chunk < first_chunk(task % parts_ + 1); ++chunk)
        row.tallies[chunk] = measure(row, first_vector(chunk), first_vector(chunk + 1));
    });
    for (Row* row = rows_; row < rows_ + num_rows_; ++row) {
      if (!wanted(*row)) continue;
      Tally all{0, -INFINITY, INFINITY};
      for (const Tally* each = row->tallies; each < row->tallies + chunks_; ++each)
        all = {all.total + each->total, std::max(all.highest, each->highest), std::min(all.lowest, each->lowest)};
      conclude(*row, all);
    }
    return true;
  }

  static Tally tally_within(const Row& row, int begin, int end, float limit) {
    F32 totals{}, highest{}, lowest = splat(INFINITY);
    for (int i = begin; i < end; ++i) {
      const F32 gaps = row.gaps[i];
      totals += gaps <= limit ? row.weights[i] : F32{};
      highest = max(gaps <= limit ? gaps : F32{}, highest);
      lowest = min(gaps <= limit ? splat(INFINITY) : gaps, lowest);
    }
    return {sum_lanes(totals), max_lane(highest), -max_lane(-lowest)};
  }

  // Lowers each row's limit to the smallest within which the weights reach its target. Non-negative floats sort as their
  // bits do, so a bisection finds it exactly, with no sort. Its bounds jump to the nearest gaps, which halves its steps.
  void narrow() {
    const auto middle = [](const Row& row) {
      return std::bit_cast<float>((std::bit_cast<uint32_t>(row.low) + std::bit_cast<uint32_t>(row.limit)) / 2);
    };
    const auto is_open = [](const Row& row) { return row.low < row.limit; };
    const auto measure = [&](const Row& row, int begin, int end) { return tally_within(row, begin, end, middle(row)); };
    const auto conclude = [](Row& row, Tally all) { all.total >= row.target ? row.limit = all.highest : row.low = all.lowest; };
    while (tally(is_open, measure, conclude)) continue;
  }

  // Each part ranks its own tokens, and the last to finish ranks those.
  void rank() {
    runtime_.arrivals.reserve(num_rows_);
    runtime_.parallel_for(num_rows_ * parts_, [&](int task, Scratch&) {
      const int index = task / parts_, part = task % parts_, count = op_.count;
      const Row row = rows_[index];
      const int begin = first_vector(first_chunk(part)), end = first_vector(first_chunk(part + 1));
      rank_part(row, begin, end, {tokens_ + int64_t(task) * count, scores_ + int64_t(task) * count, count});
      if (!runtime_.arrivals.is_last(index, parts_)) return;
      Ranking best{op_.tokens + row.index * count, op_.scores + row.index * count, count};
      for (int i = index * parts_ * count; i < (index + 1) * parts_ * count; ++i) best.offer(tokens_[i], scores_[i]);
    });
  }

  void rank_part(const Row& row, int begin, int end, const Ranking& ranking) const {
    const Draw& draw = row.draw;
    if (draw.temperature == 0)
      return keep_best(begin, end, ranking, [&](int i) { return logits_at(row, i); }, [&](int token) { return row.logits[token]; });
    const float limit = draw.min_p > 0 ? std::min(row.limit, -std::log(draw.min_p)) : row.limit;
    U32 lanes;
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
    const auto bound = [&](int i) {
      const F32 gaps = gaps_at(row, i);
      return gaps > limit ? splat(-INFINITY) : most_noise(draw.noise_key, lanes + i * kLanes) - gaps;
    };
    keep_best(begin, end, ranking, bound, [&](int token) {
      const float gap = (row.peak - row.logits[token]) / draw.temperature;
      return gap > limit ? -INFINITY : gumbel_noise(draw.noise_key, token) - gap;
    });
  }

  // `bound(vector index)` is at least its tokens' scores, which spares nearly all of them a call.
  template <class Bound, class Score>
  void keep_best(int begin, int end, Ranking ranking, Bound bound, Score score) const {
    constexpr int kAtOnce = 64 / kLanes;
    for (int first = begin; first < end; first += kAtOnce) {
      const int count = std::min(kAtOnce, end - first);
      F32 bounds[kAtOnce], highest = splat(-INFINITY);
      for (int i = 0; i < count; ++i) highest = max(bounds[i] = bound(first + i), highest);
      if (!ranking.takes(max_lane(highest))) continue;
      for (int i = 0, token = first * kLanes; i < count * kLanes && token < op_.vocab_size; ++i, ++token)
        if (ranking.takes(bounds[i / kLanes][i % kLanes])) ranking.offer(token, score(token));
    }
  }

  const TopTokens& op_;
  Runtime& runtime_;
  const int vectors_, chunks_, num_rows_, parts_;  // a row's chunks are shared by `parts_` tasks
  Row* rows_;
  int32_t* tokens_;  // [row][part][count], as are the scores
  float* scores_;
};

// As many rows at a time as there are threads, whose caches then hold them from stage to stage.
inline void top_tokens(const TopTokens& op, Runtime& runtime) {
  for (int row = 0; row < op.rows; row += runtime.num_threads())
    SamplingKernel(op, row, std::min(runtime.num_threads(), op.rows - row), runtime).run();
}

}  // namespace specdec::SPECDEC_ISA
