"""The storage of keys, values and recurrent states. The runtime's page tables say who owns what."""

from collections import defaultdict

import torch
from torch import Tensor

from specdec.kernels.interface import LANES, Kernels
from specdec.models.cache_layout import CacheLayout, CacheSizes, SlotShape


class KVCache:
    """Past its last slot, each pool has a spare one, where padding rows write."""

    def __init__(self, layout: CacheLayout, sizes: CacheSizes, kernels: Kernels) -> None:
        self.layout = layout
        self.sizes = sizes
        self._kernels = kernels
        layers_by_shape = defaultdict(list)
        for index, shape in layout.slots.items():
            layers_by_shape[shape].append(index)

        self.groups: dict[SlotShape, Tensor] = {}  # layers of one shape lie together, and so move together
        self.layers: dict[int, Tensor] = {}
        for shape, indices in layers_by_shape.items():
            num_slots = self.spare_slot(shape.is_windowed) + 1
            dtype = {1: torch.int8, 2: torch.bfloat16, 4: torch.float32}[shape.element_bytes]
            self.groups[shape] = kernels.new_cache(len(indices), shape.heads, num_slots, shape.size, dtype)
            self.layers.update(zip(indices, self.groups[shape], strict=True))
        self.states = {index: kernels.new_states(sizes.states, *shape) for index, shape in layout.states.items()}

    def spare_slot(self, is_windowed: bool) -> int:
        return self.sizes.window_slots if is_windowed else self.sizes.slots

    def move(self, moves: Tensor) -> None:
        for shape, group in self.groups.items():
            move_rows(self._kernels, moves, group, pool=int(shape.is_windowed))


def move_rows(kernels: Kernels, moves: Tensor, planes: Tensor, pool: int = 0) -> None:
    """Makes the moves of one pool in a tensor of [..., slots, width]."""
    num_slots, width = planes.shape[-2:]
    num_words = width * planes.itemsize // 4
    arguments = moves.data_ptr(), pool, planes.data_ptr(), num_slots, num_words
    kernels.launch("move_slots", planes.numel() // (num_slots * width), *arguments, lanes=min(num_words, LANES))
