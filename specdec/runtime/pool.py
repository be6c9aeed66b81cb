"""Numbered units of cache memory, which sequences hold, share by a hash, and leave behind for later ones."""

from collections import OrderedDict


class Pool:
    """Nobody writes to a shared entry. Once nobody holds it, it lasts until its room is needed."""

    def __init__(self, size: int) -> None:
        self._empty = list(reversed(range(size)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._reference_counts = [0] * size
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, tuple[bytes, ...]] = {}  # lists would burden the garbage collector

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def find(self, content_hash: bytes) -> int | None:
        return self._by_hash.get(content_hash)

    def publish(self, content_hash: bytes, entry: int) -> None:
        """Of two sequences that computed the same, the first one's is kept. An entry may have several hashes."""
        if content_hash not in self._by_hash:
            self._by_hash[content_hash] = entry
            self._hashes[entry] = (*self._hashes.get(entry, ()), content_hash)

    def forget_all(self) -> None:
        self._empty += self._evictable
        self._evictable.clear()
        self._by_hash.clear()
        self._hashes.clear()

    def take(self) -> int:
        """Holds an entry that may be written."""
        if self._empty:
            entry = self._empty.pop()
        else:
            entry, _ = self._evictable.popitem(last=False)
            for content_hash in self._hashes.pop(entry):
                del self._by_hash[content_hash]
        self._reference_counts[entry] = 1
        return entry

    def share(self, content_hash: bytes) -> int:
        """Holds the entry that has been published under this hash."""
        entry = self._by_hash[content_hash]
        self._reference_counts[entry] += 1
        self._evictable.pop(entry, None)
        return entry

    def drop(self, entry: int) -> None:
        self._reference_counts[entry] -= 1
        if self._reference_counts[entry]:
            return
        if entry in self._hashes:
            self._evictable[entry] = None
        else:
            self._empty.append(entry)
