"""A model's replicas, as the router sees them: finds them, gives each sequence a place, and moves it on failure."""

import asyncio
import contextlib
import logging
import time
from collections import OrderedDict, deque
from collections.abc import Coroutine, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Protocol

from specdec.config import Limits
from specdec.errors import UnavailableError
from specdec.protocol.steps import PAGE_SIZE, Outcome, VerifierInfo
from specdec.router.drafters import DrafterPool
from specdec.router.links import Directory, Link, SupersededError
from specdec.router.loop import DecodingLoop
from specdec.router.metrics import ModelMetrics
from specdec.router.scheduler import Sequence
from specdec.runtime.prefix_index import page_key

logger = logging.getLogger("specdec")

_REFRESH_SECONDS = 2
_MAX_FRUITLESS_MOVES = 3  # a request that brings down every verifier must not go round for ever
_TOKENS_PER_NEIGHBOUR = 64  # of prefill: what one more stream beside it is taken to cost a sequence


class Listener(Protocol):
    def accept(self, outcome: Outcome) -> bool:
        """Takes a sequence's new tokens, and says whether it has ended."""

    def fail(self, error: Exception) -> None: ...


@dataclass(eq=False)
class _Replica:
    loop: DecodingLoop
    prefixes: OrderedDict[bytes, None] = field(default_factory=OrderedDict)  # of the pages that it is likely to hold


@dataclass(eq=False)
class _Entry:
    sequence: Sequence
    listener: Listener
    replica: _Replica | None = None
    fruitless_moves: int = 0


