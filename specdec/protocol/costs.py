"""How long a model's pass takes on this machine: measured at start-up, corrected by every pass."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_DRIFT_RATE = 0.2
_SHAPE_RATE = 0.1
_FORGIVENESS = 0.003  # a row count that once looked dear is never tried, so it gets cheaper until it is
_MEMORY_BOUND = 1.25  # a pass's time over that of its multiplications
_DOUBT = 0.97
_LARGEST_SURPRISE = 1.5  # one stall says little about the next pass


class Timing(NamedTuple):
    rows: int
    keys: int  # cached tokens read
    pairs: int  # of a row and a key that it sees
    seconds: float


class CostModel:
    """A curve over the row count, plus attention, times a drift that follows the machine's load.

    Start-up's figures are rough, since other workers load meanwhile. So a row count that has hardly been tried is
    priced at its best case: the time to read the weights, or to multiply its rows, whichever is longer.
    """

    def __init__(
        self,
        rows: Sequence[int],
        seconds: Sequence[float],
        key_seconds: float,
        pair_seconds: float,
        product_seconds: float = 0,
    ) -> None:
        self._rows = np.array(rows)
        self._seconds = np.array(seconds, dtype=float)
        self._tries = np.zeros(len(rows))
        self._key_seconds = key_seconds
        self._pair_seconds = pair_seconds
        self._drift = 1.0
        self.product_seconds = product_seconds  # of one multiplication in a large pass

    def seconds(self, rows: np.ndarray | float, keys: float = 0, pairs: np.ndarray | float = 0) -> np.ndarray:
        # More rows are never faster, so a point above a later one is noise.
        return self._along(np.minimum.accumulate(self._seconds[::-1])[::-1], rows, keys, pairs)

    @property
    def row_seconds(self) -> float:
        """What a row adds to a large pass."""
        return self._drift * float(np.min(self._seconds / self._rows))

    def observe(self, timing: Timing) -> None:
        surprise = timing.seconds / float(self._along(self._seconds, timing.rows, timing.keys, timing.pairs))
        surprise = min(max(surprise, 1 / _LARGEST_SURPRISE), _LARGEST_SURPRISE)
        points = np.arange(len(self._rows))
        nearness = np.maximum(0, 1 - abs(points - np.interp(timing.rows, self._rows, points)))
        self._tries = self._tries + nearness  # arrays that came from another process are read-only
        self._drift *= surprise**_DRIFT_RATE
        self._seconds = self._seconds * surprise ** (nearness * np.maximum(_SHAPE_RATE, 1 / (1 + self._tries)))
        self._forgive(nearness == 0)

    def _along(self, curve: np.ndarray, rows: np.ndarray | float, keys: float, pairs: np.ndarray | float) -> np.ndarray:
        # Past the last point, arithmetic is the limit.
        products = np.interp(rows, self._rows, curve) * np.maximum(1, rows / self._rows[-1])
        return self._drift * (products + keys * self._key_seconds + pairs * self._pair_seconds)

    def _forgive(self, is_idle: np.ndarray) -> None:
        """Moves idle points towards their best case: the fewer their tries, the faster."""
        is_tried = self._tries >= 1
        is_known = is_tried.copy()
        is_known[[0, -1]], is_idle[[0, -1]] = True, False
        multiplying = self._rows * np.min((self._seconds / self._rows)[is_known])
        if not is_tried[0] and not np.any(is_tried & (self._seconds > _MEMORY_BOUND * multiplying)):
            # No pass has shown what reading the weights takes, so smaller ones are worth a try.
            self._seconds[0] = max(multiplying[0], _DOUBT * self._seconds[0])
        best_case = np.maximum(self._seconds[is_known].min(), multiplying)
        self._seconds += is_idle * np.maximum(_FORGIVENESS, (1 + 4 * self._tries) ** -2) * (best_case - self._seconds)
