"""The OpenAI-compatible routes, the metrics and the health probe."""

from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from specdec.api.access import Gate
from specdec.api.openai import ChatExchange, Exchange, TextExchange, error_body, error_response, event
from specdec.api.reply import Reply, is_large
from specdec.errors import SpecdecError
from specdec.ingress.call import Call, write_out
from specdec.ingress.parser import read_http
from specdec.ingress.service import Service

_EVENT_STREAM = [(b"content-type", b"text/event-stream; charset=utf-8")]


def http_app(service: Service, gate: Callable[[], Gate]) -> FastAPI:
    async def authenticate(request: Request) -> None:
        with Call(service, request.headers.get("x-request-id"), counts_success=False):
            _check_key(request, gate())

    app = FastAPI(openapi_url=None)
    guarded = APIRouter(dependencies=[Depends(authenticate)])

    @app.exception_handler(SpecdecError)
    async def refuse(_: Request, error: SpecdecError) -> Response:
        return _refusal(error)

    @app.exception_handler(HTTPException)
    async def refuse_route(_: Request, error: HTTPException) -> Response:
        return JSONResponse(error_body(error.detail), error.status_code, error.headers)

    @app.get("/health")
    async def health() -> Response:
        service.check_ready()
        return JSONResponse({"status": "ok"})

    @guarded.get("/metrics")
    async def metrics() -> Response:
        return Response(await service.router.metrics(), media_type=CONTENT_TYPE_LATEST)

    @guarded.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": list(_models(service).values())})

    @guarded.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return JSONResponse(_models(service)[service.find(name).config.name])

    app.add_route("/v1/chat/completions", _Completions(ChatExchange, service, gate), methods=["POST"])  # type: ignore[arg-type]
    app.add_route("/v1/completions", _Completions(TextExchange, service, gate), methods=["POST"])  # type: ignore[arg-type]
    app.include_router(guarded)
    return app


class _Completions:
    """A plain ASGI application, so that one call spans a request from its body to its last event."""

    def __init__(self, kind: type[Exchange], service: Service, gate: Callable[[], Gate]) -> None:
        self._kind = kind
        self._service = service
        self._gate = gate

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        is_streaming = False
        try:
            with Call(self._service, request.headers.get("x-request-id")) as call:
                _check_key(request, self._gate())
                exchange = await self._read(call, request)
                await call.start(exchange.take_requests())
                if not exchange.is_streamed:
                    return await _whole_response(exchange, await call.whole())(scope, receive, send)
                is_streaming = True
                await send({"type": "http.response.start", "status": 200, "headers": _EVENT_STREAM})
                async for chunks in call.chunks():
                    for chunk in chunks:
                        events = await write_out(exchange.events, chunk, call.generation.usage)
                        await send({"type": "http.response.body", "body": events.encode(), "more_body": True})
            await send({"type": "http.response.body"})
        except ClientDisconnect:
            pass
        except SpecdecError as error:
            if not is_streaming:
                return await _refusal(error)(scope, receive, send)
            await send({"type": "http.response.body", "body": event(error_response(error)[1]).encode()})

    async def _read(self, call: Call, request: Request) -> Exchange:
        body = await call.receive_json(request.stream(), int(request.headers.get("content-length", 0)))
        return await call.parse(read_http, body, self._kind, self._service.limits.max_choices)


def _whole_response(exchange: Exchange, reply: Reply) -> Response:
    if is_large(reply):
        return StreamingResponse(exchange.whole(reply), media_type="application/json")  # which writes on a thread
    return Response("".join(exchange.whole(reply)), media_type="application/json")


def _check_key(request: Request, gate: Gate) -> None:
    gate.check(request.headers.get("authorization", ""), request.client.host if request.client else "")


def _refusal(error: SpecdecError) -> Response:
    status, body = error_response(error)
    return JSONResponse(body, status, {"retry-after": "1"} if status == 429 else None)


def _models(service: Service) -> dict[str, dict[str, Any]]:
    return {m["id"]: {"object": "model", "created": 0, "owned_by": "specdec", **m} for m in service.list_models()}
