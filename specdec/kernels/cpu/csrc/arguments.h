// The arrays and tuples that Python hands over, and how a matrix's become the kernels' structs.
#pragma once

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
#include <stdexcept>

#include "ops.h"

namespace nb = nanobind;

namespace specdec {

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

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

bool have_one_shape(const auto& a, const auto& b) { return a.shape(0) == b.shape(0) && a.shape(1) == b.shape(1); }

// Sets the unit to that of the integers.
inline Codebook split_bytes(const CodebookArg& values, float& unit) {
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

inline Factors describe(const FactorsArg& factors) {
  Factors described{};
  for (size_t i = 0; i < factors.size(); ++i) {
    const auto& [values, type, span] = factors[i];
    described.at(i) = {static_cast<uint8_t*>(values.data()), FactorType(type), int(values.shape(1)), std::countr_zero(unsigned(span))};
  }
  return described;
}

inline HighBytes describe(const HighBytesArg& high_bytes) {
  if (!high_bytes) return {};
  const auto& [tables, escapes, first_escapes] = *high_bytes;
  return {tables.data(), reinterpret_cast<const uint32_t*>(escapes.data()), first_escapes.data()};
}

inline Leaves describe(const LeavesArg& borders, int end) {
  Leaves leaves{int(borders.size()) - 1, {}};
  require(std::has_single_bit(unsigned(leaves.count)) && leaves.count <= kMaxLeaves && std::ranges::is_sorted(borders) &&
              borders.front() >= 0 && borders.back() <= end,
          "the leaves do not make a tree");
  std::ranges::copy(borders, leaves.borders.begin());
  return leaves;
}

inline Matrix describe(const MatrixArg& matrix) {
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

}  // namespace specdec
