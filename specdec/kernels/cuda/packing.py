# mypy: allow-untyped-defs
"""How weights lie in memory, and the lookup of their rows.

Codes are [panels, slices, PANEL outputs, slice width], so a program streams whole kilobytes. A slice is 64 channels
of 16-bit floats, one group of fp32 or of bytes, or four groups of FP8 or of nibbles: bits `4 * g` and up of the int16
in column `c` are channel `c` of group `g`. What a code has below its highest four bits lies likewise in a second
tensor, with as many groups to a word as fit. A factor is [panels, slices, PANEL outputs, its values for one step].
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from specdec.kernels.coded import Coded, Factor, offset_factors, scale_factors
from specdec.kernels.formats import Layout, WeightFormat
from specdec.kernels.interface import Matrix
from specdec.kernels.quantization import quantize_weights
from specdec.precision import GROUP_SIZE

PANEL = tl.constexpr(128)  # the widest tile's outputs. They are padded to it, so no load of weights needs a mask.
GROUP = tl.constexpr(GROUP_SIZE)
STEP_GROUPS = tl.constexpr(4)
STEP = tl.constexpr(STEP_GROUPS.value * GROUP_SIZE)  # channels, of a matrix that has scales
BF16 = tl.constexpr(int(Layout.BF16))
FP8 = tl.constexpr(int(Layout.FP8))
BYTES = tl.constexpr(int(Layout.BYTES))
NIBBLES = tl.constexpr(int(Layout.NIBBLES))

_WORD_BITS = 16

T = TypeVar("T")


def slice_width(weight_format: WeightFormat) -> int:
    return {Layout.BF16: 64, Layout.FP16: 64, Layout.FP8: STEP.value}.get(weight_format.layout, GROUP_SIZE)


def load_width(matrix: Matrix) -> int:
    """The columns of codes that a product loads at a time."""
    if matrix.format.has_fp8_activations:
        return min(matrix.factors["scale"].span, STEP.value)
    return GROUP_SIZE if matrix.format.is_scaled else slice_width(matrix.format)


def step_channels(weight_format: WeightFormat) -> int:
    """The channels that a product takes in at a time. Inputs are padded to a multiple."""
    return STEP.value if weight_format.is_scaled else slice_width(weight_format)


def count_steps(matrix: Matrix) -> int:
    return triton.cdiv(matrix.stored_channels, step_channels(matrix.format))


def empty_matrix(outputs: int, inputs: int, weight_format: WeightFormat, device: torch.device) -> Matrix:
    """Zeros, with no factors yet."""
    steps = triton.cdiv(inputs, step_channels(weight_format))
    panels = triton.cdiv(outputs, PANEL.value)
    if weight_format.layout is Layout.NIBBLES:
        widths = [4, weight_format.bits - 4] if weight_format.bits > 4 else [4]
        slices = [triton.cdiv(steps * STEP_GROUPS.value * bits, _WORD_BITS) for bits in widths]
        dtype = torch.int16
    else:
        slices = [steps * step_channels(weight_format) // slice_width(weight_format)]
        dtype = weight_format.dtype
    shapes = [(panels, count, PANEL.value, slice_width(weight_format)) for count in slices]
    codes = tuple(torch.zeros(shape, dtype=dtype, device=device) for shape in shapes)
    return Matrix(weight_format, outputs, inputs, codes)


def with_factors(matrix: Matrix, like: dict[str, Factor]) -> Matrix:
    """With zeros in the types and spans of these."""
    factors = {}
    for name, (values, span) in like.items():
        slices = triton.cdiv(count_steps(matrix) * STEP.value, max(span, STEP.value))
        shape = len(matrix.codes[0]), slices, PANEL.value, max(1, STEP.value // span)
        factors[name] = Factor(matrix.codes[0].new_zeros(shape, dtype=values.dtype), span)
    return replace(matrix, factors=factors)


def pack(
    blocks: Iterable[Tensor | Coded], outputs: int, inputs: int, weight_format: WeightFormat, device: torch.device
) -> Matrix:
    matrix = empty_matrix(outputs, inputs, weight_format, device)
    start = 0
    for block in blocks:
        block = block.map_rows(lambda rows: rows.to(device)) if isinstance(block, Coded) else block.to(device)
        if weight_format.is_scaled:
            coded = quantize_weights(block, weight_format)
            matrix = matrix if matrix.factors else with_factors(matrix, coded.factors)
            parts = [*_encode(coded.codes, weight_format), *(each.values for each in coded.factors.values())]
        else:
            assert isinstance(block, Tensor)
            parts = [block]
        places = torch.arange(start, start + len(block), device=device)
        for tensor, rows in zip(matrix.tensors, parts, strict=True):
            _, slices, _, width = tensor.shape
            padded = pad(rows, (0, slices * width - rows.shape[1])).to(tensor.dtype)
            tensor[places // PANEL.value, :, places % PANEL.value] = padded.reshape(len(block), slices, width)
        start += len(block)
    return matrix


def _encode(codes: Tensor, weight_format: WeightFormat) -> list[Tensor]:
    """The rows of each of a matrix's `codes`."""
    if weight_format.layout is not Layout.NIBBLES:
        return [codes]
    low_bits = weight_format.bits - 4
    highs = _into_words(codes >> low_bits, 4)
    return [highs, _into_words(codes, low_bits)] if low_bits else [highs]


def _into_words(codes: Tensor, bits: int) -> Tensor:
    """Keeps so many of each code's lowest bits."""
    groups_each = _WORD_BITS // bits
    fields = pad(codes, (0, -codes.shape[1] % (groups_each * GROUP_SIZE))).short() & (1 << bits) - 1
    first, *later = fields.unflatten(1, (-1, groups_each, GROUP_SIZE)).unbind(2)
    for place, field in enumerate(later, 1):
        first = first | field << bits * place
    return first.flatten(1)


def weight_tensors(matrix: Matrix) -> tuple[Tensor | None, ...]:
    """As the kernels take them: the codes, their low bits, and two factors each of the scale and the offset."""
    codes = (matrix.codes[0].view(torch.float8_e4m3fn),) if matrix.format.has_fp8_activations else matrix.codes
    return *_two(codes), *(each.values if each else None for each in _four_factors(matrix))


def format_constants(matrix: Matrix) -> tuple[object, ...]:
    """Layout, bits, slice width, center, unit, the four factors' spans, and the FP8 tensor cores' channels or 0."""
    row = matrix.format
    spans = [each.span if each else 0 for each in _four_factors(matrix)]
    fp8_width = load_width(matrix) if row.has_fp8_activations else 0
    return int(row.layout), row.bits, slice_width(row), float(row.center), float(row.unit), *spans, fp8_width


def _two(values: Iterable[T]) -> list[T | None]:
    return [*values, None, None][:2]


def _four_factors(matrix: Matrix) -> list[Factor | None]:
    return _two(scale_factors(matrix.factors)) + _two(offset_factors(matrix.factors))


@triton.jit
def row_starts(outputs, slices, width: tl.constexpr):
    """Where these outputs begin in a tensor of [panels, slices, PANEL, width]."""
    return ((outputs // PANEL).to(tl.int64) * slices * PANEL + outputs % PANEL) * width
