"""The LoRA adapters that share one rank's weights. Each row of a pass names its own."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from specdec.architectures.architecture import Architecture
from specdec.checkpoints.adapters import Pair, adapter_digest, needs_merging, read_pairs
from specdec.checkpoints.reader import Linear, Piece
from specdec.errors import ConfigError
from specdec.kernels.interface import Kernels
from specdec.kernels.leaves import MAX_LEAVES
from specdec.kernels.low_rank import MAX_ADAPTERS, NO_ADAPTER, Adaptation, AdapterTable, LowRank, in_panels
from specdec.parallel.sharding import Shard
from specdec.precision import GROUP_SIZE


class Adapter(NamedTuple):
    digest: str
    changes: list[LowRank | None]  # to each of the model's pieces


class Adapters:
    """Every rank must add and remove the same ones in the same order, so that their slots agree."""

    def __init__(
        self, architecture: Architecture, pieces: Iterable[Piece], kernels: Kernels, dtype: torch.dtype
    ) -> None:
        self._architecture = architecture
        self._entries = {piece: entry for entry, piece in enumerate(dict.fromkeys(pieces))}
        self._table = AdapterTable(len(self._entries), dtype, kernels.device)
        self._slots: dict[str, int] = {}  # by digest
        self._kernels = kernels
        self._constant = cache(lambda values: torch.tensor(values, dtype=torch.int32, device=kernels.device))

    def __len__(self) -> int:
        return len(self._slots)

    def __contains__(self, digest: str) -> bool:
        return digest in self._slots

    def slot(self, digest: str | None) -> int:
        return NO_ADAPTER if digest is None else self._slots[digest]

    def read(self, source: str) -> Adapter:
        """This rank's part of a folder's or the hub's adapter, on the device. It serves once it is added."""
        if len(self) == MAX_ADAPTERS:
            raise ConfigError(f"a model cannot have more than {MAX_ADAPTERS} adapters")
        pairs = read_pairs(source, self._architecture)
        shapes = {piece.module: piece.shape for piece in self._entries}
        for module, (down, up, _) in pairs.items():
            if module not in shapes:
                raise needs_merging(source, f"changes {module}, which is none of this model's projections")
            if (shape := (len(up), down.shape[1])) != shapes[module]:
                raise ConfigError(
                    f"the adapter {source} was made for another model: its {module} is {shape}, not {shapes[module]}"
                )
        changed = [piece for piece in self._entries if piece.module in pairs]
        matrices = self._on_device([each for piece in changed for each in _cut(pairs[piece.module], piece)])
        changes = {piece: LowRank(next(matrices), next(matrices), pairs[piece.module].scale) for piece in changed}
        return Adapter(adapter_digest(source), list(map(changes.get, self._entries)))

    def add(self, adapter: Adapter) -> None:
        if adapter.digest not in self:
            self._slots[adapter.digest] = min(set(range(1, len(self) + 2)) - set(self._slots.values()))
            self._table.put(self._slots[adapter.digest], adapter.changes)

    def remove(self, digest: str) -> None:
        """No sequence may still be running on it."""
        self._table.clear(self._slots.pop(digest))

    def adaptation(self, linear: Linear, slots: Tensor, *, gated: bool = False) -> Adaptation:
        """Of a product with one matrix."""
        [matrix], [pieces] = linear.weights, linear.pieces
        sizes = [sum(map(len, piece.rows)) for piece in pieces]
        firsts: Sequence[int] = range(2) if gated else [0, *accumulate(sizes)]
        projections = [(self._entries[piece], firsts[i], 1 + gated, sizes[i]) for i, piece in enumerate(pieces)]
        # Inputs that no ranks share are cut too, for the sake of more tasks.
        starts = [Shard(leaf, MAX_LEAVES).channels(matrix.inputs).start for leaf in range(MAX_LEAVES)]
        leaves = matrix.leaves or (*starts, matrix.inputs)
        return Adaptation(self._table, slots, self._constant(tuple(projections)), self._constant(leaves))

    def _on_device(self, matrices: list[Tensor]) -> Iterator[Tensor]:
        """In one allocation, which leaves no gaps when it is freed."""
        sizes = [len(matrix) * math.ceil(matrix.shape[1] / GROUP_SIZE) * GROUP_SIZE for matrix in matrices]
        memory = self._kernels.new_weights(sum(sizes), self._table.dtype)
        for matrix, own in zip(matrices, memory.split(sizes), strict=False):
            yield own.view(-1, len(matrix), GROUP_SIZE).copy_(in_panels(matrix))


def _cut(pair: Pair, piece: Piece) -> tuple[Tensor, Tensor]:
    """Both as [rank, channels]."""
    up = torch.cat([pair.up[rows.start : rows.stop] for rows in piece.rows])
    return pair.down[:, piece.columns.start : piece.columns.stop], up.T
