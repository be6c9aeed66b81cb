"""The router's loop for one verifier: schedule, draft, verify, commit."""

import asyncio
import logging
import time
from dataclasses import replace
from typing import Protocol

from specdec.engine.controller import Controller
from specdec.engine.costs import CostModel, Timing
from specdec.engine.links import Link, RemoteDrafter
from specdec.engine.messages import DraftRequest, DraftResult, DraftStep, Outcome, Step, StepResult, VerifierInfo
from specdec.engine.scheduler import Scheduler, Sequence
from specdec.errors import UnavailableError

logger = logging.getLogger("specdec")


class Listener(Protocol):
    def accept(self, outcome: Outcome) -> bool:
        """Takes a sequence's new tokens, and says whether it has ended."""

    def fail(self, error: Exception) -> None: ...


class DecodingLoop:
    info: VerifierInfo
    scheduler: Scheduler
    _controller: Controller

    def __init__(
        self,
        verifier: Link[VerifierInfo, Step, StepResult],
        drafter: Link[CostModel, DraftStep, DraftResult] | None = None,
    ) -> None:
        self._verifier = verifier
        self._drafter = RemoteDrafter(drafter) if drafter else None
        self._listeners: dict[int, Listener] = {}
        self._has_work = asyncio.Event()
        self.is_ready = False

    async def connect(self) -> None:
        """Takes the workers over. One after the other, since each may be timing itself."""
        self.info = info = await self._verifier.connect()
        drafter_costs = await self._drafter.connect() if self._drafter else info.drafter_costs
        self.scheduler = Scheduler(info.num_pages, info.max_rows, info.max_sequences)
        self._controller = Controller(
            info.costs, drafter_costs, info.max_rows, drafter_shares_cache=info.drafter_shares_cache
        )
        self.is_ready = True

    def submit(self, sequence: Sequence, listener: Listener) -> None:
        if not self.is_ready:
            raise UnavailableError("no verifier is available")
        self._listeners[sequence.id] = listener
        self.scheduler.add(sequence)
        self._has_work.set()

    def cancel(self, sequence: Sequence) -> None:
        if self._listeners.pop(sequence.id, None):
            self.scheduler.remove(sequence)

    async def run(self) -> None:
        """Serves until cancelled. Losing the verifier fails the requests in flight, not later ones."""
        try:
            while True:
                try:
                    await self._serve()
                except Exception as error:
                    logger.exception("the verifier failed")
                    self._fail_all(f"the verifier failed: {type(error).__name__}")
                    await asyncio.sleep(1)
        finally:
            self._fail_all("the server is shutting down")

    async def _serve(self) -> None:
        if not self.is_ready:
            await self.connect()
        while True:
            await self._has_work.wait()
            while self.scheduler.has_work:
                await self._round()
            self._has_work.clear()

    async def _round(self) -> None:
        started = time.perf_counter()
        step = self.scheduler.schedule()
        requests, drafter_timings = await self._draft(step)
        result = await self._verifier.step(step)
        result = replace(result, drafter_timings=result.drafter_timings + drafter_timings)
        self._controller.observe(requests, result, time.perf_counter() - started)
        self.scheduler.commit(step, result)
        for sequence_id, outcome in result.outcomes.items():
            if (listener := self._listeners.get(sequence_id)) and listener.accept(outcome):
                self.cancel(self.scheduler.running[sequence_id])

    async def _draft(self, step: Step) -> tuple[list[DraftRequest], list[Timing]]:
        """Adds the requests for drafts to the step, and a remote drafter's answers. Returns those that stand."""
        running = self.scheduler.running
        decoding = [running[sequence_id] for sequence_id in step.rows if running[sequence_id].is_decoding]
        wishes, step.prices = self._controller.plan(decoding, sum(step.rows.values()))
        step.draft_requests = self.scheduler.grant(step, wishes)
        requests = [request for request in step.draft_requests if request.uses_model]
        sequences = [running[request.sequence_id] for request in requests]
        for sequence in sequences:
            sequence.num_drafter_tokens = len(sequence.token_ids)
        if not self._drafter:
            return step.draft_requests, []

        started = time.perf_counter()
        result = await self._drafter.draft(step, sequences, requests, step.prices)
        if not result:
            return [request for request in step.draft_requests if not request.uses_model], []
        if result.timings:
            self._controller.observe_hop(time.perf_counter() - started - sum(t.seconds for t in result.timings))
        step.drafts = result.drafts
        return step.draft_requests, result.timings

    def _fail_all(self, reason: str) -> None:
        self.is_ready = False
        listeners, self._listeners = self._listeners, {}
        for listener in listeners.values():
            listener.fail(UnavailableError(reason))
