"""The methods of `specdec.v1.Inference` and `grpc.health.v1.Health`, as they come out of the tunnel."""

import asyncio
import logging

import grpc
from grpc_health.v1.health_pb2 import HealthCheckResponse
from starlette.types import Receive, Scope

from deployments.backpressure import Write
from specdec.api import inference_pb2 as pb
from specdec.api.access import Gate
from specdec.api.protobuf import STATUS_CODES, decode_request, encode_reply
from specdec.api.reply import Reply
from specdec.api.request import Request
from specdec.errors import InvalidRequestError, SpecdecError, UnavailableError
from specdec.ingress.open_request import OpenRequest, write_out
from specdec.ingress.service import Service

logger = logging.getLogger("specdec")

Status = tuple[grpc.StatusCode, str]

_OK = grpc.StatusCode.OK, ""
_SERVICE_NAMES = ("", "specdec.v1.Inference")
_WATCH_SECONDS = 0.5


async def serve_grpc(service: Service, gate: Gate, scope: Scope, receive: Receive, send: Write) -> Status:
    try:
        if scope["method"] in ("Check", "Watch"):
            return await _report_health(service, scope, send)
        await _serve_inference(service, gate, scope, receive, send)
    except SpecdecError as error:
        return STATUS_CODES.get(type(error), grpc.StatusCode.INTERNAL), str(error)
    except Exception:
        logger.exception("a gRPC call failed")
        return grpc.StatusCode.INTERNAL, "the server failed; its log says why"
    return _OK


async def _serve_inference(service: Service, gate: Gate, scope: Scope, receive: Receive, send: Write) -> None:
    method = scope["method"]
    with OpenRequest(service, scope["request_id"], counts_success=method != "ListModels") as opened:
        opened.caller = gate.check(scope["metadata"], scope["peer_host"])  # before the message is read
        if method == "ListModels":
            models = [
                pb.Model(id=model["id"], context_length=model["context_length"]) for model in service.list_models()
            ]
            await send(pb.ListModelsReply(models=models).SerializeToString())
        elif method == "Generate":
            await opened.start([await _read(opened, receive)], is_streamed=False)
            await send(await write_out(_serialize, await opened.whole()))
        else:
            await opened.start([await _read(opened, receive)], is_streamed=True)
            async for chunks in opened.chunks():
                for chunk in chunks:
                    await send(await write_out(_serialize, chunk))


async def _read(opened: OpenRequest, receive: Receive) -> Request:
    opened.reserve_body(0)  # only reading it tells its size, but a full queue refuses any
    body = (await receive())["body"]
    if body is None:
        raise InvalidRequestError("the call has no message")
    opened.reserve_body(len(body))
    body = bytes(body)
    return await opened.parse(decode_request, body)


def _serialize(reply: Reply) -> bytes:
    return encode_reply(reply).SerializeToString()


async def _report_health(service: Service, scope: Scope, send: Write) -> Status:
    """Like `/health`, it needs no key. A watch ends once the server drains, which would otherwise wait for it."""
    if scope["method"] == "Check" and scope["service"] not in _SERVICE_NAMES:
        return grpc.StatusCode.NOT_FOUND, f"the only service is {_SERVICE_NAMES[1]}"
    reported = None
    while True:
        health = _health(service, scope["service"])
        if health != reported:
            await send(health.SerializeToString())
        if scope["method"] == "Check" or service.is_draining:
            return _OK
        reported = health
        await asyncio.sleep(_WATCH_SECONDS)


def _health(service: Service, name: str) -> HealthCheckResponse:
    if name not in _SERVICE_NAMES:
        return HealthCheckResponse(status="SERVICE_UNKNOWN")
    try:
        service.check_ready()
    except UnavailableError:
        return HealthCheckResponse(status="NOT_SERVING")
    return HealthCheckResponse(status="SERVING")
