"""The methods of `specdec.v1.Inference`, which Serve finds on the router by name."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing

from ray.serve.grpc_util import RayServegRPCContext

from specdec.api import inference_pb2 as pb
from specdec.api.access import Gate, grpc_peer_host
from specdec.api.protobuf import STATUS_CODES, decode_request, encode_reply
from specdec.api.request import Request
from specdec.errors import SpecdecError
from specdec.ingress.service import Service


class GrpcMethods:
    service: Service
    gate: Gate

    async def Generate(self, request: pb.GenerateRequest, grpc_context: RayServegRPCContext) -> pb.GenerateReply:
        try:
            return encode_reply(await self.service.generate(await self._admit(request, grpc_context)))
        except SpecdecError as error:
            _set_status(grpc_context, error)
            return pb.GenerateReply()

    async def GenerateStream(
        self, request: pb.GenerateRequest, grpc_context: RayServegRPCContext
    ) -> AsyncIterator[pb.GenerateReply]:
        try:
            async with aclosing(self.service.stream(await self._admit(request, grpc_context))) as chunks:
                async for chunk in chunks:
                    yield encode_reply(chunk)
        except SpecdecError as error:
            _set_status(grpc_context, error)
            yield pb.GenerateReply()

    async def ListModels(self, request: pb.ListModelsRequest, grpc_context: RayServegRPCContext) -> pb.ListModelsReply:
        try:
            self._authenticate(grpc_context)
        except SpecdecError as error:
            _set_status(grpc_context, error)
            return pb.ListModelsReply()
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


def _set_status(context: RayServegRPCContext, error: SpecdecError) -> None:
    """An empty reply then carries it to the proxy. Raising would have Ray log a traceback for every refusal."""
    context.set_code(STATUS_CODES[type(error)])
    context.set_details(str(error))
