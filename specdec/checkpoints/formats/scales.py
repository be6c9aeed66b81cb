"""Scales and zero points as safetensors checkpoints hold them: for a tensor, a row, a group or a block."""

import math
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from specdec.errors import ConfigError
from specdec.kernels.coded import WHOLE_ROW, Factor, Factors, factor
from specdec.kernels.formats import FACTOR_TYPES
from specdec.precision import GROUP_SIZE

Tensors = Mapping[str, Tensor]  # of one module, by their last names
Shape = tuple[int, ...]


def check_group_size(size: int) -> None:
    if size != -1 and (size <= 0 or size % GROUP_SIZE):
        raise ConfigError(f"quantisation groups of {size} channels are not supported, only multiples of {GROUP_SIZE}")


def scale_bits(group_size: int | None, *, has_zero_points: bool) -> float:
    """For each weight. No group size, or -1, stands for whole rows."""
    return (24 if has_zero_points else 16) / group_size if group_size and group_size > 0 else 0


def read_factors(
    scales: Tensor, zero_points: Tensor | None, shape: Shape, group_sizes: Collection[int], group_ids: Tensor | None
) -> Factors:
    """`group_sizes` are those that the config names, along either axis. Zero points are signed, as the codes are."""
    scales = scales if scales.dtype in FACTOR_TYPES else scales.float()
    if not scales.isfinite().all():
        raise ValueError("some of its scales are not finite")
    factors = {"scale": _spread(scales, shape, group_sizes, keeps_columns=group_ids is not None)}
    if zero_points is not None and zero_points.any():
        if zero_points.numel() != scales.numel():
            raise ValueError(f"it has {zero_points.numel()} zero points for {scales.numel()} scales")
        zero_points = zero_points.to(torch.int8).reshape(scales.shape)
        factors["zero_point"] = _spread(zero_points, shape, group_sizes, keeps_columns=group_ids is not None)
    return factors


def read_act_order(group_ids: Tensor | None, num_channels: int, num_groups: int) -> Tensor | None:
    """None if the channels lie in the order of their groups."""
    if group_ids is None:
        return None
    if group_ids.shape != (num_channels,) or group_ids.min() < 0 or group_ids.max() >= num_groups:
        raise ValueError(f"its g_idx does not put {num_channels} channels into {num_groups} groups")
    group_size = max(1, int((group_ids == 0).sum()))
    return None if torch.equal(group_ids.long(), torch.arange(num_channels) // group_size) else group_ids.long()


def code_bits(num_words: int, num_codes: int, configured: Collection[int]) -> int:
    """Which of the config's widths packs so many codes into so many int32s."""
    for bits in configured:
        if math.ceil(num_codes * bits / 32) == num_words:
            return bits
    widths = " or ".join(map(str, sorted(configured)))
    raise ValueError(f"{num_words} words do not hold the {num_codes} codes of {widths} bits that its config says")


def _spread(values: Tensor, shape: Shape, group_sizes: Collection[int], *, keeps_columns: bool) -> Factor:
    rows, channels = shape
    values = values.reshape(-1, 1) if values.ndim < 2 else values

    def size_of(count: int, total: int, sizes: Collection[int]) -> int:
        for size in (total, *sizes):
            if math.ceil(total / size) == count:
                return size
        raise ValueError(f"its scales have shape {tuple(values.shape)}, which no group size of its config gives")

    by_row = values.repeat_interleave(size_of(len(values), rows, [1, *group_sizes]), 0)[:rows]
    span = size_of(values.shape[1], channels, [size for size in group_sizes if size % GROUP_SIZE == 0])
    return Factor(by_row, WHOLE_ROW) if keeps_columns else factor(by_row, span)
