"""The one place where a draft head reads the verifier: it keeps a row of *features* for every slot of the KV cache.

Whatever happens to a token's keys happens to its features, so they follow commits, the prefix cache and preemption.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from specdec.kernels.interface import Kernels, Matrix, Norm
from specdec.models.program import Program, Target


@dataclass(frozen=True)
class AuxStatesWeights:
    layers: tuple[int, ...]  # as in `AuxStatesSpec`
    norms: list[Norm | None]  # of each layer's state
    joined_norm: Norm | None
    projection: Matrix | None


class AuxStates:
    def __init__(self, weights: AuxStatesWeights, kernels: Kernels, features: Tensor) -> None:
        """`features` has a row for each slot, the spare one too, and then any that the head wants for itself."""
        self.features = features
        self._weights = weights
        self._kernels = kernels

    def record(self, program: Program, layer: int) -> None:
        """Within the pass, copies the state that is about to enter this layer."""
        weights = self._weights
        for wanted, norm, buffer in zip(weights.layers, weights.norms, self._buffers(program), strict=True):
            if wanted == layer:
                program.rescale(program.hidden, Target(buffer), norm)

    def store(self, program: Program) -> None:
        """After the pass."""
        rows = torch.cat(self._buffers(program), 1)
        if projection := self._weights.projection:
            joined = rows
            rows = joined.new_empty(len(joined), projection.outputs)
            self._kernels.linear(joined, projection, rows, norm=self._weights.joined_norm)
        self.write(program.workspace.write_slots[0, : program.rows], rows)

    def read(self, rows: Tensor) -> Tensor:
        return self.features.index_select(0, rows).float()

    def write(self, rows: Tensor, values: Tensor) -> None:
        self.features[rows] = values.to(self.features.dtype)

    def _buffers(self, program: Program) -> list[Tensor]:
        width = program.hidden.shape[1]
        return [program.buffer(f"aux state {index}", width) for index in range(len(self._weights.layers))]
