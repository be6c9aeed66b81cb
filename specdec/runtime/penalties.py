"""Repetition, frequency and presence penalties, for many of a pass's rows at once. Their counts stay on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from specdec.kernels.interface import Kernels
from specdec.runtime.batch import BatchEntry
from specdec.runtime.sequences import SequenceState
from specdec.runtime.transfers import Transfers

_IN_THE_PROMPT = 0.5  # makes a token seen, but rounds down to no occurrence in the output
_MAX_UNCOUNTED = 16  # the latest tokens travel with the drafts', which saves a launch for each sequence and round

_BLOCKS = 8  # of a full pass. The steps hold under six copies of a block, and so less than one of the logits.


@dataclass
class _Tally:
    counts: Tensor  # by token. An extra one at the end takes padding, and tokens that a drafter lacks.
    length: int  # of the sequence, as far as it has been counted


class Penalties:
    def __init__(self, kernels: Kernels, transfers: Transfers, max_rows: int) -> None:
        self._kernels = kernels
        self._transfers = transfers
        self._rows_at_once = max(1, max_rows // _BLOCKS)
        self._tallies = WeakKeyDictionary[SequenceState, _Tally]()

    def apply(self, batch: Sequence[BatchEntry], logits: Tensor) -> None:
        """In place, to a row for each path. The steps are elementwise, and so row-invariant."""
        vocab_size = logits.shape[1]
        rows: list[int] = []
        tallies = []
        uncounted = []
        settings = []
        first_row = 0
        for entry in batch:
            sampling = entry.sequence.sampling
            penalties = sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty
            if entry.paths and penalties != (1, 0, 0):
                tally = self._tally(entry.sequence, vocab_size)
                latest = entry.sequence.token_ids[tally.length :]
                rows += range(first_row, first_row + len(entry.paths))
                tallies += [tally.counts] * len(entry.paths)
                uncounted += [latest + path for path in entry.paths]
                settings += [penalties] * len(entry.paths)
            first_row += len(entry.paths)
        for start in range(0, len(rows), self._rows_at_once):
            block = slice(start, start + self._rows_at_once)
            self._apply_to_rows(logits, rows[block], tallies[block], uncounted[block], settings[block])

    def _apply_to_rows(
        self,
        logits: Tensor,
        rows: list[int],
        tallies: list[Tensor],
        uncounted: list[list[int]],
        settings: list[tuple[float, float, float]],
    ) -> None:
        counts = torch.stack(tallies)
        self._count(counts, uncounted)
        factor, frequency, presence = self._kernels.upload(np.array(settings, np.float32)).split(1, 1)
        indices = self._transfers.upload(rows)
        own = logits[indices]
        own = torch.where(counts[:, :-1] > 0, torch.where(own > 0, own / factor, own * factor), own)
        if any(each[1:] != (0, 0) for each in settings):
            in_output = counts[:, :-1].floor()
            own -= in_output * frequency
            own -= in_output.clamp(max=1) * presence
        logits[indices] = own

    def _tally(self, sequence: SequenceState, vocab_size: int) -> _Tally:
        if sequence not in self._tallies:
            counts = torch.zeros(vocab_size + 1, device=self._kernels.device)
            prompt = self._transfers.upload(sequence.prompt.token_ids).clamp(max=vocab_size).long()
            self._tallies[sequence] = _Tally(counts.index_fill_(0, prompt, _IN_THE_PROMPT), sequence.num_prompt_tokens)
        tally = self._tallies[sequence]
        if len(sequence.token_ids) - tally.length > _MAX_UNCOUNTED:
            self._count(tally.counts[None], [sequence.token_ids[tally.length :]])
            tally.length = len(sequence.token_ids)
        return tally

    def _count(self, counts: Tensor, rows: list[list[int]]) -> None:
        """Adds each row's tokens to its counts."""
        extra = counts.shape[1] - 1
        width = max(map(len, rows))
        padded = [row + [extra] * (width - len(row)) for row in rows]
        token_ids = self._transfers.upload(padded).clamp(max=extra).long()
        counts.scatter_add_(1, token_ids, counts.new_ones(token_ids.shape))
