"""An ingress replica's connection to the router. If the router is replaced, its successor gets what is unfinished."""

import asyncio
import itertools
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from specdec.errors import SpecdecError, UnavailableError
from specdec.ingress.generation import Generation
from specdec.protocol.channel import Channel
from specdec.protocol.outputs import Output
from specdec.protocol.submissions import Answer, AskForMetrics, Cancel, Failed, Started, Status, Submit, Tokens

logger = logging.getLogger("specdec")

_RETRY_SECONDS = 0.2
_MAX_FRUITLESS_SUBMISSIONS = 3  # a request that brings down every router must not go round for ever


class RouterClient:
    status: Status  # the latest

    def __init__(self, connect: Callable[[], Awaitable[Channel]], on_status: Callable[[Status], None]) -> None:
        """`connect` raises ConnectionError while there is no router."""
        self._connect = connect
        self._on_status = on_status
        self._channel: Channel | None = None
        self._ids = itertools.count()
        self._generations: dict[int, Generation] = {}
        self._fruitless_submissions: Counter[int] = Counter()
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._task: asyncio.Task[None] | None = None

    @property
    def is_connected(self) -> bool:
        return self._channel is not None

    @property
    def is_alive(self) -> bool:
        return not (self._task and self._task.done())

    async def start(self) -> None:
        self._task = asyncio.create_task(self._stay_connected(await self._open()))

    def stop(self, error: SpecdecError) -> None:
        self.fail_all(error)
        if self._task:
            self._task.cancel()
        self._disconnect()

    def send(self, message: Any) -> None:
        """While there is no router, it is dropped."""
        if self._channel:
            self._channel.send(message)

    def submit(self, generation: Generation) -> int:
        """Returns the id by which to cancel it."""
        generation_id = next(self._ids)
        self._generations[generation_id] = generation
        self._send_submission(generation_id, is_resubmission=False)
        return generation_id

    def cancel(self, generation_id: int) -> None:
        self._fruitless_submissions.pop(generation_id, None)
        generation = self._generations.pop(generation_id, None)
        if generation and generation.num_open:
            self.send(Cancel(generation_id))

    def fail_all(self, error: SpecdecError) -> None:
        for generation_id in list(self._generations):
            self._fail(generation_id, error)

    async def metrics(self) -> bytes:
        return await self.ask(AskForMetrics)

    async def ask(self, kind: Callable[..., object], *fields: object) -> Any:
        """Sends a message that gets an `Answer`."""
        if not self._channel:
            raise UnavailableError("the router is being replaced")
        question_id = next(self._ids)
        self._answers[question_id] = future = asyncio.get_running_loop().create_future()
        self._channel.send(kind(question_id, *fields))
        if isinstance(answer := await future, SpecdecError):
            raise answer
        return answer

    async def _open(self) -> Channel:
        """Returns once a router has answered."""
        while True:
            with suppress(ConnectionError):
                channel = await self._connect()
                try:
                    statuses = await channel.receive()
                except BaseException:
                    channel.close()
                    raise
                self._channel = channel
                for status in statuses:
                    self._handle(status)
                return channel
            await asyncio.sleep(_RETRY_SECONDS)

    async def _stay_connected(self, channel: Channel) -> None:
        while True:
            with suppress(ConnectionError):
                while True:
                    for message in await channel.receive():
                        self._handle(message)
            self._disconnect()
            logger.warning("lost the router; %d requests wait for its successor", len(self._generations))
            channel = await self._reopen()
            for generation_id in list(self._generations):
                self._send_submission(generation_id, is_resubmission=True)

    async def _reopen(self) -> Channel:
        while True:
            seconds = self.status.config.limits.max_failover_seconds
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    return await self._open()
            self.fail_all(UnavailableError(f"the router was lost, and no other came within {seconds:g} s"))

    def _disconnect(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel = None
        for question_id in list(self._answers):
            self._answer(question_id, UnavailableError("the router is being replaced, and has not answered; ask again"))

    def _send_submission(self, generation_id: int, *, is_resubmission: bool) -> None:
        generation = self._generations[generation_id]
        if not (self._channel and generation.num_open):
            return
        if self._fruitless_submissions[generation_id] >= _MAX_FRUITLESS_SUBMISSIONS:
            problem = f"{_MAX_FRUITLESS_SUBMISSIONS} routers in a row were lost while they had this request"
            self._fail(generation_id, UnavailableError(problem))
            return
        self._fruitless_submissions[generation_id] += 1
        waited_seconds = time.monotonic() - generation.arrived
        self.send(Submit(generation_id, generation.base_model, generation.to_submit(), waited_seconds, is_resubmission))

    def _handle(self, message: Any) -> None:
        match message:
            case Tokens():
                for place, generation_id, index in zip(message.places, message.ids, message.indices, strict=True):
                    if generation_id in self._generations:
                        self._deliver(generation_id, index, message.outputs[place])
            case Started() if message.id in self._generations:
                self._generations[message.id].start(message)
            case Failed() if message.id in self._generations:
                self._fail(message.id, message.error)
            case Answer() if message.id in self._answers:
                self._answer(message.id, message.value)
            case Status():
                self.status = message
                self._on_status(message)

    def _deliver(self, generation_id: int, index: int, output: Output) -> None:
        generation = self._generations[generation_id]
        self._fruitless_submissions.pop(generation_id, None)
        try:
            if generation.add(index, output):
                self.send(Cancel(generation_id, index))
        except Exception:  # one reply's fault must not end the others
            logger.exception("a reply could not be written")
            generation.fail(SpecdecError("the reply could not be written; see the server's log"))
        if generation.error:
            self.cancel(generation_id)

    def _fail(self, generation_id: int, error: SpecdecError) -> None:
        self._generations[generation_id].fail(error)
        self.cancel(generation_id)

    def _answer(self, question_id: int, value: Any) -> None:
        future = self._answers.pop(question_id)
        if not future.cancelled():
            future.set_result(value)
