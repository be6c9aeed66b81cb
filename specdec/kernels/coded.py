"""A quantised matrix before it is packed: the one form that every checkpoint's format is read into."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from specdec.kernels.formats import Layout, WeightFormat
from specdec.precision import GROUP_SIZE

WHOLE_ROW = 1 << 24  # the span of a factor that has one value for each row


class Factor(NamedTuple):
    """Numbers that each serve `span` channels of one row. The span is a power of two."""

    values: Tensor  # [rows, runs of channels], in one of `FACTOR_TYPES`; in a `Matrix`, as its back end lays them out
    span: int

    def cut(self, start: int, stop: int) -> "Factor":
        """The span narrows where these channels begin within a run."""
        values = self.values[:, start // self.span : math.ceil(stop / self.span)]
        if values.shape[1] == 1:
            return Factor(values, WHOLE_ROW)
        span = math.gcd(self.span, start)
        if span == self.span:
            return Factor(values, span)
        return Factor(self.values[:, torch.arange(start, stop, span) // self.span], span)


def factor(values: Tensor, span: int) -> Factor:
    """From a checkpoint's group size, which need not be a power of two."""
    if values.shape[1] == 1:
        return Factor(values, WHOLE_ROW)
    power_of_two = math.gcd(span, WHOLE_ROW)
    return Factor(values.repeat_interleave(span // power_of_two, 1), power_of_two)


# A weight is `scale * subscale * (value - zero_point) - offset * suboffset`. Only the scale is always there, and a zero
# point goes with it alone. llama.cpp's K-quants have the small integer factors, and AWQ and GPTQ the zero points.
Factors = dict[str, Factor]


def scale_factors(factors: Factors) -> list[Factor]:
    return [factors[name] for name in ("scale", "subscale") if name in factors]


def offset_factors(factors: Factors) -> list[Factor]:
    """Their product is taken off the scaled value."""
    names = ("scale", "zero_point") if "zero_point" in factors else ("offset", "suboffset")
    return [factors[name] for name in names if name in factors]


@dataclass(frozen=True)
class Coded:
    """Slices as a tensor does. No slice rounds anything, so a shard holds the same numbers as the whole."""

    format: WeightFormat
    codes: Tensor  # int8 [rows, channels]
    factors: Factors
    group_ids: Tensor | None = None  # GPTQ's act-order: each channel's column of the factors, whatever their spans

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.codes.shape)

    def __getitem__(self, index: tuple[slice, slice]) -> "Coded | Tensor":
        """A cut within a group gives a dense tensor."""
        rows, channels = index
        start, stop, _ = channels.indices(self.shape[1])
        coded = self.map_rows(lambda tensor: tensor[rows])
        if self.group_ids is not None:
            return replace(coded, codes=coded.codes[:, channels], group_ids=self.group_ids[channels])
        if start % GROUP_SIZE:
            return coded.dense()[:, channels]
        factors = {name: each.cut(start, stop) for name, each in coded.factors.items()}
        return Coded(self.format, coded.codes[:, channels], factors)

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> "Coded":
        """Moves, picks or adds rows."""
        return combine_rows([self], lambda tensors: change(tensors[0]))

    def is_like(self, other: "Coded") -> bool:
        """Whether their rows can lie in one matrix."""

        def structure(coded: Coded) -> object:
            factors = {name: (each.values.dtype, each.span) for name, each in coded.factors.items()}
            return coded.format, factors

        if self.group_ids is None or other.group_ids is None:
            return self.group_ids is other.group_ids and structure(self) == structure(other)
        return torch.equal(self.group_ids, other.group_ids) and structure(self) == structure(other)

    def in_groups(self) -> tuple["Coded", Tensor | None]:
        """With act-order undone, and the input channel that each of its channels then takes; -1 for padding."""
        if self.group_ids is None:
            return self, None
        sizes = self.group_ids.bincount()
        blocks_each = (sizes + GROUP_SIZE - 1) // GROUP_SIZE  # a shard has groups of any size
        padding_before = (blocks_each * GROUP_SIZE - sizes).cumsum(0) - (blocks_each * GROUP_SIZE - sizes)
        sorted_ids, channels = self.group_ids.sort(stable=True)
        order = torch.full((int(blocks_each.sum()) * GROUP_SIZE,), -1)
        order[torch.arange(len(channels)) + padding_before[sorted_ids]] = channels

        blocks_a_span = math.gcd(WHOLE_ROW, *blocks_each.tolist())
        columns = torch.repeat_interleave(blocks_each // blocks_a_span)
        span = blocks_a_span * GROUP_SIZE
        factors = {name: Factor(each.values[:, columns], span) for name, each in self.factors.items()}
        return Coded(self.format, self.codes[:, order], factors), order.int()

    def dense(self) -> Tensor:
        """In fp32."""
        channels = torch.arange(self.shape[1], device=self.codes.device)

        def spread(name: str, default: float) -> Tensor | float:
            if name not in self.factors:
                return default
            values, span = self.factors[name]
            return values.float()[:, channels // span if self.group_ids is None else self.group_ids]

        weights = (self._values() - spread("zero_point", 0)) * (spread("scale", 1) * spread("subscale", 1))
        return weights - spread("offset", 0) * spread("suboffset", 1)

    def _values(self) -> Tensor:
        if self.format.layout is Layout.FP8:
            return self.codes.view(torch.float8_e4m3fn).float()
        if self.format.codebook:
            return torch.tensor(self.format.codebook, device=self.codes.device)[self.codes.int() + 8]
        return (self.codes.float() + self.format.center) * self.format.unit


def combine_rows(parts: Sequence[Coded], combine: Callable[[list[Tensor]], Tensor]) -> Coded:
    """Does the same to the codes of these alike parts, and to each of their factors."""
    first = parts[0]
    factors = {
        name: Factor(combine([part.factors[name].values for part in parts]), each.span)
        for name, each in first.factors.items()
    }
    return replace(first, codes=combine([part.codes for part in parts]), factors=factors)


def unpack_bits(packed: Tensor, bits: int) -> Tensor:
    """The fields of each byte of the last axis, the lowest first. `bits` is 1, 2 or 4."""
    return torch.stack([packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1).flatten(-2)


def signed(codes: Tensor, bits: int) -> Tensor:
    """Codes that count from zero, as int8 around it."""
    return (codes.to(torch.uint8) - (1 << bits - 1)).view(torch.int8)
