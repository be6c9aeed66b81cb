"""Which draft nodes are worth verifying. docs/glossary.md works through an example."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from specdec.protocol.trees import DraftTree


class Deal(NamedTuple):
    num_nodes: int
    gain: float  # the tokens that they are expected to yield, less their price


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
        per_row = [price / rows for rows, price in enumerate(self.verifier_rows) if rows]
        return min(per_row, default=1)

    def best_deal(self, probabilities: Iterable[float]) -> Deal:
        """How many of these nodes to verify, likeliest first."""
        likeliest = sorted(probabilities, reverse=True)[: len(self.verifier_rows) - 1]
        best_count = 0
        best_gain = 0.0
        expected_tokens = 0.0
        for count, probability in enumerate(likeliest, 1):
            expected_tokens += probability
            gain = expected_tokens - self.verifier_rows[count]
            if gain > best_gain:
                best_count = count
                best_gain = gain
        return Deal(best_count, best_gain)

    def trim(self, trees: Mapping[int, DraftTree], min_nodes: Mapping[int, int]) -> dict[int, DraftTree]:
        """Of trees that list their likeliest nodes first, the nodes that pay and those that were asked for."""
        nodes = [(probability, owner) for owner, tree in trees.items() for probability in tree.probabilities]
        nodes.sort(reverse=True)
        deal = self.best_deal(probability for probability, _ in nodes)
        num_paying = Counter(owner for _, owner in nodes[: deal.num_nodes])
        return {owner: tree.first(max(num_paying[owner], min_nodes.get(owner, 0))) for owner, tree in trees.items()}
