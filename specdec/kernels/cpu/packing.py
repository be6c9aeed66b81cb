"""The CPU's weight layout, and the memory that holds it.

A matrix is a run of panels of 32 outputs, and a panel a run of groups of 32 channels. A group is lines
of 32 words, one 32-bit word per output. A word holds its output's next 1, 2, 4 or 8 channels; with 4
bits, the low nibbles hold the first four and the high nibbles the rest, each plus 8. The lines are dealt
out in turn to four planes, which a product reads front to back, as it does the groups' bf16 scales.
"""

import contextlib
import mmap
from collections.abc import Iterable

import torch
from torch import Tensor

from specdec.kernels.interface import Matrix
from specdec.kernels.quantization import GROUP_SIZE, Coded, quantize_weights, split_groups
from specdec.precision import Precision

_PANEL_SIZE = 32
_NUM_PLANES = 4
_CACHE_LINE = 64
_PLANE_GAP = 17 * _CACHE_LINE  # keeps the planes out of each other's cache sets
_ARENA_BYTES = 256 << 20


class HugePageArena:
    """Hands out memory on huge pages, which spare a pass over the weights most of its TLB misses."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def allocate(self, size: int) -> Tensor:
        if size >= len(self._free):
            memory = mmap.mmap(-1, max(size, _ARENA_BYTES), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # only Linux has them, and not every build
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(memory, dtype=torch.uint8)
        taken, self._free = self._free[:size], self._free[size + -size % _CACHE_LINE :]
        return taken


def pack(
    blocks: Iterable[Tensor | Coded], outputs: int, inputs: int, precision: Precision, arena: HugePageArena
) -> Matrix:
    num_panels, num_groups = -(-outputs // _PANEL_SIZE), -(-inputs // GROUP_SIZE)
    num_scales = num_panels * num_groups * _PANEL_SIZE
    plane_bytes = num_scales * GROUP_SIZE * precision.weight_bits // 8 // _NUM_PLANES
    planes = arena.allocate(_NUM_PLANES * (plane_bytes + _PLANE_GAP)).view(_NUM_PLANES, -1)
    scales = arena.allocate(2 * num_scales * precision.is_quantized).view(torch.bfloat16)
    lines = planes[:, :plane_bytes].view(torch.int32).unflatten(1, (num_panels, -1, _PANEL_SIZE))

    start = 0
    for block in blocks:
        if isinstance(block, Coded) or precision.is_quantized:
            values, block_scales = map(_panels, quantize_weights(block, precision.weight_bits))
            scales.view(num_panels, -1, _PANEL_SIZE)[start : start + len(values)] = block_scales.mT
        else:
            values = _panels(split_groups(block.to(torch.float32 if precision is Precision.FP32 else torch.bfloat16)))
        words = _words(values, precision).view(len(values), _PANEL_SIZE, -1, _NUM_PLANES)
        lines[:, start : start + len(values)] = words.permute(3, 0, 2, 1)
        start += len(values)
    return Matrix(precision, outputs, inputs, (planes, scales))


def _panels(rows: Tensor) -> Tensor:
    if missing := -len(rows) % _PANEL_SIZE:
        rows = torch.cat([rows, rows.new_zeros(missing, *rows.shape[1:])])
    return rows.unflatten(0, (-1, _PANEL_SIZE))


def _words(values: Tensor, precision: Precision) -> Tensor:
    if precision.weight_bits > 4:
        return values.contiguous().view(torch.int32)
    quads = (values + 8).view(torch.int32)
    return quads[..., 0::2] | quads[..., 1::2] << 4
