"""What a drafter has yet to read of each sequence, as the planner reckons it. The drafter may be on another replica."""

from bisect import bisect
from itertools import count, repeat
from typing import TYPE_CHECKING

import numpy as np

from specdec.protocol.pages import PAGE_SIZE
from specdec.protocol.steps import DrafterInfo
from specdec.runtime.sequences import Sequence
from specdec.runtime.table import SequenceTable

if TYPE_CHECKING:
    from specdec.runtime.vision import Vision

_REMEMBERED_PAGES = 1 << 16


class Backlogs:
    """There are two ways to read a prompt: closely, and by skimming it. See `Prompt.middle`."""

    def __init__(self, table: SequenceTable) -> None:
        self.is_skimmed = np.zeros(table.size, bool)
        self.num_skimmed = np.zeros(table.size, np.int64)  # the tokens that skimming would read
        self.has_returned = np.zeros(table.size, bool)  # whether the drafter has met most of its prompt before
        self._table = table
        self._tokens_read: dict[bytes, int] = {}  # closely, of a text that has the page with this hash
        # By the way of reading, and by row.
        self._num_seen, self._num_in_middle = np.zeros((2, 2, table.size), np.int64)
        self._num_pruned = np.zeros(table.size, np.int64)
        self._tower_products = np.zeros(table.size)

    def open(self, row: int, num_cached_tokens: int, num_skimmed: int, vision: "Vision | None") -> None:
        sequence = self._table.by_row[row]
        prompt, hashes = sequence.prompt, sequence.page_hashes
        num_known = bisect(hashes, False, key=lambda page: page not in self._tokens_read)
        num_read = bisect(hashes, False, hi=num_known, key=lambda page: not self._tokens_read[page])
        # What the verifier's cache has dropped, the drafter's most likely has too.
        self._num_seen[:, row] = min(self._tokens_read[hashes[num_read - 1]], num_cached_tokens) if num_read else 0
        self.has_returned[row] = 2 * num_known > len(hashes)
        self._num_in_middle[:, row] = len(prompt.middle()), len(prompt.middle(num_skimmed))
        self.is_skimmed[row], self.num_skimmed[row] = False, num_skimmed
        self._tower_products[row] = vision.products(sequence) if vision else 0
        self.prune(sequence)

    def release(self, sequence: Sequence) -> None:
        """Notes what the drafter's prefix cache has gained."""
        hashes, (closely, skimming) = sequence.page_hashes, self._num_seen[:, sequence.row].tolist()
        self._num_seen[:, sequence.row] = 0
        if not hashes or skimming < len(sequence.prompt) or sequence.prompt.encoder_inputs:
            return
        if len(self._tokens_read) > _REMEMBERED_PAGES:
            self._tokens_read.clear()
        if closely >= len(sequence.prompt):
            self._tokens_read.update(zip(hashes, count(PAGE_SIZE, PAGE_SIZE)))
            self._tokens_read[hashes[-1]] = closely  # a further turn begins with the reply
        else:
            self._tokens_read.update(zip(set(hashes).difference(self._tokens_read), repeat(0)))

    def prune(self, sequence: Sequence) -> None:
        self._num_pruned[sequence.row] = 0 if sequence.visible is None else len(sequence.prompt) - len(sequence.visible)

    def clear(self, rows: np.ndarray, skims: np.ndarray) -> None:
        """Once the drafter has begun to catch up, it may as well go on."""
        self.is_skimmed[rows], self._tower_products[rows] = skims, 0
        self._num_seen[skims.astype(int), rows] = self._num_seen[1, rows] = self._table.lengths(rows)

    def seconds(self, drafter: DrafterInfo, rows: np.ndarray) -> np.ndarray:
        """That catching up would take: [closely or by skimming, rows]."""
        costs = drafter.costs
        if drafter.shares_cache:
            return np.full((2, len(rows)), costs.row_seconds())
        num_skipped = self._num_pruned[rows] + self._num_in_middle[:, rows] * drafter.skips_middles
        lags = self._table.lengths(rows) - np.maximum(self._num_seen[:, rows], num_skipped)
        tower_seconds = self._tower_products[rows] * (costs.product_seconds * drafter.has_tower)
        return lags * (drafter.catch_up_share * costs.row_seconds()) + tower_seconds

    def num_skipped(self, drafter: DrafterInfo, rows: np.ndarray) -> np.ndarray:
        """Of each prompt, the tokens that the drafter leaves out."""
        num_in_middle = self._num_in_middle[self.is_skimmed[rows].astype(int), rows]
        return self._num_pruned[rows] + num_in_middle * drafter.skips_middles
