// Paged attention over chains and trees, fused with QK normalisation, rotation and the cache write.
//
// Keys are gathered into panels by logical position and multiplied by tile.h, once for all the
// queries of a task. A key that a query may not see gets weight 0, which changes no bit of a sum.
//
// Keys fall into *spans*, by position alone. Each span has a softmax of its own, and those are merged in pairs. A task
// takes a subtree of any size, so threads can share one row's keys, and its bits stay the same.
#pragma once

#include <cfloat>
#include <climits>

#include "amx.h"
#include "cache_entries.h"
#include "leaves.h"
#include "norm.h"
#include "tile.h"

namespace specdec::SPECDEC_ISA {

constexpr int kQueriesPerTask = 96, kFewRows = 8;
constexpr int kSpan = 256;
constexpr int kStoresWorthATask = 512;  // channels, which miss the cache
constexpr int kBlocksAhead = 2;  // are fetched while one is worked on
static_assert(kPanel == kGroup, "a panel of scores is reused as a group of activations");

// `Format` rounds queries and softmax weights to the type of the cache's elements.
// In an int8 cache, a key's scale multiplies its scores, and a value's its weights.
template <class Format, bool IsInt8 = false>
class AttentionKernel {
 public:
  explicit AttentionKernel(const Attention& op)
      : op_(op),
        batch_(op.batch),
        groups_(ceil_div(op.head_dim, kGroup)),
        dim_(groups_ * kGroup),
        sharing_(op.heads / op.kv_heads) {}

  void run(Runtime& runtime) const {
    int64_t spans = 0;
    int bands = 0;
    for_each_band([&](const Band& band) { spans += band.end_span - band.first_span, ++bands; });
    // Each thread's share is cut finer only if whole bands are too few or too uneven.
    const int part_spans = std::bit_ceil(uint64_t(spans * op_.kv_heads / runtime.enough_tasks() + 1));
    Part* parts = runtime.plan.reserve<Part>(2 * bands + spans / part_spans);
    int count = 0;
    int64_t floats = 0;
    for_each_band([&](const Band& band) {
      const int first = band.first_span / part_spans, end = ceil_div(band.end_span, part_spans);
      for (int index = first, leader = count; index < end; ++index) parts[count++] = {band, index, first, end, leader, floats};
      if (end - first > 1) floats += (end - first) * softmax_size(band);
    });

    // If one task alone reads a head's keys, it also stores the new ones. Many are quicker row by row, in a stage of their own.
    const bool tasks_store = op_.writes_cache && count == 1 && op_.rows <= kFewRows;
    if (op_.writes_cache && !tasks_store)
      runtime.for_each_run(op_.kv_heads * op_.rows, ceil_div(kStoresWorthATask, 2 * dim_), [&](int begin, int end, Scratch& scratch) {
        float* x = scratch.reserve<float>(dim_);
        for (int item = begin; item < end; ++item) store_key_and_value(item / op_.kv_heads, item % op_.kv_heads, x);
      });

    float* handed_over = runtime.shared.reserve<float>(floats * op_.kv_heads);
    if (floats) runtime.arrivals.reserve(count * op_.kv_heads);

    runtime.parallel_for(count * op_.kv_heads, [&](int task, Scratch& scratch) {
      const auto& [band, index, first, end, leader, offset] = parts[task % count];
      const int kv_head = task / count, size = softmax_size(band);
      Workspace work = make_workspace(band, kv_head, scratch);
      if (tasks_store)
        for (int row = 0; row < op_.rows; ++row) store_key_and_value(row, kv_head, work.query);
      attend(work, std::max(band.first_span, index * part_spans), std::min(band.end_span, (index + 1) * part_spans));
      if (end - first > 1) {
        const auto of_part = [&, all = handed_over + kv_head * floats + offset, first = first](int part) { return all + (part - first) * size; };
        std::copy_n(work.softmaxes, size, of_part(index));
        if (!runtime.arrivals.is_last(kv_head * count + leader, end - first)) return;
        merge_range(work, first, end, [&](int part, float* softmax) { std::copy_n(of_part(part), size, softmax); });
      }
      write_outputs(work);
    });
  }

