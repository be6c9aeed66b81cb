"""Learns how often a kind of guess turns out right."""

from collections.abc import Hashable

_DECAY = 0.99  # per observation: the estimate follows the last hundred or so
_PRIOR_WEIGHT = 3


class Calibration:
    def __init__(self) -> None:
        self._counts: dict[Hashable, tuple[float, float]] = {}

    def chance(self, kind: Hashable, prior: float) -> float:
        hits, tries = self._counts.get(kind, (0, 0))
        return (hits + _PRIOR_WEIGHT * prior) / (tries + _PRIOR_WEIGHT)

    def record(self, kind: Hashable, was_right: bool) -> None:
        hits, tries = self._counts.get(kind, (0, 0))
        self._counts[kind] = (_DECAY * hits + was_right, _DECAY * tries + 1)
