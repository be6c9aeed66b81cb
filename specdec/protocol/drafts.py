"""What to draft in a round, and what that costs. docs/glossary.md works through an example."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from specdec.protocol.costs import Timing

# What one sequence is to draft. Its `min_nodes` are drafted whether or not they pay.
REQUEST = np.dtype(
    [
        *[("id", "i8"), ("row", "i8"), ("min_nodes", "i4"), ("max_nodes", "i4")],
        ("num_skimmed", "i4"),  # of its prompt's tokens, or 0 if the drafter is to read closely
        *[("uses_model", "?"), ("uses_lookups", "?")],
    ],
    align=True,
)
NO_REQUESTS = np.empty(0, REQUEST)


class DraftBudget(NamedTuple):
    num_nodes: int
    gain: float  # the tokens that they are expected to yield, less their cost
    least_likely: float  # of their probabilities


@dataclass(frozen=True)
class DraftCosts:
    """In the tokens that the same time would otherwise have produced."""

    verifier_rows: np.ndarray  # the total for 0, 1, 2... draft rows in this round
    drafter_pass: float = 0
    drafter_row: float = 0

    def times(self, factor: float) -> "DraftCosts":
        return DraftCosts(factor * self.verifier_rows, factor * self.drafter_pass, factor * self.drafter_row)

    @cached_property
    def cheapest_row(self) -> float:
        """No less likely node can pay."""
        return float((self.verifier_rows[1:] / np.arange(1, len(self.verifier_rows))).min(initial=1))

    def best_budget(self, probabilities: np.ndarray) -> DraftBudget:
        """How many of these nodes to verify, likeliest first."""
        likeliest = np.sort(probabilities[probabilities > 0])[::-1][: len(self.verifier_rows) - 1]
        gains = likeliest.cumsum() - self.verifier_rows[1 : len(likeliest) + 1]
        last = int(gains.argmax()) if len(gains) else -1
        if last < 0 or gains[last] <= 0:
            return DraftBudget(0, 0, 1)
        return DraftBudget(last + 1, float(gains[last]), float(likeliest[last]))


@dataclass(frozen=True)
class DraftPlan:
    requests: np.ndarray  # of `REQUEST`
    costs: DraftCosts
    max_catch_up_rows: int  # of unseen tokens that a draft model may run first
    depth: int = 1  # the drafter's passes, where the host cannot see its confidence in time


@dataclass
class RemoteDrafts:
    """What the drafters on their own replicas have made of a verifier's last plan."""

    requests: np.ndarray = field(default_factory=lambda: NO_REQUESTS)  # those that got a draft
    drafts: bytes = b""  # for each of them, a `Draft` of kernels/round/table.h
    timings: list[Timing] = field(default_factory=list)
    busy_seconds: float = 0  # of the drafter
    hop_seconds: float | None = None  # that the call took beyond that
