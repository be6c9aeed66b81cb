// The Python module: picks an instruction set, and records kernel calls to run as one program.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cmath>
#include <functional>
#include <stdexcept>

#include "ops.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace specdec {

// clang-format off
namespace portable { extern const InstructionSet kernels; }
namespace avx2 { extern const InstructionSet kernels; }
namespace avx512 { extern const InstructionSet kernels; }
namespace avx512_bf16 { extern const InstructionSet kernels; }
// clang-format on

namespace {

template <class... Constraints>
using Array = nb::ndarray<nb::c_contig, nb::device::cpu, Constraints...>;
using Rows = Array<float, nb::ndim<2>>;
using Floats = Array<float, nb::ndim<1>>;
using Ints = Array<int32_t, nb::ndim<1>>;
using CodebookArg = std::array<float, 16>;
using MatrixArg =
    std::tuple<int, int, int, int, Array<uint8_t, nb::ndim<2>>, Array<>, bool, std::optional<CodebookArg>>;
using Strided = nb::ndarray<nb::ro, nb::ndim<2>, nb::device::cpu>;
using NormArg = std::optional<std::tuple<Floats, float>>;
using BatchArg = std::tuple<Ints, Ints, Ints, Ints, Ints, Ints, Ints>;
using DrawArg = std::tuple<float, int, float, float, uint64_t>;

// Best first.
std::vector<const InstructionSet*> supported_sets() {
  std::vector<const InstructionSet*> sets{&portable::kernels};
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
  sets.insert(sets.begin(), &avx2::kernels);
  if (!__builtin_cpu_supports("avx512vnni") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
    return sets;
  sets.insert(sets.begin(), &avx512::kernels);
  if (__builtin_cpu_supports("avx512bf16")) sets.insert(sets.begin(), &avx512_bf16::kernels);
#endif
  return sets;
}

const InstructionSet& find_set(const std::string& name) {
  for (const InstructionSet* set : supported_sets())
    if (set->name == name) return *set;
  throw std::invalid_argument("this processor cannot run the " + name + " kernels");
}

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

Codebook split_bytes(const CodebookArg& values) {
  Codebook codebook;
  for (size_t i = 0; i < values.size(); ++i) {
    const long value = std::lround(values[i] * kCodebookUnit);
    codebook.low[i] = uint8_t(value);
    codebook.high[i] = uint8_t((value >> 8) - codebook.low[0]);
  }
  return codebook;
}

Matrix describe(const MatrixArg& matrix) {
  const auto& [weight_bits, activation_bits, outputs, inputs, planes, scales, rotated, codebook] = matrix;
  return {planes.data(), int64_t(planes.shape(1)), static_cast<uint16_t*>(scales.data()), weight_bits, activation_bits,
          outputs, inputs, rotated, codebook ? std::optional(split_bytes(*codebook)) : std::nullopt};
}

const uint8_t* row_of(const Strided& array, size_t row) {
  return static_cast<const uint8_t*>(array.data()) + int64_t(row * array.itemsize()) * array.stride(0);
}

// The rows of `parts`, stacked or in turn, padded to whole panels.
std::vector<SourceRow> list_rows(const std::vector<Strided>& parts, const std::optional<Strided>& scales, bool gated) {
  size_t count = 0;
  for (const Strided& part : parts) count += part.shape(0);
  std::vector<SourceRow> rows((count + kPanel - 1) / kPanel * kPanel);
  size_t first = 0;
  for (const Strided& part : parts) {
    const size_t step = gated ? parts.size() : 1;
    for (size_t row = 0; row < part.shape(0); ++row) {
      const auto* row_scales = scales ? reinterpret_cast<const uint16_t*>(row_of(*scales, row)) : nullptr;
      rows[first + row * step] = {row_of(part, row), row_scales};
    }
    first += gated ? 1 : part.shape(0);
  }
  return rows;
}

// Kernel calls bound to their buffers, which it keeps alive.
class Program {
 public:
  void linear(const Rows& x, const MatrixArg& weight, const Rows& out, const NormArg& norm,
              const std::optional<Floats>& bias, bool gated, bool accumulate) {
    const Matrix matrix = bind(weight);
    require(int(x.shape(1)) == matrix.inputs && x.shape(0) == out.shape(0) &&
                int(out.shape(1)) * (gated ? 2 : 1) == matrix.outputs,
            "linear: the shapes do not match");
    add(&InstructionSet::linear,
        Linear{matrix, keep(x), keep(out), int(x.shape(0)), bind(norm), bias ? keep(*bias) : nullptr, gated, accumulate});
  }

  void embed(const Ints& token_ids, const MatrixArg& table, const Rows& out) {
    const Matrix matrix = bind(table);
    require(token_ids.size() == out.shape(0) && int(out.shape(1)) == matrix.inputs, "embed: the shapes do not match");
    require(matrix.weight_bits >= 8, "embed: a table needs 8 bits or more");
    add(&InstructionSet::embed, Embed{matrix, keep(token_ids), keep(out), int(out.shape(0))});
  }

  void attention(const Rows& qkv, const Array<nb::ndim<4>>& cache, const BatchArg& batch, const Rows& rotation,
                 const Rows& out, const NormArg& query_norm, const NormArg& key_norm) {
    const auto& [positions, write_slots, trunk_lengths, branch_offsets, row_offsets, slot_offsets, slots] = batch;
    const int rows = qkv.shape(0), head_dim = rotation.shape(1), kv_heads = cache.shape(1);
    const int heads = out.shape(1) / head_dim;
    require(int(qkv.shape(1)) == (heads + 2 * kv_heads) * head_dim && int(out.shape(0)) == rows &&
                int(positions.size()) == rows,
            "attention: the shapes do not match");
    add(&InstructionSet::attention,
        Attention{keep(qkv), keep(out), rows, heads, kv_heads, head_dim, static_cast<uint8_t*>(keep(cache)),
                  cache.itemsize() == 2, int64_t(cache.shape(2)), keep(rotation), bind(query_norm), bind(key_norm),
                  keep(positions), keep(write_slots), keep(trunk_lengths), keep(branch_offsets), keep(row_offsets),
                  keep(slot_offsets), keep(slots)});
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
    keep(std::get<4>(matrix));  // the planes
    keep(std::get<5>(matrix));  // the scales
    return describe(matrix);
  }

  Norm bind(const NormArg& norm) { return norm ? Norm{keep(std::get<0>(*norm)), std::get<1>(*norm)} : Norm{}; }

  std::vector<std::function<void(const InstructionSet&, Runtime&)>> steps_;
  std::vector<nb::ndarray<>> buffers_;
};

// An instruction set and the threads that run it.
class Processor {
 public:
  Processor(const std::string& name, int num_threads) : set_(find_set(name)), runtime_(new Runtime(num_threads)) {}

  void run(const Program& program) {
    exclusively([&] { program.run(set_, *runtime_); });
  }

  // `parts` hold floats or bfloat16 numbers; or one part holds codes, and `scales` their scales.
  void pack(const std::vector<Strided>& parts, const std::optional<Strided>& scales, bool gated, const MatrixArg& target,
            int first_row) {
    const Matrix matrix = describe(target);
    const size_t groups = (matrix.inputs + kGroup - 1) / kGroup, width = scales ? groups * kGroup : matrix.inputs;
    require(!parts.empty() && first_row >= 0 && first_row % kPanel == 0, "pack: a block must start at a panel");
    const int source_bits = 8 * parts[0].itemsize();
    require(scales ? source_bits == 8 && matrix.weight_bits <= 8 : source_bits == 16 || source_bits == 32,
            "pack: the types do not match");
    size_t end = first_row;
    for (const Strided& part : parts) {
      require(part.dtype() == parts[0].dtype() && part.shape(1) == width && (width == 1 || part.stride(1) == 1) &&
                  (!gated || part.shape(0) == parts[0].shape(0)),
              "pack: the shapes do not match");
      end += part.shape(0);
    }
    require(end <= size_t(matrix.outputs), "pack: there are more rows than outputs");
    require(!scales || (parts.size() == 1 && scales->itemsize() == 2 && scales->shape(0) == parts[0].shape(0) &&
                        scales->shape(1) == groups && (groups == 1 || scales->stride(1) == 1)),
            "pack: the scales do not match the codes");
    const std::vector<SourceRow> rows = list_rows(parts, scales, gated);
    const Pack op{matrix, rows.data(), source_bits, first_row / kPanel, int(rows.size() / kPanel)};
    exclusively([&] { set_.pack(op, *runtime_); });
  }

  void top_tokens(const Rows& logits, const std::vector<DrawArg>& draws, const Array<int32_t, nb::ndim<2>>& tokens,
            const Rows& scores) {
    require(draws.size() == logits.shape(0) && draws.size() == tokens.shape(0) && tokens.size() == scores.size() &&
                tokens.shape(1) <= logits.shape(1),
            "top_tokens: the shapes do not match");
    for_each_row(logits, [&](int row, const float* values, int size, Scratch& scratch) {
      const auto [temperature, top_k, top_p, min_p, noise_key] = draws[row];
      const Ranking ranking{&tokens(row, 0), &scores(row, 0), int(tokens.shape(1))};
      set_.top_tokens(values, size, {temperature, top_p, min_p, top_k, noise_key}, ranking, scratch);
    });
  }

  void log_sum_exp(const Rows& logits, const Floats& out) {
    require(logits.shape(0) == out.size(), "log_sum_exp: the shapes do not match");
    for_each_row(logits, [&](int row, const float* values, int size, Scratch&) { out(row) = set_.log_sum_exp(values, size); });
  }

 private:
  template <class Work>
  void exclusively(Work work) {
    nb::gil_scoped_release released;
    std::lock_guard lock(busy_);
    work();
  }

  template <class Visit>
  void for_each_row(const Rows& rows, Visit visit) {
    exclusively([&] {
      runtime_->parallel_for(rows.shape(0), [&](int row, Scratch& scratch) {
        visit(row, rows.data() + row * rows.shape(1), rows.shape(1), scratch);
      });
    });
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

  // No conversion: a program bound to a silent copy of a buffer would never see it change.
  nb::class_<Program>(module, "Program")
      .def(nb::init<>())
      .def("linear", &Program::linear, "x"_a.noconvert(), "weight"_a, "out"_a.noconvert(), "norm"_a.none(),
           "bias"_a.none(), "gated"_a, "accumulate"_a)
      .def("embed", &Program::embed, "token_ids"_a.noconvert(), "table"_a, "out"_a.noconvert())
      .def("attention", &Program::attention, "qkv"_a.noconvert(), "cache"_a.noconvert(), "batch"_a.noconvert(),
           "rotation"_a, "out"_a.noconvert(), "query_norm"_a.none(), "key_norm"_a.none());

  nb::class_<Processor>(module, "Processor")
      .def(nb::init<const std::string&, int>())
      .def("run", &Processor::run)
      .def("pack", &Processor::pack, "parts"_a, "scales"_a.none(), "gated"_a, "target"_a, "first_row"_a)
      .def("top_tokens", &Processor::top_tokens, "logits"_a, "draws"_a, "tokens"_a.noconvert(), "scores"_a.noconvert())
      .def("log_sum_exp", &Processor::log_sum_exp, "logits"_a, "out"_a.noconvert());
}
