"""The logprobs of prompts, kept by page, so that a prefix that several share is scored once."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from cachetools import LRUCache

from specdec.protocol.outputs import LogprobTable
from specdec.protocol.pages import PAGE_SIZE, prompt_page_hashes
from specdec.runtime.sequences import Sequence

_REMEMBERED_PAGES = 8192  # of at most 3 KB
_UNSCORED = -1

# A page's rows score the token after each, so they also depend on the first token of the next page.
Key = tuple[bytes, int, int]  # the page's hash, that token, and the number of top logprobs


@dataclass
class _Scoring:
    targets: np.ndarray  # the token that each row scores
    table: LogprobTable
    keys: list[Key]
    num_pages: int = 0  # the leading ones, whose rows the table has


class PromptLogprobs:
    def __init__(self) -> None:
        self._pages = LRUCache[Key, LogprobTable](_REMEMBERED_PAGES)
        self._scorings: dict[int, _Scoring] = {}

    def recall(self, sequence: Sequence) -> int:
        """Takes over what others have scored. Returns how many leading tokens need not run."""
        scoring = self._scoring(sequence)
        while scoring.num_pages < len(scoring.keys) and (page := self._pages.get(scoring.keys[scoring.num_pages])):
            _write(scoring.table, scoring.num_pages * PAGE_SIZE, page)
            scoring.num_pages += 1
        return scoring.num_pages * PAGE_SIZE

    def runs(self, sequence: Sequence, start: int, stop: int) -> Iterator[tuple[int, np.ndarray]]:
        """Each run of these rows that scores text: its first row, and its tokens."""
        targets = self._scoring(sequence).targets[start:stop]
        borders = np.flatnonzero(np.diff(targets != _UNSCORED, prepend=False, append=False))
        for first, end in borders.reshape(-1, 2).tolist():
            yield start + first, targets[first:end]

    def add(self, sequence: Sequence, start: int, rows: LogprobTable) -> None:
        """All the runs before `start` must have been added or recalled."""
        scoring = self._scoring(sequence)
        _write(scoring.table, start, rows)
        while scoring.num_pages < (start + len(rows.chosen)) // PAGE_SIZE and scoring.num_pages < len(scoring.keys):
            page = slice(scoring.num_pages * PAGE_SIZE, (scoring.num_pages + 1) * PAGE_SIZE)
            self._pages[scoring.keys[scoring.num_pages]] = LogprobTable(*(part[page].copy() for part in scoring.table))
            scoring.num_pages += 1

    def take(self, sequence_id: int) -> LogprobTable | None:
        scoring = self._scorings.pop(sequence_id, None)
        return scoring.table if scoring and len(scoring.table.chosen) else None

    def _scoring(self, sequence: Sequence) -> _Scoring:
        if sequence.id not in self._scorings:
            self._scorings[sequence.id] = _begin(sequence)
        return self._scorings[sequence.id]


def _begin(sequence: Sequence) -> _Scoring:
    prompt = sequence.prompt
    count, last_token_id = sequence.request.scoring
    token_ids = np.array(prompt.token_ids + ([] if last_token_id is None else [last_token_id]), np.int32)
    for placed in prompt.encoder_inputs:
        token_ids[placed.start : placed.stop] = _UNSCORED
    size = len(token_ids) - 1
    table = LogprobTable(
        np.zeros(size, np.float32),
        np.zeros(size, np.int32),
        np.zeros((size, count), np.int32),
        np.zeros((size, count), np.float32),
    )
    next_token_ids = token_ids[PAGE_SIZE : len(prompt) : PAGE_SIZE].tolist()
    pages = zip(prompt_page_hashes(prompt), next_token_ids, strict=False)
    return _Scoring(token_ids[1:], table, [(page_hash, token_id, count) for page_hash, token_id in pages])


def _write(table: LogprobTable, start: int, rows: LogprobTable) -> None:
    for column, values in zip(table, rows, strict=True):
        column[start : start + len(values)] = values
