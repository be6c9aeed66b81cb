"""How long a model's pass takes on this machine: measured at start-up, corrected by every pass."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from operator import truediv
from typing import NamedTuple

import numpy as np

_DRIFT_RATE = 0.2
_SHAPE_RATE = 0.1
_MIN_OPTIMISM = 0.003  # a row count that once looked dear is never tried, so it gets cheaper until it is
_MEMORY_BOUND = 1.25  # a pass's time over that of its multiplications
_DOUBT = 0.97
_LARGEST_SURPRISE = 1.5  # one stall says little about the next pass

# What one long request may add to the wait between another client's tokens, unless passes are slow anyway.
SHARED_STEP_SECONDS = 0.25


class Timing(NamedTuple):
    rows: int
    keys: int  # cached tokens read
    pairs: int  # of a row and a key that it sees
    seconds: float


class CostModel:
    """A curve over the row count, plus attention, times a drift that follows the machine's load.

    Start-up's figures are rough, since other workers load meanwhile. So a row count that has hardly been tried is
    taken at its best case: the time to read the weights, or to multiply its rows, whichever is longer.
    """

    def __init__(
        self,
        rows: Sequence[int],
        seconds: Sequence[float],
        key_seconds: float,
        pair_seconds: float,
        product_seconds: float = 0,
        reading: Sequence[float] = (),
    ) -> None:
        """`reading` is how many times one row's weights each row count reads, if that grows."""
        self._reading = list(reading) or [1.0] * len(rows)
        self._rows = [int(count) for count in rows]
        self._seconds = [float(value) for value in seconds]
        self._tries = [0.0] * len(rows)
        self._key_seconds = key_seconds
        self._pair_seconds = pair_seconds
        self._drift = 1.0
        self.product_seconds = product_seconds  # of one multiplication in a large pass
        self._smooth()

    def seconds(self, rows: float, keys: float = 0, pairs: float = 0) -> float:
        return self._along(self._smoothed, rows, keys, pairs)

    def added_seconds(self, rows: int, most_rows: int, keys_each: float) -> np.ndarray:
        """What 0, 1, 2... more rows add to a pass, each of which sees this many keys."""
        totals = np.arange(rows, most_rows + 1)
        products = np.interp(totals, self._rows, self._smoothed) * np.maximum(1, totals / self._rows[-1])
        seconds = self._drift * (products + totals * (keys_each * self._pair_seconds))
        return seconds - seconds[0]

    def row_seconds(self, keys: int = 0) -> float:
        """What a row that sees this many keys adds to a large pass."""
        return self._drift * (self._fastest_row + keys * self._pair_seconds)

    def sequence_seconds(self, keys: int) -> float:
        """What a sequence's first row adds to a large pass, which has to read its keys too."""
        return self.row_seconds(keys) + self._drift * keys * self._key_seconds

    def observe(self, *timings: Timing) -> None:
        just_tried = set()
        for timing in timings:
            expected = self._along(self._seconds, timing.rows, timing.keys, timing.pairs)
            surprise = min(max(timing.seconds / expected, 1 / _LARGEST_SURPRISE), _LARGEST_SURPRISE)
            self._drift *= surprise**_DRIFT_RATE
            for point, weight in self._neighbours(timing.rows).items():
                just_tried.add(point)
                self._tries[point] += weight
                rate = max(_SHAPE_RATE, 1 / (1 + self._tries[point]))
                self._seconds[point] *= surprise ** (weight * rate)
        if timings:
            self._favour_untried(just_tried)
            self._smooth()

    def _neighbours(self, rows: float) -> dict[int, float]:
        """The one or two points of the curve that this row count lies between, and their weights."""
        below = max(0, bisect_right(self._rows, rows) - 1)
        if rows <= self._rows[below] or below == len(self._rows) - 1:
            return {below: 1}
        fraction = (rows - self._rows[below]) / (self._rows[below + 1] - self._rows[below])
        return {below: 1 - fraction, below + 1: fraction}

    def _along(self, curve: list[float], rows: float, keys: float, pairs: float) -> float:
        above = bisect_right(self._rows, rows)
        if above == len(curve):  # past the last point, arithmetic is the limit
            products = curve[-1] * rows / self._rows[-1]
        elif above == 0:
            products = curve[0]
        else:
            slope = (curve[above] - curve[above - 1]) / (self._rows[above] - self._rows[above - 1])
            products = curve[above] - slope * (self._rows[above] - rows)
        return self._drift * (products + keys * self._key_seconds + pairs * self._pair_seconds)

    def _smooth(self) -> None:
        # More rows are never faster, so a point above a later one is noise.
        self._smoothed = list(accumulate(reversed(self._seconds), min))[::-1]
        self._fastest_row = min(map(truediv, self._seconds, self._rows))

    def _favour_untried(self, just_tried: set[int]) -> None:
        """Moves the other points towards their best case: the fewer their tries, the faster."""
        last = len(self._rows) - 1
        tried = [point for point, tries in enumerate(self._tries) if tries >= 1]
        known = [0, *tried, last]
        row_seconds = min(self._seconds[point] / self._rows[point] for point in known)

        has_seen_reading = 0 in tried or any(
            self._seconds[point] > _MEMORY_BOUND * row_seconds * self._rows[point] for point in tried
        )
        if not has_seen_reading:  # nothing has shown what reading the weights takes, so smaller passes are worth a try
            self._seconds[0] = max(row_seconds * self._rows[0], _DOUBT * self._seconds[0])

        reading_seconds = min(self._seconds[point] / self._reading[point] for point in known)
        for point in range(1, last):
            if point not in just_tried:
                best_case = max(reading_seconds * self._reading[point], row_seconds * self._rows[point])
                optimism = max(_MIN_OPTIMISM, 1 / (1 + 4 * self._tries[point]) ** 2)
                self._seconds[point] += optimism * (best_case - self._seconds[point])
