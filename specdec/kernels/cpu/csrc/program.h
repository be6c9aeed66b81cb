// Records kernel calls, to run them as one.
#pragma once

#include <functional>
#include <map>

#include "../../round/operators.h"
#include "arguments.h"
#include "dispatch.h"

namespace specdec {

// An operator of a round. It runs on the calling thread, in microseconds. Lanes go last to first, as they may on a GPU.
inline auto bind_launch(const std::string& name, int items, int lanes, const std::vector<int64_t>& values) {
  using namespace rounds;
#define SPECDEC_ENTRY(name) {#name, [](Thread thread, const Arguments& arguments) { call(rounds::name, thread, arguments); }},
  static const std::map<std::string, void (*)(Thread, const Arguments&)> operators{SPECDEC_OPERATORS(SPECDEC_ENTRY)};
  Arguments arguments{};
  require(values.size() <= std::size(arguments.values), "launch: there are too many arguments");
  std::ranges::copy(values, arguments.values);
  return [=, run = operators.at(name)] {
    for (int item = 0; item < items; ++item)
      for (int lane = lanes - 1; lane >= 0; --lane) run({item, lane, lanes}, arguments);
  };
}

// Kernel calls bound to their buffers, which it keeps alive.
class Program {
 public:
  void linear(const Rows& x, const MatrixArg& weight, const SpacedRows& out, const NormArg& norm, const std::optional<Rows>& addend,
              const VectorArg& bias, bool gated, const ActivationArg& activation, float scale, bool accumulate) {
    const Matrix matrix = bind(weight);
    require(int(x.shape(1)) == matrix.inputs && x.shape(0) == out.shape(0) &&
                int(out.shape(1)) * (gated ? 2 : 1) == matrix.outputs && (out.shape(1) == 1 || out.stride(1) == 1) &&
                (!addend || (addend->shape(0) == x.shape(0) && int(addend->shape(1)) == matrix.outputs)),
            "linear: the shapes do not match");
    add(&InstructionSet::linear, Linear{matrix, keep(x), keep(out), int(x.shape(0)), bind(norm), bind(bias), gated,
                                        bind(activation), scale, accumulate, out.stride(0), addend ? keep(*addend) : nullptr});
  }

  void shrink(const Rows& x, const AdaptationArg& adaptation, const ReducedRows& out) {
    require(out.shape(1) + 1 == std::get<4>(adaptation).size(), "shrink: the leaves do not match");
    add(&InstructionSet::shrink, bind(adaptation, x, out));
  }

  void expand(const ReducedRows& reduced, const AdaptationArg& adaptation, const Rows& out) {
    add(&InstructionSet::expand, bind(adaptation, out, reduced));
  }

  void experts(const Rows& x, const Rows& router_logits, const RoutingArg& routing, const BiasedArg& gate_up,
               const BiasedArg& down, const ActivationArg& activation, const Rows& out, const NormArg& norm, float scale,
               bool accumulate) {
    const auto& [count, top_k, weighting, scales, borders] = routing;
    const Leaves leaves = describe(borders, count);
    const int held = borders.back() - borders.front();
    const Matrix first = bind(std::get<0>(gate_up)), second = bind(std::get<0>(down));
    require(have_one_shape(x, out) && router_logits.shape(0) == x.shape(0) && int(router_logits.shape(1)) == count &&
                0 < top_k && top_k <= count && int(x.shape(1)) == first.inputs && held > 0 &&
                first.outputs / held >= 2 * second.inputs && second.outputs / held >= first.inputs,
            "experts: the shapes do not match");
    add(&InstructionSet::experts,
        Experts{keep(x), keep(router_logits), keep(out), int(x.shape(0)), count, top_k, Weighting(weighting), bind(scales),
                leaves, first, second, bind(std::get<1>(gate_up)), bind(std::get<1>(down)), bind(activation), bind(norm),
                scale, accumulate});
  }

  void rescale(const Rows& x, const Rows& out, const NormArg& norm, float scale, bool accumulate) {
    require(have_one_shape(x, out), "rescale: the shapes do not match");
    add(&InstructionSet::rescale, Rescale{keep(x), keep(out), int(x.shape(0)), int(x.shape(1)), bind(norm), scale, accumulate});
  }

