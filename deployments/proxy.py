"""Puts the turnstile and the relay into Ray's proxy, for both protocols, and for HTTP the pace of uploads."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc
from grpc_health.v1 import health_pb2_grpc
from starlette.middleware import Middleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deployments.relay import Write, relay
from deployments.turnstile import BUSY, Turnstile
from deployments.uploads import UploadPacer
from specdec.api import inference_pb2
from specdec.api.exchange import error_response, event, named_event
from specdec.errors import QueueFullError, UnavailableError

# Past 1,000 calls that Python has yet to see, gRPC cancels some without a reason. The turnstile gives one.
_GRPC_BACKLOG = [("grpc.server.max_pending_requests", 20_000), ("grpc.server.max_pending_requests_hard_limit", 30_000)]

_turnstile = Turnstile()
_uploads = UploadPacer()


def add_grpc_service(servicer: object, server: Any) -> None:
    """For `grpc_servicer_functions`."""
    make_handler = server.service_handler_factory

    def make_guarded_handler(**method: Any) -> Callable[..., Any]:
        handler = make_handler(**method)
        return partial(_serve_grpc_stream if inspect.isasyncgenfunction(handler) else _serve_grpc_call, handler)

    server.service_handler_factory = make_guarded_handler
    # With no deserialiser a message stays bytes here. Parsing a crafted one would stall every stream.
    service = inference_pb2.DESCRIPTOR.services_by_name["Inference"]
    handlers = {}
    for method in service.methods:
        kind = grpc.unary_stream_rpc_method_handler if method.server_streaming else grpc.unary_unary_rpc_method_handler
        handlers[method.name] = kind(getattr(servicer, method.name))
    server.add_generic_rpc_handlers((grpc.method_handlers_generic_handler(service.full_name, handlers),))
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)


def http_middleware() -> list[Middleware]:
    """For RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH, which is also all of ours that runs before the gRPC server."""
    # Serve has no public way to give that server options.
    from ray.serve._private.constants import DEFAULT_GRPC_SERVER_OPTIONS

    DEFAULT_GRPC_SERVER_OPTIONS.extend(_GRPC_BACKLOG)
    return [Middleware(_GuardedHttp)]


async def _serve_grpc_call(handler: Callable[..., Awaitable[bytes]], request: object, context: Any) -> bytes:
    await _enter_or_abort(context)
    return await handler(request, context)


async def _serve_grpc_stream(handler: Callable[..., AsyncIterator[bytes]], request: object, context: Any) -> None:
    async def produce(write: Write) -> None:
        async for message in handler(request, context):
            if message:  # an empty one only carries an error's status
                await write(message)

    await _enter_or_abort(context)
    if not await relay(produce, context.write, len):
        await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "the client left too much of its reply unread")


async def _enter_or_abort(context: Any) -> None:
    if not await _turnstile.enter():
        await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, BUSY)


@dataclass
class _GuardedHttp:
    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Returning in mid-reply closes the connection."""
        is_in_event_stream = False

        async def watch(write: Write, message: Message) -> None:
            nonlocal is_in_event_stream
            if message["type"] == "http.response.start":
                is_in_event_stream = any(value.startswith(b"text/event-stream") for _, value in message["headers"])
            elif not message.get("more_body"):
                is_in_event_stream = False
            await write({**message, "is_event": is_in_event_stream})

        def unread_bytes(message: Message) -> int:
            """Only a stream's count: nothing is decoded any more for a reply that is sent whole."""
            return len(message.get("body", b"")) if message.get("is_event") else 0

        async def produce(write: Write) -> None:
            await self.app(scope, _uploads.pace(receive), partial(watch, write))
            if is_in_event_stream:
                _, body = error_response(UnavailableError("the ingress replica of this stream was lost"))
                is_named = scope["path"].endswith(("/messages", "/responses"))
                text = named_event({"type": "error"} | body) if is_named else event(body)
                await write({"type": "http.response.body", "body": text.encode()})

        if scope.get("method") == "POST" and not await _turnstile.enter():
            status, body = error_response(QueueFullError(BUSY))
            await JSONResponse(body, status, {"retry-after": "1"})(scope, receive, send)
            return
        await relay(produce, send, unread_bytes)
