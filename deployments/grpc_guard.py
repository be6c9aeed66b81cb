"""Runs in Ray's proxy, around each gRPC call.

Every method is served as if it streamed both ways. That is the same on the wire, but leaves the reads and writes to us.
Requests stay bytes here: parsing a crafted one would stall every stream.
"""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pickle import PickleBuffer
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from ray.serve.generated import serve_pb2

from deployments.admission_control import BUSY, AdmissionControl
from deployments.backpressure import INGRESS_LOST, TIMED_OUT, Write, with_backpressure
from deployments.stalls import GrpcStalls
from deployments.tunnel import Application
from specdec.api import inference_pb2
from specdec.api.access import grpc_peer_host

SERVER_OPTIONS = [
    # gRPC would cancel calls that Python has yet to see, without a reason. Admission control gives one.
    ("grpc.server.max_pending_requests", 1 << 30),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 30),
    ("grpc.server_max_unrequested_time_in_server", 3600),
    # With probes it takes in megabytes of a message that nobody has asked for yet; without, 64 KiB.
    ("grpc.http2.bdp_probe", 0),
    # A client tells how much it has read only with its next frame, which a ping brings about.
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 600_000),
    ("grpc.http2.ping_timeout_ms", 600_000),
]
_INFERENCE = inference_pb2.DESCRIPTOR.services_by_name["Inference"]
_HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"]
_RAYS_OWN = serve_pb2.DESCRIPTOR.services_by_name["RayServeAPIService"]
_MAX_KEYLESS_BYTES = 4096
_KEYLESS_TURN_SECONDS = 1


class _StatusError(Exception):
    """A code and its details. The error of `context.abort` would keep the call's messages in a reference cycle."""


@contextmanager
def _ending_with_status(context: Any) -> Iterator[None]:
    try:
        yield
    except _StatusError as error:
        code, details = error.args
        context.set_code(code)
        context.set_details(details)


class GrpcGuard(grpc.aio.ServerInterceptor):
    def __init__(self, forward: Application, rays_handler: Callable[[str], Any], admission: AdmissionControl) -> None:
        """`forward` passes a call on to ingress. `rays_handler` makes the handler for a method of Ray's own."""
        self._forward = forward
        self._rays_handler = rays_handler
        self._admission = admission
        self._stalls = GrpcStalls()
        self._probes = _KeylessMessages(health_pb2.HealthCheckRequest)  # Ray's own ignore their message
        self._reflections = _KeylessMessages(ServerReflectionRequest)

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        return [
            grpc.method_handlers_generic_handler(
                service.full_name,
                {
                    each.name: grpc.stream_stream_rpc_method_handler(partial(self._serve, each))
                    for each in service.methods
                },
            )
            for service in (_INFERENCE, _HEALTH, _RAYS_OWN)
        ]

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        handler = await continuation(handler_call_details)
        if handler and handler_call_details.method.startswith("/grpc.reflection."):
            return grpc.stream_stream_rpc_method_handler(partial(self._reflect, handler))
        return handler

    async def _serve(self, method: Any, _: object, context: Any) -> None:
        with _ending_with_status(context):
            await self._pass_on(method, context)

    async def _pass_on(self, method: Any, context: Any) -> None:
        if not await self._admission.enter():
            raise _StatusError(grpc.StatusCode.RESOURCE_EXHAUSTED, BUSY)
        service = method.containing_service
        if service is _RAYS_OWN:
            handler = self._rays_handler(f"/{service.full_name}/{method.name}")
            return await context.write(await handler(await self._probes.read(context), context))
        metadata = dict(context.invocation_metadata())
        request_id = metadata.get("request_id") or uuid.uuid4().hex
        context.set_trailing_metadata([("request_id", request_id)])
        scope = {
            "type": "grpc",
            "method": method.name,
            "metadata": metadata,
            "peer_host": grpc_peer_host(context.peer()),
            "request_id": request_id,
        }
        if service is _HEALTH:
            if (probe := await self._probes.read(context)) is grpc.aio.EOF:
                raise _StatusError(grpc.StatusCode.INVALID_ARGUMENT, "the call has no message")
            scope["service"] = probe.service
        status = grpc.StatusCode.UNAVAILABLE, INGRESS_LOST

        async def receive() -> dict[str, Any]:
            message = await context.read()
            return {"type": "grpc.request", "body": None if message is grpc.aio.EOF else PickleBuffer(message)}

        async def produce(write: Write) -> None:
            nonlocal status
            try:
                status = await self._forward(scope, receive, lambda reply: write(reader.expect(reply))) or status
            except TimeoutError:
                status = grpc.StatusCode.DEADLINE_EXCEEDED, TIMED_OUT

        with self._stalls.watch(context) as reader:
            if not await with_backpressure(produce, reader.write, len):
                status = grpc.StatusCode.RESOURCE_EXHAUSTED, "the client left too much of its reply unread"
        raise _StatusError(*status)

    async def _reflect(self, handler: Any, _: object, context: Any) -> None:
        async def requests() -> AsyncIterator[Any]:
            while (request := await self._reflections.read(context)) is not grpc.aio.EOF:
                yield request

        with _ending_with_status(context):
            async for reply in handler.stream_stream(requests(), context):
                await context.write(reply.SerializeToString())


class _KeylessMessages:
    """Anyone may send these, and a message's size shows only once it is read. So they are read one at a time."""

    def __init__(self, kind: type[Message]) -> None:
        self._kind = kind
        self._turn = asyncio.Lock()
        self._num_calls = 0

    async def read(self, context: Any) -> Any:
        self._num_calls += 1
        try:
            message = await self._read_in_turn(context)
        finally:
            self._num_calls -= 1
        with suppress(DecodeError):
            if message is grpc.aio.EOF:
                return message
            if len(message) <= _MAX_KEYLESS_BYTES:
                return self._kind.FromString(message)
        raise _StatusError(grpc.StatusCode.INVALID_ARGUMENT, f"the message is no {self._kind.__name__}, or too long")

    async def _read_in_turn(self, context: Any) -> Any:
        try:
            await asyncio.wait_for(self._turn.acquire(), 3 * _KEYLESS_TURN_SECONDS)
        except TimeoutError:
            return b""  # so a probe is still answered, about the whole server
        try:
            reading = asyncio.ensure_future(context.read())  # never cancelled: gRPC writes into it until the call ends
            reading.add_done_callback(lambda done: done.cancelled() or done.exception())
            while not (await asyncio.wait([reading], timeout=_KEYLESS_TURN_SECONDS))[0]:
                if self._num_calls > 1:
                    raise _StatusError(grpc.StatusCode.UNAVAILABLE, "no message came, and others are waiting")
            return reading.result()
        finally:
            self._turn.release()
