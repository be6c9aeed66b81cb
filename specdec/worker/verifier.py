"""The worker whose tokens are the reply. A step is a time slice, in which it plans, drafts and verifies rounds."""

import time
from dataclasses import replace
from functools import cached_property

from specdec.errors import SpecdecError
from specdec.protocol.costs import SHARED_STEP_SECONDS
from specdec.protocol.steps import DraftPlan, DraftRequest, RemoteDrafts, Step, StepResult, VerifierInfo
from specdec.protocol.trees import DraftTree
from specdec.runtime.batch import BatchEntry
from specdec.runtime.grammar import Grammars
from specdec.runtime.matchers import Constraint
from specdec.runtime.runner import ModelRunner
from specdec.runtime.sequences import Sequences, SequenceState
from specdec.worker.conditional import favoured_token
from specdec.worker.planner import Planner, RoundReport
from specdec.worker.prefill import PrefillReader
from specdec.worker.profiling import describe_drafter, measure_costs
from specdec.worker.proposers.builder import TreeBuilder
from specdec.worker.proposers.interface import Resources
from specdec.worker.time_slice import TimeSlice
from specdec.worker.verification import Acceptance, verify

_COSTS_SECONDS = 2  # how often the router hears what has been learnt of the costs
_EARLY_SECONDS = 0.05  # of encoding a clip before its prompt, for which a new request may have to wait
_IDLE_SECONDS = 0.02  # that a step with nothing to run waits for a grammar


