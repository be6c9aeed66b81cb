"""Draft trees."""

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

    def accepted_nodes(self, chosen: Sequence[int]) -> list[int]:
        """Decodes as usual: while the token just chosen is a child in the tree, its row is already there.

        `chosen` holds the token that follows the root, then each node. Siblings may be twins, if one was
        drafted on a device, unseen; the longer way wins.
        """
        ways: dict[int, list[int]] = {ROOT: []}
        for node, parent in enumerate(self.parents):
            if parent in ways and self.token_ids[node] == chosen[parent + 1]:
                ways[node] = [*ways[parent], node]
        return max(ways.values(), key=len)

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

    def first(self, count: int) -> "DraftTree":
        return DraftTree(self.token_ids[:count], self.parents[:count], self.probabilities[:count], self.sources[:count])
