"""Finds where a text's ending has occurred before."""

from collections.abc import Sequence
from typing import NamedTuple

_SIZES = (8, 4, 2, 1)
_LONGEST_MATCH = 12  # longer ones are no more reliable
_OCCURRENCES = 6  # of each size, the latest: this keeps a lookup's cost constant


class Match(NamedTuple):
    length: int
    position: int  # of the token that came next


class NgramIndex:
    """Follows a list of tokens as it grows, in time and memory linear in its length."""

    def __init__(self, token_ids: list[int], stop: int | None = None) -> None:
        """Only the tokens before `stop` count as having come next."""
        self._token_ids = token_ids
        self._stop = stop
        self._positions: dict[int, list[int]] = {}  # by an n-gram's hash
        self._num_indexed = 1

    def matches(self, path: Sequence[int]) -> list[Match]:
        """For the tokens followed by `path`: the longest matches first, and of equals the latest."""
        self._catch_up()
        ending = (*self._token_ids[-_LONGEST_MATCH:], *path)[-_LONGEST_MATCH:]
        positions = {p for size in _SIZES for p in self._positions.get(hash(ending[-size:]), [])[-_OCCURRENCES:]}
        matches = [Match(self._shared_length(ending, position), position) for position in positions]
        return sorted((match for match in matches if match.length), reverse=True)

    def _catch_up(self) -> None:
        token_ids, stop = self._token_ids, self._stop or len(self._token_ids)
        for position in range(self._num_indexed, stop):
            for size in _SIZES:
                if size <= position:
                    self._positions.setdefault(hash(tuple(token_ids[position - size : position])), []).append(position)
        self._num_indexed = stop

    def _shared_length(self, ending: tuple[int, ...], position: int) -> int:
        length, limit = 0, min(len(ending), position)
        while length < limit and ending[-1 - length] == self._token_ids[position - 1 - length]:
            length += 1
        return length
