// Paged attention over chains and trees, fused with QK normalisation, rotation and the cache write.
//
// Keys are gathered into panels by logical position and multiplied by tile.h, once for all the
// queries of a task. A key that a query may not see gets weight 0, which changes no bit of a sum.
#pragma once

#include "norm.h"
#include "tile.h"

namespace specdec::SPECDEC_ISA {

constexpr int kQueriesPerTask = 48;
static_assert(kPanel == kGroup, "a panel of scores is reused as a group of activations");

// `Keys` is the format that reads the cache's elements as weights.
template <class Keys>
class AttentionKernel {
 public:
  explicit AttentionKernel(const Attention& op)
      : op_(op), groups_(ceil_div(op.head_dim, kGroup)), dim_(groups_ * kGroup), sharing_(op.heads / op.kv_heads) {}

  void run(Runtime& runtime) {
    queries_ = runtime.shared.reserve<float>(size_t(op_.rows) * op_.heads * dim_);
    runtime.parallel_for(op_.rows, [&](int row, Scratch& scratch) { rotate_and_store(row, scratch); });

    Band* bands = runtime.plan.reserve<Band>(op_.rows);
    const int band_rows = std::max(1, kQueriesPerTask / sharing_);
    int count = 0;
    for (int sequence = 0; op_.row_offsets[sequence] < op_.row_offsets[op_.rows]; ++sequence)
      for (int row = op_.row_offsets[sequence], end = op_.row_offsets[sequence + 1]; row < end; row += band_rows)
        bands[count++] = {op_.slots + op_.slot_offsets[sequence], row, std::min(band_rows, end - row)};
    runtime.parallel_for(count * op_.kv_heads,
                         [&](int task, Scratch& scratch) { attend(bands[task % count], task / count, scratch); });
  }

 private:
  static constexpr int kElementBytes = 4 / Keys::kParts;

  // Neighbouring rows of one sequence.
  struct Band {
    const int32_t* slots;
    int first_row, rows;
  };

  // Up to a panel of keys: lane `i` in [begin, end) is the key at logical position `position + i`.
  struct Block {
    const int32_t* slots;  // of lane `begin`
    int position, begin, end;
    int first_query, queries;
    float* scores;  // [query][kPanel]
    bool on_trunk;
  };

  uint8_t* cache_of(int half, int kv_head) const {
    return op_.cache + (half * op_.kv_heads + kv_head) * op_.num_slots * dim_ * kElementBytes;
  }

  void rotate_and_store(int row, Scratch& scratch) const {
    const int half = op_.head_dim / 2, all_heads = op_.heads + 2 * op_.kv_heads;
    const float *cos = op_.rotation + int64_t(op_.positions[row]) * op_.head_dim, *sin = cos + half;
    const auto rotate = [&](float* x, float scale) {
      for (int i = 0; i < half; ++i) {
        const float a = x[i], b = x[i + half];
        x[i] = (a * cos[i] - b * sin[i]) * scale;
        x[i + half] = (b * cos[i] + a * sin[i]) * scale;
      }
    };
    const float* source = op_.qkv + int64_t(row) * all_heads * op_.head_dim;
    for (int head = 0; head < op_.heads; ++head, source += op_.head_dim) {
      float* query = queries_ + (int64_t(row) * op_.heads + head) * dim_;
      normalize(source, op_.head_dim, op_.query_norm, query);
      rotate(query, 1 / std::sqrt(float(op_.head_dim)));
    }
    float* x = scratch.reserve<float>(dim_);
    for (int head = 0; head < 2 * op_.kv_heads; ++head, source += op_.head_dim) {
      const bool is_key = head < op_.kv_heads;
      normalize(source, op_.head_dim, is_key ? op_.key_norm : Norm{}, x);
      if (is_key) rotate(x, 1);
      uint8_t* entry = cache_of(0, head) + int64_t(op_.write_slots[row]) * dim_ * kElementBytes;
      for (int i = 0; i < dim_; i += kLanes)
        kElementBytes == 2 ? store_bf16(entry + 2 * i, load<F32>(x + i)) : store(entry + 4 * i, load<F32>(x + i));
    }
  }

