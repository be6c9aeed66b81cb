// Paged attention over chains and trees, fused with QK normalisation, rotation and the cache write.
//
// Keys are gathered into panels by logical position and multiplied by tile.h, once for all the
// queries of a task. A key that a query may not see gets weight 0, which changes no bit of a sum.
#pragma once

#include "amx.h"
#include "norm.h"
#include "tile.h"

namespace specdec::SPECDEC_ISA {

constexpr int kQueriesPerTask = 48;
constexpr int kBlocksAhead = 3;  // are fetched while one is gathered
static_assert(kPanel == kGroup, "a panel of scores is reused as a group of activations");

// `Format` reads the cache's elements as weights, and rounds queries and softmax weights to their type.
// An int8 cache (see kernels/cache_rows.py) is read as bf16, which holds its codes exactly. A key's scale then
// multiplies its scores, and a value's its weights.
template <class Format, bool IsInt8 = false>
class AttentionKernel {
 public:
  explicit AttentionKernel(const Attention& op)
      : op_(op),
        batch_(op.batch),
        groups_(ceil_div(op.head_dim, kGroup)),
        dim_(groups_ * kGroup),
        sharing_(op.heads / op.kv_heads) {}

  void run(Runtime& runtime) {
    queries_ = runtime.shared.reserve<float>(size_t(op_.rows) * op_.heads * dim_);
    runtime.parallel_for(op_.rows, [&](int row, Scratch& scratch) { rotate_and_store(row, scratch); });

    Band* bands = runtime.plan.reserve<Band>(op_.rows);
    const int band_rows = std::max(1, kQueriesPerTask / sharing_);
    const int sequences = batch_.count_sequences(op_.rows);
    int count = 0;
    for (int sequence = 0; sequence < sequences; ++sequence)
      for (int row = batch_.row_offsets[sequence], end = batch_.row_offsets[sequence + 1]; row < end; row += band_rows)
        bands[count++] = {batch_.slots + batch_.slot_offsets[sequence], row, std::min(band_rows, end - row)};
    runtime.parallel_for(count * op_.kv_heads,
                         [&](int task, Scratch& scratch) { attend(bands[task % count], task / count, scratch); });
  }

 private:
  using Input = typename Format::Input;
  static constexpr int kPerWord = kGroup / Format::kWords, kElementBytes = IsInt8 ? 1 : 4 / kPerWord;

  // Neighbouring rows of one sequence.
  struct Band {
    const int32_t* slots;
    int first_row, rows;
  };

  // Up to a panel of keys: lane `i` in [begin, end) is the key at logical position `position + i`.
  struct Block {
    int position, begin, end;
    int first_query, queries;
    bool on_trunk;
    float* scores;          // [query][kPanel]
    int32_t slots[kPanel];  // the other lanes repeat the nearest key, whose numbers are at least finite
  };

  // A block's keys or values.
  struct Entries {
    const uint8_t* cache;
    const int32_t* slots;
    int64_t bytes;

    const uint8_t* operator[](int lane) const { return cache + slots[lane] * bytes; }
    // Only as far as the L2 cache, which measured faster.
    SPECDEC_INLINE void prefetch(int lane, int byte) const { __builtin_prefetch((*this)[lane] + byte, 0, 2); }
    SPECDEC_INLINE void read_scales(float* scales) const {
      for (int lane = 0; lane < kPanel; ++lane) scales[lane] = load<float>((*this)[lane] + bytes - sizeof(float));
    }
  };

  int64_t entry_bytes() const { return dim_ * kElementBytes + IsInt8 * sizeof(float); }

  uint8_t* cache_of(int half, int kv_head) const {
    return op_.cache + (half * op_.kv_heads + kv_head) * op_.num_slots * entry_bytes();
  }

