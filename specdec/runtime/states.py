"""The states of recurrent layers.

A state only ever takes in tokens that the host has read, and stays at least one behind them. The kernel steps over the
rest from the window's pages. A pass writes the new state beside the old one, so a shared state never changes.
"""

from collections.abc import Callable

import numpy as np

from specdec.protocol.pages import PAGE_SIZE
from specdec.runtime.pool import Pool
from specdec.runtime.sequences import Sequence

_SNAPSHOT_INTERVAL = 256  # tokens
_NONE = -1


class RecurrentStates:
    """A *snapshot* is a state at a page's border, which is published under that page's hash. Columns are by row."""

    def __init__(self, num_states: int, max_sequences: int) -> None:
        self.pool = Pool(num_states)
        self.lengths = np.zeros(max_sequences, np.int64)  # of the tokens that the current state has taken in
        self.is_unpublished = np.zeros(max_sequences, bool)
        self._is_snapshot = np.zeros(max_sequences, bool)
        self._current = np.full(max_sequences, _NONE)
        self._spare = np.full(max_sequences, _NONE)

    def as_they_stand(self, rows: np.ndarray) -> np.ndarray:
        """The rows' entries of a `StateBatch`, for passes that store nothing."""
        return np.stack([self._current[rows].clip(0), self.lengths[rows], np.full_like(rows, _NONE), 0 * rows], 1)

    def advance(self, rows: np.ndarray, stops: np.ndarray, sequence_of: Callable[[int], Sequence]) -> np.ndarray:
        """The same for a pass that runs the rows' tokens at least up to `stops`. It has to be launched next."""
        updates = self.as_they_stand(rows)
        advances = stops - 1 > self.lengths[rows]
        rows, lengths = rows[advances], stops[advances] - 1
        borders = lengths // PAGE_SIZE * PAGE_SIZE
        is_snapshot = borders > self.lengths[rows]
        for place in np.flatnonzero(is_snapshot).tolist():
            is_snapshot[place] = _wants_snapshot(sequence_of(rows[place]), self.lengths[rows[place]], borders[place])
        for row in rows[self._spare[rows] == _NONE].tolist():
            self._spare[row] = self.pool.take()

        self._current[rows], self._spare[rows] = self._spare[rows], self._current[rows]
        for row in rows[self._is_snapshot[rows]].tolist():
            self._drop(self._spare, row)
        self._is_snapshot[rows] = self.is_unpublished[rows] = is_snapshot
        self.lengths[rows] = np.where(is_snapshot, borders, lengths)
        updates[advances, 2] = self._current[rows]
        updates[advances, 3] = self.lengths[rows]
        return updates

    def publish(self, row: int, hashes: list[bytes]) -> bool:
        """Whether it had a new snapshot, and the hash for it."""
        num_pages = self.lengths[row] // PAGE_SIZE
        if not self.is_unpublished[row] or num_pages > len(hashes):
            return False
        self.pool.publish(hashes[num_pages - 1], int(self._current[row]))
        self.is_unpublished[row] = False
        return True

    def resume(self, row: int, hashes: list[bytes]) -> None:
        """From the snapshot after these pages."""
        snapshot = self.pool.share(hashes[-1])
        self.release(row)
        self._current[row] = snapshot
        self._is_snapshot[row] = True
        self.lengths[row] = len(hashes) * PAGE_SIZE

    def release(self, row: int) -> None:
        self._drop(self._current, row)
        self._drop(self._spare, row)
        self.lengths[row] = self._is_snapshot[row] = self.is_unpublished[row] = 0

    def _drop(self, column: np.ndarray, row: int) -> None:
        if column[row] != _NONE:
            self.pool.drop(int(column[row]))
            column[row] = _NONE


def end_of_media(sequence: Sequence) -> int:
    """The last border up to which another question about the same clips has the same prompt."""
    inputs = sequence.prompt.encoder_inputs
    return _border_below(inputs[-1].stop) if inputs and sequence.prompt.origins is None else 0


def _wants_snapshot(sequence: Sequence, previous_length: int, border: int) -> bool:
    """A state is as large as hundreds of tokens' keys, so one is kept only where a later prompt is likely to part."""
    if sequence.prompt.cache_key is None:
        return False
    is_due = border // _SNAPSHOT_INTERVAL > previous_length // _SNAPSHOT_INTERVAL
    return is_due or border in (_border_below(len(sequence.prompt) - 1), end_of_media(sequence))


def _border_below(length: int) -> int:
    return length // PAGE_SIZE * PAGE_SIZE
