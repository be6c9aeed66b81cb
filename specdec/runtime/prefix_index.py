"""Which full pages of the KV cache hold which prefix."""

import hashlib
from array import array

import numpy as np

from specdec.protocol.steps import PAGE_SIZE, SequenceState

_MIN_SCORED_ROWS = 32


def page_key(sequence: SequenceState, index: int, previous_key: bytes) -> bytes:
    """Names all that decides the keys and values of a sequence's page."""
    start, stop = index * PAGE_SIZE, (index + 1) * PAGE_SIZE
    key = hashlib.blake2b(previous_key + array("i", sequence.token_ids[start:stop]).tobytes(), digest_size=16)
    if sequence.pieces:
        positions = sequence.original_positions(np.arange(start, stop))
        if pieces := sequence.pieces_within(positions[0], positions[-1] + 1):
            key.update(b"".join(sequence.pieces[piece][1].digest for piece in pieces) + positions.tobytes())
            if (axes := sequence.axes_at(np.arange(start, stop))) is not None:
                key.update(axes.tobytes())
    return key.digest()


def reusable_length(sequence: SequenceState) -> int:
    """How many tokens may come from the cache. The rest are run for their logits or their attention."""
    if sequence.num_output_tokens == 0 and sequence.wants_prompt_logprobs:
        return 0
    if sequence.num_output_tokens == 0 and sequence.scored_from is not None:
        return max(sequence.scored_from, len(sequence.token_ids) - _MIN_SCORED_ROWS)
    return len(sequence.token_ids) - 1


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
