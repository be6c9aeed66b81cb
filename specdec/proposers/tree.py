"""Draft trees, and the choice of which nodes are worth verifying."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

ROOT = -1  # the sequence's last token


@dataclass
class DraftTree:
    """Guessed continuations. A parent comes before its children."""

    token_ids: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    probabilities: list[float] = field(default_factory=list)  # that the whole path to the node is accepted

    def __len__(self) -> int:
        return len(self.parents)

    def add(self, token_id: int, parent: int, chance: float) -> None:
        """Adds a node that is accepted with `chance` once its parent is."""
        self.token_ids.append(token_id)
        self.parents.append(parent)
        self.probabilities.append(chance * (1 if parent == ROOT else self.probabilities[parent]))

    def path(self, node: int) -> list[int]:
        """The tokens from the root's child down to `node`."""
        return [] if node == ROOT else [*self.path(self.parents[node]), self.token_ids[node]]

    def child(self, parent: int, token_id: int) -> int | None:
        for node in range(parent + 1, len(self)):
            if self.parents[node] == parent and self.token_ids[node] == token_id:
                return node
        return None

    def likeliest_first(self) -> list[int]:
        """The nodes in an order that still has parents before their children."""
        return sorted(range(len(self)), key=self.probabilities.__getitem__, reverse=True)

    def subtree(self, nodes: Sequence[int]) -> "DraftTree":
        renumbered = {ROOT: ROOT} | {node: index for index, node in enumerate(nodes)}
        return DraftTree(
            [self.token_ids[node] for node in nodes],
            [renumbered[self.parents[node]] for node in nodes],
            [self.probabilities[node] for node in nodes],
        )


@dataclass(frozen=True)
class Prices:
    """What drafting costs, in the tokens that the same time would otherwise have produced."""

    verifier_rows: Sequence[float]  # the total for 0, 1, 2... draft rows in this round
    drafter_pass: float
    drafter_row: float

    def best_deal(self, probabilities: Sequence[float]) -> tuple[int, float]:
        """How many of these nodes to verify, likeliest first, and the tokens that they gain net."""
        likeliest = sorted(probabilities, reverse=True)[: len(self.verifier_rows) - 1]
        gains = np.cumsum([0, *likeliest]) - self.verifier_rows[: len(likeliest) + 1]
        return int(gains.argmax()), float(gains.max())
