// The Python module.
#include "program.h"

using namespace nb::literals;

namespace specdec {
namespace {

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
  // On Zen 5 a pass is about 10% faster with one stream than with four. On the cores before it, four gained about 15%.
  module.def("prefers_one_stream", [] { return is_zen5_or_later; });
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
