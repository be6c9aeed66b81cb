"""LoRA adapters as the kernels see them. A row's own adapter adds `scale * up @ (down @ x)` to a product.

A kernel finds an adapter's matrices through a table of addresses. So each adapter has only its own memory and its own
ranks, and one that is loaded later serves in the passes that have been captured already.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from specdec.precision import GROUP_SIZE

MAX_RANK = 256
MAX_ADAPTERS = 4096
NO_ADAPTER = 0  # the slot of the rows that have none

_ENTRY = np.dtype([("down", "i8"), ("up", "i8"), ("rank", "i4"), ("scale", "f4")])  # `LowRank` in cpu/csrc/ops.h


class LowRank(NamedTuple):
    """One adapter's change to one projection. Both matrices are as `in_panels` lays them out."""

    down: Tensor
    up: Tensor
    scale: float


class AdapterTable:
    """An adapter has a slot, and in it an entry for each projection of the model."""

    def __init__(self, num_projections: int, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.changes: dict[int, Sequence[LowRank | None]] = {}  # by slot
        self.addresses = torch.zeros(1 + MAX_ADAPTERS, dtype=torch.int64, device=device)  # of each slot's entries
        self._entries: dict[int, Tensor] = {}
        self.put(NO_ADAPTER, [None] * num_projections)

    def put(self, slot: int, changes: Sequence[LowRank | None]) -> None:
        entries = np.zeros(len(changes), _ENTRY)
        for index, change in enumerate(changes):
            if change:
                entries[index] = change.down.data_ptr(), change.up.data_ptr(), change.down.shape[1], change.scale
        self.changes[slot] = changes
        self._entries[slot] = torch.from_numpy(entries.view(np.int64)).to(self.addresses.device)
        self.addresses[slot] = self._entries[slot].data_ptr()

    def clear(self, slot: int) -> None:
        self.addresses[slot] = self.addresses[NO_ADAPTER]
        del self.changes[slot], self._entries[slot]


class Adaptation(NamedTuple):
    """What adapters add to one product. The tensors are int32."""

    table: AdapterTable
    slots: Tensor  # [rows]
    projections: Tensor  # [projections, 4]: its entry, its first output, the step to its next, and their number
    leaves: Tensor  # the borders among the inputs, with both ends; see leaves.py


def in_panels(matrix: Tensor) -> Tensor:
    """From [rank, channels] to [panels, rank, 32 channels], so that any run of channels is read in one stream."""
    return pad(matrix, (0, -matrix.shape[1] % GROUP_SIZE)).unflatten(1, (-1, GROUP_SIZE)).transpose(0, 1).contiguous()


def from_panels(panels: Tensor) -> Tensor:
    return panels.transpose(0, 1).flatten(1)
