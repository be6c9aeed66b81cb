"""What every source of drafts implements."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from specdec.protocol.steps import DraftRequest, SequenceState
from specdec.protocol.trees import DraftTree, Prices


class Proposer(Protocol):
    def propose(
        self, requests: Sequence[DraftRequest], sequences: Mapping[int, SequenceState], prices: Prices
    ) -> dict[int, DraftTree]:
        """Trees by sequence id, likeliest nodes first, each within its request's bounds. A sequence may go without."""

    def release(self, sequence_id: int) -> None:
        """Forgets a sequence, which it may never have seen."""
