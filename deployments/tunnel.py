"""Carries requests between Ray's proxy and an ingress replica, all over one connection.

Serve's own way costs each chunk more than all the rest of its work. Here what is sent in one turn of an event loop
travels as one message. A request has the shape of an ASGI call on either protocol, and the proxy reads from its
client only what ingress asks for, so a body that is refused takes no memory.
"""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from starlette.types import Receive, Scope

from deployments.backpressure import Write
from specdec.protocol.channel import Channel

logger = logging.getLogger("specdec")

Application = Callable[[Scope, Receive, Write], Awaitable[Any]]

# A message is one of these, a request's number, and a value.
_OPEN, _RECEIVED, _CANCEL = "open", "received", "cancel"  # from the proxy
_RECEIVE, _SEND, _END, _RETIRE = "receive", "send", "end", "retire"  # from ingress


@dataclass
class _Client:
    receive: Receive
    write: Write
    outcome: asyncio.Future[Any]


class ProxyEnd:
    def __init__(self, channel: Channel) -> None:
        self.takes_requests = True
        self.clients: dict[int, _Client] = {}
        self._channel = channel
        self._numbers = itertools.count()
        self._reads: set[asyncio.Task[None]] = set()
        self._listening = asyncio.create_task(self._listen())

    async def forward(self, scope: Scope, receive: Receive, write: Write) -> Any:
        """What ingress's application returns, or None if that is lost. `write` must not wait, or all others would."""
        number = next(self._numbers)
        client = self.clients[number] = _Client(receive, write, asyncio.get_running_loop().create_future())
        self._channel.send((_OPEN, number, scope))
        try:
            return await client.outcome
        except asyncio.CancelledError:
            self._channel.send((_CANCEL, number, None))
            raise
        finally:
            del self.clients[number]
            self._close_if_retired()

    async def _listen(self) -> None:
        try:
            with suppress(ConnectionError):
                while True:
                    await self._handle(await self._channel.receive())
        finally:
            self.takes_requests = False
            self._channel.close()
            for client in self.clients.values():
                if not client.outcome.done():
                    client.outcome.set_result(None)

    async def _handle(self, messages: list[tuple[str, int, Any]]) -> None:
        for kind, number, value in messages:
            client = self.clients.get(number)
            if kind == _RETIRE:
                self.takes_requests = False
                self._close_if_retired()
            elif not client or client.outcome.done():
                continue
            elif kind == _SEND:
                await client.write(value)
            elif kind == _END:
                client.outcome.set_result(value)
            else:  # it ends with its request, and is never cancelled: gRPC would still write into it
                read = asyncio.create_task(self._read(number, client.receive))
                self._reads.add(read)
                read.add_done_callback(self._reads.remove)

    async def _read(self, number: int, receive: Receive) -> None:
        with suppress(Exception):  # gRPC's, for a call that has ended
            message = await receive()
            if message.get("more_body") is False:  # HTTP's next word is that the client has left
                self._channel.send((_RECEIVED, number, message))
                message = await receive()
            if number in self.clients:
                has_left = message["type"] == "http.disconnect"
                self._channel.send((_CANCEL, number, None) if has_left else (_RECEIVED, number, message))

    def _close_if_retired(self) -> None:
        if not self.takes_requests and not self.clients:
            self._channel.close()


class IngressEnd:
    def __init__(self, channel: Channel, application: Application) -> None:
        self._channel = channel
        self._application = application
        self._requests: dict[int, tuple[asyncio.Task[Any], asyncio.Queue[Any]]] = {}
        self.listening = asyncio.create_task(self._listen())

    def retire(self) -> None:
        """The proxy sends no further requests, and closes the connection after the last that is open."""
        self._channel.send((_RETIRE, -1, None))

    async def _listen(self) -> None:
        try:
            with suppress(ConnectionError):
                while True:
                    self._handle(await self._channel.receive())
        finally:
            self._channel.close()
            for task, _ in self._requests.values():
                task.cancel()

    def _handle(self, messages: list[tuple[str, int, Any]]) -> None:
        for kind, number, value in messages:
            if kind == _OPEN:
                self._open(number, value)
            elif number in self._requests:
                task, inbox = self._requests[number]
                if kind == _RECEIVED:
                    inbox.put_nowait(value)
                else:
                    task.cancel()

    def _open(self, number: int, scope: Scope) -> None:
        inbox = asyncio.Queue[Any]()

        async def receive() -> Any:
            self._channel.send((_RECEIVE, number, None))
            return await inbox.get()

        async def send(message: Any) -> None:
            self._channel.send((_SEND, number, message))

        async def serve() -> Any:
            try:
                return await self._application(scope, receive, send)
            except Exception:
                logger.exception("a request failed")

        def end(task: asyncio.Task[Any]) -> None:
            del self._requests[number]
            self._channel.send((_END, number, None if task.cancelled() else task.result()))

        task = asyncio.create_task(serve())
        task.add_done_callback(end)
        self._requests[number] = task, inbox
