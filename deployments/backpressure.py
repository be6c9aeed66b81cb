"""Runs in Ray's proxy, between a reply and its client's socket.

On its own, the proxy buffers any amount for a client that has stopped reading, and misses a gRPC client
that leaves during a write. Either way a verifier would decode on, for nobody.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

INGRESS_LOST = "the ingress replica of this request was lost; send the request again"
TIMED_OUT = "the request took longer than the Serve config's request_timeout_s"

# A reader is given up when it stays past a bound, so that neither one large chunk nor a short pause is held against it.
_MAX_UNREAD_BYTES = 2 << 20
_MAX_UNREAD_BYTES_WHILE_READING = 64 << 20
_MAX_LAG_SECONDS = 10

Write = Callable[[Any], Awaitable[None]]


async def with_backpressure(
    produce: Callable[[Write], Coroutine[Any, Any, None]], write: Write, size: Callable[[Any], int]
) -> bool:
    """Whether the reader kept up. The producer never waits for a write, so cancelling it always reaches the router."""
    unread = asyncio.Queue[Any]()
    num_bytes = 0
    last_in_bounds = time.monotonic()
    has_kept_up = True

    async def enqueue(message: Any) -> None:
        nonlocal num_bytes, last_in_bounds, has_kept_up
        if num_bytes <= _MAX_UNREAD_BYTES:
            last_in_bounds = time.monotonic()
        elif has_kept_up and time.monotonic() - last_in_bounds > _MAX_LAG_SECONDS:
            has_kept_up = False
            producer.cancel()
        if has_kept_up:
            num_bytes += size(message)
            unread.put_nowait(message)

    producer = asyncio.create_task(produce(enqueue))
    producer.add_done_callback(lambda _: unread.put_nowait(None))
    try:
        while (message := await unread.get()) is not None and has_kept_up:
            num_bytes -= size(message)
            await write(message)
            if num_bytes <= _MAX_UNREAD_BYTES_WHILE_READING:
                last_in_bounds = time.monotonic()
        if has_kept_up:
            producer.result()
    finally:
        producer.cancel()
        await asyncio.wait([producer])  # it still reads its gRPC call, which is freed once the handler returns
    return has_kept_up
