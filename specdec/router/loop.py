"""The router's loop for one verifier: fetch its drafts, schedule a time slice, run it, commit."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache

from specdec.config import Limits
from specdec.errors import SpecdecError, UnavailableError
from specdec.protocol.changes import Change
from specdec.protocol.drafts import DraftPlan, RemoteDrafts
from specdec.protocol.media import EarlyInput
from specdec.protocol.steps import Step, StepResult, VerifierInfo
from specdec.router.drafters import DraftCall, DrafterPool
from specdec.router.membership import Member
from specdec.router.scheduler import Scheduler
from specdec.router.sequences import SequenceGroup

_MAX_EARLY_INPUTS = 32  # that wait here for the next step
_REMEMBERED_EARLY_INPUTS = 1024
_LOST = "a verifier was lost in the middle of the change, so nothing has changed"


class _Drafting(NamedTuple):
    """Sequences that the drafters' replicas are at work on."""

    sequence_ids: set[int]
    calls: dict[DraftCall, Member]


class VerifierLoop:
    def __init__(
        self,
        member: Member,
        drafters: DrafterPool | None,
        limits: Callable[[], Limits],
        on_result: Callable[["VerifierLoop", StepResult], None],
    ) -> None:
        self.member = member
        self.info: VerifierInfo = member.info
        self.scheduler = Scheduler(self.info)
        self.queues = self.scheduler.queues
        self.num_free_pages = self.info.num_pages
        self.encoded_early = LRUCache[tuple[bytes, bytes], bool](_REMEMBERED_EARLY_INPUTS)  # by tenant and digest
        self._early_inputs: list[EarlyInput] = []
        self._is_encoding_early = False
        self._drafters = drafters
        self._limits = limits
        self._on_result = on_result
        self._has_work = asyncio.Event()
        self._drafting: deque[_Drafting] = deque()
        self._pruned: dict[int, np.ndarray] = {}
        self._sent_limits: Limits | None = None
        self._has_sent_drafter = False
        self._change: Change | None = None  # that it has yet to send
        self._answer = asyncio.Future[Any]()
        self._is_closed = False
        self.problem: str | None = None  # why it cannot be brought to its model's state
        self.next_attempt = 0.0

    def add(self, group: SequenceGroup) -> None:
        for sequence in group.sequences:
            self.queues.add(sequence)
        self._has_work.set()

    def add_early_input(self, early: EarlyInput) -> None:
        if len(self._early_inputs) < _MAX_EARLY_INPUTS:
            self._early_inputs.append(early)
            self.encoded_early[early.key] = True
            self._has_work.set()

    async def change(self, change: Change) -> Any:
        """One at a time. Raises the verifier's refusal, or that it has been lost."""
        if self._is_closed:
            raise UnavailableError(_LOST)
        self._change, self._answer = change, asyncio.Future()
        self._has_work.set()
        if isinstance(answer := await self._answer, SpecdecError):
            raise answer
        return answer

    def close(self) -> None:
        self._is_closed = True
        self._settle(UnavailableError(_LOST))

    async def run(self) -> None:
        """Serves until the verifier fails or hangs."""
        while True:
            await self._has_work.wait()
            while self.scheduler.has_work or self._early_inputs or self._is_encoding_early or self._change:
                await self._run_step()
            self._has_work.clear()

    async def _run_step(self) -> None:
        if self._change:
            step = Step(self.queues.released, change=self._change)
            self.queues.released, self._change = [], None
        else:
            drafts = await self._next_drafts()
            being_drafted = {sequence_id for drafting in self._drafting for sequence_id in drafting.sequence_ids}
            step = self.scheduler.schedule(being_drafted)
            step.drafts = drafts
        self._add_updates(step)

        limit = "max_failover_seconds" if step.change else "max_step_seconds"  # a load takes as long as a start
        seconds = getattr(self._limits(), limit)
        try:
            async with asyncio.timeout(seconds):
                result = await self.member.link.step(step)
        except TimeoutError:
            raise TimeoutError(f"a step took more than {limit} ({seconds:g})") from None

        if result.info:
            self.info = result.info
            self._settle(result.answer)
        self.num_free_pages = result.num_free_pages
        self._is_encoding_early = result.is_encoding_early
        self.scheduler.commit(result)
        self._prune(result)
        self._on_result(self, result)
        if result.plan:
            self._start_drafting(result.plan, result.prefers_halves)

    def _settle(self, answer: Any) -> None:
        if not self._answer.done():
            self._answer.set_result(answer)

    def _add_updates(self, step: Step) -> None:
        """What the verifier has yet to be told."""
        step.visible = {key: visible for key, visible in self._pruned.items() if key in self.queues.running}
        self._pruned = {}
        step.early_inputs = [] if self.queues.running else self._early_inputs
        self._early_inputs = []
        limits = self._limits()
        if limits is not self._sent_limits:
            step.limits = limits
            self._sent_limits = limits
        if step.drafts and self._drafters and not self._has_sent_drafter:
            step.drafter = self._drafters.info
            self._has_sent_drafter = True

    def _prune(self, result: StepResult) -> None:
        for sequence_id, prefill in result.prefills.items():
            sequence = self.queues.running.get(sequence_id)
            if sequence and prefill.scores is not None:
                self._pruned[sequence_id] = sequence.group.pruning.use_scores(prefill.scores)

    def _start_drafting(self, plan: DraftPlan, prefers_halves: bool) -> None:
        """Where that is faster, half of the streams are drafted while the other half is verified."""
        assert self._drafters
        requests = plan.requests[[each in self.queues.running for each in plan.requests["id"].tolist()]]
        overlaps = prefers_halves and not self._drafters.shares(self.info.hardware)
        middle = len(requests) // 2
        groups = [requests[:middle], requests[middle:]] if overlaps and not self._drafting else [requests]
        for group in filter(len, groups):
            calls = self._drafters.draft(replace(plan, requests=group), self.queues.running)
            sequence_ids = set(group["id"].tolist())
            if overlaps or not self._drafting:
                self._drafting.append(_Drafting(sequence_ids, calls))
            else:  # the halves become one batch again
                self._drafting[-1].sequence_ids.update(sequence_ids)
                self._drafting[-1].calls.update(calls)

    async def _next_drafts(self) -> RemoteDrafts | None:
        if not self._drafters:
            return None
        drafts = await self._drafters.collect(self._drafting.popleft().calls if self._drafting else {})
        return drafts if drafts.drafts or self._drafters.is_available else None
