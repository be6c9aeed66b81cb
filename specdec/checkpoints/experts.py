"""Quantisers take a layer's stacked experts apart in several ways. This reads them all as one."""

import re

import torch
from torch import Tensor

from specdec.checkpoints.matrices import dense
from specdec.checkpoints.tensors import Part, TensorSource

_FUSED = re.compile(r"(.+\.experts\.\d+)\.gate_up_proj\.weight")
_BIAS = re.compile(r"(.+\.experts)\.\d+\.(gate|up|gate_up|down)_proj\.bias")


class SeparateExperts(TensorSource):
    """Each expert has a `gate_proj`, an `up_proj` and a `down_proj`. gpt-oss's biases lie in their two stacks."""

    def __init__(self, source: TensorSource, *, is_interleaved: bool) -> None:
        self.name = source.name
        self._source = source
        self._is_interleaved = is_interleaved
        self._others: set[str] = set()
        self._halves: dict[str, tuple[str, int]] = {}  # the fused matrix, and which half of it
        self._biases: set[str] = set()
        for name in source.names():
            if fused := _FUSED.fullmatch(name):
                self._halves[f"{fused[1]}.gate_proj.weight"] = name, 0
                self._halves[f"{fused[1]}.up_proj.weight"] = name, 1
            elif is_interleaved and (bias := _BIAS.fullmatch(name)):
                stack = "down" if bias[2] == "down" else "gate_up"
                self._biases.add(f"{bias[1]}.{stack}_proj_bias")
            else:
                self._others.add(name)

    def names(self) -> set[str]:
        return self._others | self._halves.keys() | self._biases

    def read(self, name: str, *shape: int) -> Part:
        if name in self._biases:
            return self._stacked_biases(name, *shape)
        if name not in self._halves:
            return self._source.read(name, *shape)
        fused, half = self._halves[name]
        rows, columns = shape
        own = slice(half, None, 2) if self._is_interleaved else slice(half * rows, (half + 1) * rows)
        return self._source.read(fused, 2 * rows, columns)[own, :]

    def read_slice(self, name: str, shape: tuple[int, int], rows: slice, columns: slice) -> Part:
        read_slice = super().read_slice if name in self._halves else self._source.read_slice
        return read_slice(name, shape, rows, columns)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._source.shape(name)

    def digest(self) -> str:
        return self._source.digest()

    def _stacked_biases(self, stack: str, count: int, size: int) -> Tensor:
        experts, _, module = stack.removesuffix("_bias").rpartition(".")
        modules = [module] if f"{experts}.0.{module}.bias" in self._source else ["gate_proj", "up_proj"]
        names = [f"{experts}.{expert}.{module}.bias" for expert in range(count) for module in modules]
        biases = torch.stack([dense(self._source.read(name, size // len(modules))) for name in names])
        return biases.view(count, len(modules), -1).mT.flatten(1)
