// A mixture of experts. A *pair* is one row's choice of one expert, numbered `row * top_k + choice`.
//
// Pairs are sorted by expert, so that each touched expert is read once for all its rows. A product does not depend on
// the rows beside it, and a row adds its experts up in its own order, so the sorting changes no bit.
// Pairs whose expert is on another rank get no band.
#pragma once

#include <span>

#include "linear.h"

namespace specdec::SPECDEC_ISA {

class ExpertsKernel {
 public:
  ExpertsKernel(const Experts& op, Runtime& runtime)
      : op_(op), runtime_(runtime), num_pairs_(op.rows * op.top_k),
        first_held_(op.leaves.borders[0]), num_held_(op.leaves.borders[op.leaves.count] - first_held_) {
    const size_t bytes = num_pairs_ * (sizeof(Pair) + sizeof(Band) + sizeof(int)) + (op.count + 1) * sizeof(int);
    pairs_ = reinterpret_cast<Pair*>(runtime.plan.reserve<std::byte>(bytes));
    bands_ = reinterpret_cast<Band*>(pairs_ + num_pairs_);
    sorted_ = reinterpret_cast<int*>(bands_ + num_pairs_);
    ends_ = sorted_ + num_pairs_;
  }

  void run() {
    const int hidden = op_.gate_up.inputs, inner = op_.down.inputs;
    float* activated = runtime_.between.reserve<float>(size_t(num_pairs_) * (inner + hidden));
    float* outputs = activated + size_t(num_pairs_) * inner;
    for_each_row(op_.rows, op_.count * op_.top_k, runtime_, [&](int row, Scratch&) { route(row); });
    sort_into_bands();
    multiply({op_.gate_up, op_.x, activated, op_.rows, op_.norm, op_.gate_up_bias, true, op_.activation, 1, false, inner}, 2 * inner);
    multiply({op_.down, activated, outputs, num_pairs_, {}, op_.down_bias, false, {}, 1, false, hidden}, hidden);
    const int panels = ceil_div(hidden, kPanel);
    runtime_.for_each_run(op_.rows * panels, ceil_div(2 * kChannelsWorthATask, op_.top_k * kPanel), [&](int begin, int end, Scratch& scratch) {
      for (int row = begin / panels; row * panels < end; ++row)
        add_up(row, std::max(0, begin - row * panels) * kPanel, std::min(hidden, (end - row * panels) * kPanel), outputs, scratch);
    });
  }

 private:
  struct Pair {
    int expert;
    float weight;
    int band, place;  // once they are sorted; the band is -1 if there is none
  };

  // Pairs of one expert that a task multiplies together: `rows` of the sorted ones, from `first`.
  struct Band {
    int expert, first, rows;  // the expert counts from the first that is held
  };

  void route(int row) {
    const float* logits = op_.router_logits + int64_t(row) * op_.count;
    Pair* chosen = pairs_ + row * op_.top_k;
    // An insertion sort in which an expert passes only those that it beats, so ties stay with the lowest.
    for (int expert = 0; expert < op_.count; ++expert) {
      int place = std::min(expert, op_.top_k);
      for (; place > 0 && logits[expert] > logits[chosen[place - 1].expert]; --place)
        if (place < op_.top_k) chosen[place].expert = chosen[place - 1].expert;
      if (place < op_.top_k) chosen[place].expert = expert;
    }

    const auto mass = [&](int expert) { return exp(splat(logits[expert] - logits[chosen[0].expert]))[0]; };
    float total = 0;
    if (op_.weighting == Weighting::kSoftmaxOfAll)
      for (int expert = 0; expert < op_.count; ++expert) total += mass(expert);
    else
      for (int choice = 0; choice < op_.top_k; ++choice) total += mass(chosen[choice].expert);
    for (Pair* pair = chosen; pair < chosen + op_.top_k; ++pair) {
      const bool is_sigmoid = op_.weighting == Weighting::kSigmoid;
      pair->weight = is_sigmoid ? sigmoid(splat(logits[pair->expert]))[0] : mass(pair->expert) / total;
      if (op_.scales) pair->weight *= op_.scales[pair->expert];
      pair->band = -1;
    }
  }

