"""Learns how often guesses turn out right: logistic regression, one observation at a time."""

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


class _Weights(dict[Hashable, tuple[float, float]]):
    """For each feature, what it adds to the log-odds, and the evidence behind that."""

    def shift(self, feature: Hashable) -> float:
        return self.get(feature, (0, 0))[0]

    def learn(self, feature: Hashable, chance: float, was_right: bool, memory: float) -> None:
        shift, evidence = self.get(feature, (0, 0))
        evidence = memory * evidence + chance * (1 - chance)
        self[feature] = shift + (was_right - chance) / (evidence + _STIFFNESS), evidence


class Calibration:
    def __init__(self) -> None:
        self._shared = _Weights()
        self._by_sequence: dict[int, _Weights] = {}

    def estimate(self, sequence_id: int, prior: float, *features: Hashable) -> Estimate:
        prior, own = min(max(prior, 1 - _CERTAINTY), _CERTAINTY), self._by_sequence.get(sequence_id)
        shift = sum(map(self._shared.shift, features)) + (own.shift(features[0]) if own else 0)
        odds = prior / (1 - prior) * math.exp(shift)
        return Estimate(odds / (1 + odds), features)

    def record(self, sequence_id: int, estimate: Estimate, was_right: bool) -> None:
        own = self._by_sequence.setdefault(sequence_id, _Weights())
        own.learn(estimate.features[0], estimate.chance, was_right, _SEQUENCE_MEMORY)
        for feature in estimate.features:
            self._shared.learn(feature, estimate.chance, was_right, _MEMORY)

    def release(self, sequence_id: int) -> None:
        self._by_sequence.pop(sequence_id, None)
