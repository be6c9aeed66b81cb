"""Runs in Ray's proxy, between a reply and its client's socket.

On its own, the proxy buffers any amount for a client that has stopped reading, and misses a gRPC client
that leaves during a write. Either way the router would decode on, for nobody.
"""

import asyncio
import inspect
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send

from specdec.api import inference_pb2

# A reader is given up when it is past both, so that neither one large chunk nor a short pause is held against it.
_MAX_UNREAD_BYTES = 2 << 20
_MAX_LAG_SECONDS = 10

Write = Callable[[Any], Awaitable[None]]


def add_grpc_service(servicer: object, server: Any) -> None:
    """For `grpc_servicer_functions`."""
    make_handler = server.service_handler_factory

    def make_relayed_handler(**method: Any) -> Callable[..., Any]:
        handler = make_handler(**method)
        return partial(_serve_grpc_stream, handler) if inspect.isasyncgenfunction(handler) else handler

    server.service_handler_factory = make_relayed_handler
    # With no deserialiser a message stays bytes here. Parsing a crafted one would stall every stream.
    service = inference_pb2.DESCRIPTOR.services_by_name["Inference"]
    handlers = {}
    for method in service.methods:
        kind = grpc.unary_stream_rpc_method_handler if method.server_streaming else grpc.unary_unary_rpc_method_handler
        handlers[method.name] = kind(getattr(servicer, method.name))
    server.add_generic_rpc_handlers((grpc.method_handlers_generic_handler(service.full_name, handlers),))


def http_middleware() -> list[Middleware]:
    """For RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH."""
    return [Middleware(_RelayedHttp)]


async def _serve_grpc_stream(handler: Callable[..., AsyncIterator[bytes]], request: object, context: Any) -> None:
    async def produce(write: Write) -> None:
        async for message in handler(request, context):
            if message:  # an empty one only carries an error's status
                await write(message)

    if not await _relay(produce, context.write, len):
        await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "the client left too much of its reply unread")


@dataclass
class _RelayedHttp:
    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Returning in mid-reply closes the connection."""

        async def produce(write: Write) -> None:
            await self.app(scope, receive, write)

        await _relay(produce, send, lambda message: len(message.get("body", b"")))


async def _relay(
    produce: Callable[[Write], Coroutine[Any, Any, None]], write: Write, size: Callable[[Any], int]
) -> bool:
    """Whether the reader kept up. The producer never waits for a write, so cancelling it always reaches the router."""
    unread = asyncio.Queue[Any]()
    num_bytes, last_in_bounds, has_kept_up = 0, time.monotonic(), True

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
        if has_kept_up:
            producer.result()
    finally:
        producer.cancel()
        await asyncio.wait([producer])  # it still reads its gRPC call, which is freed once the handler returns
    return has_kept_up
