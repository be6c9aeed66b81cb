"""Which parts of a model's cache belong to which sequence, and which prefixes they hold.

A decoding sequence comes here only when it reaches a page's border.
"""

from dataclasses import dataclass, field

import numpy as np

from specdec.models.cache_layout import CacheLayout, CacheSizes
from specdec.protocol.pages import PAGE_SIZE, page_hash, pages_for
from specdec.runtime.pool import Pool
from specdec.runtime.sequences import Sequence
from specdec.runtime.states import RecurrentStates
from specdec.runtime.windows import WindowList, WindowPages

ROW_STRIDE = 1 << 32  # pairs as keys would set the garbage collector off with each long prompt
_MIN_SCORED_ROWS = 32

Move = tuple[int, int]  # from one slot to another


@dataclass
class PageTable:
    sequence: Sequence
    pages: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)  # of its leading pages, which others may share
    window: WindowList = field(default_factory=WindowList)
    has_published_prompt: bool = False


class PageAllocator:
    """The router counts only its `num_pages`. A verifier's other pools are sized never to run out before them."""

    def __init__(self, layout: CacheLayout, sizes: CacheSizes, max_sequences: int) -> None:
        self.num_pages = sizes.slots // PAGE_SIZE
        self.windows = WindowPages(sizes.window_slots // PAGE_SIZE, layout.window) if layout.window else None
        self.states = RecurrentStates(sizes.states, max_sequences) if sizes.states else None
        self.tables: dict[int, PageTable] = {}  # these three are by row
        self.lengths = np.zeros(max_sequences, np.int64)  # of the tokens whose keys are known to be in place
        self.capacities = np.zeros(max_sequences, np.int64)
        # For either pool, what the device has yet to be told: by `row * ROW_STRIDE + index`, the page.
        self.changes: list[dict[int, int]] = [{}, {}]
        self._pool = Pool(self.num_pages)

    @property
    def num_free_pages(self) -> int:
        return self._pool.num_free

    def open(self, sequence: Sequence) -> None:
        self.tables[sequence.row] = PageTable(sequence)

    def release(self, row: int) -> None:
        if row in self.tables:
            self.shrink(row, 0)
            del self.tables[row]
            self.lengths[row] = 0
            if self.states:
                self.states.release(row)

    def forget_prefixes(self) -> None:
        for pool in self._pool, *(each.pool for each in (self.windows, self.states) if each):
            pool.forget_all()

    def claim_cached_pages(self, row: int) -> None:
        """Skips ahead over the full pages that others have computed, as far as the sequence can do without rows."""
        table = self.tables[row]
        hashes = self._cached_hashes(table)
        if not hashes:
            return
        first = len(table.hashes)
        while len(table.pages) > first:  # it had only begun this one
            self._pool.drop(table.pages.pop())
        table.pages += map(self._pool.share, hashes[first:])
        table.hashes = hashes
        self.lengths[row] = self.capacities[row] = len(hashes) * PAGE_SIZE
        self.note(0, row, table.pages, first)
        if self.windows:
            resumed = self.windows.resume(hashes)
            self.windows.shrink(table.window, 0)
            table.window = resumed
            self.note(1, row, resumed.pages, 0)
        if self.states:
            self.states.resume(row, hashes)

    def claim_end_of_prompt(self, row: int) -> list[Move]:
        """Takes a copy of the page in which another choice's prompt ends. The caller has to make the moves."""
        table = self.tables[row]
        sequence = table.sequence
        start = len(table.hashes) * PAGE_SIZE
        stop = len(sequence.prompt) - 1
        is_next = self.lengths[row] == start < stop < start + PAGE_SIZE
        if not (is_next and self._shares_end_of_prompt(sequence) and stop <= _reusable_length(sequence)):
            return []
        page = self._pool.find(_hash(sequence, table.hashes, start, stop))
        if page is None or not self.reserve(row, stop):
            return []
        self.lengths[row] = stop
        own_page = table.pages[start // PAGE_SIZE]
        return [(page * PAGE_SIZE + offset, own_page * PAGE_SIZE + offset) for offset in range(stop - start)]

    def reserve(self, row: int, num_tokens: int) -> bool:
        """Holds at least the pages for this many tokens. False, and no change, if too few are free."""
        table = self.tables[row]
        first, stop = len(table.pages), pages_for(num_tokens)
        windows = self.windows
        if stop - first > self._pool.num_free or (windows and stop - first > windows.pool.num_free):
            return False
        for index in range(first, stop):
            self.changes[0][row * ROW_STRIDE + index] = page = self._pool.take()
            table.pages += [page]
            if windows:
                self.changes[1][row * ROW_STRIDE + index] = page = windows.pool.take()
                table.window.pages += [page]
            self.capacities[row] += PAGE_SIZE
        return True

    def reserve_all(self, rows: np.ndarray, num_tokens: np.ndarray) -> np.ndarray:
        """Which of them now have that room."""
        is_short = self.capacities[rows] < num_tokens
        for row, count in zip(rows[is_short].tolist(), num_tokens[is_short].tolist(), strict=True):
            self.reserve(row, count)
        return self.capacities[rows] >= num_tokens

    def shrink(self, row: int, num_tokens: int) -> None:
        """Gives back what it holds beyond this many tokens."""
        table = self.tables[row]
        num_pages = pages_for(num_tokens)
        # The last first: a page is of no use without those before it.
        for page in reversed(table.pages[num_pages:]):
            self._pool.drop(page)
        del table.pages[num_pages:]
        self.capacities[row] = len(table.pages) * PAGE_SIZE
        if self.windows:
            self.windows.shrink(table.window, num_pages)

    def note(self, pool: int, row: int, pages: list[int], first: int) -> None:
        self.changes[pool].update(enumerate(pages[first:], row * ROW_STRIDE + first))

    def advance(self, rows: np.ndarray, lengths: np.ndarray) -> None:
        """Learns that the keys of so many tokens are in place, and publishes the pages that this has filled."""
        is_due = lengths // PAGE_SIZE > self.lengths[rows] // PAGE_SIZE
        if self.states:
            is_due |= self.states.is_unpublished[rows]
        self.lengths[rows] = np.maximum(self.lengths[rows], lengths)
        for row in rows[is_due].tolist():
            self.publish(row)

    def publish(self, row: int) -> None:
        """Offers its tokens to later sequences, and frees what lies behind the window."""
        table = self.tables[row]
        sequence, hashes, length = table.sequence, table.hashes, int(self.lengths[row])
        first = len(hashes)
        if sequence.prompt.cache_key is not None:
            for index in range(first, length // PAGE_SIZE):
                hashes += [_hash(sequence, hashes, index * PAGE_SIZE, (index + 1) * PAGE_SIZE)]
                self._pool.publish(hashes[index], table.pages[index])
        if self.windows and self.states:
            length = int(self.states.lengths[row])
            if self.states.publish(row, hashes):  # without a snapshot, these pages would be of no use
                self.windows.publish(table.window, hashes, self.windows.needed_after(length))
        elif self.windows:
            self.windows.publish(table.window, hashes, range(first, len(hashes)))
        if self.windows:
            self.windows.expire(table.window, length)
        elif sequence.num_choices > 1 and not table.has_published_prompt and self._shares_end_of_prompt(sequence):
            self._publish_end_of_prompt(table, length)

    def _cached_hashes(self, table: PageTable) -> list[bytes]:
        """Of the longest prefix that every pool can go on from. Empty unless that is longer than the table's."""
        sequence = table.sequence
        if sequence.prompt.cache_key is None:
            return []
        hashes = table.hashes.copy()
        for index in range(len(hashes), _reusable_length(sequence) // PAGE_SIZE):
            next_hash = _hash(sequence, hashes, index * PAGE_SIZE, (index + 1) * PAGE_SIZE)
            if self._pool.find(next_hash) is None:
                break
            hashes.append(next_hash)
        while len(hashes) > len(table.hashes):
            has_state = not self.states or self.states.pool.find(hashes[-1]) is not None
            if has_state and (not self.windows or self.windows.can_resume(hashes)):
                return hashes
            hashes.pop()
        return []

    def _shares_end_of_prompt(self, sequence: Sequence) -> bool:
        """With windows, each choice runs the prompt's last few tokens itself."""
        return sequence.num_choices > 1 and sequence.prompt.cache_key is not None and not self.windows

    def _publish_end_of_prompt(self, table: PageTable, length: int) -> None:
        """All but the last token, which each choice runs for its logits. The page's later slots may still change."""
        stop = len(table.sequence.prompt) - 1
        table.has_published_prompt = length >= stop
        if table.has_published_prompt and stop % PAGE_SIZE:
            end_hash = _hash(table.sequence, table.hashes, stop - stop % PAGE_SIZE, stop)
            self._pool.publish(end_hash, table.pages[stop // PAGE_SIZE])


def _reusable_length(sequence: Sequence) -> int:
    """How many tokens may come from the cache. The rest are run for their logits or their attention."""
    if sequence.num_output_tokens == 0 and sequence.wants_prompt_logprobs:
        return sequence.num_scored_tokens
    if sequence.num_output_tokens == 0 and sequence.scored_from is not None:
        return max(sequence.scored_from, sequence.length - _MIN_SCORED_ROWS)
    return sequence.length - 1


def _hash(sequence: Sequence, hashes: list[bytes], start: int, stop: int) -> bytes:
    """Of the page that begins at `start`, up to `stop`. `hashes` must have those before it."""
    index = start // PAGE_SIZE
    if stop - start == PAGE_SIZE and (known := sequence.page_hashes[index : index + 1]):
        return known[0]
    previous_hash = hashes[index - 1] if index else sequence.prompt.cache_key
    assert previous_hash is not None
    return page_hash(sequence.prompt, sequence.tokens(start, stop), start, previous_hash)
