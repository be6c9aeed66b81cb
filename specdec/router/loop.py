"""The router's loop for one verifier: schedule, draft, verify, commit."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from specdec.protocol.costs import Timing
from specdec.protocol.steps import DraftRequest, DraftResult, Outcome, Prefill, Step, VerifierInfo
from specdec.protocol.trees import Prices
from specdec.router.drafters import DrafterPool
from specdec.router.links import Link
from specdec.router.metrics import ModelMetrics
from specdec.router.pruning import prune_by_scores
from specdec.router.scheduler import Scheduler, Sequence
from specdec.worker.planner import Controller


@dataclass
class _Drafting:
    """Requests that the drafters' replicas are at work on."""

    requests: list[DraftRequest]
    prices: Prices
    answers: asyncio.Task[list[DraftResult]]


class DecodingLoop:
    def __init__(
        self,
        verifier: Link,
        info: VerifierInfo,
        drafters: DrafterPool | None,
        metrics: ModelMetrics,
        deliver: Callable[[Sequence, Outcome], None],
    ) -> None:
        self.info = info
        self.scheduler = Scheduler(info.num_pages, info.max_rows, info.max_sequences)
        self.num_free_pages = info.num_pages
        self._verifier = verifier
        self._drafters = drafters
        self._drafter_info = drafters.info if drafters else info.drafter
        self._controller = Controller(info.costs, self._drafter_info, info.max_rows)
        self._metrics = metrics
        self._deliver = deliver
        self._has_work = asyncio.Event()
        self._ahead: _Drafting | None = None
        self._pruned: dict[int, np.ndarray] = {}

    def add(self, sequence: Sequence) -> None:
        self.scheduler.add(sequence)
        self._has_work.set()

    async def run(self, max_step_seconds: Callable[[], float]) -> None:
        """Serves until the verifier fails or hangs."""
        while True:
            await self._has_work.wait()
            while self.scheduler.has_work:
                async with asyncio.timeout(max_step_seconds()):
                    await self._round()
            self._has_work.clear()

    async def _round(self) -> None:
        started, ready = time.perf_counter(), self._ahead
        self._ahead = self._draft_ahead(ready)
        step = self.scheduler.schedule(_ids(self._ahead))
        step.visible, self._pruned = self._pruned, {}
        drafter_timings = await self._draft(step, ready)
        result = await self._verifier.step(step)

        result = replace(result, drafter_timings=result.drafter_timings + drafter_timings)
        self._controller.observe(step.draft_requests, result, time.perf_counter() - started)
        self.num_free_pages = result.num_free_pages
        self.scheduler.commit(step, result)
        self._metrics.observe_round(step, result, self.scheduler.running)
        for sequence_id, outcome in result.outcomes.items():
            if sequence := self.scheduler.running.get(sequence_id):
                sequence.fingerprint = self.info.fingerprint
                if outcome.prefill:
                    self._take_prefill(sequence, outcome.prefill)
                self._deliver(sequence, outcome)

    async def _draft(self, step: Step, ready: _Drafting | None) -> list[Timing]:
        """Adds the requests for drafts to the step, and the answers of the drafters' replicas."""
        running = self.scheduler.running
        decoding = [running[sequence_id] for sequence_id in step.rows if running[sequence_id].is_decoding]
        if ready:
            still_here = {sequence.id for sequence in decoding}
            wishes, step.prices = [r for r in ready.requests if r.sequence_id in still_here], ready.prices
        else:
            wishes, step.prices = self._controller.plan(decoding, sum(step.rows.values()))
        step.draft_requests = self.scheduler.grant(step, wishes)
        started = time.perf_counter()
        if not (drafting := ready or self._ask(step.draft_requests, step.prices)):
            return []

        answers = await drafting.answers
        if answers and not ready:
            passes_seconds = max(sum(timing.seconds for timing in answer.timings) for answer in answers)
            self._controller.observe_hop(time.perf_counter() - started - passes_seconds)
        trees = {sequence_id: tree for answer in answers for sequence_id, tree in answer.drafts.items()}
        step.draft_requests = [replace(r, uses_model=r.sequence_id in trees) for r in step.draft_requests]
        for request in step.draft_requests:
            if (tree := trees.get(request.sequence_id)) is not None:
                step.drafts[request.sequence_id] = tree.subtree(range(min(len(tree), request.max_nodes)))
        return [timing for answer in answers for timing in answer.timings]

    def _draft_ahead(self, ready: _Drafting | None) -> _Drafting | None:
        """Has half of the streams drafted while the other half is verified, where that is faster."""
        if not self._drafters or self._drafters.shares(self.info.hardware):
            return None
        decoding = [sequence for sequence in self.scheduler.running.values() if sequence.is_decoding]
        if len(decoding) < 2 or not self._controller.prefers_halves(decoding):
            return None
        drafted = _ids(ready)
        half = [sequence for sequence in decoding if sequence.id not in drafted][: -(-len(decoding) // 2)]
        return self._ask(*self._controller.plan(half, len(half)))

    def _ask(self, requests: list[DraftRequest], prices: Prices | None) -> _Drafting | None:
        wanted = [(self.scheduler.running[request.sequence_id], request) for request in requests if request.uses_model]
        for sequence, _ in wanted:
            sequence.num_drafter_tokens = len(sequence.token_ids)
            sequence.drafter_products *= self._drafters is not None  # a colocated one has begun, and will go on
        if not (self._drafters and wanted and prices):
            return None
        return _Drafting(requests, prices, self._drafters.draft(wanted, prices))

    def _take_prefill(self, sequence: Sequence, prefill: Prefill) -> None:
        if prefill.scores is not None:
            self._pruned[sequence.id] = prune_by_scores(sequence, prefill.scores)
        if self._drafter_info and self._drafter_info.has_tower:
            sequence.drafter_products = prefill.tower_products


def _ids(drafting: _Drafting | None) -> set[int]:
    return {request.sequence_id for request in drafting.requests} if drafting else set()
