"""Which KV cache pages belong to which sequence."""

import numpy as np

from specdec.engine.messages import PAGE_SIZE, pages_for


class PageTable:
    """One sequence's cache slots by position. The first `length` hold the keys of committed tokens."""

    def __init__(self, free_pages: list[int]) -> None:
        self._free_pages = free_pages
        self.slots = np.empty(0, np.int32)
        self.length = 0

    def reserve(self, num_tokens: int) -> bool:
        """Holds just the pages for this many tokens. False, and no change, if too few are free."""
        missing = pages_for(num_tokens) - len(self.slots) // PAGE_SIZE
        if missing > len(self._free_pages):
            return False
        if missing > 0:
            pages = np.array([self._free_pages.pop() for _ in range(missing)], np.int32)
            new_slots = pages[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE, dtype=np.int32)
            self.slots = np.concatenate([self.slots, new_slots.ravel()])
        elif missing < 0:
            self.slots, spare = np.split(self.slots, [missing * PAGE_SIZE])
            self._free_pages.extend((spare[-1::-PAGE_SIZE] // PAGE_SIZE).tolist())
        return True


class PageAllocator:
    """Reuses the page freed last, so the cache's untouched end never costs memory."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self._free_pages = list(reversed(range(num_pages)))
        self._tables: dict[int, PageTable] = {}

    @property
    def num_free_pages(self) -> int:
        return len(self._free_pages)

    def table(self, sequence_id: int) -> PageTable:
        if sequence_id not in self._tables:
            self._tables[sequence_id] = PageTable(self._free_pages)
        return self._tables[sequence_id]

    def release(self, sequence_id: int) -> None:
        if table := self._tables.pop(sequence_id, None):
            table.reserve(0)
