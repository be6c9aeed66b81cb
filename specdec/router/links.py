"""The router's ends of its connections to workers."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import Executor
from typing import Any, Protocol


class SupersededError(Exception):
    """A newer router has taken the worker over."""


class Link(Protocol):
    """To a verifier, which takes a `Step`, or a drafter, which takes a `DraftStep`."""

    async def connect(self) -> Any:
        """Takes the worker over and empties it. Returns its `VerifierInfo` or `DrafterInfo`."""

    async def step(self, step: Any) -> Any: ...


class Directory(Protocol):
    async def links(self, load: int) -> Mapping[str, Link]:
        """The replicas that there are now, by name. `load` is the number of sequences that they are for."""


class LocalWorker:
    """A worker in this process, run off the event loop: a link, and a directory of one."""

    def __init__(self, worker: Any, executor: Executor) -> None:
        self._worker = worker
        self._executor = executor

    async def links(self, load: int) -> Mapping[str, Link]:
        return {"in this process": self}

    async def connect(self) -> Any:
        return await asyncio.wrap_future(self._executor.submit(self._worker.reset))

    async def step(self, step: Any) -> Any:
        return await asyncio.wrap_future(self._executor.submit(self._worker.step, step))
