"""Reads one rank's part of a checkpoint's tensors, in the form that the kernels take."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from specdec.errors import ConfigError
from specdec.kernels.fusion import fused_rows
from specdec.kernels.interface import Kernels, Matrix, Norm
from specdec.models.architecture import Architecture
from specdec.models.bitsandbytes import quantize_nf4
from specdec.models.checkpoint import Part, TensorSource
from specdec.models.matrices import dense, pack_matrix
from specdec.models.sharding import Shard
from specdec.precision import Precision


@dataclass(frozen=True)
class Linear:
    weight: Matrix
    bias: Tensor | None


class Channels(NamedTuple):
    """One side of a matrix: its size in the checkpoint, and the part that is wanted."""

    total: int
    own: slice = slice(None)


Projection = tuple[str, Channels]  # a module's name, and its outputs


@dataclass(frozen=True)
class Reader:
    """Names are relative to `prefix`."""

    source: TensorSource
    architecture: Architecture
    kernels: Kernels
    precision: Precision
    shard: Shard
    unread: set[str]
    fixed: dict[str, Matrix]  # by name, those that are the same in any precision, and so serve a self-drafter too
    prefix: str = ""
    layer: int = 0

    @property
    def hidden(self) -> Channels:
        return Channels(self.architecture.hidden_size)

    def for_layer(self, index: int) -> "Reader":
        return replace(self, prefix=f"model.layers.{index}.", layer=index)

    def has(self, name: str) -> bool:
        return self.prefix + name in self.source

    def shape(self, name: str) -> tuple[int, ...]:
        return self.source.shape(self.prefix + name)

    def skip(self, *modules: str) -> None:
        """Checkpoints may hold these, though the model never uses them."""
        for module in modules:
            self.unread.discard(f"{self.prefix}{module}.weight")

    def check_all_read(self) -> None:
        if self.unread:
            raise ConfigError(f"{self.source.name}: the decoder has no use for the tensor {min(self.unread)}")

    def tensor(self, name: str, *shape: int) -> Tensor:
        return dense(self._part(name, *shape))

    def vector(self, tensor: Tensor) -> Tensor:
        """A copy in fp32, on the device."""
        return tensor.to(self.kernels.device, torch.float32, copy=True).contiguous()

    def norm(self, module: str, size: int) -> Norm:
        gain = self.tensor(f"{module}.weight", size).float() + self.architecture.gain_offset
        return self.norm_with(gain)

    def norm_with(self, gain: Tensor) -> Norm:
        return Norm(self.vector(gain), self.architecture.norm_eps)

    def matrix(self, name: str, rows: Channels, columns: Channels) -> Part:
        return self.cut(self._part(name, rows.total, columns.total), rows.own, columns.own)

    def cut(self, part: Part, rows: slice, columns: slice) -> Part:
        part = part[rows, :]
        if self.precision is Precision.NF4 and not self.architecture.quantization:
            part = quantize_nf4(dense(part))  # its blocks run along whole rows
        return part[:, columns]

    def precision_for(self, parts: Sequence[Part]) -> Precision:
        """What bitsandbytes has left dense stays so."""
        is_dense = any(isinstance(part, Tensor) for part in parts)
        return Precision.BF16 if self.precision is Precision.NF4 and is_dense else self.precision

    def linear(self, projections: Sequence[Projection], inputs: Channels, *, gated: bool = False) -> Linear:
        """The projections as one product."""
        parts = [self.matrix(f"{module}.weight", rows, inputs) for module, rows in projections]
        weight = pack_matrix(self.kernels, parts, self.precision_for(parts), gated=gated)
        if not any(self.has(f"{module}.bias") for module, _ in projections):
            return Linear(weight, None)
        biases = [self.tensor(f"{module}.bias", rows.total)[rows.own] for module, rows in projections]
        return Linear(weight, self.vector(fused_rows(biases, 0, weight.outputs, gated=gated)))

    def output_linear(self, module: str, inputs: Channels) -> Linear:
        """Back to the hidden state. Its results are summed over the ranks, so only the first has the bias."""
        linear = self.linear([(module, self.hidden)], inputs)
        return replace(linear, bias=None) if self.shard.rank else linear

    def _part(self, name: str, *shape: int) -> Part:
        self.unread.discard(self.prefix + name)
        return self.source.read(self.prefix + name, *shape)
