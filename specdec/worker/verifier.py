"""The worker whose tokens are the reply. A step is a time slice of rounds, which worker/round.py runs."""

import time
from dataclasses import replace
from functools import cached_property

from specdec.protocol.changes import Change
from specdec.protocol.drafts import NO_REQUESTS
from specdec.protocol.fingerprint import fingerprint
from specdec.protocol.steps import Step, StepResult, VerifierInfo
from specdec.runtime.drafters import DraftRunner
from specdec.runtime.grammar import Grammars
from specdec.runtime.runner import ModelRunner
from specdec.worker.constraints import Constraints
from specdec.worker.drafting import Drafting
from specdec.worker.planner import Planner
from specdec.worker.prefill import Prefills
from specdec.worker.profiling import describe_drafter, measure_costs
from specdec.worker.round import Rounds
from specdec.worker.updater import Updater

_COSTS_SECONDS = 2  # how often the router hears what has been learnt of the costs
_EARLY_SECONDS = 0.05  # of encoding a clip before its prompt, for which a new request may have to wait


class Verifier:
    def __init__(
        self,
        runner: ModelRunner,
        updater: Updater,
        *,
        model: str,
        fingerprint: str,
        build: str,
        colocated_drafter: DraftRunner | None = None,
    ) -> None:
        self.runner = runner
        self.drafter = colocated_drafter
        self.table = runner.table
        self._updater = updater
        self._fingerprint = fingerprint  # of all but the weights
        self._build = build
        self._prefills = Prefills(runner)
        self._grammars = Grammars(model, self.table.vocab_size)
        self._constraints = Constraints(self.table, self._grammars)
        self._drafting = Drafting(self.table, colocated_drafter)
        self._planner = Planner(self.table, runner.max_rows, overlaps=runner.kernels.is_asynchronous)
        self._rounds = Rounds(runner, self._drafting, self._planner, self._prefills, self._constraints)
        self._costs_sent = time.perf_counter()

    def reset(self) -> VerifierInfo:
        """Forgets every sequence, for a new router. The first call times the models."""
        if self._updater.is_torn:
            raise RuntimeError("its weights were replaced only in part")
        self._release_all()
        self._updater.run(Change("drop_staged"))
        return self._info()

    def prepare_for_schemas(self) -> None:
        """Otherwise the first request with a schema waits a second for its sandbox."""
        self._grammars.server.start()

    def close(self) -> None:
        self._release_all()
        self._grammars.close()
        for runner in filter(None, [self.runner, self.drafter]):
            runner.forget_programs()  # their graphs refer back to them

    def step(self, step: Step) -> StepResult:
        self._apply(step)
        runner, rounds = self.runner, self._rounds
        if step.change:
            return self._change(step.change)
        if runner.vision and not self.table.by_id:
            is_encoding = runner.vision.encode_early(step.early_inputs, _EARLY_SECONDS)
            return StepResult(num_free_pages=runner.pages.num_free_pages, is_encoding_early=is_encoding)
        if runner.vision:
            runner.vision.early_inputs.clear()
        prefilling = self._prefills.claim_cached(rounds.is_decoding)

        deadline = time.perf_counter() + step.seconds
        unanswered = None if self.drafter else NO_REQUESTS
        rounds.run(step, rounds.take_remote_drafts(step.drafts) if step.drafts else unanswered)
        while not (plan := step.drafts and rounds.plan_for_replicas(step)):
            if rounds.results.is_urgent or not rounds.is_decoding.any() or time.perf_counter() >= deadline:
                break
            rounds.run(step, unanswered)

        result = rounds.results.take()
        if plan:
            result.plan = plan
            result.prefers_halves = self._planner.prefers_halves(rounds.is_decoding)
        result.num_computed_tokens = {each.id: int(runner.pages.lengths[each.row]) for each in prefilling}
        result.num_free_pages = runner.pages.num_free_pages
        if time.perf_counter() - self._costs_sent > _COSTS_SECONDS:
            result.costs = self._timed.costs
            self._costs_sent = time.perf_counter()
        return result

    def _change(self, change: Change) -> StepResult:
        self._rounds.finish()
        result = self._rounds.results.take()
        if change.method == "swap_weights":
            self._release_all()  # all that is left is the tower's early work
            self._prefills.forget_logprobs()
        had_adapters = bool(self._updater.adapters)
        result.answer = self._updater.run(change)
        if self.runner.kernels.captures_at_start and self._updater.adapters and not had_adapters:
            self._rounds.capture()  # adapted passes have graphs of their own
            if self.drafter and self.drafter.decoder.adapters:
                self.drafter.capture()
        result.info = self._info()
        result.num_free_pages = self.runner.pages.num_free_pages
        return result

    def _info(self) -> VerifierInfo:
        weights, adapters = self._updater.digest, frozenset(self._updater.adapters)
        name = fingerprint(self._fingerprint, weights)
        return replace(self._timed, fingerprint=name, weights=weights, adapters=adapters)

    @cached_property
    def _timed(self) -> VerifierInfo:
        runner = self.runner
        if runner.kernels.captures_at_start:
            self._rounds.capture()
        self._planner.costs = measure_costs(runner)
        if self.drafter:
            self._planner.drafter = describe_drafter(self.drafter)
        return VerifierInfo(
            fingerprint=self._fingerprint,
            hardware=runner.hardware,
            context_length=runner.context_length,
            num_pages=runner.pages.num_pages,
            max_rows=runner.max_rows,
            max_sequences=self.table.size,
            costs=self._planner.costs,
            build=self._build,
        )

    def _apply(self, step: Step) -> None:
        """Takes over what has changed since the last step."""
        self._release(step.released)
        if not self.table.by_id:
            self._rounds.wake()
        for new in step.admitted:
            sequence = self.table.admit(new)
            self.runner.open(sequence)
            self._prefills.admit(sequence)
        for sequence_id, visible in step.visible.items():
            sequence = self.table.by_id[sequence_id]
            sequence.visible = visible
            self._planner.backlogs.prune(sequence)
        if step.limits:
            self._grammars.max_seconds = step.limits.max_schema_seconds
        if step.drafter:
            self._planner.drafter = step.drafter
        if step.drafts and step.drafts.hop_seconds is not None:
            self._planner.observe_hop(step.drafts.hop_seconds)

    def _release_all(self) -> None:
        self._release(list(self.table.by_id))
        self._rounds.results.take()
        self.runner.forget_moves()
        if self.drafter:
            self.drafter.forget_moves()
        if vision := self.runner.vision:
            vision.early_inputs.clear()
            vision.release(None)

    def _release(self, sequence_ids: list[int]) -> None:
        for sequence_id in sequence_ids:
            sequence = self.table.by_id[sequence_id]
            self._planner.backlogs.release(sequence)
            for owner in self._constraints, self._drafting, self._prefills, self._rounds, self.runner, self.table:
                owner.release(sequence)