 private:
  using Input = typename Format::Input;
  using Entries = CacheEntries<Format, IsInt8>;

  // Neighbouring rows of one sequence.
  struct Band {
    const int32_t* slots;
    int first_row, rows;
    int trunk_start, trunk_stop;   // of the keys that any row sees
    int common_start, common_end;  // of those that every row sees
    int first_span, end_span;
  };

  // A task's share of a band's spans: number `index` of the equal runs from `first` to `end`.
  struct Part {
    Band band;
    int index, first, end;
    int leader;      // where the band's first part is listed
    int64_t offset;  // of the band's parts, among a head's that are handed over
  };

  // Up to a panel of keys: lane `i` in [begin, end) is the key at logical position `position + i`.
  struct Block {
    int position, begin, end;
    int first_query, queries;
    bool on_trunk;
    float* scores;          // [query][kPanel]
    int32_t slots[kPanel];  // the other lanes repeat the nearest key, whose numbers are at least finite
  };

  // A band's attention to some keys, before the division. It lies in `softmax_size` floats.
  struct Softmax {
    float* outputs;  // [group][query][kPanel]
    float *peaks, *totals;
  };

  struct Workspace {
    const Band& band;
    int kv_head, queries;
    float* softmaxes;  // one for each level of the tree
    F32 *peaks, *totals;
    float *scores, *query;
    Groups<Format> panel;
    Input *inputs, *weights;  // the queries by [group][query], and a block's weights
    Block *blocks, *upcoming;
  };

  int64_t entry_bytes() const { return Entries::bytes_for(dim_); }

  uint8_t* cache_of(int half, int kv_head) const {
    return op_.cache + (half * op_.kv_heads + kv_head) * op_.num_slots * entry_bytes();
  }

  const float* source_of(int row, int head) const {
    return op_.qkv + (int64_t(row) * (op_.heads + op_.writes_cache * 2 * op_.kv_heads) + head) * op_.head_dim;
  }

  const float* angles_of(int row) const { return op_.rotation + int64_t(batch_.positions[row]) * op_.rotary_dim; }

  void rotate(float* x, int row, float scale) const {
    const int half = op_.rotary_dim / 2;
    const float *cos = angles_of(row), *sin = cos + half;
    for (int i = 0; i < half; ++i) {
      const float a = x[i], b = x[i + half];
      x[i] = (a * cos[i] - b * sin[i]) * scale;
      x[i + half] = (b * cos[i] + a * sin[i]) * scale;
    }
    for (int i = 2 * half; i < op_.head_dim; ++i) x[i] *= scale;
  }

  void store_key_and_value(int row, int kv_head, float* x) const {
    for (int is_value : {0, 1}) {
      normalize(source_of(row, op_.heads + is_value * op_.kv_heads + kv_head), op_.head_dim, is_value ? op_.value_norm : op_.key_norm, x);
      if (!is_value) rotate(x, row, 1);
      if (IsInt8 && !is_value) hadamard(x);
      Entries::write(x, dim_, cache_of(is_value, kv_head) + batch_.write_slots[row] * entry_bytes());
    }
  }

  void encode_queries(const Workspace& work) const {
    for (int row = work.band.first_row; row < work.band.first_row + work.band.rows; ++row)  // rows lie far apart
      for (int i = 0; i < sharing_ * op_.head_dim; i += 16) __builtin_prefetch(source_of(row, head_of(work, 0)) + i, 0, 2);
    for (int query = 0; query < work.queries; ++query) {
      const int row = row_of(work, query);
      const float scale = op_.rotary_dim % 2 ? op_.scale * angles_of(row)[op_.rotary_dim - 1] : op_.scale;
      normalize(source_of(row, head_of(work, query)), op_.head_dim, op_.query_norm, work.query);
      rotate(work.query, row, IsInt8 ? scale / hadamard_size() : scale);
      if (IsInt8) hadamard(work.query);
      for (int group = 0; group < groups_; ++group)
        Format::encode(work.query + group * kGroup, {}, work.inputs[group * work.queries + query]);
    }
  }

  int row_of(const Workspace& work, int query) const { return work.band.first_row + query / sharing_; }
  int head_of(const Workspace& work, int query) const { return work.kv_head * sharing_ + query % sharing_; }