  void gate(const Rows& gates, const SpacedRows& values, const std::optional<ActivationArg>& activation) {
    require(have_one_shape(gates, values) && values.stride(1) == 1, "gate: the shapes do not match");
    add(&InstructionSet::gate, Gate{keep(gates), keep(values), int(gates.shape(0)), int(gates.shape(1)), values.stride(0),
                                    activation ? std::optional(bind(*activation)) : std::nullopt});
  }

  void soft_cap(const Rows& x, float cap) {
    add(&InstructionSet::soft_cap, SoftCap{keep(x), int(x.shape(0)), int(x.shape(1)), cap});
  }

  void embed(const Ints& token_ids, const MatrixArg& table, const Rows& out) {
    const Matrix matrix = bind(table);
    require(token_ids.size() == out.shape(0) && int(out.shape(1)) == matrix.inputs, "embed: the shapes do not match");
    require(!matrix.codebook && !matrix.order, "embed: a table has no codebook and no order");
    add(&InstructionSet::embed, Embed{matrix, keep(token_ids), keep(out), int(out.shape(0))});
  }

  void attention(const Rows& qkv, const Array<nb::ndim<4>>& cache, const BatchArg& batch,
                 const std::optional<Rows>& rotation, const Rows& out, const HeadsArg& options) {
    const auto& [head_dim, scale, query_norm, key_norm, value_norm, sinks] = options;
    const int rows = qkv.shape(0), kv_heads = cache.shape(1), heads = out.shape(1) / head_dim;
    const int rotary_dim = rotation ? rotation->shape(1) : 0;
    const bool writes_cache = qkv.shape(1) > out.shape(1);
    require(int(qkv.shape(1)) == (heads + 2 * kv_heads * writes_cache) * head_dim && int(out.shape(0)) == rows &&
                int(std::get<0>(batch).size()) == rows && rotary_dim / 2 * 2 <= head_dim,
            "attention: the shapes do not match");
    add(&InstructionSet::attention,
        Attention{keep(qkv), keep(out), rows, heads, kv_heads, head_dim, static_cast<uint8_t*>(keep(cache)),
                  int(cache.itemsize()), int64_t(cache.shape(2)), writes_cache, rotation ? keep(*rotation) : nullptr,
                  rotary_dim, scale, bind(query_norm), bind(key_norm), bind(value_norm), bind(sinks), bind(batch)});
  }

  void delta_rule(const Rows& x, const Array<float, nb::ndim<4>>& cache, const Array<float, nb::ndim<4>>& states,
                  const BatchArg& batch, const StateBatchArg& state_batch, const RuleArg& rule, const Rows& out) {
    const auto& [key_heads, key_size, value_heads, value_size, convolution, decay_rates, decay_biases] = rule;
    const auto& [sources, start_lengths, targets, store_lengths] = state_batch;
    const size_t rows = x.shape(0), channels = 2 * key_heads * key_size + value_heads * value_size;
    require(x.shape(1) == channels + 2 * value_heads && convolution.shape(1) == channels && cache.shape(3) >= x.shape(1) &&
                out.shape(0) == rows && int(out.shape(1)) == value_heads * value_size && sources.size() == rows &&
                key_size % 2 == 0 && states.shape(3) % kPanel == 0,
            "delta_rule: the shapes do not match");
    add(&InstructionSet::delta_rule,
        DeltaRule{keep(x), keep(out), int(rows), key_heads, key_size, value_heads, value_size, int(convolution.shape(0)),
                  keep(convolution), keep(decay_rates), keep(decay_biases), keep(cache), int64_t(cache.shape(2)),
                  int64_t(cache.shape(3)), keep(states), bind(batch), keep(sources), keep(start_lengths), keep(targets),
                  keep(store_lengths)});
  }

