// The two thin products of the rows' adapters. kernels/low_rank.py has the layout.
//
// A task takes a few kilobytes of an adapter through a band of rows. A sequence's rows are neighbours, so the first of
// them reads that piece and fetches the next task's, and the others find it in the L1 cache.
#pragma once

#include "leaves.h"

namespace specdec::SPECDEC_ISA {

constexpr int kAdaptedRowsPerTask = 16;
constexpr int kRanksAtOnce = 4;
constexpr int kPanelsPerExpansion = 8;
constexpr int kPanelVectors = kPanel / kLanes;

SPECDEC_INLINE F32 load_weights(const float* source) { return load<F32>(source); }
SPECDEC_INLINE F32 load_weights(const uint16_t* source) { return load_bf16(source); }

// Calls `visit(row, projection's place, piece, the row's change, whether the row before has another adapter)`.
template <class Visit>
void for_each_piece(const Adaptation& op, int pieces, Runtime& runtime, const Visit& visit) {
  runtime.parallel_for(ceil_div(op.rows, kAdaptedRowsPerTask) * op.num_projections * pieces, [&](int task, Scratch&) {
    // Projections whose outputs take turns go to the same thread, which keeps their cache lines to itself.
    const bool take_turns = op.projections[0].step > 1;
    const int place = (take_turns ? task : task / pieces) % op.num_projections, piece = (take_turns ? task / op.num_projections : task) % pieces;
    const int first = task / pieces / op.num_projections * kAdaptedRowsPerTask;
    for (int row = first; row < std::min(op.rows, first + kAdaptedRowsPerTask); ++row)
      visit(row, place, piece, op.entries[op.slots[row]][op.projections[place].entry],
            row == first || op.slots[row] != op.slots[row - 1]);
  });
}

template <int Ranks, class Weight>
SPECDEC_INLINE void shrink_ranks(const float* x, int channels, const Weight* weights, int rank, const Weight* upcoming, float* out) {
  F32 sums[Ranks][kPanelVectors] = {};
  for (int channel = 0; channel < channels; channel += kPanel, weights += rank * kPanel, upcoming += Ranks * kPanel) {
    for (int i = 0; i < Ranks; ++i) __builtin_prefetch(upcoming + i * kPanel, 0, 2);
    SPECDEC_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      const F32 inputs = load_some(x + channel + v * kLanes, channels - channel - v * kLanes);
      SPECDEC_UNROLL
      for (int i = 0; i < Ranks; ++i) sums[i][v] = fma(load_weights(weights + i * kPanel + v * kLanes), inputs, sums[i][v]);
    }
  }
  for (int i = 0; i < Ranks; ++i) {
    for (int v = 1; v < kPanelVectors; ++v) sums[i][0] += sums[i][v];
    out[i] = sum_lanes(sums[i][0]);
  }
}

template <class Weight>
void shrink_as(const Adaptation& op, Runtime& runtime) {
  for_each_piece(op, op.num_leaves, runtime, [&](int64_t row, int place, int leaf, const LowRank& change, bool is_new) {
    const int start = op.leaves[leaf], channels = op.leaves[leaf + 1] - start, rank = change.rank;
    const float* x = op.full + row * op.width + start;
    float* out = op.reduced_of(row, leaf, place);
    const Weight* weights = static_cast<const Weight*>(change.down) + start * rank;
    const Weight* upcoming = weights + is_new * channels * rank;  // fetched front to back, which is quickest
    int done = 0;
    for (; done + kRanksAtOnce <= rank; done += kRanksAtOnce)
      shrink_ranks<kRanksAtOnce>(x, channels, weights + done * kPanel, rank, upcoming + done * channels, out + done);
    for (; done < rank; ++done) shrink_ranks<1>(x, channels, weights + done * kPanel, rank, upcoming + done * channels, out + done);
  });
}

template <class Weight>
void expand_as(const Adaptation& op, Runtime& runtime) {
  constexpr int kOutputs = kPanelsPerExpansion * kPanel;
  int widest = 0;
  for (int place = 0; place < op.num_projections; ++place) widest = std::max(widest, op.projections[place].outputs);
  for_each_piece(op, ceil_div(widest, kOutputs), runtime, [&](int64_t row, int place, int piece, const LowRank& change, bool is_new) {
    const auto [entry, first_output, step, outputs] = op.projections[place];
    const int rank = change.rank, padded = ceil_div(rank, kLanes) * kLanes, start = piece * kOutputs;
    if (start >= outputs) return;
    alignas(64) float reduced[kOpenSums * kMaxRank], results[kOutputs];
    add_in_pairs({op.num_leaves, {0, 1, 2, 3, 4, 5, 6, 7, 8}}, padded, reduced,
                 [&](int leaf, int, float* sums) { std::copy_n(op.reduced_of(row, leaf, place), rank, sums); });

    const int count = std::min(kOutputs, outputs - start), ahead = is_new * kOutputs * rank;
    const Weight* weights = static_cast<const Weight*>(change.up) + int64_t(start) * rank;
    for (int output = 0; output < count; output += kPanel) {
      F32 sums[kPanelVectors] = {};
      for (int i = 0; i < rank; ++i, weights += kPanel) {
        __builtin_prefetch(weights + ahead, 0, 2);
        SPECDEC_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) sums[v] = fma(load_weights(weights + v * kLanes), splat(reduced[i]), sums[v]);
      }
      for (int v = 0; v < kPanelVectors; ++v) store(results + output + v * kLanes, sums[v] * change.scale);
    }
    float* out = op.full + row * op.width + first_output + start * step;
    if (step == 1) std::copy_n(results, count, out);
    else
      for (int i = 0; i < count; ++i) out[i * step] = results[i];
  });
}

inline void shrink(const Adaptation& op, Runtime& runtime) { (op.is_bf16 ? shrink_as<uint16_t> : shrink_as<float>)(op, runtime); }
inline void expand(const Adaptation& op, Runtime& runtime) { (op.is_bf16 ? expand_as<uint16_t> : expand_as<float>)(op, runtime); }

}  // namespace specdec::SPECDEC_ISA