  // Calls `visit` with the blocks of the band's trunk, then those of each row's own branch. A branch
  // starts in the lane where its row's trunk ends, so that it sums as plain decoding would.
  template <class Visit>
  void for_each_block(const Band& band, Visit visit) const {
    const auto cut = [&](const int32_t* slots, int start, int stop, int first_row, int rows, bool on_trunk) {
      for (int at = start; at < stop;) {
        const int position = at / kPanel * kPanel, end = std::min(kPanel, stop - position);
        visit(Block{slots + at - start, position, at - position, end, first_row * sharing_, rows * sharing_, nullptr,
                    on_trunk});
        at = position + end;
      }
    };
    const int32_t *trunks = op_.trunk_lengths + band.first_row, *branches = op_.branch_offsets + band.first_row;
    cut(band.slots, 0, *std::max_element(trunks, trunks + band.rows), 0, band.rows, true);
    for (int row = 0; row < band.rows; ++row)
      cut(op_.slots + branches[row], trunks[row], trunks[row] + branches[row + 1] - branches[row], row, 1, false);
  }

  void attend(const Band& band, int kv_head, Scratch& scratch) const {
    const int queries = band.rows * sharing_;
    size_t num_blocks = 0, num_scores = 0;
    for_each_block(band, [&](const Block& block) { ++num_blocks, num_scores += block.queries * kPanel; });

    const size_t per_query = size_t(queries) * dim_, zeroed = per_query + num_scores + queries * kLanes;
    float* panel = scratch.reserve<float>(dim_ * kPanel + per_query + queries * kLanes + zeroed +
                                          num_blocks * sizeof(Block) / sizeof(float));
    float* inputs = panel + dim_ * kPanel;  // [group][query][kGroup]
    F32* peaks = reinterpret_cast<F32*>(inputs + per_query);
    F32* totals = peaks + queries;
    float* outputs = reinterpret_cast<float*>(totals + queries);  // [group][query][kPanel]
    float* scores = outputs + per_query;
    Block *const blocks = reinterpret_cast<Block*>(scores + num_scores), *end = blocks;
    std::fill_n(peaks, queries, splat(-INFINITY));
    std::memset(totals, 0, zeroed * sizeof(float));
    for_each_block(band, [&](const Block& block) {
      *end = block;
      end++->scores = scores;
      scores += block.queries * kPanel;
    });

    const auto head_of = [&](int query) {
      return int64_t(band.first_row + query / sharing_) * op_.heads + kv_head * sharing_ + query % sharing_;
    };
    for (int query = 0; query < queries; ++query)
      for (int group = 0; group < groups_; ++group)
        std::copy_n(queries_ + head_of(query) * dim_ + group * kGroup, kGroup, inputs + (group * queries + query) * kGroup);

    const uint8_t *keys = cache_of(0, kv_head), *values = cache_of(1, kv_head);
    const Groups<Keys> key_panel{reinterpret_cast<uint8_t*>(panel), groups_ * Groups<Keys>::kBytesPerPlane};
    const Groups<Fp32> value_panels{key_panel.lines, groups_ * Groups<Fp32>::kBytesPerPlane};
    for (const Block* block = blocks; block < end; ++block) {
      block + 1 < end ? prefetch(block[1], keys) : prefetch(*blocks, values);
      gather_keys(*block, keys, key_panel);
      const auto* first = reinterpret_cast<const typename Keys::Input*>(inputs) + block->first_query;
      Tiling<Keys>(block->queries).multiply({key_panel, groups_, first, queries, block->scores});
      mask(*block, band, peaks);
    }
    for (int query = 0; query < queries; ++query) peaks[query] = splat(max_lane(peaks[query]));

    for (const Block* block = blocks; block < end; ++block) {
      if (block + 1 < end) prefetch(block[1], values);
      exponentiate(*block, peaks, totals);
      gather_values(*block, values, value_panels);
      const Tiling<Fp32> tiling(block->queries);
      const auto* weights = reinterpret_cast<const Fp32::Input*>(block->scores);
      for (int group = 0; group < groups_; ++group)
        tiling.multiply({value_panels.from(group), 1, weights, 0, outputs + (group * queries + block->first_query) * kPanel});
    }
    for (int query = 0; query < queries; ++query) {
      const float inverse = 1 / sum_lanes(totals[query]);
      float* out = op_.out + head_of(query) * op_.head_dim;
      for (int first = 0; first < op_.head_dim; first += kPanel)
        for (int i = 0; i < std::min(kPanel, op_.head_dim - first); ++i)
          out[first + i] = outputs[first * queries + query * kPanel + i] * inverse;
    }
  }