  void rotate_and_store(int row, Scratch& scratch) const {
    const int half = op_.rotary_dim / 2, stored_heads = op_.writes_cache ? 2 * op_.kv_heads : 0;
    const float *cos = op_.rotation + int64_t(batch_.positions[row]) * op_.rotary_dim, *sin = cos + half;
    const float query_scale = op_.rotary_dim % 2 ? op_.scale * sin[half] : op_.scale;
    const auto rotate = [&](float* x, float scale) {
      for (int i = 0; i < half; ++i) {
        const float a = x[i], b = x[i + half];
        x[i] = (a * cos[i] - b * sin[i]) * scale;
        x[i + half] = (b * cos[i] + a * sin[i]) * scale;
      }
      for (int i = 2 * half; i < op_.head_dim; ++i) x[i] *= scale;
    };
    const float* source = op_.qkv + int64_t(row) * (op_.heads + stored_heads) * op_.head_dim;
    for (int head = 0; head < op_.heads; ++head, source += op_.head_dim) {
      float* query = queries_ + (int64_t(row) * op_.heads + head) * dim_;
      normalize(source, op_.head_dim, op_.query_norm, query);
      rotate(query, IsInt8 ? query_scale / hadamard_size() : query_scale);
      if (IsInt8) hadamard(query);
    }
    float* x = scratch.reserve<float>(dim_);
    for (int head = 0; head < stored_heads; ++head, source += op_.head_dim) {
      const bool is_key = head < op_.kv_heads;
      normalize(source, op_.head_dim, is_key ? op_.key_norm : op_.value_norm, x);
      if (is_key) rotate(x, 1);
      if (IsInt8 && is_key) hadamard(x);
      store_entry(x, cache_of(0, head) + batch_.write_slots[row] * entry_bytes());
    }
  }

  int hadamard_size() const { return op_.head_dim & -op_.head_dim; }

  void hadamard(float* x) const {
    for (int distance = 1; distance < hadamard_size(); distance *= 2)
      for (int first = 0; first < op_.head_dim; first += 2 * distance)
        for (int i = first; i < first + distance; ++i) {
          const float a = x[i], b = x[i + distance];
          x[i] = a + b, x[i + distance] = a - b;
        }
  }

  void store_entry(const float* x, uint8_t* entry) const {
    if constexpr (IsInt8) {
      F32 peaks{};
      for (int i = 0; i < dim_; i += kLanes) peaks = max(peaks, abs(load<F32>(x + i)));
      const float scale = max_lane(peaks) / 127, divisor = scale > 0 ? scale : 1;
      for (int i = 0; i < dim_; i += kLanes) {
        const I32 codes = round_to_int(load<F32>(x + i) / divisor);
        for (int lane = 0; lane < kLanes; ++lane) entry[i + lane] = uint8_t(codes[lane]);
      }
      store(entry + dim_, scale);
    } else {
      for (int i = 0; i < dim_; i += kLanes)
        kElementBytes == 2 ? store_bf16(entry + 2 * i, load<F32>(x + i)) : store(entry + 4 * i, load<F32>(x + i));
    }
  }

  // One instruction may sum several keys, so a branch takes along those that share its first instruction.
  int trunk_end(int row) const {
    const int shared = batch_.branch_length(row) ? batch_.trunk_lengths[row] % kChannelsPerInstruction<Format> : 0;
    return batch_.trunk_lengths[row] - shared;
  }

  // The blocks of the band's trunk, then those of each row's own branch. A branch starts in the lane
  // where its row's trunk ends, so that it sums as plain decoding would. A window moves no key to
  // another lane: it only leaves the first ones out.
  template <class Visit>
  void for_each_block(const Band& band, Visit visit) const {
    const auto cut = [&](int start, int stop, int first_row, int rows, bool on_trunk, auto slot_at) {
      for (int position = start / kPanel * kPanel; std::max(start, position) < stop; position += kPanel) {
        const int begin = std::max(0, start - position), end = std::min(kPanel, stop - position);
        visit(Block{position, begin, end, first_row * sharing_, rows * sharing_, on_trunk, nullptr, {}}, slot_at);
      }
    };
    const int32_t *trunks = batch_.trunk_lengths + band.first_row, *firsts = batch_.first_keys + band.first_row;
    const int start = *std::min_element(firsts, firsts + band.rows), stop = *std::max_element(trunks, trunks + band.rows);
    cut(start, stop, 0, band.rows, true, [&](int at) { return band.slots[at]; });
    for (int row = band.first_row; row < band.first_row + band.rows; ++row)
      cut(std::max(trunk_end(row), batch_.first_keys[row]), batch_.key_count(row), row - band.first_row, 1, false,
          [&](int at) { return batch_.slot_of(band.slots, row, at); });
  }

