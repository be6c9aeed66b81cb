"""Drafts what earlier replies went on to say after the same words. Agents repeat themselves.

After SuffixDecoding (arXiv 2411.04975), with counted n-grams in a table of fixed size in place of suffix trees.
"""

from collections.abc import Sequence

import numpy as np

from specdec.runtime.sequences import SequenceState
from specdec.worker.proposers.draft import Candidate
from specdec.worker.proposers.interface import Proposer, Resources

# Each size of n-gram, longest first, and the chance of a token that has followed one once.
_SIZES = {12: 0.85, 7: 0.7, 4: 0.55, 3: 0.42, 2: 0.28, 1: 0.12}
_LONGEST = max(_SIZES)
_NUM_ROWS = 1 << 20  # of 24 bytes, which holds about 100,000 tokens of novel text
_MAX_REMEMBERED_TOKENS = 4096  # of one reply, so that no step waits long
_MAX_TOTAL = 64  # older counts then fade


class SuccessorCounts:
    """For an n-gram, the two tokens that followed it most. An n-gram takes its row over from any other."""

    def __init__(self, num_rows: int) -> None:
        # A check of the key, the total, then two tokens, each with its count. Memory is taken as rows are written.
        self._rows = np.zeros((num_rows, 6), np.int32)

    def add(self, key: int, token_id: int) -> None:
        index, check = self._place(key)
        known, total, first, first_count, second, second_count = self._rows[index].tolist()
        if known != check or not total:
            self._rows[index] = (check, 1, token_id, 1, 0, 0)
            return
        if token_id == first:
            first_count += 1
        else:
            second_count = second_count + 1 if token_id == second else 1
            second = token_id
        if second_count >= first_count:
            first, first_count, second, second_count = second, second_count, first, first_count
        fading = 2 if total >= _MAX_TOTAL else 1
        self._rows[index] = (check, (total + 1) // fading, first, first_count // fading, second, second_count // fading)

    def successors(self, key: int) -> tuple[int, list[tuple[int, int]]]:
        """How often the n-gram was seen, and its tokens with their counts."""
        index, check = self._place(key)
        known, total, first, first_count, second, second_count = self._rows[index].tolist()
        counts = [(first, first_count), (second, second_count)] if known == check else []
        return total, [(token_id, count) for token_id, count in counts if count]

    def _place(self, key: int) -> tuple[int, int]:
        return key % len(self._rows), key >> 32


class HistoryProposer(Proposer):
    def __init__(self, resources: Resources) -> None:
        super().__init__(resources)
        self._counts = SuccessorCounts(_NUM_ROWS)

    def look_up(self, sequence: SequenceState, path: list[int]) -> list[Candidate]:
        if not sequence.drafting.uses_history:
            return []
        ending = (*sequence.token_ids[-_LONGEST:], *path)
        for size, chance_after_one in _SIZES.items():
            total, successors = self._counts.successors(_key(sequence, ending[-size:]))
            if not successors:
                continue
            doubt = 1 / chance_after_one - 1  # in sightings of something else
            candidates = []
            for token_id, count in successors:
                features = ("history", ("history size", size), ("history count", min(count, 3), count == total))
                estimate = self.resources.calibration.estimate(sequence.id, count / (total + doubt), *features)
                candidates.append(Candidate(token_id, "history", estimate.chance, (estimate,)))
            return candidates
        return []

    def remember(self, sequence: SequenceState) -> None:
        if not sequence.drafting.uses_history:
            return
        token_ids = sequence.token_ids
        start = sequence.num_prompt_tokens
        for position in range(start, min(len(token_ids), start + _MAX_REMEMBERED_TOKENS)):
            for size in _SIZES:
                if size <= position:
                    self._counts.add(_key(sequence, token_ids[position - size : position]), token_ids[position])


def _key(sequence: SequenceState, ngram: Sequence[int]) -> int:
    """With the tenant, since a draft that is accepted shows in the timing."""
    return hash((sequence.prompt.tenant, *ngram))
