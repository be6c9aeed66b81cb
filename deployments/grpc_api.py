"""The methods of `specdec.v1.Inference` and `grpc.health.v1.Health`, which Serve finds on ingress by name."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

import grpc
from google.protobuf.empty_pb2 import Empty
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from ray.serve.grpc_util import RayServegRPCContext

from specdec.api import inference_pb2 as pb
from specdec.api.access import Gate, grpc_peer_host
from specdec.api.caller import Caller
from specdec.api.protobuf import ERROR_TYPE_KEY, STATUS_CODES, decode_request, encode_reply
from specdec.errors import ConfigError, SpecdecError, UnavailableError
from specdec.ingress.open_request import OpenRequest, write_out
from specdec.ingress.service import Service
from specdec.plan.serve_names import SERVICER

logger = logging.getLogger("specdec")

Context = RayServegRPCContext

_SERVICE_NAMES = ("", "specdec.v1.Inference")
_WATCH_SECONDS = 0.5


class GrpcMethods:
    """`deployments.proxy.add_grpc_service` has the proxy pass our service's messages on as bytes, unparsed."""

    service: Service
    gate: Gate

    async def Admit(self, request: bytes, grpc_context: Context) -> Empty:
        """Not a method of the service. The proxy asks it before it reads a new caller's message."""
        with (
            _reporting(grpc_context),
            OpenRequest(self.service, _request_id(grpc_context), counts_success=False),
        ):
            self._authenticate(grpc_context)
        return Empty()

    async def Generate(self, request: bytes, grpc_context: Context) -> pb.GenerateReply:
        with _reporting(grpc_context), OpenRequest(self.service, _request_id(grpc_context)) as opened:
            await self._start(opened, request, grpc_context, is_streamed=False)
            return await write_out(encode_reply, await opened.whole())
        return pb.GenerateReply()

    async def GenerateStream(self, request: bytes, grpc_context: Context) -> AsyncIterator[pb.GenerateReply]:
        with _reporting(grpc_context), OpenRequest(self.service, _request_id(grpc_context)) as opened:
            await self._start(opened, request, grpc_context, is_streamed=True)
            async for chunks in opened.chunks():
                for chunk in chunks:
                    yield await write_out(encode_reply, chunk)
            return
        yield pb.GenerateReply()

    async def ListModels(self, request: bytes, grpc_context: Context) -> pb.ListModelsReply:
        with (
            _reporting(grpc_context),
            OpenRequest(self.service, _request_id(grpc_context), counts_success=False),
        ):
            self._authenticate(grpc_context)
            return pb.ListModelsReply(models=[pb.Model(**model) for model in self.service.list_models()])
        return pb.ListModelsReply()

    async def Check(self, request: HealthCheckRequest, grpc_context: Context) -> HealthCheckResponse:
        """Like `/health`, it needs no key."""
        if request.service not in _SERVICE_NAMES:
            grpc_context.set_code(grpc.StatusCode.NOT_FOUND)
            grpc_context.set_details(f"the only service is {_SERVICE_NAMES[1]}")
        return self._health(request.service)

    async def Watch(self, request: HealthCheckRequest, grpc_context: Context) -> AsyncIterator[HealthCheckResponse]:
        """It ends once the server drains, which would otherwise wait for it."""
        reported = None
        while True:
            health = self._health(request.service)
            if health != reported:
                yield health
            if self.service.is_draining:
                return
            reported = health
            await asyncio.sleep(_WATCH_SECONDS)

    def _health(self, service_name: str) -> HealthCheckResponse:
        if service_name not in _SERVICE_NAMES:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        try:
            self.service.check_ready()
        except UnavailableError:
            return HealthCheckResponse(status="NOT_SERVING")
        return HealthCheckResponse(status="SERVING")

    async def _start(self, opened: OpenRequest, body: object, context: Context, *, is_streamed: bool) -> None:
        opened.caller = self._authenticate(context)
        if not isinstance(body, bytes):  # `serve run` does not check a config
            raise ConfigError(f"the server's grpc_servicer_functions must name {SERVICER}, not protoc's function")
        opened.reserve_body(len(body))
        await opened.start([await opened.parse(decode_request, body)], is_streamed=is_streamed, keeps_body=True)

    def _authenticate(self, context: Context) -> Caller:
        return self.gate.check(dict(context.invocation_metadata()), grpc_peer_host(context.peer()))


def _request_id(context: Context) -> str | None:
    """The client's, or else the proxy's. Either way the client gets it back."""
    return dict(context.trailing_metadata() or ()).get("request_id")


@contextmanager
def _reporting(context: Context) -> Iterator[None]:
    """An empty reply then carries the status to the proxy. Raising would have Ray send its traceback to the client."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, SpecdecError):
            logger.exception("a gRPC call failed")
        context.set_code(STATUS_CODES.get(type(error), grpc.StatusCode.INTERNAL))
        context.set_details(str(error) if isinstance(error, SpecdecError) else "the server failed; its log says why")
        context.set_trailing_metadata([(ERROR_TYPE_KEY, type(error).__name__)])
