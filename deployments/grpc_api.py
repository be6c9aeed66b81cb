"""The methods of `specdec.v1.Inference`, which Serve finds on the router by name."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, contextmanager

from ray.serve.grpc_util import RayServegRPCContext

from specdec.api import inference_pb2 as pb
from specdec.api.access import Gate, grpc_peer_host
from specdec.api.protobuf import STATUS_CODES, decode_request, encode_reply
from specdec.api.request import Request
from specdec.engine.service import Service
from specdec.errors import SpecdecError


class GrpcMethods:
    service: Service
    gate: Gate

    async def Generate(self, request: pb.GenerateRequest, grpc_context: RayServegRPCContext) -> pb.GenerateReply:
        with _status_on_error(grpc_context):
            return encode_reply(await self.service.generate(await self._admit(request, grpc_context)))

    async def GenerateStream(
        self, request: pb.GenerateRequest, grpc_context: RayServegRPCContext
    ) -> AsyncIterator[pb.GenerateReply]:
        with _status_on_error(grpc_context):
            async with aclosing(self.service.stream(await self._admit(request, grpc_context))) as chunks:
                async for chunk in chunks:
                    yield encode_reply(chunk)

    async def ListModels(self, request: pb.ListModelsRequest, grpc_context: RayServegRPCContext) -> pb.ListModelsReply:
        with _status_on_error(grpc_context):
            self._authenticate(grpc_context)
        return pb.ListModelsReply(models=[pb.Model(**model) for model in self.service.list_models()])

    async def _admit(self, request: pb.GenerateRequest, context: RayServegRPCContext) -> Request:
        self._authenticate(context)
        with self.service.screening():
            self.service.check_size(request.ByteSize())
            return await asyncio.to_thread(decode_request, request)

    def _authenticate(self, context: RayServegRPCContext) -> None:
        authorization = dict(context.invocation_metadata()).get("authorization", "")
        with self.service.screening():
            self.gate.check(authorization, grpc_peer_host(context.peer()))


@contextmanager
def _status_on_error(context: RayServegRPCContext) -> Iterator[None]:
    try:
        yield
    except SpecdecError as error:
        context.set_code(STATUS_CODES[type(error)])
        context.set_details(str(error))
        raise
