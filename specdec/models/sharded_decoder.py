"""A decoder whose weights and KV heads are spread over a group. Rank 0 calls it as it would a whole one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from specdec.kernels.interface import Matrix
from specdec.models.batch import Segment
from specdec.models.decoder import Decoder, Embeddings
from specdec.models.kv_cache import Move
from specdec.models.program import Program, Target
from specdec.models.slot_lists import Change
from specdec.parallel.group import RankGroup
from specdec.parallel.sharding import Shard, width

_NO_SLOTS = np.empty(0, np.int32)

_Shortened = tuple[Segment, Change, Change]  # a segment without its two lists of slots, and what is new in those


class ShardedDecoder(Decoder):
    def __init__(self, group: RankGroup, *arguments: Any, **sizes: Any) -> None:
        super().__init__(*arguments, **sizes)
        self._group = group
        self._add_up = self._add_up_parts
        self._captures_collectives = group.can_be_captured
        self._slot_lists = self._workspace.new_slot_lists()
        self._window_lists = self._workspace.new_slot_lists()
        shards = [Shard(rank, group.size) for rank in range(group.size)]
        self._vocabularies = [shard.channels(self.architecture.vocab_size) for shard in shards]
        group.enrol(self)

    def forward(self, token_ids: Tensor, segments: Sequence[Segment], embeddings: Embeddings = ()) -> Tensor:
        group = self._group
        runs = [(row, len(values)) for row, values in embeddings]
        shortened = [] if group.rank else self._shorten(segments)
        with group.leading(self, "follow_forward", len(token_ids), shortened, runs):
            token_ids = group.broadcast(token_ids.contiguous())
            embeddings = [(row, group.broadcast(values.contiguous())) for row, values in embeddings]
            hidden = super().forward(token_ids, segments, embeddings)
            for sums in self.attention_sums:
                self._add_up_parts(sums.clone(), Target(sums))
            return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        with self._group.leading(self, "follow_logits", len(hidden)):
            widths = list(map(width, self._vocabularies))
            own = super().logits(self._group.broadcast(hidden))
            padded = pad(own, (0, max(widths) - own.shape[1]))  # a gather needs equal sizes
            parts = self._group.gather(padded)
            return torch.cat([part[:, :size] for part, size in zip(parts, widths, strict=True)], 1)

    def move_slots(self, moves: Sequence[Move], window_moves: Sequence[Move] = ()) -> None:
        if moves:
            with self._group.leading(self, "move_slots", moves, window_moves):
                super().move_slots(moves, window_moves)

    def follow_forward(self, count: int, shortened: Sequence[_Shortened], runs: Sequence[tuple[int, int]]) -> None:
        segments = []
        for segment, change, window_change in shortened:
            window_slots = self._window_lists.apply(window_change)
            slots = self._slot_lists.apply(change)
            segments.append(replace(segment, slots=slots, window_slots=window_slots if len(window_slots) else None))
        embeddings = [(row, self._empty(length, self.architecture.visual_width)) for row, length in runs]
        self.forward(self._token_ids.new_empty(count), segments, embeddings)

    def follow_logits(self, count: int) -> None:
        self.logits(self._empty(count, self.architecture.hidden_size))

    def _shorten(self, segments: Sequence[Segment]) -> list[_Shortened]:
        owners = [segment.owner for segment in segments]
        windows = [_NO_SLOTS if segment.window_slots is None else segment.window_slots for segment in segments]
        changes = self._slot_lists.update(owners, [segment.slots for segment in segments])
        window_changes = self._window_lists.update(owners, windows)
        without_slots = [replace(segment, slots=_NO_SLOTS, window_slots=None) for segment in segments]
        return list(zip(without_slots, changes, window_changes, strict=True))

    def _empty(self, rows: int, columns: int) -> Tensor:
        return torch.empty(rows, columns, dtype=torch.float32, device=self.kernels.device)

    def _look_up(self, program: Program, table: Matrix, out: Tensor) -> None:
        token_ids = self._token_ids[: program.rows]
        vocabulary = self._vocabularies[self._group.rank]
        own = program.buffer("part", out.shape[1])
        is_ours = (token_ids >= vocabulary.start) & (token_ids < vocabulary.stop)
        # Another rank's token is looked up as token 0 and then zeroed, so the sum has each row once.
        self.kernels.embed(torch.where(is_ours, token_ids - vocabulary.start, 0), table, own)
        own.masked_fill_(~is_ours[:, None], 0)
        self._add_up_parts(own, Target(out))

    def _add_up_parts(self, part: Tensor, target: Target) -> None:
        if not target.accumulate:
            target.out.zero_()
        self._group.add_up(part, target.out)
