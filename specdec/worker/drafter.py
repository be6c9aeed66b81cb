"""The worker that runs a draft model apart from its verifier."""

from functools import cached_property

from specdec.protocol.steps import DrafterInfo, DraftResult, DraftStep, SequenceState
from specdec.runtime.runner import ModelRunner
from specdec.worker.profiling import describe_drafter
from specdec.worker.proposers.caches import OwnCache
from specdec.worker.proposers.draft_model import DraftModelProposer
from specdec.worker.proposers.retrieval import RetrievalProposer


class Drafter:
    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner
        self._proposer = DraftModelProposer(runner, OwnCache(runner), RetrievalProposer())
        self._sequences: dict[int, SequenceState] = {}

    def reset(self) -> DrafterInfo:
        """Forgets every sequence, for a new router."""
        self._release(list(self._sequences))
        return self._info

    def step(self, step: DraftStep) -> DraftResult:
        self._release(step.released)
        self._sequences |= {sequence.id: sequence for sequence in step.admitted}
        for sequence_id, token_ids in step.new_token_ids.items():
            self._sequences[sequence_id].token_ids += token_ids
        drafts = self._proposer.propose(step.requests, self._sequences, step.prices) if step.prices else {}
        self.runner.transfers.fetch()
        return DraftResult(drafts, self.runner.take_timings(), self._proposer.encoding)

    @cached_property
    def _info(self) -> DrafterInfo:
        return describe_drafter(self.runner)

    def _release(self, sequence_ids: list[int]) -> None:
        for sequence_id in sequence_ids:
            del self._sequences[sequence_id]
            self._proposer.release(sequence_id)
