"""How long a model's pass takes on this machine: measured at start-up, corrected by every pass."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_DRIFT_RATE = 0.2
_SHAPE_RATE = 0.1
_FORGIVENESS = 0.998  # a row count that once looked dear is never tried, so it gets cheaper until it is
_LARGEST_SURPRISE = 1.5  # one stall says little about the next pass


class Timing(NamedTuple):
    rows: int
    keys: int  # cached tokens read
    pairs: int  # of a row and a key that it sees
    seconds: float


class CostModel:
    """A curve over the row count, plus attention, times a drift that follows the machine's load."""

    def __init__(
        self,
        rows: Sequence[int],
        seconds: Sequence[float],
        key_seconds: float,
        pair_seconds: float,
        product_seconds: float = 0,
    ) -> None:
        self._rows = list(rows)
        self._seconds = list(seconds)
        self._key_seconds = key_seconds
        self._pair_seconds = pair_seconds
        self._drift = 1.0
        self.product_seconds = product_seconds  # of one multiplication in a large pass

    def seconds(self, rows: np.ndarray | float, keys: float = 0, pairs: np.ndarray | float = 0) -> np.ndarray:
        # More rows are never faster, so a point above a later one is noise.
        curve = np.minimum.accumulate(self._seconds[::-1])[::-1]
        # Past the last point, arithmetic is the limit.
        products = np.interp(rows, self._rows, curve) * np.maximum(1, rows / self._rows[-1])
        return self._drift * (products + keys * self._key_seconds + pairs * self._pair_seconds)

    @property
    def row_seconds(self) -> float:
        """What a row adds to a large pass."""
        return self._drift * self._seconds[-1] / self._rows[-1]

    def observe(self, timing: Timing) -> None:
        surprise = timing.seconds / float(self.seconds(timing.rows, timing.keys, timing.pairs))
        surprise = min(max(surprise, 1 / _LARGEST_SURPRISE), _LARGEST_SURPRISE)
        self._drift *= surprise**_DRIFT_RATE
        place = float(np.interp(timing.rows, self._rows, range(len(self._rows))))
        for point in range(len(self._rows)):
            self._seconds[point] *= surprise ** (_SHAPE_RATE * max(0, 1 - abs(point - place)))
        for point in range(1, len(self._rows) - 1):
            best_case = max(self._seconds[0], self._seconds[-1] * self._rows[point] / self._rows[-1])
            if abs(point - place) >= 1 and self._seconds[point] > best_case:
                self._seconds[point] *= _FORGIVENESS
