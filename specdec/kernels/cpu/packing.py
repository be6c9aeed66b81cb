"""The CPU's weight layout, and the memory that holds it.

A matrix is a run of panels of 32 outputs, and a panel a run of groups of 32 channels. A group is lines
of 32 words, one 32-bit word per output. A word holds its output's next 1, 2, 4 or 8 channels; with 4
bits, the low nibbles hold the first four and the high nibbles the rest, each plus 8. The lines are dealt
out in turn to four planes, which a product reads front to back, as it does the groups' bf16 scales.
"""

import contextlib
import math
import mmap

import torch
from torch import Tensor

from specdec.kernels.interface import Matrix
from specdec.kernels.quantization import GROUP_SIZE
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
        taken = self._free[:size]
        aligned_size = math.ceil(size / _CACHE_LINE) * _CACHE_LINE
        self._free = self._free[aligned_size:]
        return taken


def empty_matrix(outputs: int, inputs: int, precision: Precision, arena: HugePageArena) -> Matrix:
    """Room for a matrix, which csrc/pack.h fills."""
    padded_outputs = math.ceil(outputs / _PANEL_SIZE) * _PANEL_SIZE
    num_groups = padded_outputs * math.ceil(inputs / GROUP_SIZE)
    plane_bytes = num_groups * GROUP_SIZE * precision.weight_bits // 8 // _NUM_PLANES
    scale_bytes = num_groups * torch.bfloat16.itemsize if precision.is_quantized else 0
    planes = arena.allocate(_NUM_PLANES * (plane_bytes + _PLANE_GAP)).view(_NUM_PLANES, -1)
    scales = arena.allocate(scale_bytes).view(torch.bfloat16)
    return Matrix(precision, outputs, inputs, (planes, scales))
