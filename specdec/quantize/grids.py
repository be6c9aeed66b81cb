"""The schemes that a matrix may be stored in, and MLWQ's third step: clipping each group's range."""

from typing import NamedTuple

import torch
from torch import Tensor

_SCALE_BITS = 16
_KEPT_SHARES = (0.95, 0.9, 0.85, 0.8, 0.7)  # of either end of a group's range
_WEIGHTS_AT_ONCE = 1 << 18  # they stay in the processor's cache while every share is tried


class Scheme(NamedTuple):
    bits: int
    group_size: int | None  # None for whole rows
    has_zero_points: bool

    def __str__(self) -> str:
        return f"int{self.bits}/{self.group_size or 'row'}{'+zero' if self.has_zero_points else ''}"

    def bits_per_weight(self, inputs: int) -> float:
        return self.bits + (_SCALE_BITS + self.bits * self.has_zero_points) / (self.group_size or inputs)


# Four and eight bits are the widths that our kernels run fastest, and that other servers run at all.
_SCHEMES = (
    Scheme(4, None, True),
    Scheme(4, 128, True),
    Scheme(4, 64, True),
    Scheme(4, 32, False),
    Scheme(4, 32, True),
    Scheme(8, None, False),
    Scheme(8, 128, False),
    Scheme(8, 32, False),
)


def schemes_for(inputs: int) -> list[Scheme]:
    """The cheapest first."""
    fitting = [scheme for scheme in _SCHEMES if inputs % (scheme.group_size or inputs) == 0]
    return sorted(fitting, key=lambda scheme: scheme.bits_per_weight(inputs))


class Grid(NamedTuple):
    """The values that weights may take: `(code - zero point) * scale`, with signed codes."""

    bits: int
    scales: Tensor  # fp32, though 16 bits hold them
    zero_points: Tensor

    def codes(self, weights: Tensor) -> Tensor:
        half = 1 << self.bits - 1
        return (weights / self.scales).round_().add_(self.zero_points).clamp_(-half, half - 1)

    def values(self, codes: Tensor) -> Tensor:
        return (codes - self.zero_points).mul_(self.scales)


def find_grid(weight: Tensor, scheme: Scheme, dtype: torch.dtype, importance: Tensor | None) -> Grid:
    """Its tensors are [rows, groups]. With each input channel's `importance`, the ranges are clipped."""
    group_size = scheme.group_size or weight.shape[1]
    grids = []
    for rows in weight.split(max(1, _WEIGHTS_AT_ONCE // weight.shape[1])):
        groups = rows.unflatten(1, (-1, group_size))
        ends = torch.stack([groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)])
        if importance is not None and scheme.bits < 8:  # with eight bits there is next to nothing to gain
            ends = _clip(groups, ends, scheme, dtype, importance.view(-1, group_size))
        grids.append(_spanning(ends, scheme, dtype))
    scales = torch.cat([grid.scales[..., 0] for grid in grids])
    return Grid(scheme.bits, scales, torch.cat([grid.zero_points[..., 0] for grid in grids]))


def by_channel(grid: Grid, inputs: int) -> Grid:
    """With a column for each input channel."""
    repeats = inputs // grid.scales.shape[1]
    return Grid(grid.bits, grid.scales.repeat_interleave(repeats, 1), grid.zero_points.repeat_interleave(repeats, 1))


def _spanning(ends: Tensor, scheme: Scheme, dtype: torch.dtype) -> Grid:
    lowest, highest = ends
    half = 1 << scheme.bits - 1
    if scheme.has_zero_points:
        scales = (highest - lowest) / (2 * half - 1)
    elif scheme.bits == 4:  # the codes have one to spare, -8, so the peak takes that whatever its sign
        scales = torch.where(highest > -lowest, highest, lowest) / -half
    else:
        scales = torch.maximum(highest, -lowest) / (half - 1)
    scales = scales.to(dtype).float()
    scales = torch.where(scales == 0, torch.finfo(torch.float16).tiny, scales)
    zero_points = (-half - lowest / scales).round().clamp(-half, half - 1) * scheme.has_zero_points
    return Grid(scheme.bits, scales, zero_points)


def _clip(groups: Tensor, ends: Tensor, scheme: Scheme, dtype: torch.dtype, importance: Tensor) -> Tensor:
    """Tunes two factors for each group, one on either end, against its squared error. Without zero points, one."""

    def errors_within(tried_ends: Tensor) -> Tensor:
        grid = _spanning(tried_ends, scheme, dtype)
        return grid.values(grid.codes(groups)).sub_(groups).square_().mul_(importance).sum(-1, keepdim=True)

    best_ends, best_errors = ends, errors_within(ends)
    both = slice(None)
    sides: list[int | slice] = [0, 1] if scheme.has_zero_points else [both]
    for side in sides:
        for share in _KEPT_SHARES:
            tried_ends = best_ends.clone()
            tried_ends[side] = ends[side] * share
            errors = errors_within(tried_ends)
            best_ends = torch.where(errors < best_errors, tried_ends, best_ends)
            best_errors = torch.minimum(errors, best_errors)
    return best_ends
