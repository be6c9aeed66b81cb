// Gated DeltaNet over chains and trees.
//
// A prompt's token, a decoded one and a tree's node all go through `step`, from the state after their parent. The
// columns of a state never meet, so a task keeps a panel of them in the L1 cache while it walks a sequence.
#pragma once

#include "elementwise.h"

namespace specdec::SPECDEC_ISA {

class DeltaRuleKernel {
 public:
  explicit DeltaRuleKernel(const DeltaRule& op)
      : op_(op),
        batch_(op.batch),
        keys_(op.key_heads * op.key_size),
        values_(2 * keys_),
        strengths_(values_ + op.value_heads * op.value_size),
        decays_(strengths_ + op.value_heads),
        width_(decays_ + op.value_heads),
        panels_(ceil_div(op.value_size, kPanel)) {}

  void run(Runtime& runtime) const {
    const int rows = batch_.row_offsets[op_.rows], sequences = batch_.count_sequences(op_.rows);
    if (rows == 0) return;
    const int heads = 2 * op_.key_heads + op_.value_heads;
    runtime.for_each_run(heads, ceil_div(kChannelsWorthATask, op_.taps * op_.key_size * rows), [&](int begin, int end, Scratch& scratch) {
      for (int row = 0; row < rows; ++row) keep_input(row, begin, end);
      for (int row = 0; row < rows; ++row) prepare(row, begin, end, scratch);
    });
    const int tiles = op_.value_heads * panels_;
    runtime.parallel_for(sequences * tiles, [&](int task, Scratch& scratch) { walk(task / tiles, task % tiles, scratch); });
  }

 private:
  static constexpr int kVectors = kPanel / kLanes;

  float* input_at(int slot) const { return op_.cache + slot * op_.cache_width; }
  float* step_at(int slot) const { return op_.cache + (op_.num_slots + slot) * op_.cache_width; }

  // The heads of queries, keys and values count as one list here.
  int channel_of(int head) const {
    return head < 2 * op_.key_heads ? head * op_.key_size : values_ + (head - 2 * op_.key_heads) * op_.value_size;
  }

  void keep_input(int64_t row, int first_head, int end_head) const {
    const float* x = op_.x + row * width_;
    float* input = input_at(batch_.write_slots[row]);
    std::copy(x + channel_of(first_head), x + channel_of(end_head), input + channel_of(first_head));
  }

  // The convolution over the row's latest ancestors, and the nonlinearities.
  void prepare(int row, int first_head, int end_head, Scratch& scratch) const {
    const int sequence = std::upper_bound(batch_.row_offsets, batch_.row_offsets + op_.rows, row) - batch_.row_offsets - 1;
    const int count = batch_.key_count(row), taps = std::min(op_.taps, count), channels = strengths_;
    const float** recent = scratch.reserve<const float*>(taps);
    for (int tap = 0; tap < taps; ++tap)
      recent[tap] = input_at(batch_.slot_of(batch_.slots + batch_.slot_offsets[sequence], row, count - taps + tap));

    float* token = step_at(batch_.write_slots[row]);
    const float* weights = op_.convolution + (op_.taps - taps) * channels;
    for (int i = channel_of(first_head), end = channel_of(end_head); i < end; i += kLanes) {
      F32 sum{};
      for (int tap = 0; tap < taps; ++tap)
        sum = fma(load_some(recent[tap] + i, end - i), load_some(weights + tap * channels + i, end - i), sum);
      store_some(token + i, end - i, sum * sigmoid(sum));
    }
    for (int head = first_head; head < std::min(end_head, 2 * op_.key_heads); ++head) {
      const bool is_query = head < op_.key_heads;
      set_length(token + head * op_.key_size, is_query ? 1 / std::sqrt(float(op_.key_size)) : 1);
    }
    const float* own = op_.x + int64_t(row) * width_;
    for (int head = std::max(0, first_head - 2 * op_.key_heads); head < end_head - 2 * op_.key_heads; ++head) {
      // In double precision, so that the C library's last bit does not show.
      const double input = own[decays_ + head] + op_.decay_biases[head];
      const double softplus = input > 20 ? input : std::log1p(std::exp(input));
      token[strengths_ + head] = sigmoid(splat(own[strengths_ + head]))[0];
      token[decays_ + head] = exp(splat(-op_.decay_rates[head] * float(softplus)))[0];
    }
  }

  void set_length(float* head, float length) const {
    F32 squares{};
    for (int i = 0; i < op_.key_size; i += kLanes) {
      const F32 v = load_some(head + i, op_.key_size - i);
      squares = fma(v, v, squares);
    }
    const float factor = length / std::sqrt(sum_lanes(squares) + 1e-6f);
    for (int i = 0; i < op_.key_size; ++i) head[i] *= factor;
  }

