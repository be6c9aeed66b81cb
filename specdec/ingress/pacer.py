"""A chunk costs far more than a token, so among many streams each gets fewer, larger ones."""

import asyncio

from specdec.ingress.generation import Generation

_UNPACED_STREAMS = 4
_CHUNKS_PER_SECOND = 2000  # of all streams together
_MAX_BEAT_SECONDS = 0.06  # so that even a late chunk is within 100 ms of the last


class Pacer:
    """All streams keep one beat, so that their chunks travel together, and always in one order."""

    def __init__(self) -> None:
        self.streams: dict[Generation, None] = {}  # that have their first token
        self._next_beat: asyncio.TimerHandle | None = None

    async def wait(self, generation: Generation) -> None:
        if len(self.streams) <= _UNPACED_STREAMS:
            return
        if not self._next_beat:
            seconds = min(len(self.streams) / _CHUNKS_PER_SECOND, _MAX_BEAT_SECONDS)
            self._next_beat = asyncio.get_running_loop().call_later(seconds, self._beat)
        await generation.pause()

    def _beat(self) -> None:
        self._next_beat = None
        for generation in self.streams:
            generation.resume()
