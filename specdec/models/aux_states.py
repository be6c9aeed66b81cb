"""The one place where a draft head reads the verifier: it keeps a row of *features* for every slot of the KV cache.

Whatever happens to a token's keys happens to its features, so they follow commits, the prefix cache and preemption.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from specdec.kernels.interface import Kernels, Matrix, Norm
from specdec.models.batch import Segment
from specdec.models.kv_cache import Move
from specdec.models.program import Program, Target


@dataclass(frozen=True)
class AuxStatesWeights:
    layers: tuple[int, ...]  # as in `AuxStatesSpec`
    norms: list[Norm | None]  # of each layer's state
    joined_norm: Norm | None
    projection: Matrix | None


class AuxStates:
    def __init__(self, weights: AuxStatesWeights, kernels: Kernels, features: Tensor) -> None:
        """`features` has a row for each slot, and then any that the head wants for itself."""
        self.features = features
        self._weights = weights
        self._kernels = kernels

    def record(self, program: Program, layer: int) -> None:
        """Within the pass, copies the state that is about to enter this layer."""
        weights = self._weights
        for wanted, norm, buffer in zip(weights.layers, weights.norms, self._buffers(program), strict=True):
            if wanted == layer:
                program.rescale(program.hidden, Target(buffer), norm)

    def store(self, program: Program, segments: Sequence[Segment]) -> None:
        """After the pass."""
        slots = np.concatenate([segment.slots[-len(segment.positions) :] for segment in segments])
        rows = torch.cat([buffer[: len(slots)] for buffer in self._buffers(program)], 1)
        if projection := self._weights.projection:
            joined = rows
            rows = joined.new_empty(len(joined), projection.outputs)
            self._kernels.linear(joined, projection, rows, norm=self._weights.joined_norm)
        self.write(slots.tolist(), rows)

    def read(self, rows: Sequence[int]) -> Tensor:
        return self.features.index_select(0, self._kernels.upload(np.array(rows, np.int64))).float()

    def write(self, rows: Sequence[int], values: Tensor) -> None:
        self.features.index_copy_(0, self._kernels.upload(np.array(rows, np.int64)), values.to(self.features.dtype))

    def move(self, moves: Sequence[Move]) -> None:
        if moves:
            sources, targets = zip(*moves, strict=True)
            self.write(targets, self.read(sources))

    def _buffers(self, program: Program) -> list[Tensor]:
        width = program.hidden.shape[1]
        return [program.buffer(f"aux state {index}", width) for index in range(len(self._weights.layers))]
