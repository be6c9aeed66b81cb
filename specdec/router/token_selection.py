"""SpecVLM's choice of the video tokens that a drafter sees."""

from dataclasses import dataclass

import numpy as np

_SCORE_SHARE = 0.4


@dataclass(frozen=True, eq=False)
class Kept:
    """Sorted indices into the video tokens."""

    by_score: np.ndarray
    by_spread: np.ndarray

    @property
    def indices(self) -> np.ndarray:
        return np.union1d(self.by_score, self.by_spread)


def prune(scores: np.ndarray, keep_ratio: float) -> Kept:
    """Keeps the best tokens until they hold 0.4 of the total score, then fills the budget evenly from the rest."""
    # The product is rounded first, or 0.29 of 100 tokens would be 28.
    budget = int(round(len(scores) * keep_ratio, 6))
    if len(scores) and keep_ratio > 0:
        budget = max(budget, 1)
    best_first = np.argsort(-scores, kind="stable")
    held = np.concatenate([[0], np.cumsum(scores[best_first], dtype=np.float64)])
    num_best = min(budget, int(np.searchsorted(held, _SCORE_SHARE * held[-1])))
    rest = np.sort(best_first[num_best:])
    num_spread = budget - num_best
    middles = (2 * np.arange(num_spread) + 1) * len(rest) // max(2 * num_spread, 1)
    return Kept(np.sort(best_first[:num_best]), rest[middles])
