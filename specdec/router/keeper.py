"""Keeps a model's verifiers in its state, and changes that state. See protocol/changes.py."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from specdec.errors import SpecdecError, UnavailableError
from specdec.protocol.changes import Change, ModelState, Source, Store
from specdec.router import membership
from specdec.router.loop import VerifierLoop
from specdec.router.placement import Placement

logger = logging.getLogger("specdec")


class Keeper:
    """One thing happens at a time."""

    def __init__(self, store: Store, placement: Placement, on_change: Callable[[], None]) -> None:
        self._store = store
        self._placement = placement
        self._on_change = on_change
        self._lock = asyncio.Lock()
        self._is_due = asyncio.Event()
        self._use(store.read())

    @property
    def has_verifier(self) -> bool:
        """One that has the weights, or may yet get them."""
        loops = self._placement.loops.values()
        return any(not loop.problem or self._placement.weights in (None, loop.info.weights) for loop in loops)

    def wake(self) -> None:
        self._is_due.set()

    async def keep_forever(self) -> None:
        while True:
            self._is_due.clear()
            async with self._lock:
                await asyncio.gather(*map(self._bring, self._loops()))
            with suppress(TimeoutError):
                async with asyncio.timeout(membership.MEMBERSHIP_CHECK_SECONDS):
                    await self._is_due.wait()

    async def update_weights(self, path: Any) -> str:
        """Returns a verifier's new fingerprint. None takes the weights unless all have loaded them."""
        async with self._lock:
            source = Source(path)
            await _ask_all(self._loops(), Change("check_weights", (source,)))
            async with self._placement.drained():
                loops = self._loops()
                before = self.state
                try:
                    digest = await _ask_all(loops, Change("stage_weights", (source,)))
                    await self._set(replace(before, weights=Source(str(path), digest)))
                    await _ask_each(loops, Change("swap_weights"))
                    if not (survivors := [loop for loop in loops if loop.info.weights == digest]):
                        await self._set(before)
                        raise UnavailableError("the verifiers were lost while they took the new weights")
                    for loop in survivors:
                        loop.problem = None
                    self._on_change()
                except SpecdecError:
                    await _ask_each(loops, Change("drop_staged"))
                    raise
        logger.info("the weights are now those of %s", path)
        return survivors[0].info.fingerprint

    def _use(self, state: ModelState) -> None:
        self.state = state
        self._placement.weights = state.weights and state.weights.digest

    async def _set(self, state: ModelState) -> None:
        await asyncio.to_thread(self._store.write, state)
        self._use(state)
        self._on_change()

    def _loops(self) -> list[VerifierLoop]:
        loops = self._placement.loops.values()
        return [loop for loop in loops if loop.info.build == self.state.build and not loop.member.is_leaving]

    async def _bring(self, loop: VerifierLoop) -> None:
        """One that has other weights has no sequences, since it is given none."""
        weights = self.state.weights
        problem = None
        if weights and loop.info.weights != weights.digest:
            try:
                await loop.change(Change("check_weights", (weights,)))
                await loop.change(Change("stage_weights", (weights,)))
                await loop.change(Change("swap_weights"))
            except SpecdecError as error:
                problem = str(error)
        if problem != loop.problem:
            loop.problem = problem
            self._on_change()
            if problem:
                logger.warning("the verifier %s is out of step with its model: %s", loop.member.name, problem)
        self._placement.dispatch()


async def _ask_each(loops: list[VerifierLoop], change: Change) -> list[Any]:
    return await asyncio.gather(*(loop.change(change) for loop in loops), return_exceptions=True)


async def _ask_all(loops: list[VerifierLoop], change: Change) -> Any:
    """The answer that all of them give. It raises only once each has answered."""
    answers = await _ask_each(loops, change)
    for answer in answers:
        if isinstance(answer, BaseException):
            raise answer
    if not answers:
        raise UnavailableError("no verifier is available")
    if len(set(answers)) > 1:
        raise UnavailableError(f"the verifiers found different files at {change.arguments[0].path}")
    return answers[0]