  void attend(const Band& band, int kv_head, Scratch& scratch) const {
    const int queries = band.rows * sharing_;
    int num_blocks = 0;
    size_t num_scores = 0;
    for_each_block(band, [&](const Block& block, auto) { ++num_blocks, num_scores += block.queries * kPanel; });

    const size_t per_query = size_t(queries) * dim_, zeroed = dim_ * kPanel + queries * kLanes + per_query + num_scores;
    float* first = scratch.reserve<float>(per_query + queries * kLanes + zeroed + num_blocks * sizeof(Block) / sizeof(float));
    Input* inputs = reinterpret_cast<Input*>(first);  // the queries by [group][query], later a block's weights
    F32* peaks = reinterpret_cast<F32*>(first + per_query);
    F32* totals = peaks + queries;
    float* outputs = reinterpret_cast<float*>(totals + queries);  // [group][query][kPanel]
    const Groups<Format> panel{reinterpret_cast<uint8_t*>(outputs + per_query), kLinesInOrder};
    float* scores = outputs + per_query + dim_ * kPanel;
    Block *const blocks = reinterpret_cast<Block*>(scores + num_scores), *end = blocks;
    std::fill_n(peaks, queries, splat(-INFINITY));
    std::memset(totals, 0, zeroed * sizeof(float));
    for_each_block(band, [&](const Block& outline, auto slot_at) {
      Block& block = *end++ = outline;
      for (int lane = block.begin; lane < block.end; ++lane) block.slots[lane] = slot_at(block.position + lane);
      std::fill(block.slots, block.slots + block.begin, block.slots[block.begin]);
      std::fill(block.slots + block.end, block.slots + kPanel, block.slots[block.end - 1]);
      block.scores = scores;
      scores += block.queries * kPanel;
    });

    const auto head_of = [&](int query) {
      return int64_t(band.first_row + query / sharing_) * op_.heads + kv_head * sharing_ + query % sharing_;
    };
    for (int query = 0; query < queries; ++query)
      for (int group = 0; group < groups_; ++group)
        Format::encode(queries_ + head_of(query) * dim_ + group * kGroup, {}, inputs[group * queries + query]);

    int common_start = 0, common_end = trunk_end(band.first_row);  // of the keys that every row sees
    for (int row = band.first_row; row < band.first_row + band.rows; ++row) {
      common_start = std::max(common_start, batch_.first_keys[row]);
      common_end = std::min(common_end, trunk_end(row));
    }

    // The task reads every block's keys, then every block's values.
    const auto entries = [&](int step) {
      const bool are_values = step >= num_blocks;
      const Block& block = blocks[std::min(step - are_values * num_blocks, num_blocks - 1)];
      return Entries{cache_of(are_values, kv_head), block.slots, entry_bytes()};
    };
    for (int index = 0; index < num_blocks; ++index) {
      const Block& block = blocks[index];
      gather_keys(block, entries(index), entries(index + kBlocksAhead), panel);
      Tiling<Format>(block.queries).multiply({panel, groups_, inputs + block.first_query, queries, block.scores});
      if (IsInt8) scale_scores(block, entries(index));
      const bool all_see_it = block.on_trunk && common_start <= block.position && block.position + kPanel <= common_end;
      if (!all_see_it) mask(block, band);
      raise_peaks(block, peaks);
    }
    const auto sink_of = [&](int query) { return splat(op_.sinks ? op_.sinks[head_of(query) % op_.heads] : -INFINITY); };
    for (int query = 0; query < queries; ++query) peaks[query] = max(splat(max_lane(peaks[query])), sink_of(query));

    for (int index = 0; index < num_blocks; ++index) {
      const Block& block = blocks[index];
      gather_values(block, entries(num_blocks + index), entries(num_blocks + index + kBlocksAhead), panel);
      exponentiate(block, entries(num_blocks + index), peaks, totals, inputs);
      const Tiling<Format> tiling(block.queries);
      for (int group = 0; group < groups_; ++group)
        tiling.multiply({panel.from(group), 1, inputs, 0, outputs + (group * queries + block.first_query) * kPanel});
    }
    for (int query = 0; query < queries; ++query) {
      const float inverse = 1 / (sum_lanes(totals[query]) + exp(sink_of(query) - peaks[query])[0]);
      float* out = op_.out + head_of(query) * op_.head_dim;
      for (int first = 0; first < op_.head_dim; first += kPanel)
        for (int i = 0; i < std::min(kPanel, op_.head_dim - first); ++i)
          out[first + i] = outputs[first * queries + query * kPanel + i] * inverse;
    }
  }

  // A vector of words, each with the two bf16 numbers that these floats hold exactly.
  static SPECDEC_INLINE U32 pair_up(F32 first, F32 second) { return U32(first) >> 16 | U32(second); }

  static SPECDEC_INLINE U32 load_words(const uint8_t* key) {
    if (!IsInt8) return load<U32>(key);
    const I32 codes = I32(load_bf16(key));  // two in the upper half of each word
    return pair_up(to_float(codes << 8 >> 24), to_float(codes >> 24));
  }