  int hadamard_size() const { return op_.head_dim & -op_.head_dim; }

  void hadamard(float* x) const {
    for (int distance = 1; distance < hadamard_size(); distance *= 2)
      for (int first = 0; first < op_.head_dim; first += 2 * distance)
        for (int i = first; i < first + distance; ++i) {
          const float a = x[i], b = x[i + distance];
          x[i] = a + b, x[i + distance] = a - b;
        }
  }

  // One instruction may sum several keys, so a branch takes along those that share its first instruction.
  int trunk_end(int row) const {
    const int shared = batch_.branch_length(row) ? batch_.trunk_lengths[row] % kChannelsPerInstruction<Format> : 0;
    return batch_.trunk_lengths[row] - shared;
  }

  template <class Visit>
  void for_each_band(Visit visit) const {
    const int band_rows = std::max(1, kQueriesPerTask / sharing_);
    for (int sequence = 0, sequences = batch_.count_sequences(op_.rows); sequence < sequences; ++sequence)
      for (int first = batch_.row_offsets[sequence], end = batch_.row_offsets[sequence + 1]; first < end; first += band_rows) {
        Band band{batch_.slots + batch_.slot_offsets[sequence], first, std::min(band_rows, end - first), INT_MAX, 0, 0, INT_MAX, 0, 1};
        for (int row = first; row < first + band.rows; ++row) {
          band.trunk_start = std::min(band.trunk_start, batch_.first_keys[row]);
          band.trunk_stop = std::max(band.trunk_stop, batch_.trunk_lengths[row]);
          band.common_start = std::max(band.common_start, batch_.first_keys[row]);
          band.common_end = std::min(band.common_end, trunk_end(row));
          band.end_span = std::max(band.end_span, ceil_div(batch_.key_count(row), kSpan));
        }
        band.first_span = band.trunk_start / kSpan;
        visit(band);
      }
  }

  // A span's blocks of the band's trunk, then those of each row's own branch. A branch starts in the lane
  // where its row's trunk ends, so that it sums as plain decoding would. A window moves no key to
  // another lane: it only leaves the first ones out. Returns their number.
  int list_blocks(const Band& band, int span, float* scores, Block* blocks) const {
    int count = 0;
    const auto cut = [&](int start, int stop, int first_row, int rows, bool on_trunk, auto slot_at) {
      start = std::max(start, span * kSpan), stop = std::min(stop, (span + 1) * kSpan);
      for (int position = start / kPanel * kPanel; std::max(start, position) < stop; position += kPanel) {
        Block& block = blocks[count++];
        const int begin = std::max(0, start - position), end = std::min(kPanel, stop - position);
        block = {position, begin, end, first_row * sharing_, rows * sharing_, on_trunk, scores, {}};
        for (int lane = begin; lane < end; ++lane) block.slots[lane] = slot_at(position + lane);
        std::fill(block.slots, block.slots + begin, block.slots[begin]);
        std::fill(block.slots + end, block.slots + kPanel, block.slots[end - 1]);
        scores += block.queries * kPanel;
      }
    };
    cut(band.trunk_start, band.trunk_stop, 0, band.rows, true, [&](int at) { return band.slots[at]; });
    for (int row = band.first_row; row < band.first_row + band.rows; ++row)
      cut(std::max(trunk_end(row), batch_.first_keys[row]), batch_.key_count(row), row - band.first_row, 1, false,
          [&](int at) { return batch_.slot_of(band.slots, row, at); });
    return count;
  }

  int softmax_size(const Band& band) const { return band.rows * sharing_ * dim_ + 2 * ceil_div(band.rows * sharing_, kPanel) * kPanel; }

  Softmax softmax_at(const Workspace& work, float* floats) const {
    float* peaks = floats + work.queries * dim_;
    return {floats, peaks, peaks + ceil_div(work.queries, kPanel) * kPanel};
  }

