"""The storage of keys, values and recurrent states. The runtime's page tables say who owns what."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from specdec.kernels.interface import Kernels
from specdec.models.cache_layout import CacheLayout, CacheSizes, SlotShape

Move = tuple[int, int]  # from one slot to another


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

    def move(self, moves: Sequence[Move], window_moves: Sequence[Move]) -> None:
        """Copies each source slot to its target, reading all before writing any."""
        for shape, group in self.groups.items():
            if own_moves := window_moves if shape.is_windowed else moves:
                sources, targets = self._kernels.upload(np.array(own_moves, np.int64)).unbind(1)
                group.index_copy_(3, targets, group.index_select(3, sources))