  // A counting sort, which leaves in `ends_` where each expert's pairs end.
  void sort_into_bands() {
    std::fill_n(ends_, op_.count + 1, 0);
    for (int pair = 0; pair < num_pairs_; ++pair) ++ends_[pairs_[pair].expert + 1];
    for (int expert = 0; expert < op_.count; ++expert) ends_[expert + 1] += ends_[expert];
    for (int pair = 0; pair < num_pairs_; ++pair) sorted_[ends_[pairs_[pair].expert]++] = pair;

    const int* ends = ends_ + first_held_;
    for (int expert = 0, first = first_held_ ? ends[-1] : 0; expert < num_held_; ++expert)
      while (first < ends[expert]) {
        const int rows = std::min(kRowsPerTask, ends[expert] - first);
        for (int place = 0; place < rows; ++place) {
          pairs_[sorted_[first + place]].band = num_bands_;
          pairs_[sorted_[first + place]].place = place;
        }
        bands_[num_bands_++] = {expert, first, rows};
        first += rows;
      }
  }

  // `stack` writes a row for each pair, and reads one for each pair or for each row. An expert has `outputs`.
  void multiply(const Linear& stack, int outputs) {
    with_format(stack.matrix, [&]<class Format>(Format) { multiply_as<Format>(stack, outputs); });
  }

  template <class Format>
  void multiply_as(const Linear& stack, int outputs) {
    using Input = typename Format::Input;
    const int groups = stack.matrix.groups, pairs_per_row = num_pairs_ / stack.rows;
    Input* inputs = runtime_.shared.reserve<Input>(size_t(groups) * num_pairs_);
    const auto inputs_of = [&](const Band& band) { return inputs + size_t(band.first) * groups; };  // [group][row]

    runtime_.for_each_run(stack.rows * groups, kChannelsWorthATask / kGroup, [&](int begin, int end, Scratch& scratch) {
      float* x;
      Input* encoded;
      scratch.share_out(Share{x, size_t(row_room(stack.matrix))}, Share{encoded, size_t(groups)});
      for (int row = begin / groups; row * groups < end; ++row) {
        const std::span pairs(pairs_ + row * pairs_per_row, pairs_per_row);
        if (std::ranges::all_of(pairs, [](const Pair& pair) { return pair.band < 0; })) continue;
        const int first = std::max(0, begin - row * groups), stop = std::min(groups, end - row * groups);
        encode_row<Format>(stack, row, first, stop, x, encoded, 1);
        for (const Pair& pair : pairs) {
          if (pair.band < 0) continue;
          const Band& band = bands_[pair.band];
          for (int group = first; group < stop; ++group) inputs_of(band)[group * band.rows + pair.place] = encoded[group];
        }
      }
    });

    const int panels = ceil_div(outputs, kPanel), stride = stack.matrix.outputs / num_held_;
    runtime_.parallel_for(num_bands_ * panels, [&](int task, Scratch&) {
      const Band& band = bands_[task / panels];
      const int panel = task % panels;
      alignas(64) float sums[kSumsPerTask];
      multiply_panel<Format>(stack.matrix, band.expert * stride / kPanel + panel, inputs_of(band), band.rows, band.rows, sums);
      Linear expert = stack;
      expert.matrix.outputs = outputs;
      if (expert.bias) expert.bias += band.expert * stride;
      for (int row = 0; row < band.rows; ++row) write_outputs(expert, sorted_[band.first + row], panel, sums + row * kPanel);
    });
  }

  void add_up(int row, int first_channel, int end_channel, const float* outputs, Scratch& scratch) const {
    const int64_t hidden = op_.gate_up.inputs;
    const int size = end_channel - first_channel, padded = ceil_div(size, kLanes) * kLanes;
    float *sums = scratch.reserve<float>(kOpenSums * padded), *out = op_.out + row * hidden + first_channel;
    outputs += first_channel;
    add_in_pairs(op_.leaves, padded, sums, [&](int begin, int end, float* leaf) {
      for (int pair = row * op_.top_k; pair < (row + 1) * op_.top_k; ++pair)
        if (begin <= pairs_[pair].expert && pairs_[pair].expert < end)
          for (int i = 0; i < size; i += kLanes)
            store(leaf + i, load<F32>(leaf + i) + pairs_[pair].weight * load_some(outputs + pair * hidden + i, size - i));
    });
    for (int i = 0; i < size; ++i) out[i] = op_.accumulate ? out[i] + sums[i] * op_.scale : sums[i] * op_.scale;
  }

  const Experts& op_;
  Runtime& runtime_;
  const int num_pairs_, first_held_, num_held_;
  int num_bands_ = 0;
  Pair* pairs_;
  Band* bands_;
  int *sorted_, *ends_;
};

inline void experts(const Experts& op, Runtime& runtime) { ExpertsKernel(op, runtime).run(); }

}  // namespace specdec::SPECDEC_ISA
