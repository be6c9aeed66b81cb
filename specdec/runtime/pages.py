"""Which KV cache pages belong to which sequence."""

from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np

from specdec.protocol.steps import PAGE_SIZE, SequenceState, pages_for
from specdec.runtime.prefix_index import PrefixIndex, page_key, reusable_length


@dataclass
class PageTable:
    """One sequence's cache slots by position. The first `length` hold the keys of committed tokens."""

    slots: np.ndarray
    length: int = 0
    keys: list[bytes] = field(default_factory=list)  # of its leading pages, which others may share
    visible: np.ndarray | None = None  # the leading positions that are attended to, if not all

    def attended_slots(self, num_keys: int) -> np.ndarray:
        if self.visible is None:
            return self.slots[:num_keys]
        return np.concatenate([self.slots[self.visible], self.slots[self.visible[-1] + 1 : num_keys]])


class PageAllocator:
    """A shared page is full, so nobody writes to it. Once nobody holds it, it lasts until its room is needed."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self._empty = list(reversed(range(num_pages)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._holders = [0] * num_pages
        self._index = PrefixIndex()
        self._tables: dict[int, PageTable] = {}

    @property
    def num_free_pages(self) -> int:
        return len(self._empty) + len(self._idle)

    def table(self, sequence: SequenceState) -> PageTable:
        """A new table starts with the longest cached prefix that leaves it the rows it needs."""
        if sequence.id not in self._tables:
            keys: list[bytes] = []
            pages: list[int] = []
            while sequence.cache_key is not None and (len(keys) + 1) * PAGE_SIZE <= reusable_length(sequence):
                key = page_key(sequence, len(keys), keys[-1] if keys else sequence.cache_key)
                if (page := self._index.find(key)) is None:
                    break
                keys.append(key)
                pages.append(page)
            self._tables[sequence.id] = PageTable(self._hold(pages), len(pages) * PAGE_SIZE, keys)
        return self._tables[sequence.id]

    def reserve(self, table: PageTable, num_tokens: int) -> bool:
        """Holds just the pages for this many tokens. False, and no change, if too few are free."""
        missing = pages_for(num_tokens) - len(table.slots) // PAGE_SIZE
        if missing > self.num_free_pages:
            return False
        if missing > 0:
            table.slots = np.concatenate([table.slots, self._hold([self._take() for _ in range(missing)])])
        elif missing < 0:
            table.slots, spare = np.split(table.slots, [missing * PAGE_SIZE])
            # The last first: a page is of no use without those before it.
            for page in (spare[-1::-PAGE_SIZE] // PAGE_SIZE).tolist():
                self._drop(page)
        return True

    def publish(self, sequence: SequenceState) -> None:
        """Offers the sequence's full pages of committed tokens to later ones."""
        table = self._tables[sequence.id]
        if sequence.cache_key is not None:
            for index in range(len(table.keys), table.length // PAGE_SIZE):
                table.keys.append(page_key(sequence, index, table.keys[-1] if index else sequence.cache_key))
                self._index.add(table.keys[-1], int(table.slots[index * PAGE_SIZE]) // PAGE_SIZE)

    def release(self, sequence_id: int) -> None:
        if table := self._tables.pop(sequence_id, None):
            self.reserve(table, 0)

    def _take(self) -> int:
        if self._empty:
            return self._empty.pop()
        page, _ = self._idle.popitem(last=False)
        self._index.remove(page)
        return page

    def _hold(self, pages: list[int]) -> np.ndarray:
        """Returns their slots."""
        for page in pages:
            self._holders[page] += 1
            self._idle.pop(page, None)
        return (np.array(pages, np.int32)[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE, dtype=np.int32)).ravel()

    def _drop(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        if page in self._index:
            self._idle[page] = None
        else:
            self._empty.append(page)
