"""The worker that runs a draft model apart from its verifier."""

import time
from functools import cached_property

from specdec.protocol.steps import DrafterInfo, DraftResult, DraftStep
from specdec.runtime.runner import ModelRunner
from specdec.runtime.sequences import Sequences
from specdec.worker.profiling import describe_drafter
from specdec.worker.proposers.builder import TreeBuilder
from specdec.worker.proposers.interface import Resources


class Drafter:
    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner
        self.sequences = Sequences(runner.decoder.architecture.short_length)
        self._builder = TreeBuilder(Resources(runner))

    def reset(self) -> DrafterInfo:
        """Forgets every sequence, for a new router. The first call times the model."""
        self._release(list(self.sequences))
        return self._info

    def close(self) -> None:
        self._release(list(self.sequences))

    def step(self, step: DraftStep) -> DraftResult:
        started = time.perf_counter()
        self._release(step.released)
        for new in step.admitted:
            self.sequences.admit(new)
        for sequence_id, token_ids in step.new_token_ids.items():
            self.sequences[sequence_id].token_ids += token_ids
        trees = self._builder.build(step.plan, self.sequences) if step.plan else {}
        self.runner.transfers.fetch()
        # The verifier does better at the rest, since it has the prefill's predictions.
        trees = {sequence_id: tree for sequence_id, tree in trees.items() if self._builder.has_run_model(sequence_id)}
        return DraftResult(trees, self.runner.take_timings(), time.perf_counter() - started)

    @cached_property
    def _info(self) -> DrafterInfo:
        return describe_drafter(self.runner)

    def _release(self, sequence_ids: list[int]) -> None:
        for sequence_id in sequence_ids:
            self._builder.remember(self.sequences.pop(sequence_id))
            self._builder.release(sequence_id)
