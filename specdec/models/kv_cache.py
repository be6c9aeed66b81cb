"""The storage of keys and values. The runtime's page tables say who owns which slot."""

from collections.abc import Sequence

import numpy as np
import torch

from specdec.kernels.interface import Kernels
from specdec.models.architecture import Architecture
from specdec.precision import Precision


def cache_dtype(precision: Precision) -> torch.dtype:
    return torch.float32 if precision is Precision.FP32 else torch.bfloat16


def bytes_per_slot(architecture: Architecture, kernels: Kernels, precision: Precision) -> int:
    width = kernels.cache_width(architecture.head_dim)
    key_bytes = architecture.num_kv_heads * width * cache_dtype(precision).itemsize
    return architecture.num_layers * 2 * key_bytes  # a value is as large as a key


class KVCache:
    def __init__(self, architecture: Architecture, kernels: Kernels, precision: Precision, num_slots: int) -> None:
        self._kernels = kernels
        self.spare_slot = num_slots  # where padding rows write
        self.layers = kernels.new_cache(
            architecture.num_layers,
            architecture.num_kv_heads,
            num_slots + 1,
            architecture.head_dim,
            cache_dtype(precision),
        )

    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        """Copies each (source, target) slot, reading all before writing any."""
        if moves:
            sources, targets = self._kernels.upload(np.array(moves, np.int64)).unbind(1)
            self.layers.index_copy_(3, targets, self.layers.index_select(3, sources))
