"""Which full pages of the KV cache hold which prefix."""

import hashlib
from array import array

from specdec.engine.messages import PAGE_SIZE, SequenceState


def page_key(sequence: SequenceState, index: int, previous_key: bytes) -> bytes:
    """Names all that decides the keys and values of a sequence's page."""
    token_ids = array("i", sequence.token_ids[index * PAGE_SIZE : (index + 1) * PAGE_SIZE])
    return hashlib.blake2b(previous_key + token_ids.tobytes(), digest_size=16).digest()


class PrefixIndex:
    def __init__(self) -> None:
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._keys

    def find(self, key: bytes) -> int | None:
        return self._pages.get(key)

    def add(self, key: bytes, page: int) -> None:
        """Of two sequences that computed the same page, the first one's is kept."""
        if self._pages.setdefault(key, page) == page:
            self._keys[page] = key

    def remove(self, page: int) -> None:
        del self._pages[self._keys.pop(page)]
