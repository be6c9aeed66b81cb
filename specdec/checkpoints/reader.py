"""Reads one rank's part of a checkpoint's tensors, in the form that the kernels take."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from specdec.architectures.architecture import Architecture
from specdec.checkpoints.formats.bitsandbytes import NF4_BLOCK_SIZE, quantize_nf4_columns
from specdec.checkpoints.matrices import Stack, Storage, can_fuse, dense, pack_matrix, pack_stack
from specdec.checkpoints.tensors import Part, TensorSource
from specdec.errors import ConfigError
from specdec.kernels.coded import Coded
from specdec.kernels.fusion import fused_rows
from specdec.kernels.interface import Kernels, Matrix, Norm
from specdec.parallel.sharding import WHOLE, Shard, Share, leaves_of
from specdec.precision import Precision


class Piece(NamedTuple):
    """The part of a module's weight that a matrix holds, and so the part of an adapter that it needs."""

    module: str
    shape: tuple[int, int]  # of the whole
    rows: tuple[range, ...]
    columns: range


@dataclass(frozen=True)
class Linear:
    """Projections of one input. They are one matrix, unless the checkpoint holds them in different formats."""

    weights: list[Matrix]
    bias: Tensor | None
    pieces: Sequence[tuple[Piece, ...]] = ((),)  # of each matrix; none where no adapter can change it

    @property
    def inputs(self) -> int:
        return self.weights[0].inputs

    @property
    def outputs(self) -> int:
        return sum(weight.outputs for weight in self.weights)

    def apart(self) -> list["Linear"]:
        """One for each matrix."""
        sizes = [weight.outputs for weight in self.weights]
        biases = [None] * len(sizes) if self.bias is None else self.bias.split(sizes)
        parts = zip(self.weights, biases, self.pieces, strict=True)
        return [Linear([weight], bias, [pieces]) for weight, bias, pieces in parts]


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
    storage: Storage
    shard: Shard
    unread: set[str]
    fixed: dict[str, Matrix]  # by name, those that are the same in any precision, and so serve a self-drafter too
    num_leaves: int = 1
    departures: set[str] = field(default_factory=set)  # what keeps this shard from giving the bits of the whole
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
        return dense(self.part(name, *shape))

    def vector(self, tensor: Tensor) -> Tensor:
        """A copy in fp32, on the device."""
        return tensor.to(self.kernels.device, torch.float32, copy=True).contiguous()

    def norm(self, module: str, size: int) -> Norm:
        gain = self.tensor(f"{module}.weight", size).float() + self.architecture.gain_offset
        return self.norm_with(gain)

    def norm_with(self, gain: Tensor) -> Norm:
        return Norm(self.vector(gain), self.architecture.norm_eps)

    def matrix(self, name: str, rows: Channels, columns: Channels) -> Part:
        if self._rounds_to_nf4:  # whose blocks may cross the border between two ranks' columns
            return self.cut(self.own_part(name, rows, Channels(columns.total)), slice(None), columns.own)
        return self.own_part(name, rows, columns)

    def own_part(self, name: str, rows: Channels, columns: Channels) -> Part:
        if not self._reads_slices:
            return self.part(name, rows.total, columns.total)[rows.own, columns.own]
        self.unread.discard(self.prefix + name)
        return dense(self.source.read_slice(self.prefix + name, (rows.total, columns.total), rows.own, columns.own))

    def cut(self, part: Part, rows: slice, columns: slice) -> Part:
        part = part[rows, :]
        if self._rounds_to_nf4:
            return quantize_nf4_columns(dense(part), columns, self.kernels.device)
        return part[:, columns]

    def pack(self, stack: Stack, *, gated: bool = False) -> Matrix:
        """A layer's matrix. What a quantiser has left dense is treated as the vocabulary is."""
        is_dense = any(isinstance(part, Tensor) for parts in stack for part in parts)
        is_left_dense = is_dense and (self.precision is Precision.NF4 or self.architecture.is_quantized)
        precision = self.precision.for_vocabulary if is_left_dense else self.precision
        return pack_stack(self.kernels, stack, precision, gated=gated, storage=self.storage)

    def pack_table(self, part: Part) -> Matrix:
        """An embedding or an output layer."""
        if isinstance(part, Coded) and (part.format.codebook or part.group_ids is not None):
            part = part.dense()  # no back end looks rows up in these
        return pack_matrix(self.kernels, [part], self.precision.for_vocabulary, storage=self.storage)

    def linear(self, projections: Sequence[Projection], inputs: Channels, *, gated: bool = False) -> Linear:
        """The projections as one product. Gates and ups that cannot be one matrix are stacked, not taken in turn."""
        runs: list[list[Part]] = []
        for part in self._matrices(projections, inputs):
            if not runs or not can_fuse([runs[-1][0], part]):
                runs.append([])
            runs[-1].append(part)
        remaining = iter(projections)
        pieces = [self.pieces(islice(remaining, len(parts)), inputs, joins=not gated) for parts in runs]
        gated = gated and len(runs) == 1
        whole_outputs = sum({module: rows.total for module, rows in projections}.values())
        matrices = [replace(self.pack([parts], gated=gated), whole_outputs=whole_outputs) for parts in runs]
        linear = Linear(matrices, None, pieces)
        if self._rounds_to_nf4 and self.hidden.total % NF4_BLOCK_SIZE:
            self._depart("NF4's blocks run on from one row into the next")
        if not any(self.has(f"{module}.bias") for module, _ in projections):
            return linear
        biases = [self.tensor(f"{module}.bias", rows.total)[rows.own] for module, rows in projections]
        return replace(linear, bias=self.vector(fused_rows(biases, 0, linear.outputs, gated=gated)))

    def output_linear(self, module: str, share: Share) -> Linear:
        """Back to the hidden state, from a share of the inputs. Its bias is added to the sum of all ranks."""
        inputs = Channels(share(WHOLE).stop, share(self.shard))
        linear = self.linear([(module, self.hidden)], inputs)
        [matrix] = linear.weights
        # In act-order a leaf would hold a few channels of every group, and padding them would double the matrix.
        most = self.num_leaves if matrix.order is None else 1
        borders = self.leaves(module, self.shard, share, most, self.kernels.leaf_unit(matrix.format))
        if self.shard == WHOLE and len(borders) == 2:  # no ranks can share it, so the back end may cut it as it likes
            return linear
        return replace(linear, weights=[replace(matrix, leaves=tuple(border - inputs.own.start for border in borders))])

    def pieces(self, projections: Iterable[Projection], inputs: Channels, *, joins: bool = True) -> tuple[Piece, ...]:
        """With `joins`, neighbours from one module make one piece."""
        pieces: list[Piece] = []
        for module, rows in projections:
            name = self.prefix + module
            earlier = pieces.pop().rows if joins and pieces and pieces[-1].module == name else ()
            own_rows = *earlier, range(rows.total)[rows.own]
            pieces.append(Piece(name, (rows.total, inputs.total), own_rows, range(inputs.total)[inputs.own]))
        return tuple(pieces)

    def leaves(self, module: str, shard: Shard, share: Share, most: int, unit: int = 1) -> tuple[int, ...]:
        borders = leaves_of(shard, share, most, unit)
        if not borders:
            self._depart(f"the sums of {module} cannot be cut into {shard.size} subtrees")
        return borders

    def part(self, name: str, *shape: int) -> Part:
        self.unread.discard(self.prefix + name)
        part = self.source.read(self.prefix + name, *shape)
        return part if self.architecture.is_quantized else dense(part)

    def _depart(self, reason: str) -> None:
        if self.shard != WHOLE:
            self.departures.add(reason)

    @property
    def _rounds_to_nf4(self) -> bool:
        return self.precision is Precision.NF4 and not self.architecture.is_quantized

    @property
    def _reads_slices(self) -> bool:
        """A lone rank on a CPU packs straight from the page cache. A quantised matrix has to be decoded whole."""
        is_lone_cpu = self.shard.size == 1 and self.kernels.device.type == "cpu"
        return not (is_lone_cpu or self.architecture.is_quantized)

    def _matrices(self, projections: Sequence[Projection], inputs: Channels) -> list[Part]:
        if self._reads_slices:
            return [self.matrix(f"{module}.weight", rows, inputs) for module, rows in projections]
        totals = {module: rows.total for module, rows in projections}
        wholes = {module: self.part(f"{module}.weight", total, inputs.total) for module, total in totals.items()}
        return [self.cut(wholes[module], rows.own, inputs.own) for module, rows in projections]
