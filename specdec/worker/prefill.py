"""What a verifier takes from a prompt's rows besides their keys: predictions, logprobs and attention scores."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from specdec.kernels.interface import Draw
from specdec.protocol.steps import Logprobs, Prefill, SequenceState
from specdec.runtime import logprobs
from specdec.runtime.runner import Feed, ModelRunner

_KEPT_PREDICTIONS = 3
_ROWS_AT_ONCE = 256  # a row of logits may take over half a megabyte
_UNKNOWN = -1


@dataclass
class _Notes:
    attention: np.ndarray
    num_scored_rows: int = 0
    logprobs: list[Logprobs] = field(default_factory=list)


class PrefillReader:
    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._count = min(_KEPT_PREDICTIONS, runner.decoder.architecture.vocab_size)
        # By cache slot, so that a cached prefix keeps them.
        self._predictions = np.empty((runner.decoder.cache.spare_slot, self._count), np.int32)
        self._notes: dict[int, _Notes] = {}

    def compute(self, feeds: Sequence[Feed], hidden: Tensor) -> list[Tensor]:
        """The tensors that `read` wants back as arrays."""
        decoder, tensors = self._runner.decoder, []
        for feed, positions in _blocks(feeds):
            sequence, first_row = feed.sequence, feed.first_row + positions.start - feed.start
            logits = decoder.logits(hidden[first_row : first_row + len(positions)])
            tensors.append(decoder.kernels.rank(logits, [Draw()] * len(logits), self._count)[0])
            if sequence.wants_prompt_logprobs:
                following = self._runner.transfers.upload(sequence.token_ids[positions.start + 1 : positions.stop + 1])
                tensors += logprobs.compute(decoder.kernels, logits, following, sequence.sampling.top_logprobs or 0)
        return tensors + decoder.attention_sums if any(feed.scored_rows for feed in feeds) else tensors

    def read(self, feeds: Sequence[Feed], arrays: Iterator[np.ndarray]) -> None:
        for feed in feeds:
            self._predictions[feed.table.slots[feed.start : feed.num_keys]] = _UNKNOWN
        for feed, positions in _blocks(feeds):
            self._predictions[feed.table.slots[positions]] = next(arrays)
            if feed.sequence.wants_prompt_logprobs:
                self._notes_on(feed.sequence).logprobs += logprobs.read(arrays, range(len(positions)))
        for feed in (feed for feed in feeds if feed.scored_rows):
            notes, sums = self._notes_on(feed.sequence), next(arrays)[: feed.sequence.num_prompt_tokens]
            notes.attention[: len(sums)] += sums
            notes.num_scored_rows += len(feed.scored_rows)

    def finish(self, sequence: SequenceState) -> Prefill | None:
        """What there is to say with the sequence's first token."""
        vision, shape = self._runner.vision, self._runner.decoder.architecture
        if sequence.num_output_tokens or not (sequence.id in self._notes or sequence.pieces):
            return None
        notes = self._notes.pop(sequence.id, None) or _Notes(np.empty(0))
        terms = notes.num_scored_rows * shape.num_layers * shape.num_heads
        return Prefill(
            notes.logprobs, notes.attention / terms if terms else None, vision.products(sequence) if vision else 0
        )

    def release(self, sequence_id: int) -> None:
        self._notes.pop(sequence_id, None)

    def predictions(self, sequence: SequenceState, position: int) -> list[int]:
        """The model's best tokens for this position, if its prefill kept them."""
        ranked = self._predictions[self._runner.pages.table(sequence).slots[position - 1]].tolist()
        return [] if ranked[0] == _UNKNOWN else ranked

    def _notes_on(self, sequence: SequenceState) -> _Notes:
        if sequence.id not in self._notes:
            self._notes[sequence.id] = _Notes(np.zeros(sequence.num_prompt_tokens, np.float32))
        return self._notes[sequence.id]


def _blocks(feeds: Sequence[Feed]) -> Iterator[tuple[Feed, range]]:
    """The positions whose logits are wanted although a prompt token follows."""
    for feed in feeds:
        if feed.sequence.aligns or feed.sequence.wants_prompt_logprobs:
            stop = min(feed.start + feed.num_tokens, feed.sequence.num_prompt_tokens - 1)
            # Retrieval has no use for what follows a visual token.
            media_end = sum(first + piece.num_tokens for first, piece in feed.sequence.pieces[-1:])
            for start in range(max(feed.start, media_end), stop, _ROWS_AT_ONCE):
                yield feed, range(start, min(start + _ROWS_AT_ONCE, stop))
