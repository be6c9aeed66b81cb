"""A draft as its grammar sees it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

ROOT = -1  # the sequence's last token


@dataclass
class DraftTree:
    """Guessed continuations. A parent comes before its children."""

    token_ids: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    probabilities: list[float] = field(default_factory=list)  # that the whole path to the node is accepted
    sources: list[str] = field(default_factory=list)  # who thought of each token first

    def __len__(self) -> int:
        return len(self.parents)

    def add(self, token_id: int, parent: int, source: str, probability: float = 0) -> int:
        """Returns the new node."""
        self.token_ids.append(token_id)
        self.parents.append(parent)
        self.probabilities.append(probability)
        self.sources.append(source)
        return len(self.parents) - 1

    def probability(self, node: int) -> float:
        return 1 if node == ROOT else self.probabilities[node]

    def path(self, node: int) -> list[int]:
        """The tokens from the root's child down to `node`."""
        token_ids = []
        while node != ROOT:
            token_ids.append(self.token_ids[node])
            node = self.parents[node]
        return token_ids[::-1]

    def children(self, parent: int) -> list[int]:
        return [node for node, its_parent in enumerate(self.parents) if its_parent == parent]

    def likeliest_first(self) -> list[int]:
        """The nodes in an order that still has parents before their children."""
        return sorted(range(len(self.parents)), key=self.probabilities.__getitem__, reverse=True)

    def subtree(self, nodes: Sequence[int]) -> "DraftTree":
        tree = DraftTree()
        renumbered = {ROOT: ROOT}
        for node in nodes:
            parent = renumbered[self.parents[node]]
            renumbered[node] = tree.add(self.token_ids[node], parent, self.sources[node], self.probabilities[node])
        return tree