  void top_tokens(const Rows& logits, const Array<uint8_t, nb::ndim<2>>& draws, const Array<int32_t, nb::ndim<2>>& tokens,
                  const Rows& scores) {
    require(draws.shape(0) == logits.shape(0) && draws.shape(1) == sizeof(rounds::Draw) && draws.shape(0) == tokens.shape(0) &&
                tokens.size() == scores.size() && tokens.shape(1) <= logits.shape(1),
            "top_tokens: the shapes do not match");
    static_assert(sizeof(Draw) == sizeof(rounds::Draw));
    if (tokens.size())
      add(&InstructionSet::top_tokens, TopTokens{keep(logits), reinterpret_cast<const Draw*>(keep(draws)), keep(tokens), keep(scores),
                                                 int(logits.shape(0)), int(logits.shape(1)), int(tokens.shape(1))});
  }

  void log_sum_exp(const Rows& logits, const Floats& out) {
    require(logits.shape(0) == out.size(), "log_sum_exp: the shapes do not match");
    const int64_t rows = out.size(), size = logits.shape(1);
    steps_.push_back([=, logits = keep(logits), out = keep(out)](const InstructionSet& set, Runtime& runtime) {
      runtime.parallel_for(rows, [&](int row, Scratch&) { out[row] = set.log_sum_exp(logits + row * size, size); });
    });
  }

  void launch(const std::string& name, int items, int lanes, const std::vector<int64_t>& values) {
    steps_.push_back([run = bind_launch(name, items, lanes, values)](const InstructionSet&, Runtime&) { run(); });
  }

  void call(const Program& other) {
    steps_.push_back([&other](const InstructionSet& set, Runtime& runtime) { other.run(set, runtime); });
  }

  void run(const InstructionSet& set, Runtime& runtime) const {
    for (const auto& step : steps_) step(set, runtime);
  }

 private:
  template <class Kernel, class Op>
  void add(Kernel kernel, const Op& op) {
    if (op.rows > 0) steps_.push_back([=](const InstructionSet& set, Runtime& runtime) { (set.*kernel)(op, runtime); });
  }

  template <class Buffer>
  auto keep(const Buffer& buffer) -> decltype(buffer.data()) {
    buffers_.emplace_back(buffer);
    return buffer.data();
  }

  Matrix bind(const MatrixArg& matrix) {
    const auto& [format, activation_bits, outputs, inputs, codes, scale, offset, order, rotated, high_bytes, leaves] = matrix;
    if (high_bytes) std::apply([&](const auto&... arrays) { (keep(arrays), ...); }, *high_bytes);
    for (const Planes& planes : codes) keep(planes);
    for (const FactorsArg& factors : {scale, offset})
      for (const auto& factor : factors) keep(std::get<0>(factor));
    if (order) keep(*order);
    return describe(matrix);
  }

  Adaptation bind(const AdaptationArg& adaptation, const Rows& full, const ReducedRows& reduced) {
    const auto& [addresses, is_bf16, slots, projections, leaves] = adaptation;
    require(full.shape(0) == slots.size() && reduced.shape(0) == slots.size() && reduced.shape(1) <= kMaxLeaves &&
                reduced.shape(2) == projections.shape(0) && reduced.shape(3) == kMaxRank,
            "an adaptation's shapes do not match");
    return {keep(full), keep(reduced), int(full.shape(0)), int(full.shape(1)), reinterpret_cast<const LowRank* const*>(keep(addresses)),
            is_bf16, keep(slots), reinterpret_cast<const Projection*>(keep(projections)), keep(leaves),
            int(reduced.shape(2)), int(reduced.shape(1))};
  }

  Norm bind(const NormArg& norm) { return norm ? Norm{keep(std::get<0>(*norm)), std::get<1>(*norm)} : Norm{}; }

  const float* bind(const VectorArg& vector) { return vector ? keep(*vector) : nullptr; }

  Activation bind(const ActivationArg& activation) {
    return std::apply([](auto... values) { return Activation{values...}; }, activation);
  }

  Batch bind(const BatchArg& batch) {
    return std::apply([&](const auto&... arrays) { return Batch{keep(arrays)...}; }, batch);
  }

  std::vector<std::function<void(const InstructionSet&, Runtime&)>> steps_;
  std::vector<nb::ndarray<>> buffers_;
};

}  // namespace specdec
