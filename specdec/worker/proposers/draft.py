"""A tree while it is being drafted, by one source or several."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from specdec.protocol.steps import DraftRequest
from specdec.protocol.trees import ROOT, DraftTree
from specdec.runtime.sequences import SequenceState
from specdec.worker.proposers.calibration import Calibration, Estimate


class Candidate(NamedTuple):
    token_id: int
    source: str  # as `token_origins` and the metrics name it
    chance: float  # of being accepted once its parent is
    estimates: tuple[Estimate, ...] = ()  # the calibration learns from its fate how good these were


class Draft:
    """Kept until the next round, which shows what became of its candidates."""

    def __init__(self, request: DraftRequest, sequence: SequenceState) -> None:
        self.request = request
        self.sequence = sequence
        self.root_length = len(sequence.token_ids)
        self.max_depth = request.max_depth
        self.tree = DraftTree()
        self.looked_up: dict[int, list[Candidate]] = {}  # by the node that they follow
        self.has_run_model = False
        self._candidates: list[Candidate] = []  # of each node
        self._depths = {ROOT: 0}
        self._children: dict[int, list[int]] = {ROOT: []}

    @property
    def is_too_small(self) -> bool:
        return len(self._candidates) < self.request.min_nodes

    @property
    def mixes_lookups(self) -> bool:
        """Whether looked-up tokens join a model's."""
        return self.request.uses_lookups and not self.request.is_chain

    def depth(self, node: int) -> int:
        return self._depths[node]

    def add_children(self, parent: int, candidates: Sequence[Candidate]) -> None:
        """A child that the node has already takes on the new estimate."""
        known = {self.tree.token_ids[node]: node for node in self._children[parent]}
        if self.request.is_chain:
            candidates = [] if known else candidates[:1]
        total = sum(candidate.chance for candidate in candidates)
        for candidate in candidates:
            if total > 1:  # at most one of them is right
                candidate = candidate._replace(chance=candidate.chance / total)
            node = known.get(candidate.token_id)
            if node is None:
                node = self._add_node(parent, candidate)
            self._candidates[node] = candidate
            self._update_probability(node)

    def likeliest(self) -> list[int]:
        return self.tree.likeliest_first()[: self.request.max_nodes]

    def leaves(self, expanded: Container[int]) -> list[int]:
        """The likeliest nodes that may get children, of those that a model has not expanded yet. Parents come first."""
        return [node for node in self.likeliest() if node not in expanded and self.may_grow(node)]

    def may_grow(self, node: int) -> bool:
        return self._depths[node] < self.max_depth

    def uncovered(self, node: int) -> float:
        """The probability that decoding gets to this node and finds no child."""
        covered = sum(self.tree.probabilities[child] for child in self._children[node])
        return max(0, self.tree.probabilities[node] - covered)

    def right_nodes(self) -> list[int]:
        """The path that the sequence's later tokens have taken, whether or not it was verified."""
        path = [ROOT]
        for token_id in self.sequence.token_ids[self.root_length :]:
            right = [node for node in self._children[path[-1]] if self.tree.token_ids[node] == token_id]
            if not right:
                break
            path.append(right[-1])
        return path[1:]

    def teach(self, calibration: Calibration) -> None:
        """Scores the candidates along that path against the tokens that followed."""
        followed = self.sequence.token_ids[self.root_length :]
        for parent, token_id in zip([ROOT, *self.right_nodes()], followed, strict=False):
            for node in self._children[parent]:
                was_right = self.tree.token_ids[node] == token_id
                for estimate in self._candidates[node].estimates:
                    calibration.record(self.sequence.id, estimate, was_right)

    def _add_node(self, parent: int, candidate: Candidate) -> int:
        node = self.tree.add(candidate.token_id, parent, candidate.source)
        self._candidates.append(candidate)
        self._depths[node] = self._depths[parent] + 1
        self._children[node] = []
        self._children[parent].append(node)
        return node

    def _update_probability(self, node: int) -> None:
        self.tree.probabilities[node] = self._candidates[node].chance * self.tree.probability(self.tree.parents[node])
        for child in self._children[node]:
            self._update_probability(child)
