"""Where a draft model keeps its keys and values: in a cache of its own, or in the verifier's."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from specdec.engine.messages import SequenceState
from specdec.engine.pages import PageTable
from specdec.engine.runner import ModelRunner


class DraftCache(Protocol):
    def table(self, sequence: SequenceState, num_tokens: int) -> PageTable | None:
        """The sequence's table with room for this many tokens, if there is that room."""

    def keep(self, sequence: SequenceState, nodes: Sequence[int]) -> None:
        """Learns that these of the last tree's nodes, by the order of their slots, were right."""

    def release(self, sequence_id: int) -> None: ...


class OwnCache:
    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._pages = runner.pages

    def table(self, sequence: SequenceState, num_tokens: int) -> PageTable | None:
        table = self._pages.table(sequence)
        return table if self._pages.reserve(table, num_tokens) else None

    def keep(self, sequence: SequenceState, nodes: Sequence[int]) -> None:
        self._runner.commit([(sequence, nodes)])

    def release(self, sequence_id: int) -> None:
        self._pages.release(sequence_id)


class BorrowedCache:
    """QSpec. The drafter writes only past the verifier's committed tokens, and the verifier overwrites that."""

    def __init__(self, runner: ModelRunner) -> None:
        self._pages = runner.pages

    def table(self, sequence: SequenceState, num_tokens: int) -> PageTable | None:
        table = self._pages.table(sequence)
        return replace(table) if self._pages.reserve(table, num_tokens) else None

    def keep(self, sequence: SequenceState, nodes: Sequence[int]) -> None:
        pass

    def release(self, sequence_id: int) -> None:
        pass
