"""Learns how often candidates turn out right: logistic regression, one observation at a time."""

import math
from collections.abc import Hashable
from typing import NamedTuple

_MEMORY = 0.99  # per observation of a feature
_SEQUENCE_MEMORY = 0.97  # a text can turn easy or hard within a few lines
_STIFFNESS = 10  # how much evidence it takes to move a prior
_CERTAINTY = 0.995


class Estimate(NamedTuple):
    chance: float
    features: tuple[Hashable, ...]  # the first names the source, and is learnt for each sequence too


class _Weights:
    """For each feature, what it adds to the log-odds, and the evidence behind that."""

    def __init__(self) -> None:
        self.shifts: dict[Hashable, float] = {}
        self._evidence: dict[Hashable, float] = {}

    def learn(self, feature: Hashable, chance: float, was_right: bool, memory: float) -> None:
        evidence = memory * self._evidence.get(feature, 0) + chance * (1 - chance)
        error = 1 - chance if was_right else -chance
        self._evidence[feature] = evidence
        self.shifts[feature] = self.shifts.get(feature, 0) + error / (evidence + _STIFFNESS)


class Calibration:
    def __init__(self) -> None:
        self._shared = _Weights()
        self._by_sequence: dict[int, _Weights] = {}

    def estimate(self, sequence_id: int, prior: float, *features: Hashable) -> Estimate:
        own = self._by_sequence.get(sequence_id)
        shift = own.shifts.get(features[0], 0) if own else 0
        for feature in features:
            shift += self._shared.shifts.get(feature, 0)
        prior = min(max(prior, 1 - _CERTAINTY), _CERTAINTY)
        odds = prior / (1 - prior) * math.exp(shift)
        return Estimate(odds / (1 + odds), features)

    def record(self, sequence_id: int, estimate: Estimate, was_right: bool) -> None:
        if sequence_id not in self._by_sequence:
            self._by_sequence[sequence_id] = _Weights()
        self._by_sequence[sequence_id].learn(estimate.features[0], estimate.chance, was_right, _SEQUENCE_MEMORY)
        for feature in estimate.features:
            self._shared.learn(feature, estimate.chance, was_right, _MEMORY)

    def release(self, sequence_id: int) -> None:
        self._by_sequence.pop(sequence_id, None)
