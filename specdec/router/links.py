"""The router's ends of its connections to workers."""

import asyncio
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Executor
from typing import Any, Protocol

from specdec.protocol.channel import Address, SocketChannel


class Link(Protocol):
    """To a verifier, which takes a `Step`, or a drafter, which takes a `DraftStep`."""

    async def connect(self) -> Any:
        """Takes the worker over and empties it. Returns its `VerifierInfo` or `DrafterInfo`."""

    async def step(self, step: Any) -> Any: ...

    async def wait_closed(self) -> None:
        """Returns if the worker goes away, even while it is idle."""

    def close(self) -> None: ...


class Directory(Protocol):
    async def check_membership(self, load: int) -> Mapping[str, Link]:
        """The replicas that there are now, by name. `load` is the number of sequences that they are for."""


class SocketLink:
    """To a `WorkerServer`, which answers in the order that it was asked."""

    def __init__(self, address: Address, lease: int) -> None:
        self._address = address
        self._lease = lease
        self._channel: SocketChannel | None = None
        self._pending: deque[asyncio.Future[Any]] = deque()

    async def connect(self) -> Any:
        self._channel = await SocketChannel.connect(self._address)
        self._reader = asyncio.create_task(self._read_answers(self._channel))
        return await self.step(self._lease)

    async def step(self, step: Any) -> Any:
        if not self._channel or self._reader.done():
            raise ConnectionError("the connection closed")
        self._pending.append(asyncio.get_running_loop().create_future())
        self._channel.send(step)
        answer = await self._pending[-1]
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def wait_closed(self) -> None:
        await asyncio.wait([self._reader])

    def close(self) -> None:
        if self._channel:
            self._channel.close()

    async def _read_answers(self, channel: SocketChannel) -> None:
        try:
            while True:
                for answer in await channel.receive():
                    self._resolve_oldest(answer)
        except ConnectionError as error:
            while self._pending:
                self._resolve_oldest(error)

    def _resolve_oldest(self, answer: Any) -> None:
        future = self._pending.popleft()
        if not future.cancelled():
            future.set_result(answer)


class LocalWorker:
    """A worker in this process, run off the event loop: a link, and a directory of one."""

    def __init__(self, worker: Any, executor: Executor) -> None:
        self._worker = worker
        self._executor = executor

    async def check_membership(self, load: int) -> Mapping[str, Link]:
        return {"in this process": self}

    async def connect(self) -> Any:
        return await asyncio.wrap_future(self._executor.submit(self._worker.reset))

    async def step(self, step: Any) -> Any:
        return await asyncio.wrap_future(self._executor.submit(self._worker.step, step))

    async def wait_closed(self) -> None:
        await asyncio.Event().wait()

    def close(self) -> None:
        pass
