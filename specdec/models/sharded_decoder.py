"""A decoder whose weights and KV heads are spread over a group. Rank 0 calls it as it would a whole one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from specdec.kernels.interface import Matrix
from specdec.kernels.round.structs import MAX_NODES
from specdec.models.decoder import Decoder, Embeddings
from specdec.models.program import Program
from specdec.models.workspace import Scoring
from specdec.parallel.group import RankGroup
from specdec.parallel.sharding import Shard, width


class ShardedDecoder(Decoder):
    """Only rank 0 has the table of sequences. The others get each pass's rows from its device."""

    is_sharded = True

    def __init__(self, group: RankGroup, *arguments: Any, **sizes: Any) -> None:
        super().__init__(*arguments, **sizes)
        self._group = group
        self._add_up = group.add_up
        self._captures_collectives = group.can_be_captured
        shards = [Shard(rank, group.size) for rank in range(group.size)]
        self._vocabularies = [shard.channels(self.architecture.vocab_size) for shard in shards]
        group.enrol(self)

    def forward(
        self, rows: int, embeddings: Embeddings = (), scorings: Sequence[Scoring] = (), is_adapted: bool = False
    ) -> Tensor:
        group = self._group
        workspace = self.workspace
        runs = [(row, len(values)) for row, values in embeddings]
        with group.leading(self, "follow_forward", rows, runs, scorings, is_adapted):
            parts = [
                workspace.inputs[:, : rows + 1],
                *(pool[: rows * MAX_NODES] for pool in workspace.slot_lists.pools),
            ]
            message = group.broadcast(torch.cat([part.flatten() for part in parts]))
            for part, values in zip(parts, message.split([part.numel() for part in parts]), strict=True):
                part.copy_(values.view(part.shape))
            embeddings = [(row, group.broadcast(values.contiguous())) for row, values in embeddings]
            hidden = super().forward(rows, embeddings, scorings, is_adapted)
            for sums in workspace.attention_sums if scorings else ():
                sums.copy_(group.add_up(sums))
            return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        with self._group.leading(self, "follow_logits", len(hidden)):
            widths = list(map(width, self._vocabularies))
            own = super().logits(self._group.broadcast(hidden))
            padded = pad(own, (0, max(widths) - own.shape[1]))  # a gather needs equal sizes
            parts = self._group.gather(padded)
            return torch.cat([part[:, :size] for part, size in zip(parts, widths, strict=True)], 1)

    def write_slots(self, pool: int, places: np.ndarray, slots: np.ndarray) -> None:
        with self._group.leading(self, "write_slots", pool, places, slots):
            super().write_slots(pool, places, slots)

    def write_rotations(self, first_row: int, axes: np.ndarray) -> None:
        with self._group.leading(self, "write_rotations", first_row, axes):
            super().write_rotations(first_row, axes)

    def move_slots(self, moves: Tensor) -> None:
        with self._group.leading(self, "follow_moves", len(moves)):
            super().move_slots(self._group.broadcast(moves))

    def follow_forward(self, rows: int, runs: Sequence[tuple[int, int]], *options: Any) -> None:
        embeddings = [(row, self._empty(length, self.architecture.visual_width)) for row, length in runs]
        self.forward(rows, embeddings, *options)

    def follow_logits(self, count: int) -> None:
        self.logits(self._empty(count, self.architecture.hidden_size))

    def follow_moves(self, size: int) -> None:
        self.move_slots(self.workspace.inputs.new_empty(size))

    def _empty(self, rows: int, columns: int) -> Tensor:
        return torch.empty(rows, columns, dtype=torch.float32, device=self.kernels.device)

    def _look_up(self, program: Program, table: Matrix, out: Tensor) -> None:
        token_ids = self.workspace.token_ids[: program.rows]
        vocabulary = self._vocabularies[self._group.rank]
        own = program.buffer("part", out.shape[1])
        is_ours = (token_ids >= vocabulary.start) & (token_ids < vocabulary.stop)
        # Another rank's token is looked up as token 0 and then zeroed, so the sum has each row once.
        self.kernels.embed(torch.where(is_ours, token_ids - vocabulary.start, 0), table, own)
        own.masked_fill_(~is_ours[:, None], 0)
        out.copy_(self._group.add_up(own))
