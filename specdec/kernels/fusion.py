"""Several matrices as one: stacked, or with `gated` row by row in turn."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from specdec.kernels.coded import Coded

_BLOCK_ELEMENTS = 1 << 20  # small enough to quantise inside the processor's cache
ROW_MULTIPLE = 32  # as `Kernels.pack` asks


def fused_shape(parts: Sequence[Tensor | Coded]) -> tuple[int, int]:
    return sum(len(part) for part in parts), parts[0].shape[1]


def block_height(inputs: int) -> int:
    return max(1, _BLOCK_ELEMENTS // inputs // ROW_MULTIPLE) * ROW_MULTIPLE


def fused_blocks(parts: Sequence[Tensor], height: int, *, gated: bool) -> Iterator[Tensor]:
    """The fused matrix, `height` rows at a time, so that no copy of the whole is made."""
    num_rows = sum(len(part) for part in parts)
    for start in range(0, num_rows, height):
        yield fused_rows(parts, start, start + height, gated=gated)


def fused_rows(parts: Sequence[Tensor], start: int, stop: int, *, gated: bool) -> Tensor:
    if gated:
        return torch.stack([part[start // 2 : stop // 2] for part in parts], 1).flatten(0, 1)
    overlaps = []
    first_row = 0
    for part in parts:
        overlap = part[max(start - first_row, 0) : max(stop - first_row, 0)]
        if len(overlap):
            overlaps.append(overlap)
        first_row += len(part)
    return torch.cat(overlaps) if len(overlaps) > 1 else overlaps[0]
