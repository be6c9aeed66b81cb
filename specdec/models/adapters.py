"""The LoRA adapters that share one rank's weights. Each row of a pass names its own."""

from collections.abc import Iterable, Sequence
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
        self._device = device = kernels.device
        self._constant = cache(lambda values: torch.tensor(values, dtype=torch.int32, device=device))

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
        changes = [self._cut(pairs[piece.module], piece) if piece.module in pairs else None for piece in self._entries]
        return Adapter(adapter_digest(source), changes)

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

    def _cut(self, pair: Pair, piece: Piece) -> LowRank:
        down = pair.down[:, piece.columns.start : piece.columns.stop]
        up = torch.cat([pair.up[rows.start : rows.stop] for rows in piece.rows])
        own_down, own_up = (in_panels(each).to(self._device, self._table.dtype, copy=True) for each in (down, up.T))
        return LowRank(own_down, own_up, pair.scale)