  // Steps along the trunk. Each row whose branch leaves it there gets a state of its own.
  void walk(int sequence, int tile, Scratch& scratch) const {
    const int first_row = batch_.row_offsets[sequence], end_row = batch_.row_offsets[sequence + 1];
    const int32_t* trunk = batch_.slots + batch_.slot_offsets[sequence];
    int first_branch = first_row;  // the rows before it lie on the trunk, in order
    while (first_branch < end_row && !batch_.branch_length(first_branch)) ++first_branch;
    const int longest = *std::max_element(batch_.trunk_lengths + first_row, batch_.trunk_lengths + end_row);

    const int64_t size = op_.key_size * kPanel;
    const auto stored = [&](int64_t index) { return op_.states + (index * op_.value_heads * panels_ + tile) * size; };
    float* on_trunk = scratch.reserve<float>((1 + end_row - first_branch) * size);
    const auto state_of = [&](int row) { return on_trunk + (1 + row - first_branch) * size; };
    int length = op_.start_lengths[sequence];
    if (length == 0) std::fill_n(on_trunk, size, 0.0f);
    const float* state = length ? stored(op_.sources[sequence]) : on_trunk;

    while (true) {
      for (int row = first_branch; row < end_row; ++row) {
        if (batch_.trunk_lengths[row] != length) continue;
        // A drafter's earlier passes have left only slots, so such a parent's branch has to be walked again.
        const int count = batch_.key_count(row), parent_slot = batch_.slot_of(trunk, row, std::max(0, count - 2));
        const int parent = std::find(batch_.write_slots + first_branch, batch_.write_slots + row, parent_slot) - batch_.write_slots;
        const float* before = parent < row ? state_of(parent) : state;
        for (int at = parent < row ? count - 1 : length; at < count; ++at, before = state_of(row))
          step(before, state_of(row), tile, batch_.slot_of(trunk, row, at), at + 1 == count ? row : -1);
      }
      if (length++ == longest) return;
      const int row = first_row + length - batch_.trunk_lengths[first_row];
      const bool is_stored = length == op_.store_lengths[sequence] && op_.targets[sequence] >= 0;
      float* next = is_stored ? stored(op_.targets[sequence]) : on_trunk;
      step(state, next, tile, trunk[length - 1], first_row <= row && row < first_branch ? row : -1);
      state = next;
    }
  }

  // Takes a token into a tile of the state, [key_size][kPanel]. Writes its output to `row`, unless that is -1.
  void step(const float* state, float* next, int tile, int slot, int row) const {
    const int head = tile / panels_, column = tile % panels_ * kPanel, size = op_.key_size;
    const float* token = step_at(slot);
    const float *query = token + head / (op_.value_heads / op_.key_heads) * size, *key = query + keys_;
    const float* value = token + values_ + head * op_.value_size + column;
    const F32 decay = splat(token[decays_ + head]);

    // Even and odd channels have sums of their own, which hides the instructions' latency.
    F32 recalled[2][kVectors]{}, read[2][kVectors]{}, correction[kVectors];
    const auto each_channel = [&](auto visit) __attribute__((always_inline)) {
      for (int even = 0; even < size; even += 2) {
        SPECDEC_UNROLL
        for (int odd = 0; odd < 2; ++odd) {
          SPECDEC_UNROLL
          for (int v = 0; v < kVectors; ++v) visit(even + odd, odd, v, (even + odd) * kPanel + v * kLanes);
        }
      }
    };
    each_channel([&](int i, int odd, int v, int cell) {
      recalled[odd][v] = fma(load<F32>(state + cell), splat(key[i]), recalled[odd][v]);
    });
    for (int v = 0; v < kVectors; ++v) {
      const F32 wanted = load_some(value + v * kLanes, op_.value_size - column - v * kLanes);
      correction[v] = (wanted - decay * (recalled[0][v] + recalled[1][v])) * token[strengths_ + head];
    }
    each_channel([&](int i, int odd, int v, int cell) {
      const F32 updated = fma(splat(key[i]), correction[v], load<F32>(state + cell) * decay);
      read[odd][v] = fma(updated, splat(query[i]), read[odd][v]);
      store(next + cell, updated);
    });
    if (row < 0) return;
    float* out = op_.out + (int64_t(row) * op_.value_heads + head) * op_.value_size + column;
    for (int v = 0; v < kVectors; ++v)
      store_some(out + v * kLanes, op_.value_size - column - v * kLanes, read[0][v] + read[1][v]);
  }

  const DeltaRule& op_;
  const Batch& batch_;
  const int keys_, values_, strengths_, decays_, width_;  // where each part of a token's row begins, and its end
  const int panels_;
};

inline void delta_rule(const DeltaRule& op, Runtime& runtime) { DeltaRuleKernel(op).run(runtime); }

}  // namespace specdec::SPECDEC_ISA