  // Lanes outside the block repeat its nearest entry, whose numbers are at least finite.
  const uint8_t* entry_of(const Block& block, const uint8_t* cache, int lane) const {
    return cache + int64_t(block.slots[std::clamp(lane, block.begin, block.end - 1) - block.begin]) * dim_ * kElementBytes;
  }

  void prefetch(const Block& block, const uint8_t* cache) const {
    for (int i = 0; i < block.end - block.begin; ++i)
      for (int byte = 0; byte < dim_ * kElementBytes; byte += 64)
        __builtin_prefetch(cache + int64_t(block.slots[i]) * dim_ * kElementBytes + byte);
  }

  // Lays a block's keys out as a panel of weights: one output per key.
  void gather_keys(const Block& block, const uint8_t* cache, const Groups<Keys> panel) const {
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      const uint8_t* entries[kLanes];
      for (int i = 0; i < kLanes; ++i) entries[i] = entry_of(block, cache, lane + i);
      for (int word = 0, words = groups_ * Keys::kWords; word < words; word += kLanes) {
        U32 square[kLanes];
        SPECDEC_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = load<U32>(entries[i] + 4 * word);
        transpose(square);
        SPECDEC_UNROLL
        for (int i = 0; i < kLanes; ++i) store(panel.line(i) + word / kPlanes * kLineBytes + 4 * lane, square[i]);
      }
    }
  }

  // Lays a block's values out as fp32 panels of weights: one input channel per key.
  void gather_values(const Block& block, const uint8_t* cache, const Groups<Fp32> panels) const {
    const int groups = groups_;
    for (int lane = 0; lane < kPanel; ++lane) {
      const uint8_t* entry = entry_of(block, cache, lane);
      for (int group = 0; group < groups; ++group, entry += kPanel * kElementBytes)
        for (int i = 0; i < kPanel; i += kLanes)
          store(panels.from(group).line(lane) + 4 * i,
                kElementBytes == 2 ? load_bf16(entry + 2 * i) : load<F32>(entry + 4 * i));
    }
  }

  // Hides the keys that each query may not see, and tracks its highest score.
  void mask(const Block& block, const Band& band, F32* peaks) const {
    float* scores = block.scores;
    for (int query = block.first_query; query < block.first_query + block.queries; ++query, scores += kPanel) {
      const int end = block.on_trunk ? op_.trunk_lengths[band.first_row + query / sharing_] - block.position : block.end;
      for (int lane = 0; lane < block.begin; ++lane) scores[lane] = -INFINITY;
      for (int lane = std::max(end, 0); lane < kPanel; ++lane) scores[lane] = -INFINITY;
      for (int i = 0; i < kPanel; i += kLanes) peaks[query] = max(peaks[query], load<F32>(scores + i));
    }
  }

  void exponentiate(const Block& block, const F32* peaks, F32* totals) const {
    float* scores = block.scores;
    for (int query = block.first_query; query < block.first_query + block.queries; ++query)
      for (int i = 0; i < kPanel; i += kLanes, scores += kLanes) {
        const F32 weights = exp(load<F32>(scores) - peaks[query]);
        store(scores, weights);
        totals[query] += weights;
      }
  }

  const Attention& op_;
  const int groups_, dim_, sharing_;  // `sharing_` query heads read each key
  float* queries_ = nullptr;          // [row][head][dim_], rotated and scaled
};

inline void attention(const Attention& op, Runtime& runtime) {
  op.bf16_cache ? AttentionKernel<WidenedBf16>(op).run(runtime) : AttentionKernel<Fp32>(op).run(runtime);
}

}  // namespace specdec::SPECDEC_ISA