  Workspace make_workspace(const Band& band, int kv_head, Scratch& scratch) const {
    const size_t queries = band.rows * sharing_, blocks = (1 + band.rows) * (kSpan / kPanel);
    const size_t levels = std::bit_width(unsigned(band.end_span)) + 1;
    Workspace work{band, kv_head, int(queries), {}, {}, {}, {}, {}, {nullptr, kLinesInOrder}, {}, {}, {}, {}};
    scratch.share_out(Share{work.softmaxes, levels * softmax_size(band)}, Share{work.peaks, queries}, Share{work.totals, queries},
                      Share{work.scores, 2 * queries * kSpan}, Share{work.query, size_t(dim_)},
                      Share{work.panel.lines, size_t(groups_) * Format::kWords * kLineBytes}, Share{work.inputs, groups_ * queries},
                      Share{work.weights, queries}, Share{work.blocks, blocks}, Share{work.upcoming, blocks});
    std::memset(work.panel.lines, 0, groups_ * Format::kWords * kLineBytes);
    return work;
  }

  // Leaves the softmax of these spans at the front of `work.softmaxes`.
  void attend(Workspace& work, int first_span, int end_span) const {
    encode_queries(work);
    int upcoming = list_blocks(work.band, first_span, work.scores, work.upcoming);
    for (int index = 0; index < std::min(upcoming, kBlocksAhead); ++index) {
      const Entries keys{cache_of(0, work.kv_head), work.upcoming[index].slots, entry_bytes()};
      for (int lane = 0; lane < work.upcoming[index].end; ++lane)
        for (int byte = 0; byte < keys.bytes; byte += 64) keys.prefetch(lane, byte);
    }
    merge_range(work, first_span, end_span, [&](int span, float* softmax) {
      const int count = upcoming;
      std::swap(work.blocks, work.upcoming);
      upcoming = span + 1 < end_span ? list_blocks(work.band, span + 1, work.scores, work.upcoming) : 0;
      std::fill_n(softmax, softmax_size(work.band), 0.0f);
      attend_to_span(work, count, upcoming, softmax_at(work, softmax));
    });
  }

  void attend_to_span(const Workspace& work, int count, int upcoming, const Softmax softmax) const {
    const Band& band = work.band;
    const int queries = work.queries;
    F32 *peaks = work.peaks, *totals = work.totals;
    std::fill_n(peaks, queries, splat(-FLT_MAX));  // so a query that sees nothing here gets weights of 0, and no NaN
    std::fill_n(totals, queries, F32{});

    // It reads every block's keys, then every block's values, and then the next span's keys.
    const auto entries = [&](int step) {
      step = std::min(step, 2 * count + upcoming - 1);
      const bool are_values = count <= step && step < 2 * count;
      const Block& block = step < 2 * count ? work.blocks[step - are_values * count] : work.upcoming[step - 2 * count];
      return Entries{cache_of(are_values, work.kv_head), block.slots, entry_bytes()};
    };
    const int line_bytes = ceil_div(kPanel / 2 * entry_bytes(), groups_ * Format::kWords);  // that the tiles fetch
    for (int index = 0; index < count; ++index) {
      const Block& block = work.blocks[index];
      const Entries later = entries(index + kBlocksAhead);
      for (int i = 0; i < block.queries * kPanel; i += kLanes) store(block.scores + i, F32{});
      entries(index).gather_keys(block.begin, block.end, groups_, later, work.panel);
      const Product<Format> product{work.panel, groups_, work.inputs + block.first_query, queries, block.scores};
      Tiling<Format>(block.queries, line_bytes).multiply(product, later.second_half(), kLinesInOrder);
      if (IsInt8) scale_scores(block, entries(index));
      const bool all_see_it = block.on_trunk && band.common_start <= block.position && block.position + kPanel <= band.common_end;
      if (!all_see_it) mask(block, band);
      raise_peaks(block, peaks);
    }
    for (int query = 0; query < queries; ++query) peaks[query] = splat(softmax.peaks[query] = max_lane(peaks[query]));

    for (int index = 0; index < count; ++index) {
      const Block& block = work.blocks[index];
      const Entries later = entries(count + index + kBlocksAhead);
      entries(count + index).gather_values(block.begin, block.end, groups_, later, work.panel);
      exponentiate(block, entries(count + index), peaks, totals, work.weights);
      const Tiling<Format> tiling(block.queries, line_bytes);
      for (int group = 0; group < groups_; ++group) {
        float* sums = softmax.outputs + (group * queries + block.first_query) * kPanel;
        const uint8_t* upcoming_bytes = later.second_half() + group * Format::kWords * line_bytes;
        tiling.multiply({work.panel.from(group), 1, work.weights, 0, sums}, upcoming_bytes, kLinesInOrder);
      }
    }
    for (int query = 0; query < queries; ++query) softmax.totals[query] = sum_lanes(totals[query]);
  }