class Verifier:
    def __init__(
        self,
        runner: ModelRunner,
        *,
        model: str,
        fingerprint: str,
        colocated_drafter: ModelRunner | None = None,
    ) -> None:
        self.runner = runner
        self.drafter = colocated_drafter
        self.sequences = Sequences(runner.decoder.architecture.short_length)
        self._fingerprint = fingerprint
        self._prefills = PrefillReader(runner)
        self._grammars = Grammars(model, runner.decoder.architecture.vocab_size)
        shares_cache = colocated_drafter is not None and colocated_drafter.pages is runner.pages
        self._resources = Resources(colocated_drafter, shares_cache, self._prefills.predictions)
        self._builder = TreeBuilder(self._resources)
        self._num_cached_tokens: dict[int, int] = {}  # of the sequences that are being prefilled
        self._last_round_ended = time.perf_counter()
        self._costs_sent = time.perf_counter()

    def reset(self) -> VerifierInfo:
        """Forgets every sequence, for a new router. The first call times the models."""
        self._release_all()
        return self._info

    def prepare_for_schemas(self) -> None:
        """Otherwise the first request with a schema waits a second for its sandbox."""
        self._grammars.server.start()

    def close(self) -> None:
        self._release_all()
        self._grammars.close()

    def step(self, step: Step) -> StepResult:
        self._apply(step)
        vision = self.runner.vision
        if vision and not self.sequences:
            is_encoding = vision.encode_early(step.early_inputs, _EARLY_SECONDS)
            return StepResult(num_free_pages=self.runner.pages.num_free_pages, is_encoding_early=is_encoding)
        if vision:
            vision.early_inputs.clear()
        time_slice = TimeSlice(step, self.sequences, self.runner.context_length)
        prefilling = [self.sequences[sequence_id] for sequence_id in self._num_cached_tokens]
        self._claim_cached(prefilling, time_slice.result)

        drafts = step.drafts or RemoteDrafts()
        plan = self._plan(time_slice, model_requests=None if self.drafter else drafts.requests)
        self._run_round(time_slice, plan, drafts)
        while step.drafts or not time_slice.is_over:
            plan = self._plan(time_slice, model_requests=None if self.drafter or step.drafts else [])
            if (step.drafts and self._hand_over(time_slice, plan)) or time_slice.is_over:
                break
            self._run_round(time_slice, plan, RemoteDrafts())

        result = time_slice.result
        result.num_computed_tokens = {s.id: self.runner.pages.table(s).length for s in prefilling}
        result.num_free_pages = self.runner.pages.num_free_pages
        if time.perf_counter() - self._costs_sent > _COSTS_SECONDS:
            result.costs = self._info.costs
            self._costs_sent = time.perf_counter()
        return result

    @cached_property
    def _info(self) -> VerifierInfo:
        runner = self.runner
        costs = measure_costs(runner)
        self._planner = Planner(costs, runner.max_rows, runner.context_length)
        if self.drafter:
            drafter = describe_drafter(self.drafter)
            if self._resources.shares_cache:
                drafter = replace(drafter, shares_cache=True, skips_middles=False)
            self._planner.drafter = drafter
        return VerifierInfo(
            fingerprint=self._fingerprint,
            hardware=runner.hardware,
            context_length=runner.context_length,
            num_pages=runner.pages.num_pages,
            max_rows=runner.max_rows,
            max_sequences=runner.decoder.max_sequences,
            costs=costs,
        )

    def _apply(self, step: Step) -> None:
        """Takes over what has changed since the last step."""
        if not self.sequences:
            self._last_round_ended = time.perf_counter()
        self._release(step.released)
        for new in step.admitted:
            self.sequences.admit(new)
            self._num_cached_tokens[new.id] = 0
        for sequence_id, visible in step.visible.items():
            self.sequences[sequence_id].visible = visible
        if step.limits:
            self._grammars.max_seconds = step.limits.max_schema_seconds
        if step.drafter:
            self._planner.drafter = step.drafter
        if step.drafts and step.drafts.hop_seconds is not None:
            self._planner.observe_hop(step.drafts.hop_seconds)

    def _release_all(self) -> None:
        self._release(list(self.sequences))
        if vision := self.runner.vision:
            vision.early_inputs.clear()
            vision.release(None)

    def _release(self, sequence_ids: list[int]) -> None:
        for sequence_id in sequence_ids:
            sequence = self.sequences.pop(sequence_id)
            self._builder.remember(sequence)
            self._grammars.release(sequence)
            self._num_cached_tokens.pop(sequence_id, None)
            for owner in self.runner, self._prefills, self._builder, self._planner:
                owner.release(sequence_id)

    def _claim_cached(self, prefilling: list[SequenceState], result: StepResult) -> None:
        """Before each chunk, since another prefill may have got further with the same text."""
        lengths = [self.runner.pages.table(sequence).length for sequence in prefilling]
        self._prefills.recall(prefilling)
        self._prefills.move(self.runner.claim_cached(prefilling))
        for sequence, length in zip(prefilling, lengths, strict=True):
            self._num_cached_tokens[sequence.id] += self.runner.pages.table(sequence).length - length
            result.num_cached_tokens[sequence.id] = self._num_cached_tokens[sequence.id]

    def _is_decoding(self, sequence: SequenceState) -> bool:
        return sequence.id not in self._num_cached_tokens

    def _plan(self, time_slice: TimeSlice, model_requests: list[DraftRequest] | None) -> DraftPlan | None:
        scheduled = time_slice.scheduled.values()
        decoding = [sequence for sequence in scheduled if self._is_decoding(sequence)]
        prefill_rows = sum(time_slice.step.rows[s.id] for s in scheduled if not self._is_decoding(s))
        plan = self._planner.plan(
            decoding, len(decoding) + prefill_rows, model_requests=model_requests, is_shared=time_slice.step.is_shared
        )
        return time_slice.fit(plan)

    def _hand_over(self, time_slice: TimeSlice, plan: DraftPlan | None) -> bool:
        """Whether the plan needs a drafter on another replica. If so, it goes to the router with the result."""
        requests = [request for request in plan.requests if request.uses_model] if plan else []
        if plan and requests:
            decoding = [sequence for sequence in self.sequences.values() if self._is_decoding(sequence)]
            time_slice.result.plan = DraftPlan(requests, plan.prices, plan.max_catch_up_rows)
            time_slice.result.prefers_halves = self._planner.prefers_halves(decoding)
        return bool(requests)

    def _run_round(self, time_slice: TimeSlice, plan: DraftPlan | None, remote: RemoteDrafts) -> None:
        requests = {request.sequence_id: request for request in plan.requests} if plan else {}
        trees, from_model = self._draft(plan, remote) if plan else ({}, set())
        trees |= self._constrain(time_slice, trees, requests)
        if plan:
            trees = plan.prices.trim(trees, {key: request.min_nodes for key, request in requests.items()})
        self.runner.transfers.watch(*(tree.token_ids for tree in trees.values()))

        batch = self._form_batch(time_slice, trees)
        acceptances: list[Acceptance] = []
        statistics = time_slice.result.statistics
        if batch:
            acceptances, seconds = verify(self.runner, self._prefills, batch)
            statistics.batches.append((len(batch), sum(len(entry.positions) for entry in batch)))
            statistics.verifier_seconds.append(seconds)
        else:
            self._grammars.wait_for_any(_IDLE_SECONDS)

        for acceptance in acceptances:
            sequence = acceptance.entry.sequence
            if not self._is_decoding(sequence):
                self._finish_prefill(sequence, time_slice.result)
            if sequence.drafting.speculation == "auto":
                choice = "drafter" if sequence.id in from_model else "retrieval" if sequence.id in requests else "off"
                statistics.auto_choices[choice] += 1
            time_slice.add(acceptance)
        report = self._report(acceptances, from_model, remote)
        statistics.drafter_seconds += [timing.seconds for timing in report.drafter_timings]
        self._planner.observe(report)

    def _draft(self, plan: DraftPlan, remote: RemoteDrafts) -> tuple[dict[int, DraftTree], set[int]]:
        """The trees, and the sequences for which a draft model has run."""
        trees = {}
        to_build = []
        for request in plan.requests:
            sequence = self.sequences[request.sequence_id]
            if sequence.sampling.grammar and not self._grammars.takes_a_draft(sequence):
                continue
            if sequence.id in remote.trees:
                trees[sequence.id] = remote.trees[sequence.id].first(request.max_nodes)
            else:
                to_build.append(request)
        built = self._builder.build(DraftPlan(to_build, plan.prices, plan.max_catch_up_rows), self.sequences)
        return trees | built, {*trees, *filter(self._builder.has_run_model, built)}

    def _constrain(
        self, time_slice: TimeSlice, trees: dict[int, DraftTree], requests: dict[int, DraftRequest]
    ) -> dict[int, DraftTree]:
        """The trees of the sequences that have a grammar, as it allows them."""
        questions = []
        for sequence in time_slice.scheduled.values():
            if sequence.sampling.grammar:
                request = requests.get(sequence.id, DraftRequest(sequence.id, 0, 0))
                questions.append((sequence, trees.get(sequence.id, DraftTree()), request.max_nodes, request.max_depth))
        if not questions:
            return {}
        self.runner.transfers.fetch()  # a grammar has to see the tokens
        self._grammars.ask(questions)
        constrained = {}
        for sequence, _, max_nodes, _ in questions:
            answer = self._grammars.answer(sequence)
            if isinstance(answer, SpecdecError):
                time_slice.fail(sequence, answer)
            constrained[sequence.id] = answer.tree.first(max_nodes) if isinstance(answer, Constraint) else DraftTree()
        return constrained

    def _form_batch(self, time_slice: TimeSlice, trees: dict[int, DraftTree]) -> list[BatchEntry]:
        tower_deadline = time.perf_counter() + SHARED_STEP_SECONDS
        batch = []
        spare_rows = self.runner.decoder.architecture.max_image_tokens  # beyond the router's grant
        for sequence in time_slice.scheduled.values():
            table = self.runner.pages.table(sequence)
            has_mask = not sequence.sampling.grammar or self._grammars.answer(sequence) is not None
            runnable = len(sequence.token_ids) if has_mask else len(sequence.token_ids) - 1
            stop = min(table.length + time_slice.step.rows[sequence.id], runnable)
            if self.runner.vision and table.length < min(stop, sequence.num_prompt_tokens):
                end = self.runner.chunk_end(sequence, table.length, stop)
                if end - stop > spare_rows:
                    continue  # the rest of its image has to wait for a later pass
                spare_rows -= max(0, end - stop)
                stop = self.runner.vision.encode_until(sequence, table.length, end, tower_deadline)
            if stop > table.length:
                batch.append(self._entry(sequence, stop - table.length, trees.get(sequence.id, DraftTree())))
        return batch

    def _entry(self, sequence: SequenceState, num_tokens: int, tree: DraftTree) -> BatchEntry:
        entry = BatchEntry(sequence, self.runner.pages.table(sequence), num_tokens, tree)
        if not self.runner.pages.reserve(entry.table, entry.num_keys):
            raise RuntimeError("the router scheduled more tokens than the KV cache holds")
        if sequence.scored_from is not None and not sequence.num_output_tokens:
            entry.scored_rows = range(max(0, sequence.scored_from - entry.start), num_tokens)
        if sequence.sampling.conditional:
            entry.favoured = [favoured_token(self._resources.ngrams, sequence, path) for path in entry.paths]
        if sequence.sampling.grammar and entry.paths:
            entry.barred = self._grammars.take_barred(sequence, len(entry.paths))
        return entry

    def _finish_prefill(self, sequence: SequenceState, result: StepResult) -> None:
        tower_products = self.runner.vision.products(sequence) if self.runner.vision else 0
        self._planner.observe_prefill(sequence, self._num_cached_tokens.pop(sequence.id), tower_products)
        if prefill := self._prefills.finish(sequence):
            result.prefills[sequence.id] = prefill

    def _report(self, acceptances: list[Acceptance], from_model: set[int], remote: RemoteDrafts) -> RoundReport:
        started = self._last_round_ended
        self._last_round_ended = time.perf_counter()
        model_hits = []
        for acceptance in acceptances:
            if acceptance.entry.sequence.id in from_model:
                model_hits.append(any(acceptance.entry.tree.sources[node] == "drafter" for node in acceptance.nodes))
        return RoundReport(
            seconds=self._last_round_ended - started,
            verifier_timings=self.runner.take_timings(),
            drafter_timings=self.drafter.take_timings() if self.drafter else remote.timings,
            model_hits=model_hits,
            num_tokens=[len(acceptance.token_ids) for acceptance in acceptances],
            num_drafted=[len(acceptance.entry.tree) for acceptance in acceptances],
        )
