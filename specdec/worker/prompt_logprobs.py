"""The logprobs of prompts, kept by page, so that a prefix that several share is scored once."""

from dataclasses import dataclass

import numpy as np
from cachetools import LRUCache

from specdec.protocol.outputs import LogprobTable
from specdec.protocol.pages import PAGE_SIZE, prompt_page_hashes
from specdec.runtime.sequences import Sequence

_REMEMBERED_PAGES = 8192  # of at most 3 KB

# A page's rows score the token after each, so they also depend on the first token of the next page.
Key = tuple[bytes, int, int]  # the page's hash, that token, and the number of top logprobs


@dataclass
class _Scoring:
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

    def add(self, sequence: Sequence, start: int, rows: LogprobTable) -> None:
        """All the rows before `start` must have been added or recalled."""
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
            count = sequence.request.sampling.top_logprobs or 0
            shape = (len(sequence.prompt) - 1, count)
            table = LogprobTable(np.empty(shape[0], np.float32), np.empty(shape, np.int32), np.empty(shape, np.float32))
            next_token_ids = sequence.prompt.token_ids[PAGE_SIZE::PAGE_SIZE]
            pages = zip(prompt_page_hashes(sequence.prompt), next_token_ids, strict=False)
            self._scorings[sequence.id] = _Scoring(
                table, [(page_hash, token_id, count) for page_hash, token_id in pages]
            )
        return self._scorings[sequence.id]


def _write(table: LogprobTable, start: int, rows: LogprobTable) -> None:
    for column, values in zip(table, rows, strict=True):
        column[start : start + len(values)] = values
