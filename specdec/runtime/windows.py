"""The pages of sliding and recurrent layers. A sequence holds only its latest, so its memory there stops growing."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from specdec.protocol.pages import PAGE_SIZE
from specdec.runtime.pool import Pool


@dataclass
class WindowList:
    """The first `num_expired` pages lie behind the window. They keep their places, but belong to others by now."""

    pages: list[int] = field(default_factory=list)
    num_expired: int = 0


class WindowPages:
    def __init__(self, num_pages: int, window: int) -> None:
        self.pool = Pool(num_pages)
        self._window = window

    def needed_after(self, length: int) -> range:
        """The full pages that a sequence of this length looks back on, even if it has to run its last token again."""
        return range(max(0, length - self._window) // PAGE_SIZE, length // PAGE_SIZE)

    def shrink(self, own: WindowList, num_pages: int) -> None:
        while len(own.pages) > max(num_pages, own.num_expired):
            self.pool.drop(own.pages.pop())

    def expire(self, own: WindowList, length: int) -> None:
        for index in range(own.num_expired, self.needed_after(length).start):
            self.pool.drop(own.pages[index])
            own.num_expired += 1

    def publish(self, own: WindowList, hashes: Sequence[bytes], indices: range) -> None:
        for index in indices:
            self.pool.publish(hashes[index], own.pages[index])

    def can_resume(self, hashes: Sequence[bytes]) -> bool:
        """After the pages that have these hashes."""
        needed = self.needed_after(len(hashes) * PAGE_SIZE)
        return all(self.pool.find(hashes[index]) is not None for index in needed)

    def resume(self, hashes: Sequence[bytes]) -> WindowList:
        num_expired = self.needed_after(len(hashes) * PAGE_SIZE).start
        return WindowList([0] * num_expired + list(map(self.pool.share, hashes[num_expired:])), num_expired)