class Fleet:
    info: VerifierInfo  # of the verifier with the longest context, or the last that there was

    def __init__(self, verifiers: Directory, drafters: Directory | None, limits: Limits, metrics: ModelMetrics) -> None:
        self.limits = limits
        self._verifiers = verifiers
        self._drafters = drafters
        self._metrics = metrics
        self._pool = DrafterPool() if drafters else None
        self._replicas: dict[str, _Replica] = {}
        self._connecting: set[str] = set()
        self._entries: dict[int, _Entry] = {}
        self._queue: deque[_Entry] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._last_loss = 0.0
        self._is_superseded = False

    @property
    def loops(self) -> list[DecodingLoop]:
        return [replica.loop for replica in self._replicas.values()]

    @property
    def num_waiting(self) -> int:
        return len(self._queue) + sum(len(loop.scheduler.waiting) for loop in self.loops)

    @property
    def num_drafters(self) -> int:
        return len(self._pool.replicas) if self._pool else 0

    @property
    def is_alive(self) -> bool:
        return self._is_superseded or not self._watcher.done()

    async def wait_for_workers(self) -> None:
        for directory in self._verifiers, self._drafters:
            while directory is not None and not await directory.links(0):
                await asyncio.sleep(_REFRESH_SECONDS / 10)

    async def start(self) -> None:
        """Returns once it can serve. Workers are taken over one by one, since each may be timing itself."""
        while not self._replicas:
            for connecting in await self._discover():
                await connecting
            if not self._replicas:
                await asyncio.sleep(_REFRESH_SECONDS / 10)
        self._watcher = self._spawn(self._watch())

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._replicas.clear()
        self._fail(list(self._entries.values()), "the server is shutting down")

    def submit(self, sequence: Sequence, listener: Listener) -> None:
        if not self._replicas:
            raise UnavailableError("no verifier is available")
        self._entries[sequence.id] = entry = _Entry(sequence, listener)
        self._queue.append(entry)
        self._dispatch()

    def cancel(self, sequence: Sequence) -> None:
        if entry := self._entries.pop(sequence.id, None):
            if entry.replica:
                entry.replica.loop.scheduler.remove(sequence)
            else:
                self._queue.remove(entry)
            if self._pool:
                self._pool.release(sequence.id)
            self._dispatch()

    def _deliver(self, sequence: Sequence, outcome: Outcome) -> None:
        entry = self._entries[sequence.id]
        entry.fruitless_moves = 0
        try:
            has_ended = entry.listener.accept(outcome)
        except Exception as error:  # one reply's fault must not pass for the verifier's
            entry.listener.fail(error)
            has_ended = True
        if has_ended:
            self.cancel(sequence)

    def _dispatch(self) -> None:
        """Oldest first. A sequence that waits for a verifier of its own kind holds up nobody."""
        stranded = []
        while self._queue:
            if not (suitable := self._suitable(sequence := self._queue[0].sequence)):
                stranded.append(self._queue.popleft())
            elif roomy := [replica for replica in suitable if replica.loop.scheduler.has_room_for(sequence)]:
                self._queue[0].replica = replica = self._choose(roomy, sequence)
                replica.loop.add(self._queue.popleft().sequence)
            else:
                break
        self._queue.extendleft(reversed(stranded))

    def _suitable(self, sequence: Sequence) -> list[_Replica]:
        return [
            replica
            for replica in self._replicas.values()
            if sequence.fingerprint in (None, replica.loop.info.fingerprint)
            and sequence.max_length <= replica.loop.info.context_length
        ]

    def _choose(self, replicas: list[_Replica], sequence: Sequence) -> _Replica:
        """The one with the least to prefill before the first token, and the fewest streams after it."""
        if len(self._replicas) == 1:
            return replicas[0]
        keys = list(_page_keys(sequence))

        def cost(replica: _Replica) -> int:
            num_cached = PAGE_SIZE * len(list(takewhile(replica.prefixes.__contains__, keys)))
            num_pending = sum(_TOKENS_PER_NEIGHBOUR + s.num_pending_tokens for s in replica.loop.scheduler.sequences)
            return num_pending - num_cached

        best = min(replicas, key=cost)
        for key in reversed(keys):
            best.prefixes[key] = None
            best.prefixes.move_to_end(key)
        while len(best.prefixes) > best.loop.info.num_pages:
            best.prefixes.popitem(last=False)
        return best

    async def _watch(self) -> None:
        while not self._is_superseded:
            await asyncio.sleep(_REFRESH_SECONDS)
            for connecting in await self._discover():
                self._spawn(connecting)
            if time.monotonic() - self._last_loss > (seconds := self.limits.max_failover_seconds):
                stranded = [entry for entry in self._queue if not self._suitable(entry.sequence)]
                self._fail(stranded, f"its verifier was lost, and no other came within {seconds:g} s")

    async def _discover(self) -> list[Coroutine[Any, Any, None]]:
        """A coroutine for each worker that is not connected; drafters first, since a loop needs their costs."""
        drafters = await self._drafters.links(len(self._entries)) if self._drafters else {}
        verifiers = await self._verifiers.links(len(self._entries))
        known = {*self._replicas, *self._connecting, *(self._pool.replicas if self._pool else ())}
        found = [(f"drafter {name}", link) for name, link in drafters.items()]
        found += [(f"verifier {name}", link) for name, link in verifiers.items()]
        return [self._connect(name, link) for name, link in found if name not in known]

    async def _connect(self, name: str, link: Link) -> None:
        self._connecting.add(name)
        with self._surviving(name):
            if not isinstance(info := await link.connect(), VerifierInfo):
                assert self._pool
                self._pool.add(name, link, info)
            elif not self._pool or self._pool.info:
                self._replicas[name] = _Replica(DecodingLoop(link, info, self._pool, self._metrics, self._deliver))
                self._spawn(self._serve(name))
                self._update_info()
                self._dispatch()
        self._connecting.remove(name)

    async def _serve(self, name: str) -> None:
        with self._surviving(name):
            await self._replicas[name].loop.run(lambda: self.limits.max_step_seconds)
        # Tokens depend on the sequence alone, so a prefill of what there is so far continues it exactly.
        orphans = [self._entries[sequence.id] for sequence in self._replicas.pop(name).loop.scheduler.sequences]
        self._last_loss = time.monotonic()
        self._update_info()
        self._metrics.moves.inc(len(orphans))
        for entry in reversed(orphans):
            entry.replica, entry.fruitless_moves = None, entry.fruitless_moves + 1
            self._queue.appendleft(entry)
        if self._is_superseded:
            self._fail(list(self._queue), "a newer router has taken over; send the request again")
        hopeless = [entry for entry in self._queue if entry.fruitless_moves >= _MAX_FRUITLESS_MOVES]
        self._fail(hopeless, f"{_MAX_FRUITLESS_MOVES} verifiers in a row failed while they ran this request")
        self._dispatch()

    def _update_info(self) -> None:
        if self._replicas:
            self.info = max((loop.info for loop in self.loops), key=lambda info: info.context_length)

    @contextlib.contextmanager
    def _surviving(self, name: str) -> Iterator[None]:
        try:
            yield
        except SupersededError:
            self._is_superseded = True
        except Exception as error:
            logger.warning("lost the %s: %s", name, str(error) or "it did not answer in time")

    def _fail(self, entries: list[_Entry], reason: str) -> None:
        for entry in entries:
            entry.listener.fail(UnavailableError(reason))
            self._entries.pop(entry.sequence.id)
            if self._pool:
                self._pool.release(entry.sequence.id)
        self._queue = deque(entry for entry in self._queue if entry.sequence.id in self._entries)

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._tasks.discard)
        return task


def _page_keys(sequence: Sequence) -> Iterator[bytes]:
    if (key := sequence.cache_key) is not None:
        for index in range(len(sequence.token_ids) // PAGE_SIZE):
            yield (key := page_key(sequence, index, key))
