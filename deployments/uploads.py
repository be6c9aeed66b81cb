"""Runs in Ray's proxy, and slows large bodies down until ingress has had its say.

On its own, the proxy reads any body as fast as it comes. By the time that ingress refused one for lack of room,
both would hold all of it.
"""

import asyncio
import time

from starlette.types import Message, Receive

from specdec.ingress.budget import SMALL_BODY_BYTES

_REFUSAL_SECONDS = 0.1  # the time that ingress is given to refuse a body by its declared length
_BYTES_PER_SECOND = 250e6  # of all large bodies together, which bounds what a later refusal lets in


class UploadPacer:
    def __init__(self) -> None:
        self._busy_until = 0.0

    def pace(self, receive: Receive) -> Receive:
        num_bytes = 0

        async def paced_receive() -> Message:
            nonlocal num_bytes
            message = await receive()
            block_bytes = len(message.get("body", b""))
            was_small = num_bytes <= SMALL_BODY_BYTES
            num_bytes += block_bytes
            if message.get("more_body") and num_bytes > SMALL_BODY_BYTES:
                await asyncio.sleep(_REFUSAL_SECONDS if was_small else self._take_turn(block_bytes))
            return message

        return paced_receive

    def _take_turn(self, num_bytes: int) -> float:
        """The seconds until these bytes are due."""
        now = time.monotonic()
        due = max(self._busy_until, now)
        self._busy_until = due + num_bytes / _BYTES_PER_SECOND
        return due - now
