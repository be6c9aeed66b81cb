"""The response to a streamed HTTP request. Clients give up on a silent one, so it shows that it lives."""

import asyncio
from collections.abc import Awaitable, Callable

from specdec.api.exchange import Json

BEAT_SECONDS = 5.0  # a stream is silent for two of these at most
_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8")]


class EventStream:
    """Its headers go with its first bytes. Until then the request can still be refused with a status."""

    def __init__(self, send: Callable[[Json], Awaitable[None]]) -> None:
        self.has_begun = False
        self._send = send
        self._is_silent = True
        self._writing = asyncio.Lock()

    async def write(self, events: str, *, is_last: bool = False) -> None:
        async with self._writing:
            self._is_silent = False
            if not self.has_begun:
                self.has_begun = True
                await self._send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            await self._send({"type": "http.response.body", "body": events.encode(), "more_body": not is_last})

    async def keep_alive(self, ping: Callable[[], str]) -> None:
        """Until it is cancelled. `ping` gives nothing while it is too early for one."""
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            if self._is_silent and not self._writing.locked() and (events := ping()):
                await self.write(events)
            self._is_silent = True
