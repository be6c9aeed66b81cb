"""Draft trees, and the choice of which nodes are worth verifying."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

ROOT = -1  # the sequence's last token

Source = Literal["verifier", "drafter", "retrieval", "alignment", "grammar"]


@dataclass
class DraftTree:
    """Guessed continuations. A parent comes before its children."""

    token_ids: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    probabilities: list[float] = field(default_factory=list)  # that the whole path to the node is accepted
    sources: list[Source] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.parents)

    def add(self, token_id: int, parent: int, source: Source) -> int:
        """Returns the new node, whose probability is yet to be set."""
        self.token_ids.append(token_id)
        self.parents.append(parent)
        self.probabilities.append(0)
        self.sources.append(source)
        return len(self) - 1

    def probability(self, node: int) -> float:
        return 1 if node == ROOT else self.probabilities[node]

    def path(self, node: int) -> list[int]:
        """The tokens from the root's child down to `node`."""
        return [] if node == ROOT else [*self.path(self.parents[node]), self.token_ids[node]]

    def children(self, parent: int) -> list[int]:
        return [node for node in range(parent + 1, len(self)) if self.parents[node] == parent]

    def accepted_nodes(self, chosen: Sequence[int]) -> list[int]:
        """Decodes as usual: while the token just chosen is a child in the tree, its row is already there.

        `chosen` holds the token that follows the root, then each node. Siblings may be twins, if one was
        drafted on a device, unseen; the longer way wins.
        """
        ways: dict[int, list[int]] = {ROOT: []}
        for node, (parent, token_id) in enumerate(zip(self.parents, self.token_ids, strict=True)):
            if parent in ways and token_id == chosen[parent + 1]:
                ways[node] = [*ways[parent], node]
        return max(ways.values(), key=len)

    def likeliest_first(self) -> list[int]:
        """The nodes in an order that still has parents before their children."""
        return sorted(range(len(self)), key=self.probabilities.__getitem__, reverse=True)

    def subtree(self, nodes: Sequence[int]) -> "DraftTree":
        renumbered = {ROOT: ROOT} | {node: index for index, node in enumerate(nodes)}
        return DraftTree(
            [self.token_ids[node] for node in nodes],
            [renumbered[self.parents[node]] for node in nodes],
            [self.probabilities[node] for node in nodes],
            [self.sources[node] for node in nodes],
        )


@dataclass(frozen=True)
class Prices:
    """What drafting costs, in the tokens that the same time would otherwise have produced."""

    verifier_rows: Sequence[float]  # the total for 0, 1, 2... draft rows in this round
    drafter_pass: float = 0
    drafter_row: float = 0

    def times(self, factor: float) -> "Prices":
        rows = [factor * price for price in self.verifier_rows]
        return Prices(rows, factor * self.drafter_pass, factor * self.drafter_row)

    @cached_property
    def cheapest_row(self) -> float:
        """No less likely node can pay."""
        return min((price / rows for rows, price in enumerate(self.verifier_rows) if rows), default=1)

    def best_deal(self, probabilities: Sequence[float]) -> tuple[int, float]:
        """How many of these nodes to verify, likeliest first, and the tokens that they gain net."""
        likeliest = sorted(probabilities, reverse=True)[: len(self.verifier_rows) - 1]
        gains = np.cumsum([0, *likeliest]) - self.verifier_rows[: len(likeliest) + 1]
        return int(gains.argmax()), float(gains.max())

    def trim(self, trees: Mapping[int, DraftTree], min_nodes: Mapping[int, int]) -> dict[int, DraftTree]:
        """Of trees that list their likeliest nodes first, the nodes that pay and those that were asked for."""
        pool = sorted(((p, key) for key, tree in trees.items() for p in tree.probabilities), reverse=True)
        owners = [key for _, key in pool[: self.best_deal([probability for probability, _ in pool])[0]]]
        sizes = {key: max(owners.count(key), min(min_nodes[key], len(tree))) for key, tree in trees.items()}
        return {key: trees[key].subtree(range(size)) for key, size in sizes.items()}
