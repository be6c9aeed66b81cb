"""Runs in Ray's proxy, around each gRPC call.

Every method is served as if it streamed both ways. That is the same on the wire, but leaves the reads and writes to us.
Requests stay bytes here: parsing a crafted one would stall every stream.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, MutableMapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import grpc
from cachetools import TTLCache
from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from ray.serve.generated import serve_pb2

from deployments.admission_control import BUSY, AdmissionControl
from deployments.backpressure import INGRESS_LOST, Write, with_backpressure
from deployments.stalls import GrpcStalls
from specdec.api import inference_pb2
from specdec.api.access import grpc_peer_host
from specdec.api.protobuf import ERROR_TYPE_KEY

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
_PROBES = [
    health_pb2.DESCRIPTOR.services_by_name["Health"],
    serve_pb2.DESCRIPTOR.services_by_name["RayServeAPIService"],
]
_MAX_KEYLESS_BYTES = 4096
_KEYLESS_TURN_SECONDS = 1
_PER_CALL_METADATA = ("request_id", "traceparent")
_CODES_OF_A_LOST_REPLICA = (grpc.StatusCode.INTERNAL, grpc.StatusCode.CANCELLED, grpc.StatusCode.UNAVAILABLE)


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
    def __init__(self, forward: Callable[[str, bool], Any], admission: AdmissionControl) -> None:
        """`forward` makes Ray's handler for a method, which passes a call on to ingress."""
        self._forward = forward
        self._admission = admission
        self._stalls = GrpcStalls()
        self._admitted: MutableMapping[object, bool] = TTLCache(maxsize=1024, ttl=60)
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
            for service in (_INFERENCE, *_PROBES)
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
        handler = self._forward(f"/{service.full_name}/{method.name}", method.server_streaming)
        outcome = _Outcome(context)

        async def produce(write: Write) -> None:
            if not method.server_streaming:
                reply = await handler(request, outcome)
                if outcome.code() == grpc.StatusCode.OK:
                    await write(reader.expect(reply))
                return
            async for reply in handler(request, outcome):
                if reply:  # an empty one only carries an error's status
                    await write(reader.expect(reply))

        with self._stalls.watch(context) as reader:
            request = await (self._read_request(context) if service is _INFERENCE else self._probes.read(context))
            if request is grpc.aio.EOF:
                raise _StatusError(grpc.StatusCode.INVALID_ARGUMENT, "the call has no message")
            if not await with_backpressure(produce, reader.write, len):
                raise _StatusError(grpc.StatusCode.RESOURCE_EXHAUSTED, "the client left too much of its reply unread")
        outcome.check()

    async def _read_request(self, context: Any) -> Any:
        """Only for a caller whom ingress has lately let in. Ingress still checks each call, and alone has the keys."""
        metadata = tuple(tuple(pair) for pair in context.invocation_metadata() if pair[0] not in _PER_CALL_METADATA)
        caller = grpc_peer_host(context.peer()), metadata
        if caller not in self._admitted:
            outcome = _Outcome(context)
            await self._forward(f"/{_INFERENCE.full_name}/Admit", False)(b"", outcome)
            outcome.check()
            self._admitted[caller] = True
        return await context.read()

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


class _Outcome:
    """A call's context as Ray's handler sees it. It keeps back the status that the handler sets."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._code: grpc.StatusCode | None = None
        self._details = ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def code(self) -> grpc.StatusCode | None:
        return self._code

    def set_code(self, code: grpc.StatusCode) -> None:
        self._code = code

    def details(self) -> str:
        return self._details

    def set_details(self, details: str) -> None:
        self._details = details

    def check(self) -> None:
        is_from_ingress = ERROR_TYPE_KEY in dict(self._context.trailing_metadata())
        if self._code in _CODES_OF_A_LOST_REPLICA and not is_from_ingress:
            raise _StatusError(grpc.StatusCode.UNAVAILABLE, INGRESS_LOST)
        if self._code != grpc.StatusCode.OK:
            raise _StatusError(self._code, self._details)
