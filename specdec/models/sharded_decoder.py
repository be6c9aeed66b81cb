"""A decoder whose weights and KV heads are spread over a gang. Rank 0 calls it as it would a whole one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from specdec.models.batch import Segment
from specdec.models.decoder import Decoder, Embeddings, Stage
from specdec.models.gang import Gang
from specdec.models.sharding import Shard, width
from specdec.models.weights import Linear


class ShardedDecoder(Decoder):
    def __init__(self, gang: Gang, shards: list[Shard], *arguments: Any, **sizes: Any) -> None:
        super().__init__(*arguments, **sizes)
        self._gang = gang
        self._shards = shards
        self._partial_sums = torch.zeros_like(self._hidden)
        gang.enrol(self)

    def forward(self, token_ids: Tensor, segments: Sequence[Segment], embeddings: Embeddings = ()) -> Tensor:
        with self._gang.leading(self, "follow_forward", len(token_ids), segments):
            hidden = super().forward(self._gang.broadcast(token_ids.contiguous()), segments, embeddings)
            if any(segment.scored_rows for segment in segments):
                self.attention_sums = [self._gang.add_up(part, torch.zeros_like(part)) for part in self.attention_sums]
            return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        with self._gang.leading(self, "follow_logits", len(hidden)):
            widths = [width(shard.vocabulary) for shard in self._shards]
            own = super().logits(self._gang.broadcast(hidden))
            padded = pad(own, (0, max(widths) - own.shape[1]))  # a gather needs equal sizes
            parts = self._gang.gather(padded)
            return torch.cat([part[:, :size] for part, size in zip(parts, widths, strict=True)], 1)

    def move_slots(self, moves: Sequence[tuple[int, int]]) -> None:
        if moves:
            with self._gang.leading(self, "move_slots", moves):
                super().move_slots(moves)

    def follow_forward(self, count: int, segments: Sequence[Segment]) -> None:
        self.forward(self._token_ids.new_empty(count), segments)

    def follow_logits(self, count: int) -> None:
        self.logits(self._hidden.new_empty(count, self._hidden.shape[1]))

    def _embed(self, token_ids: Tensor, hidden: Tensor, embeddings: Embeddings) -> None:
        vocabulary = self._shards[self._gang.rank].vocabulary
        own = self._partial_sums[: len(hidden)]
        is_ours = (token_ids >= vocabulary.start) & (token_ids < vocabulary.stop)
        # Another rank's token is looked up as token 0 and then zeroed, so the sum has each row once.
        local_ids = torch.where(is_ours, token_ids - vocabulary.start, 0)
        super()._embed(local_ids, own, ())
        own.masked_fill_(~is_ours[:, None], 0)
        hidden.zero_()
        self._gang.add_up(own, hidden)
        for row, values in embeddings:
            hidden[row : row + len(values)] = values
        self._gang.broadcast(hidden)  # only rank 0 has `embeddings`

    def _add_to_hidden(self, x: Tensor, linear: Linear) -> None:
        bias = linear.bias if self._gang.rank == 0 else None  # the sum must hold it once
        self.kernels.linear(x, linear.weight, self._partial_sums[: len(x)], bias=bias)

    def _reduce(self, rows: int) -> None:
        self._gang.add_up(self._partial_sums[:rows], self._hidden[:rows])

    def _compile(self, stages: list[Stage], rows: int) -> list[Stage]:
        """A collective cannot be captured, so each stage is captured alone."""
        compiled: list[Stage] = []
        for stage in stages:
            compiled += super()._compile([stage], rows)
        return compiled
