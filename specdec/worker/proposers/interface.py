"""What a source of drafts implements, and what it is given. It can make a reply faster, and cannot change it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from specdec.protocol.steps import DraftPlan
from specdec.protocol.trees import ROOT
from specdec.runtime.runner import ModelRunner
from specdec.runtime.sequences import SequenceState
from specdec.worker.proposers.calibration import Calibration
from specdec.worker.proposers.draft import Candidate, Draft
from specdec.worker.proposers.ngrams import NgramIndexes

_LEAST_LIKELY = 0.02

# The verifier's best tokens for a position of the sequence, best first; none if they were not kept.
Predictions = Callable[[SequenceState, int], list[int]]


@dataclass(frozen=True)
class Resources:
    """What a worker has for its proposers."""

    draft_runner: ModelRunner | None = None
    shares_cache: bool = False  # whether that runner's pages are the verifier's
    predictions: Predictions | None = None
    calibration: Calibration = field(default_factory=Calibration)
    ngrams: NgramIndexes = field(default_factory=NgramIndexes)


class Proposer:
    """A cheap source overrides `look_up`. One that runs a model overrides `run_model`."""

    def __init__(self, resources: Resources) -> None:
        self.resources = resources

    @classmethod
    def is_available(cls, resources: Resources) -> bool:
        return True

    def look_up(self, sequence: SequenceState, path: list[int]) -> list[Candidate]:
        """What may follow the sequence and these draft tokens. The candidates join every tree, a model's too."""
        return []

    def run_model(self, drafts: Sequence[Draft], plan: DraftPlan, lookups: "Lookups") -> None:
        """Adds children to the drafts for as long as that pays, and sets `has_run_model` on those that it ran."""

    def remember(self, sequence: SequenceState) -> None:
        """Learns from a sequence that is about to be released."""

    def release(self, sequence_id: int) -> None:
        """Forgets a sequence, which it may never have seen."""


class Lookups:
    """All the proposers' `look_up` as one."""

    def __init__(self, proposers: Sequence[Proposer]) -> None:
        self._proposers = proposers

    def candidates(self, draft: Draft, node: int) -> list[Candidate]:
        """Of two for one token, the likelier stands."""
        if node not in draft.looked_up:
            path = draft.tree.path(node)
            best: dict[int, Candidate] = {}
            for proposer in self._proposers:
                for candidate in proposer.look_up(draft.sequence, path):
                    rival = best.get(candidate.token_id)
                    if not rival or candidate.chance > rival.chance:
                        best[candidate.token_id] = candidate
            draft.looked_up[node] = list(best.values())
        return draft.looked_up[node]

    def extend(self, draft: Draft, min_probability: float) -> None:
        """Grows the tree, likeliest node first, while a child could reach this probability."""
        min_probability = max(min_probability, _LEAST_LIKELY)
        while (node := _next_to_look_up(draft)) is not None:
            if draft.tree.probability(node) < min_probability and not draft.is_too_small:
                return
            draft.add_children(node, self.candidates(draft, node))


def _next_to_look_up(draft: Draft) -> int | None:
    for node in (ROOT, *draft.likeliest()):
        if node not in draft.looked_up and draft.may_grow(node):
            return node
    return None
