// The Python module: records kernel calls to run as one program.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <map>
#include <stdexcept>

#include "../../round/operators.h"
#include "dispatch.h"
#include "ops.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace specdec {

namespace {

template <class... Constraints>
using Array = nb::ndarray<nb::c_contig, nb::device::cpu, Constraints...>;
using Rows = Array<float, nb::ndim<2>>;
using Floats = Array<float, nb::ndim<1>>;
using Ints = Array<int32_t, nb::ndim<1>>;
using CodebookArg = std::array<float, 16>;
using FormatArg = std::tuple<int, int, float, float, std::optional<CodebookArg>>;
using FactorsArg = std::vector<std::tuple<Array<nb::ndim<3>>, int, int>>;
using Planes = nb::ndarray<uint8_t, nb::ndim<3>, nb::device::cpu>;
using HighBytesArg = std::optional<std::tuple<Array<uint8_t, nb::ndim<2>>, Ints, Ints>>;
using LeavesArg = std::vector<int>;
using MatrixArg = std::tuple<FormatArg, int, int, int, std::vector<Planes>, FactorsArg, FactorsArg, std::optional<Ints>, bool,
                             HighBytesArg, LeavesArg>;
using SpacedRows = nb::ndarray<float, nb::ndim<2>, nb::device::cpu>;
using Strided = nb::ndarray<nb::ro, nb::ndim<2>, nb::device::cpu>;
using NormArg = std::optional<std::tuple<Floats, float>>;
using VectorArg = std::optional<Floats>;
using ActivationArg = std::tuple<float, float, float, float>;
using ReducedRows = Array<float, nb::ndim<4>>;
using AdaptationArg = std::tuple<Array<int64_t, nb::ndim<1>>, bool, Ints, Array<int32_t, nb::shape<-1, 4>>, Ints>;
using RoutingArg = std::tuple<int, int, int, VectorArg, LeavesArg>;
using BiasedArg = std::tuple<MatrixArg, VectorArg>;
using HeadsArg = std::tuple<int, float, NormArg, NormArg, NormArg, VectorArg>;
using RuleArg = std::tuple<int, int, int, int, Rows, Floats, Floats>;
using BatchArg = std::tuple<Ints, Ints, Ints, Ints, Ints, Ints, Ints, Ints>;
using StateBatchArg = std::tuple<Ints, Ints, Ints, Ints>;

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

bool have_one_shape(const auto& a, const auto& b) { return a.shape(0) == b.shape(0) && a.shape(1) == b.shape(1); }

// Sets the unit to that of the integers.
Codebook split_bytes(const CodebookArg& values, float& unit) {
  // MXFP4's values are whole halves. Others lie within ±1, as multiples of 1 / 2047.
  const bool are_halves = std::ranges::all_of(values, [](float value) { return 2 * value == std::round(2 * value); });
  const float divisions = are_halves ? 2 : 2047;
  unit = 1 / divisions;
  Codebook codebook;
  for (size_t i = 0; i < values.size(); ++i) {
    const long value = std::lround(values[i] * divisions);
    codebook.low[i] = uint8_t(value);
    codebook.high[i] = uint8_t((value >> 8) - codebook.low[0]);
  }
  return codebook;
}

Factors describe(const FactorsArg& factors) {
  Factors described{};
  for (size_t i = 0; i < factors.size(); ++i) {
    const auto& [values, type, span] = factors[i];
    described.at(i) = {static_cast<uint8_t*>(values.data()), FactorType(type), int(values.shape(1)), std::countr_zero(unsigned(span))};
  }
  return described;
}

HighBytes describe(const HighBytesArg& high_bytes) {
  if (!high_bytes) return {};
  const auto& [tables, escapes, first_escapes] = *high_bytes;
  return {tables.data(), reinterpret_cast<const uint32_t*>(escapes.data()), first_escapes.data()};
}

Leaves describe(const LeavesArg& borders, int end) {
  Leaves leaves{int(borders.size()) - 1, {}};
  require(std::has_single_bit(unsigned(leaves.count)) && leaves.count <= kMaxLeaves && std::ranges::is_sorted(borders) &&
              borders.front() >= 0 && borders.back() <= end,
          "the leaves do not make a tree");
  std::ranges::copy(borders, leaves.borders.begin());
  return leaves;
}

Matrix describe(const MatrixArg& matrix) {
  const auto& [format, activation_bits, outputs, inputs, codes, scale, offset, order, rotated, high_bytes, leaves] = matrix;
  auto [layout, bits, center, unit, values] = format;
  const std::optional<Codebook> codebook = values ? std::optional(split_bytes(*values, unit)) : std::nullopt;
  const int groups = ((order ? order->size() : inputs) + kGroup - 1) / kGroup;
  const Planes& planes = codes.at(0);
  Spacing spacing{planes.stride(0), planes.stride(1)};
  if (codes.size() > 1) spacing.fifth_plane = codes[1].data() - planes.data();
  return {planes.data(), spacing, Layout(layout), bits, {activation_bits, center, unit}, describe(scale),
          describe(offset), outputs, inputs, groups, order ? order->data() : nullptr, rotated, codebook, describe(high_bytes),
          describe(leaves, groups)};
}

// The rows of `parts`, stacked or in turn, padded to whole panels.
std::vector<SourceRow> list_rows(const std::vector<Strided>& parts, bool gated) {
  size_t count = 0;
  for (const Strided& part : parts) count += part.shape(0);
  std::vector<SourceRow> rows((count + kPanel - 1) / kPanel * kPanel);
  size_t first = 0;
  for (const Strided& part : parts) {
    const size_t step = gated ? parts.size() : 1;
    for (size_t row = 0; row < part.shape(0); ++row)
      rows[first + row * step] = static_cast<const uint8_t*>(part.data()) + int64_t(row * part.itemsize()) * part.stride(0);
    first += gated ? 1 : part.shape(0);
  }
  return rows;
}

// An operator of a round. It runs on the calling thread, in microseconds. Lanes go last to first, as they may on a GPU.
auto bind_launch(const std::string& name, int items, int lanes, const std::vector<int64_t>& values) {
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

// An instruction set and the threads that run it.
class Processor {
 public:
  Processor(const std::string& name, int num_threads, const std::vector<Core>& cores) : set_(find_set(name)) {
    require(num_threads > 0 && (cores.empty() || int(cores.size()) == num_threads), "each thread needs a core, or none does");
    runtime_ = std::make_unique<Runtime>(num_threads, cores);
  }

  void run(const Program& program) {
    exclusively([&] { program.run(set_, *runtime_); });
  }

  // `parts` hold floats, bfloat16 numbers or integer codes. Returns the escapes, if the matrix is compressed.
  nb::bytes pack(const std::vector<Strided>& parts, bool gated, const MatrixArg& target, int first_row) {
    const Matrix matrix = describe(target);
    const size_t width = matrix.inputs;
    require(!parts.empty() && first_row >= 0 && first_row % kPanel == 0, "pack: a block must start at a panel");
    const int source_bits = 8 * parts[0].itemsize();
    require(source_bits == 8 ? matrix.bits <= 8 : source_bits == 16 || source_bits == 32, "pack: the types do not match");
    size_t end = first_row;
    for (const Strided& part : parts) {
      require(part.dtype() == parts[0].dtype() && part.shape(1) == width && (width == 1 || part.stride(1) == 1) &&
                  (!gated || part.shape(0) == parts[0].shape(0)),
              "pack: the shapes do not match");
      end += part.shape(0);
    }
    require(end <= size_t(matrix.outputs), "pack: there are more rows than outputs");
    const std::vector<SourceRow> rows = list_rows(parts, gated);
    std::vector<std::vector<uint32_t>> escapes(rows.size() / kPanel);
    const Pack op{matrix, rows.data(), source_bits, first_row / kPanel, int(escapes.size()), escapes.data()};
    exclusively([&] { set_.pack(op, *runtime_); });
    std::vector<uint32_t> joined;
    for (const auto& of_panel : escapes) joined.insert(joined.end(), of_panel.begin(), of_panel.end());
    return nb::bytes(joined.data(), joined.size() * sizeof(uint32_t));
  }

  // Until `take_recording`, the caller runs every task itself, as they would be cut for so many threads.
  void record(int num_threads) {
    exclusively([&] { runtime_->recording.reset(new Recording{num_threads}); });
  }

  std::tuple<std::vector<int>, std::vector<float>> take_recording() {
    std::unique_ptr<Recording> recording;
    exclusively([&] { recording.swap(runtime_->recording); });
    require(bool(recording), "nothing is being recorded");
    return {recording->counts, recording->seconds};
  }

 private:
  template <class Work>
  void exclusively(Work work) {
    nb::gil_scoped_release released;
    std::lock_guard lock(busy_);
    work();
  }

  const InstructionSet& set_;
  std::unique_ptr<Runtime> runtime_;
  std::mutex busy_;
};

}  // namespace
}  // namespace specdec

