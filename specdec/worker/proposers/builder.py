"""Has all the proposers grow one tree for each sequence."""

from collections.abc import Mapping

from specdec.protocol.steps import DraftPlan
from specdec.protocol.trees import DraftTree
from specdec.runtime.sequences import SequenceState
from specdec.worker.proposers.draft import Draft
from specdec.worker.proposers.interface import Lookups, Resources
from specdec.worker.proposers.registry import PROPOSERS


class TreeBuilder:
    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._proposers = [kind(resources) for kind in PROPOSERS if kind.is_available(resources)]
        self._lookups = Lookups(self._proposers)
        self._latest: dict[int, Draft] = {}

    def build(self, plan: DraftPlan, sequences: Mapping[int, SequenceState]) -> dict[int, DraftTree]:
        """Trees by sequence id, likeliest nodes first, each within its request's bounds."""
        drafts = []
        for request in plan.requests:
            if previous := self._latest.get(request.sequence_id):
                previous.teach(self._resources.calibration)
            drafts.append(Draft(request, sequences[request.sequence_id]))
            self._latest[request.sequence_id] = drafts[-1]

        for proposer in self._proposers:
            waiting = [draft for draft in drafts if draft.request.uses_model and not draft.has_run_model]
            if waiting:
                proposer.run_model(waiting, plan, self._lookups)

        trees = {}
        for draft in drafts:
            if draft.request.uses_lookups and not draft.has_run_model:
                self._lookups.extend(draft, plan.prices.cheapest_row)
            tree = trees[draft.sequence.id] = draft.tree.subtree(draft.likeliest())
            if self._resources.draft_runner:
                self._resources.draft_runner.transfers.watch(draft.tree.token_ids, tree.token_ids)
        return trees

    def has_run_model(self, sequence_id: int) -> bool:
        """For the sequence's latest tree."""
        return self._latest[sequence_id].has_run_model

    def remember(self, sequence: SequenceState) -> None:
        for proposer in self._proposers:
            proposer.remember(sequence)

    def release(self, sequence_id: int) -> None:
        self._latest.pop(sequence_id, None)
        self._resources.calibration.release(sequence_id)
        self._resources.ngrams.release(sequence_id)
        for proposer in self._proposers:
            proposer.release(sequence_id)
