"""EAGLE-3 and MTP: a draft model whose rows read the verifier's states, and deeper in a tree its own."""

from specdec.protocol.trees import ROOT
from specdec.runtime.heads import FeedbackRunner
from specdec.runtime.runner import Guesses
from specdec.worker.proposers.caches import HeadCache
from specdec.worker.proposers.draft_model import DraftModelProposer, ModelDraft
from specdec.worker.proposers.interface import Resources
from specdec.worker.proposers.watch import FirstGuesses


class EagleProposer(DraftModelProposer):
    def __init__(self, resources: Resources) -> None:
        super().__init__(resources)
        assert isinstance(self._runner, FeedbackRunner)
        self._cache = HeadCache(self._runner)
        self._first_guesses = FirstGuesses(self._runner)

    @classmethod
    def is_available(cls, resources: Resources) -> bool:
        return isinstance(resources.draft_runner, FeedbackRunner)

    def release(self, sequence_id: int) -> None:
        super().release(sequence_id)
        self._first_guesses.release(sequence_id)

    def _may_run(self, state: ModelDraft, node: int) -> bool:
        """A node needs its parent's output, so each level of a tree takes a pass."""
        parent = state.draft.tree.parents[node]
        return not state.lag if parent == ROOT else parent in state.expanded

    def _on_first_guesses(self, state: ModelDraft, guesses: Guesses) -> None:
        self._first_guesses.add(state.draft, guesses)