  // A softmax of no keys changes no bit of its partner: their factors are exactly 0 and 1.
  template <class Make>
  void merge_range(const Workspace& work, int first, int end, const Make& make) const {
    merge_in_pairs(first, end, work.softmaxes, softmax_size(work.band), make, [&](float* left, float* right) {
      const Softmax a = softmax_at(work, left), b = softmax_at(work, right);
      for (int query = 0; query < work.queries; query += kLanes) {
        const F32 peak = max(load<F32>(a.peaks + query), load<F32>(b.peaks + query));
        const F32 of_a = exp(load<F32>(a.peaks + query) - peak), of_b = exp(load<F32>(b.peaks + query) - peak);
        store(a.peaks + query, peak);
        store(a.totals + query, fma(load<F32>(a.totals + query), of_a, load<F32>(b.totals + query) * of_b));
        for (int lane = 0; lane < std::min(kLanes, work.queries - query); ++lane)
          for (int group = 0; group < groups_; ++group)
            for (int i = 0, at = (group * work.queries + query + lane) * kPanel; i < kPanel; i += kLanes, at += kLanes)
              store(a.outputs + at, fma(load<F32>(a.outputs + at), splat(of_a[lane]), load<F32>(b.outputs + at) * of_b[lane]));
      }
    });
  }

  void write_outputs(const Workspace& work) const {
    const Softmax softmax = softmax_at(work, work.softmaxes);
    for (int query = 0; query < work.queries; ++query) {
      const int head = head_of(work, query);
      const float sink = op_.sinks ? exp(splat(op_.sinks[head] - softmax.peaks[query]))[0] : 0;
      const float inverse = 1 / (softmax.totals[query] + sink);
      float* out = op_.out + (int64_t(row_of(work, query)) * op_.heads + head) * op_.head_dim;
      for (int first = 0; first < op_.head_dim; first += kPanel)
        for (int i = 0; i < std::min(kPanel, op_.head_dim - first); ++i)
          out[first + i] = softmax.outputs[first * work.queries + query * kPanel + i] * inverse;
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
    for (int query = block.first_query, end = query + block.queries; query < end; ++query, scores += kPanel) {
      F32 peak = peaks[query];
      for (int i = 0; i < kPanel; i += kLanes) peak = max(peak, load<F32>(scores + i));
      peaks[query] = peak;
    }
  }

  void exponentiate(const Block& block, const Entries values, const F32* peaks, F32* totals, Input* inputs) const {
    float scales[kPanel];
    if (IsInt8) values.read_scales(scales);
    const float* scores = block.scores;
    for (int query = block.first_query, end = query + block.queries; query < end; ++query, scores += kPanel) {
      float weights[kPanel];
      const F32 peak = peaks[query];
      F32 total = totals[query];
      SPECDEC_UNROLL
      for (int i = 0; i < kPanel; i += kLanes) {
        const F32 weight = exp(load<F32>(scores + i) - peak);
        total += weight;
        store(weights + i, IsInt8 ? weight * load<F32>(scales + i) : weight);
      }
      totals[query] = total;
      Format::encode(weights, {}, *inputs++);
    }
  }

  const Attention& op_;
  const Batch& batch_;
  const int groups_, dim_, sharing_;  // `sharing_` query heads read each key
};

inline void attention(const Attention& op, Runtime& runtime) {
  if (op.element_bytes == 1) return AttentionKernel<Bf16, true>(op).run(runtime);
  op.element_bytes == 2 ? AttentionKernel<Bf16>(op).run(runtime) : AttentionKernel<Fp32>(op).run(runtime);
}

}  // namespace specdec::SPECDEC_ISA
