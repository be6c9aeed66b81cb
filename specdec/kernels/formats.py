"""The one table of weight formats, which every back end reads.

A format says what a weight's own bits stand for. Its scales and offsets are `coded.Factor`s, and the activations' bits
belong to the `Matrix`.
"""

from dataclasses import dataclass
from enum import IntEnum

import torch

from specdec.precision import Precision

CODEBOOK_UNIT = 2047  # a codebook holds multiples of its inverse: the most that int32 sums have room for
FACTOR_TYPES = (torch.int8, torch.float16, torch.bfloat16, torch.float32)


class Layout(IntEnum):
    """A back end has one inner loop for each."""

    FP32 = 0
    BF16 = 1
    FP16 = 2
    FP8 = 3  # E4M3
    BYTES = 4
    NIBBLES = 5  # a code's highest four bits lie apart from its others, and can be read alone


@dataclass(frozen=True)
class WeightFormat:
    """An integer code is signed. It stands for `(code + center) * unit`, or for `codebook[code + 8]`."""

    name: str
    layout: Layout
    bits: int
    center: float = 0
    unit: float = 1
    codebook: tuple[float, ...] | None = None
    has_fp8_activations: bool = False  # with a scale for each row and leaf

    @property
    def dtype(self) -> torch.dtype:
        """Of the weights or codes before they are packed. FP8's bytes travel as int8."""
        floats = {Layout.FP32: torch.float32, Layout.BF16: torch.bfloat16, Layout.FP16: torch.float16}
        return floats.get(self.layout, torch.int8)

    @property
    def is_scaled(self) -> bool:
        return self.bits <= 8

    def activation_bits(self, wanted: int) -> int:
        """The nearest width that the back ends multiply it with."""
        if self.has_fp8_activations:
            return 8
        if self.layout < Layout.BYTES:
            return 32 if self.layout is Layout.FP32 else 16
        return min(wanted, 16 if self.bits == 4 else 8)


FP32 = WeightFormat("fp32", Layout.FP32, 32)
BF16 = WeightFormat("bf16", Layout.BF16, 16)
FP16 = WeightFormat("fp16", Layout.FP16, 16)
FP8 = WeightFormat("fp8", Layout.FP8, 8)
FP8_BY_FP8 = WeightFormat("fp8 by fp8", Layout.FP8, 8, has_fp8_activations=True)  # what FP8 tensor cores make of it
INT8 = WeightFormat("int8", Layout.BYTES, 8)
INT6 = WeightFormat("int6", Layout.NIBBLES, 6)
INT5 = WeightFormat("int5", Layout.NIBBLES, 5)
INT4 = WeightFormat("int4", Layout.NIBBLES, 4)
UINT5 = WeightFormat("uint5", Layout.NIBBLES, 5, center=16)
UINT4 = WeightFormat("uint4", Layout.NIBBLES, 4, center=8)
# QSpec on shared bytes. The drafter reads the first half of the verifier's, and takes each low nibble to be 7.5.
SPLIT_INT8 = WeightFormat("split int8", Layout.NIBBLES, 8)
HIGH_NIBBLES = WeightFormat("high nibbles", Layout.NIBBLES, 4, center=7.5 / 16, unit=16)
MXFP4 = WeightFormat(
    "mxfp4", Layout.NIBBLES, 4, codebook=(0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
)

INTEGERS = {format.bits: format for format in (INT4, INT5, INT6, INT8)}


def with_codebook(name: str, values: torch.Tensor) -> WeightFormat:
    """For sixteen values within ±1, such as NF4's."""
    rounded = (values.double() * CODEBOOK_UNIT).round() / CODEBOOK_UNIT
    return WeightFormat(name, Layout.NIBBLES, 4, codebook=tuple(rounded.tolist()))


def format_of(precision: Precision) -> WeightFormat:
    """What dense weights become."""
    return ({32: FP32, 16: BF16} | INTEGERS)[precision.weight_bits]
