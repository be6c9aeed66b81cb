"""Where one sequence lies in the cache. A table never leaves its worker, and changes a page at a time."""

from dataclasses import dataclass, field

import numpy as np

from specdec.protocol.pages import PAGE_SIZE

_OFFSETS = np.arange(PAGE_SIZE, dtype=np.int32)


@dataclass
class PageList:
    """Pages of one pool, and their slots by position."""

    pages: list[int] = field(default_factory=list)
    slots: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))  # then room for more

    def append(self, page: int) -> None:
        start = len(self.pages) * PAGE_SIZE
        if start == len(self.slots):
            self.slots = np.resize(self.slots, 2 * start + PAGE_SIZE)
        self.slots[start : start + PAGE_SIZE] = page * PAGE_SIZE + _OFFSETS
        self.pages.append(page)


@dataclass
class WindowList(PageList):
    """The first `num_expired` pages lie behind the window. They keep their places, but belong to others by now."""

    num_expired: int = 0


@dataclass
class PageTable(PageList):
    """The first `length` slots hold the keys of committed tokens."""

    length: int = 0
    hashes: list[bytes] = field(default_factory=list)  # of its leading pages, which others may share
    has_published_prompt: bool = False
    visible: np.ndarray | None = None  # the leading positions that full attention sees, if not all
    window: WindowList = field(default_factory=WindowList)
    state: int | None = None  # of the recurrent layers, after `state_length` tokens
    state_length: int = 0
    is_snapshot: bool = False  # whether that state is worth keeping for later sequences
    is_borrowed: bool = False  # by a self-drafter, which changes no state

    def attended_slots(self, num_keys: int) -> np.ndarray:
        if self.visible is None:
            return self.slots[:num_keys]
        return np.concatenate([self.slots[self.visible], self.slots[self.visible[-1] + 1 : num_keys]])
