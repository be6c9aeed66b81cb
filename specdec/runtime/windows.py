"""The pages of sliding and recurrent layers. A sequence holds only its latest, so its memory there stops growing."""

from collections.abc import Sequence

from specdec.protocol.pages import PAGE_SIZE
from specdec.runtime.page_table import WindowList
from specdec.runtime.pool import Pool


class WindowPages:
    def __init__(self, num_pages: int, window: int) -> None:
        self.pool = Pool(num_pages)
        self._window = window

    def needed_after(self, length: int) -> range:
        """The full pages that a sequence of this length looks back on, even if it has to run its last token again."""
        return range(max(0, length - self._window) // PAGE_SIZE, length // PAGE_SIZE)

    def resize(self, own: WindowList, num_pages: int) -> None:
        while len(own.pages) < num_pages:
            own.append(self.pool.take())
        while len(own.pages) > max(num_pages, own.num_expired):
            self.pool.drop(own.pages.pop())

    def expire(self, own: WindowList, length: int) -> None:
        while own.num_expired < self.needed_after(length).start:
            self.pool.drop(own.pages[own.num_expired])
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
        own = WindowList(num_expired=num_expired)
        for index, page_hash in enumerate(hashes):
            own.append(0 if index < num_expired else self.pool.share(page_hash))
        return own