  // Lays a block's keys out as a panel of weights: one output per key.
  void gather_keys(const Block& block, const Entries keys, const Entries later, const Groups<Format> panel) const {
    for (int lane = block.begin / kLanes * kLanes; lane < block.end; lane += kLanes)
      for (int word = 0, words = groups_ * Format::kWords; word < words; word += kLanes) {
        U32 square[kLanes];
        SPECDEC_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          square[i] = load_words(keys[lane + i] + kPerWord * kElementBytes * word);
          later.prefetch(lane + i, IsInt8 ? 2 * (word + kLanes) : 4 * word);  // up to the scale
        }
        transpose(square);
        SPECDEC_UNROLL
        for (int i = 0; i < kLanes; ++i) store(panel.lines + (word + i) * kLineBytes + 4 * lane, square[i]);
      }
  }

  // Lays a block's values out as panels of weights: one input channel per key.
  void gather_values(const Block& block, const Entries values, const Entries later, const Groups<Format> panels) const {
    for (int lane = block.begin / kPerWord * kPerWord, end = block.end, groups = groups_; lane < end; lane += kPerWord) {
      const uint8_t *first = values[lane], *last = values[lane + kPerWord - 1];
      for (int byte = 0; byte < values.bytes; byte += 64)
        for (int i = 0; i < kPerWord; ++i) later.prefetch(lane + i, byte);
      for (int group = 0; group < groups; ++group)
        for (int i = 0; i < kPanel; i += kLanes) {
          const int byte = (group * kPanel + i) * kElementBytes;
          const auto widen = [&](const uint8_t* value) { return IsInt8 ? load_int8(value + byte) : load_bf16(value + byte); };
          const U32 words = kPerWord == 1 ? load<U32>(first + byte) : pair_up(widen(first), widen(last));
          store(panels.from(group).line(lane / kPerWord) + 4 * i, words);
        }
    }
  }

  void scale_scores(const Block& block, const Entries keys) const {
    float scales[kPanel];
    keys.read_scales(scales);
    for (int i = 0; i < block.queries * kPanel; i += kLanes)
      store(block.scores + i, load<F32>(block.scores + i) * load<F32>(scales + i % kPanel));
  }

  // Hides the keys that each query may not see.
  void mask(const Block& block, const Band& band) const {
    float* scores = block.scores;
    for (int query = block.first_query; query < block.first_query + block.queries; ++query, scores += kPanel) {
      const int row = band.first_row + query / sharing_;
      const int begin = std::clamp(batch_.first_keys[row] - block.position, block.begin, kPanel);
      const int end = block.on_trunk ? trunk_end(row) - block.position : block.end;
      for (int lane = 0; lane < begin; ++lane) scores[lane] = -INFINITY;
      for (int lane = std::max(end, 0); lane < kPanel; ++lane) scores[lane] = -INFINITY;
    }
  }

  void raise_peaks(const Block& block, F32* peaks) const {
    const float* scores = block.scores;
    for (int query = block.first_query, end = query + block.queries; query < end; ++query, scores += kPanel)
      for (int i = 0; i < kPanel; i += kLanes) peaks[query] = max(peaks[query], load<F32>(scores + i));
  }

  void exponentiate(const Block& block, const Entries values, const F32* peaks, F32* totals, Input* inputs) const {
    float scales[kPanel];
    if (IsInt8) values.read_scales(scales);
    const float* scores = block.scores;
    for (int query = block.first_query; query < block.first_query + block.queries; ++query) {
      float weights[kPanel];
      for (int i = 0; i < kPanel; i += kLanes, scores += kLanes) {
        store(weights + i, exp(load<F32>(scores) - peaks[query]));
        totals[query] += load<F32>(weights + i);
        if (IsInt8) store(weights + i, load<F32>(weights + i) * load<F32>(scales + i));
      }
      Format::encode(weights, {}, *inputs++);
    }
  }

  const Attention& op_;
  const Batch& batch_;
  const int groups_, dim_, sharing_;  // `sharing_` query heads read each key
  float* queries_ = nullptr;          // [row][head][dim_], rotated and scaled
};

inline void attention(const Attention& op, Runtime& runtime) {
  if (op.element_bytes == 1) return AttentionKernel<Bf16, true>(op).run(runtime);
  op.element_bytes == 2 ? AttentionKernel<Bf16>(op).run(runtime) : AttentionKernel<Fp32>(op).run(runtime);
}

}  // namespace specdec::SPECDEC_ISA
