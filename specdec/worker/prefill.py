"""What a verifier takes from a prompt's rows besides their keys: predictions, logprobs and attention scores."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from specdec.architectures.specs import AttentionSpec
from specdec.kernels.interface import Draw
from specdec.models.kv_cache import Move
from specdec.protocol.outputs import PrefillResult
from specdec.runtime import logprobs
from specdec.runtime.batch import BatchEntry
from specdec.runtime.runner import ModelRunner
from specdec.runtime.sequences import SequenceState
from specdec.worker.prompt_logprobs import PromptLogprobs

_KEPT_PREDICTIONS = 3
_ROWS_AT_ONCE = 256  # a row of logits may take over half a megabyte
_UNKNOWN = -1


@dataclass
class _Notes:
    attention: np.ndarray
    num_scored_rows: int = 0


class PrefillReader:
    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._count = min(_KEPT_PREDICTIONS, runner.decoder.architecture.vocab_size)
        # By cache slot, so that a cached prefix keeps them.
        self._predictions = np.empty((runner.decoder.cache.sizes.slots, self._count), np.int32)
        self._notes: dict[int, _Notes] = {}
        self._logprobs = PromptLogprobs()

    def recall(self, sequences: Sequence[SequenceState]) -> None:
        """Lets a prompt that is being scored take from the prefix cache as much as has been scored before."""
        for sequence in sequences:
            if sequence.wants_prompt_logprobs:
                sequence.num_scored_tokens = self._logprobs.recall(sequence)

    def compute(self, batch: Sequence[BatchEntry], hidden: Tensor) -> list[Tensor]:
        """The tensors that `read` wants back as arrays."""
        decoder = self._runner.decoder
        tensors = []
        for entry, positions in _blocks(batch):
            sequence = entry.sequence
            first_row = entry.first_row + positions.start - entry.start
            logits = decoder.logits(hidden[first_row : first_row + len(positions)])
            predicted, _ = decoder.kernels.top_tokens(logits, [Draw()] * len(logits), self._count)
            tensors.append(predicted)
            if sequence.wants_prompt_logprobs:
                following = self._runner.transfers.upload(sequence.token_ids[positions.start + 1 : positions.stop + 1])
                tensors += logprobs.compute(decoder.kernels, logits, following, sequence.sampling.top_logprobs or 0)
        if any(entry.scored_rows for entry in batch):
            tensors += decoder.attention_sums
        return tensors

    def read(self, batch: Sequence[BatchEntry], arrays: Iterator[np.ndarray]) -> None:
        for entry in batch:
            self._predictions[entry.table.slots[entry.start : entry.num_keys]] = _UNKNOWN
        for entry, positions in _blocks(batch):
            self._predictions[entry.table.slots[positions]] = next(arrays)
            if entry.sequence.wants_prompt_logprobs:
                self._logprobs.add(entry.sequence, positions.start, logprobs.read(arrays))
        for entry in batch:
            if entry.scored_rows:
                notes = self._notes_on(entry.sequence)
                sums = next(arrays)[: entry.sequence.num_prompt_tokens]
                notes.attention[: len(sums)] += sums
                notes.num_scored_rows += len(entry.scored_rows)

    def finish(self, sequence: SequenceState) -> PrefillResult | None:
        """What there is to say with the sequence's first token."""
        notes = self._notes.pop(sequence.id, None)
        table = self._logprobs.take(sequence.id)
        if not notes:
            return PrefillResult(table) if table else None
        attentions = self._runner.decoder.architecture.blocks(AttentionSpec)
        num_heads = sum(spec.num_heads for spec in attentions if spec.window is None)
        num_terms = notes.num_scored_rows * max(1, num_heads)
        return PrefillResult(table, notes.attention / num_terms if num_terms else None)

    def move(self, moves: Sequence[Move]) -> None:
        """Follows keys that were copied to other slots."""
        if moves:
            sources, targets = np.array(moves).T
            self._predictions[targets] = self._predictions[sources]

    def release(self, sequence_id: int) -> None:
        self._notes.pop(sequence_id, None)
        self._logprobs.take(sequence_id)

    def predictions(self, sequence: SequenceState, position: int) -> list[int]:
        """The model's best tokens for this position, if its prefill kept them."""
        slot = self._runner.pages.table(sequence).slots[position - 1]
        predicted = self._predictions[slot].tolist()
        return [] if predicted[0] == _UNKNOWN else predicted

    def _notes_on(self, sequence: SequenceState) -> _Notes:
        if sequence.id not in self._notes:
            self._notes[sequence.id] = _Notes(np.zeros(sequence.num_prompt_tokens, np.float32))
        return self._notes[sequence.id]


def _blocks(batch: Sequence[BatchEntry]) -> Iterator[tuple[BatchEntry, range]]:
    """The positions whose logits are wanted although a prompt token follows."""
    for entry in batch:
        sequence = entry.sequence
        if not (sequence.drafting.aligns or sequence.wants_prompt_logprobs):
            continue
        # Retrieval has no use for what follows a visual token.
        inputs = sequence.prompt.encoder_inputs
        first = max(entry.start, inputs[-1].stop if inputs else 0)
        stop = min(entry.start + entry.num_tokens, sequence.num_prompt_tokens - 1)
        for start in range(first, stop, _ROWS_AT_ONCE):
            yield entry, range(start, min(start + _ROWS_AT_ONCE, stop))
