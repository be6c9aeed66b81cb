"""A tree while it is being drafted, by one source or several."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from specdec.protocol.steps import DraftRequest, SequenceState
from specdec.protocol.trees import ROOT, DraftTree, Source
from specdec.worker.proposers.calibration import Calibration, Estimate


class Guess(NamedTuple):
    token_id: int
    source: Source
    chance: float  # of being accepted once its parent is
    estimates: tuple[Estimate, ...]  # all that its fate can teach


@dataclass
class Growth:
    """Kept until the next round, which shows what became of its guesses."""

    request: DraftRequest
    sequence: SequenceState
    max_depth: int
    tree: DraftTree = field(default_factory=DraftTree)
    guesses: list[Guess] = field(default_factory=list)  # of each node
    retrieved: dict[int, list[Guess]] = field(default_factory=dict)  # after each node that was looked up
    expanded: list[int] = field(default_factory=list)  # nodes that the draft model ran, in the order of their slots

    def __post_init__(self) -> None:
        self.stem = len(self.sequence.token_ids)

    def offer(self, parent: int, guesses: Sequence[Guess]) -> None:
        """Gives a node these children. One that it has already takes on the new estimate."""
        tree = self.tree
        known = {tree.token_ids[node]: node for node in tree.children(parent)}
        if self.request.is_chain:
            guesses = [] if known else guesses[:1]
        total, first_changed = max(1, sum(guess.chance for guess in guesses)), len(tree)
        for guess in guesses:
            guess = guess._replace(chance=guess.chance / total)
            if (node := known.get(guess.token_id)) is None:
                self.guesses.append(guess)
                tree.add(guess.token_id, parent, guess.source)
            else:
                self.guesses[node], first_changed = guess, min(first_changed, node)
        for node in range(first_changed, len(tree)):
            tree.probabilities[node] = self.guesses[node].chance * tree.probability(tree.parents[node])

    def likeliest(self) -> list[int]:
        return self.tree.likeliest_first()[: self.request.max_nodes]

    def may_grow(self, node: int) -> bool:
        return len(self.tree.path(node)) < self.max_depth

    def teach(self, calibration: Calibration) -> list[int]:
        """Scores the guesses against the tokens that followed, verified or not. Returns the nodes that were right."""
        right = [ROOT]
        for token_id in self.sequence.token_ids[self.stem :]:
            children = self.tree.children(right[-1])
            for node in children:
                for estimate in self.guesses[node].estimates:
                    calibration.record(self.sequence.id, estimate, self.tree.token_ids[node] == token_id)
            if not (hits := [node for node in children if self.tree.token_ids[node] == token_id]):
                break
            right.append(hits[-1])
        return right[1:]
