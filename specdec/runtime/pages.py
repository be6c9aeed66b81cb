"""Which KV cache pages belong to which sequence. The tables never leave the worker, and change a page at a time."""

from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np

from specdec.protocol.pages import PAGE_SIZE, page_hash, pages_for
from specdec.runtime.prefix_index import PrefixIndex, reusable_length
from specdec.runtime.sequences import SequenceState

Move = tuple[int, int]  # from one slot to another

_OFFSETS = np.arange(PAGE_SIZE, dtype=np.int32)


@dataclass
class PageTable:
    """One sequence's cache slots by position. The first `length` hold the keys of committed tokens."""

    pages: list[int] = field(default_factory=list)
    slots: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))  # of its pages, then room for more
    length: int = 0
    hashes: list[bytes] = field(default_factory=list)  # of its leading pages, which others may share
    has_published_prompt: bool = False
    visible: np.ndarray | None = None  # the leading positions that are attended to, if not all

    def append(self, page: int) -> None:
        start = len(self.pages) * PAGE_SIZE
        if start == len(self.slots):
            self.slots = np.resize(self.slots, 2 * start + PAGE_SIZE)
        self.slots[start : start + PAGE_SIZE] = page * PAGE_SIZE + _OFFSETS
        self.pages.append(page)

    def attended_slots(self, num_keys: int) -> np.ndarray:
        if self.visible is None:
            return self.slots[:num_keys]
        return np.concatenate([self.slots[self.visible], self.slots[self.visible[-1] + 1 : num_keys]])


class PageAllocator:
    """A shared page is full, so nobody writes to it. Once nobody holds it, it lasts until its room is needed."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self._empty = list(reversed(range(num_pages)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._reference_counts = [0] * num_pages
        self._index = PrefixIndex()
        self._tables: dict[int, PageTable] = {}

    @property
    def num_free_pages(self) -> int:
        return len(self._empty) + len(self._evictable)

    def table(self, sequence: SequenceState) -> PageTable:
        if sequence.id not in self._tables:
            self._tables[sequence.id] = PageTable()
        return self._tables[sequence.id]

    def claim_cached_pages(self, sequence: SequenceState) -> None:
        """Skips ahead over the full pages that others have computed, as far as the sequence can do without rows."""
        if sequence.prompt.cache_key is None:
            return
        table = self.table(sequence)
        while (stop := (len(table.hashes) + 1) * PAGE_SIZE) <= reusable_length(sequence):
            next_hash = _next_hash(sequence, table, stop)
            page = self._index.find(next_hash)
            if page is None:
                return
            self.reserve(table, stop - PAGE_SIZE)  # gives up a page that it had only begun
            self._hold(table, page)
            table.hashes.append(next_hash)
            table.length = stop

    def claim_end_of_prompt(self, sequence: SequenceState) -> list[Move]:
        """Takes a copy of the page in which another choice's prompt ends. The caller has to make the moves."""
        table = self.table(sequence)
        start = len(table.hashes) * PAGE_SIZE
        stop = sequence.num_prompt_tokens - 1
        is_next = table.length == start < stop < start + PAGE_SIZE
        if not (is_next and _shares_prompt(sequence) and stop <= reusable_length(sequence)):
            return []
        page = self._index.find(_next_hash(sequence, table, stop))
        if page is None or not self.reserve(table, stop):
            return []
        table.length = stop
        return [(page * PAGE_SIZE + offset, int(slot)) for offset, slot in enumerate(table.slots[start:stop])]

    def reserve(self, table: PageTable, num_tokens: int) -> bool:
        """Holds just the pages for this many tokens. False, and no change, if too few are free."""
        num_pages = pages_for(num_tokens)
        if num_pages - len(table.pages) > self.num_free_pages:
            return False
        while len(table.pages) < num_pages:
            self._hold(table, self._take_free_page())
        # The last first: a page is of no use without those before it.
        while len(table.pages) > num_pages:
            self._drop(table.pages.pop())
        return True

    def publish(self, sequence: SequenceState) -> None:
        """Offers the sequence's committed tokens to later ones. Their keys must be in place."""
        if sequence.prompt.cache_key is None:
            return
        table = self._tables[sequence.id]
        while (stop := (len(table.hashes) + 1) * PAGE_SIZE) <= table.length:
            table.hashes.append(_next_hash(sequence, table, stop))
            self._index.add(table.hashes[-1], table.pages[len(table.hashes) - 1])
        if _shares_prompt(sequence) and not table.has_published_prompt:
            self._publish_end_of_prompt(sequence, table)

    def release(self, sequence_id: int) -> None:
        if table := self._tables.pop(sequence_id, None):
            self.reserve(table, 0)

    def _publish_end_of_prompt(self, sequence: SequenceState, table: PageTable) -> None:
        """All but the last token, which each choice runs for its logits. The page's later slots may still change."""
        stop = sequence.num_prompt_tokens - 1
        table.has_published_prompt = table.length >= stop
        if table.has_published_prompt and stop % PAGE_SIZE:
            self._index.add(_next_hash(sequence, table, stop), table.pages[stop // PAGE_SIZE])

    def _take_free_page(self) -> int:
        if self._empty:
            return self._empty.pop()
        page, _ = self._evictable.popitem(last=False)
        self._index.remove(page)
        return page

    def _hold(self, table: PageTable, page: int) -> None:
        self._reference_counts[page] += 1
        self._evictable.pop(page, None)
        table.append(page)

    def _drop(self, page: int) -> None:
        self._reference_counts[page] -= 1
        if self._reference_counts[page]:
            return
        if page in self._index:
            self._evictable[page] = None
        else:
            self._empty.append(page)


def _shares_prompt(sequence: SequenceState) -> bool:
    return sequence.request.num_choices > 1 and sequence.prompt.cache_key is not None


def _next_hash(sequence: SequenceState, table: PageTable, stop: int) -> bytes:
    """Of the page that `stop` ends or cuts, up to there. The table must have the hashes of those before it."""
    index = (stop - 1) // PAGE_SIZE
    previous_hash = table.hashes[index - 1] if index else sequence.prompt.cache_key
    assert previous_hash is not None
    return page_hash(sequence.prompt, sequence.token_ids, index * PAGE_SIZE, stop, previous_hash)
