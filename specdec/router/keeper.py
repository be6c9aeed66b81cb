"""Keeps a model's verifiers in its state, and changes that state. See protocol/changes.py."""

import asyncio
import logging
import time
from collections.abc import Callable, Set
from contextlib import suppress
from dataclasses import replace
from typing import Any

from specdec.errors import SpecdecError, UnavailableError, UnknownModelError
from specdec.protocol.changes import Change, ModelState, Source, Store
from specdec.router import membership
from specdec.router.loop import VerifierLoop
from specdec.router.placement import Placement
from specdec.validation import quote

logger = logging.getLogger("specdec")

# These are in membership checks.
_GRACE = 2  # for which a retired adapter outlasts its last use: a request may be on its way
_GRACE_IN_A_NEW_ROUTER = 20  # for ingress to find it, and submit again what was running
_RETRY_PAUSE = 6  # after a verifier has failed to load something


class Keeper:
    """One thing happens at a time."""

    def __init__(
        self,
        store: Store,
        placement: Placement,
        adapters_in_use: Callable[[], Set[str | None]],
        on_change: Callable[[], None],
    ) -> None:
        self._store = store
        self._placement = placement
        self._adapters_in_use = adapters_in_use
        self._on_change = on_change
        self._lock = asyncio.Lock()
        self._is_due = asyncio.Event()
        placement.state = store.read()
        self._kept_until = dict.fromkeys(self.state.retired, _after(_GRACE_IN_A_NEW_ROUTER))

    @property
    def state(self) -> ModelState:
        return self._placement.state

    @property
    def has_verifier(self) -> bool:
        """One that has the weights, or may yet get them."""
        loops = self._placement.loops.values()
        return any(self.state.has_weights(loop.info.weights) or not loop.problem for loop in loops)

    def wake(self) -> None:
        self._is_due.set()

    async def keep_forever(self) -> None:
        while True:
            self._is_due.clear()
            async with self._lock:
                await self._forget_retired()
                await asyncio.gather(*map(self._bring, self._loops()))
            with suppress(TimeoutError):
                async with asyncio.timeout(membership.MEMBERSHIP_CHECK_SECONDS):
                    await self._is_due.wait()

    async def update_weights(self, path: Any) -> str:
        """Returns a verifier's new fingerprint. None takes the weights unless all have loaded them."""
        async with self._lock:
            await _ask_all(self._loops(), Change("check_weights", (Source(path),)))
            async with self._placement.drained():
                if any(group.fingerprint for group in self._placement.queue):
                    raise UnavailableError("replies have lost their verifier, and need these weights to end; ask again")
                loops, before = self._loops(), self.state
                try:
                    digest = await _ask_all(loops, Change("stage_weights", (Source(path),)))
                except SpecdecError:
                    await _ask_each(loops, Change("drop_staged"))
                    raise
                await self._set(replace(before, weights=Source(str(path), digest)))
                await _ask_each(loops, Change("swap_weights"))
                if not (survivors := [loop for loop in loops if loop.info.weights == digest]):
                    await self._set(before)
                    raise UnavailableError("the verifiers were lost as they took the new weights, so the old ones stay")
        logger.info("the weights are now those of %s", path)
        return survivors[0].info.fingerprint

    async def load_adapter(self, name: str, path: str) -> tuple[str, str]:
        """Returns a verifier's fingerprint, and the adapter's digest."""
        async with self._lock:
            loops = self._loops()
            digest = await _ask_all(loops, Change("add_adapter", (Source(path),)))
            await self._set_adapters(self.state.adapters | {name: Source(path, digest)})
        logger.info("the adapter %s is loaded from %s", quote(name), path)
        return max(loops, key=lambda loop: self.state.has_weights(loop.info.weights)).info.fingerprint, digest

    async def unload_adapter(self, name: str) -> None:
        async with self._lock:
            if name not in self.state.adapters:
                raise UnknownModelError(f"lora_name: this model has no adapter {quote(name)}")
            await self._set_adapters({other: each for other, each in self.state.adapters.items() if other != name})
        logger.info("the adapter %s is unloaded", quote(name))

    async def _set_adapters(self, adapters: dict[str, Source]) -> None:
        self._kept_until |= dict.fromkeys(set(self.state.adapters.values()) - set(adapters.values()), _after(_GRACE))
        await self._set(replace(self.state, adapters=adapters, retired=tuple(self._kept_until)))

    async def _forget_retired(self) -> None:
        in_use = self._adapters_in_use() if self._kept_until else ()
        for source, deadline in list(self._kept_until.items()):
            if source.digest in in_use:
                self._kept_until[source] = max(deadline, _after(_GRACE))
            elif deadline < time.monotonic():
                del self._kept_until[source]
        if len(self._kept_until) < len(self.state.retired):
            await self._set(replace(self.state, retired=tuple(self._kept_until)))

    async def _set(self, state: ModelState) -> None:
        await asyncio.to_thread(self._store.write, state)
        self._placement.state = state
        for loop in self._loops():
            loop.problem = None
        self._on_change()
        self.wake()

    def _loops(self) -> list[VerifierLoop]:
        loops = self._placement.loops.values()
        return [loop for loop in loops if loop.info.build == self.state.build and not loop.member.is_leaving]

    async def _bring(self, loop: VerifierLoop) -> None:
        wanted = {source.digest: source for source in reversed(self.state.all_adapters)}
        for digest in loop.info.adapters - wanted.keys():
            if digest not in self._adapters_in_use():
                loop.info = replace(loop.info, adapters=loop.info.adapters - {digest})  # so that it is given no more
                await _ask_each([loop], Change("remove_adapter", (digest,)))
        if loop.problem and time.monotonic() < loop.next_attempt:
            return
        tasks = [[Change("add_adapter", (wanted[digest],))] for digest in wanted.keys() - loop.info.adapters]
        if not self.state.has_weights(loop.info.weights):  # and so it has been given no sequences
            weights = (self.state.weights,)
            tasks.append([Change("check_weights", weights), Change("stage_weights", weights), Change("swap_weights")])
        problems = set()
        for changes in tasks:
            try:
                for change in changes:
                    await loop.change(change)
            except SpecdecError as error:
                problems.add(str(error))
            self._placement.dispatch()
        loop.next_attempt = _after(_RETRY_PAUSE)
        if (problem := "; ".join(sorted(problems)) or None) != loop.problem:
            loop.problem = problem
            self._on_change()
            if problem:
                logger.warning("the verifier %s lacks part of its model: %s", loop.member.name, problem)


def _after(num_checks: int) -> float:
    return time.monotonic() + num_checks * membership.MEMBERSHIP_CHECK_SECONDS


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
