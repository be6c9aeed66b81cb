"""Sends a sequence's list of cache slots once, to a device or another rank, and after that only what has changed."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Change(NamedTuple):
    """This entry's list keeps its first `start` slots, and goes on with these. With no entry, they are all of it."""

    entry: int | None
    start: int
    slots: np.ndarray


class SlotLists:
    """The latest lists of some sequences, as the receiver has them. Sender and receiver each keep one.

    It compares the lists themselves, so nobody has to say when pages were freed, shared or pruned.
    """

    def __init__(self, num_entries: int, capacity: int) -> None:
        self.capacity = capacity
        self._slots = np.empty((num_entries, capacity), np.int32)
        self._lengths = [0] * num_entries
        self._entries: OrderedDict[int, int] = OrderedDict()  # by owner, the longest unused first

    def update(self, owners: Sequence[int | None], lists: Sequence[np.ndarray]) -> list[Change]:
        """For the sender. If this pass's lists do not fit, none gets an entry and all that was sent is forgotten."""
        if len(lists) > len(self._lengths) or max(map(len, lists), default=0) > self.capacity:
            self.forget()
            return [Change(None, 0, slots) for slots in lists]
        changes = []
        for index, (owner, slots) in enumerate(zip(owners, lists, strict=True)):
            entry = self._entry_of(-1 - index if owner is None else owner)
            start = _common_length(self._slots[entry, : self._lengths[entry]], slots)
            changes.append(Change(entry, start, slots[start:]))
            self.apply(changes[-1])
        return changes

    def forget(self) -> None:
        """Every list will be sent whole again."""
        self._lengths = [0] * len(self._lengths)

    def apply(self, change: Change) -> np.ndarray:
        """For the receiver: the whole list, which lasts until the entry's next change."""
        if change.entry is None:
            return change.slots
        length = change.start + len(change.slots)
        self._slots[change.entry, change.start : length] = change.slots
        self._lengths[change.entry] = length
        return self._slots[change.entry, :length]

    def _entry_of(self, owner: int) -> int:
        if owner not in self._entries:
            is_full = len(self._entries) == len(self._lengths)
            self._entries[owner] = self._entries.popitem(last=False)[1] if is_full else len(self._entries)
        self._entries.move_to_end(owner)
        return self._entries[owner]


def _common_length(old: np.ndarray, new: np.ndarray) -> int:
    length = min(len(old), len(new))
    if not length:
        return 0
    differs = old[:length] != new[:length]
    first = int(differs.argmax())
    return first if differs[first] else length
