"""The CPU's weight layout, and the memory that holds it.

A matrix is a run of panels of 32 outputs, and a panel a run of groups of 32 channels, so a product
reads memory front to back. A group is lines of 32 words, one 32-bit word per output, then the outputs'
bf16 scales if it is quantised. A word holds one output's next 1, 2, 4 or 8 channels; with 4 bits, the
low nibbles hold the first four and the high nibbles the rest, each plus 8.
"""

import contextlib
import mmap

import torch
from torch import Tensor
from torch.nn.functional import pad

from specdec.kernels.quantization import GROUP_SIZE, quantize_weights, split_groups
from specdec.precision import Precision

PANEL_SIZE = 32
_ARENA_BYTES = 256 << 20
_CACHE_LINE = 64


def packed_shape(outputs: int, inputs: int, precision: Precision) -> tuple[int, int, int]:
    """Panels, groups, and bytes per group."""
    bytes_per_output = GROUP_SIZE * precision.weight_bits // 8 + (2 if precision.is_quantized else 0)
    return -(-outputs // PANEL_SIZE), -(-inputs // GROUP_SIZE), PANEL_SIZE * bytes_per_output


def write_panels(weight: Tensor, precision: Precision, panels: Tensor) -> None:
    """Packs rows of weights into the bytes of as many panels as they need."""
    if missing := -len(weight) % PANEL_SIZE:
        weight = pad(weight, (0, 0, 0, missing))
    if precision.is_quantized:
        values, scales = quantize_weights(weight, precision.weight_bits)
        panels, scale_bytes = panels.split([panels.shape[-1] - 2 * PANEL_SIZE, 2 * PANEL_SIZE], -1)
        scale_bytes.view(torch.bfloat16).copy_(scales.unflatten(0, (-1, PANEL_SIZE)).transpose(1, 2))
    else:
        values = split_groups(weight.to(torch.float32 if precision is Precision.FP32 else torch.bfloat16))
    if precision.weight_bits == 4:
        words = (values + 8).view(torch.int32)
        words = words[..., 0::2] | words[..., 1::2] << 4
    else:
        words = values.contiguous().view(torch.int32)
    lines = panels.view(torch.int32).unflatten(-1, (-1, PANEL_SIZE))
    lines.copy_(words.unflatten(0, (-1, PANEL_SIZE)).permute(0, 2, 3, 1))


class HugePageArena:
    """Hands out memory on huge pages, which spare a pass over the weights most of its TLB misses."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def allocate(self, size: int) -> Tensor:
        if size > len(self._free):
            memory = mmap.mmap(-1, max(size, _ARENA_BYTES), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # only Linux has them, and not every build
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(memory, dtype=torch.uint8)
        taken, self._free = self._free[:size], self._free[size + -size % _CACHE_LINE :]
        return taken