NB_MODULE(_specdec_cpu, module) {
  using namespace specdec;
  nb::set_leak_warnings(false);  // a thread may still hold a model when Python ends

  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const InstructionSet* set : supported_sets()) names.push_back(set->name);
    return names;
  });
  module.def("prefers_one_stream", &prefers_one_stream);
  module.def("prefer_node", &prefer_node);
  module.def("launch", [](const std::string& name, int items, int lanes, const std::vector<int64_t>& values) {
    bind_launch(name, items, lanes, values)();
  });

  // No conversion: a program bound to a silent copy of a buffer would never see it change.
  nb::class_<Program>(module, "Program")
      .def(nb::init<>())
      .def("linear", &Program::linear, "x"_a.noconvert(), "weight"_a, "out"_a.noconvert(), "norm"_a.none(),
           "addend"_a.noconvert().none(), "bias"_a.none(), "gated"_a, "activation"_a, "scale"_a, "accumulate"_a)
      .def("shrink", &Program::shrink, "x"_a.noconvert(), "adaptation"_a.noconvert(), "out"_a.noconvert())
      .def("expand", &Program::expand, "reduced"_a.noconvert(), "adaptation"_a.noconvert(), "out"_a.noconvert())
      .def("experts", &Program::experts, "x"_a.noconvert(), "router_logits"_a.noconvert(), "routing"_a, "gate_up"_a,
           "down"_a, "activation"_a, "out"_a.noconvert(), "norm"_a.none(), "scale"_a, "accumulate"_a)
      .def("rescale", &Program::rescale, "x"_a.noconvert(), "out"_a.noconvert(), "norm"_a.none(), "scale"_a, "accumulate"_a)
      .def("gate", &Program::gate, "gates"_a.noconvert(), "values"_a.noconvert(), "activation"_a.none())
      .def("soft_cap", &Program::soft_cap, "x"_a.noconvert(), "cap"_a)
      .def("delta_rule", &Program::delta_rule, "x"_a.noconvert(), "cache"_a.noconvert(), "states"_a.noconvert(),
           "batch"_a.noconvert(), "state_batch"_a.noconvert(), "rule"_a, "out"_a.noconvert())
      .def("embed", &Program::embed, "token_ids"_a.noconvert(), "table"_a, "out"_a.noconvert())
      .def("attention", &Program::attention, "qkv"_a.noconvert(), "cache"_a.noconvert(), "batch"_a.noconvert(),
           "rotation"_a.none(), "out"_a.noconvert(), "heads"_a)
      .def("top_tokens", &Program::top_tokens, "logits"_a.noconvert(), "draws"_a.noconvert(), "tokens"_a.noconvert(), "scores"_a.noconvert())
      .def("log_sum_exp", &Program::log_sum_exp, "logits"_a.noconvert(), "out"_a.noconvert())
      .def("launch", &Program::launch)
      .def("call", &Program::call, nb::keep_alive<1, 2>());

  nb::class_<Processor>(module, "Processor")
      .def(nb::init<const std::string&, int, const std::vector<Core>&>())
      .def("record", &Processor::record)
      .def("take_recording", &Processor::take_recording)
      .def("run", &Processor::run)
      .def("pack", &Processor::pack, "parts"_a, "gated"_a, "target"_a, "first_row"_a);
}
