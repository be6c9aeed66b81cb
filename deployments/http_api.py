"""The HTTP routes: OpenAI's and Anthropic's, the tokenizer's, the administrator's, the metrics and the health probe."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from specdec.api.access import Gate
from specdec.api.admin import AdapterLoad, AdapterUnload, WeightsUpdate
from specdec.api.anthropic import MessagesExchange, MessagesTokenCount
from specdec.api.caller import Caller
from specdec.api.event_stream import EventStream
from specdec.api.exchange import STATELESS, Exchange, Translation, error_body
from specdec.api.openai import ChatExchange, TextExchange
from specdec.api.reply import Reply, is_large
from specdec.api.responses import ResponsesExchange
from specdec.api.tokenization import Detokenization, TokenCount
from specdec.config import CorsConfig
from specdec.errors import InvalidRequestError, SpecdecError
from specdec.ingress.open_request import OpenRequest, write_out
from specdec.ingress.parser import read_http
from specdec.ingress.service import Service
from specdec.jsonl import parse_object
from specdec.validation import Schema, quote

Order = TypeVar("Order", bound=Schema)

_POSTED: dict[str, type[Translation]] = {
    "/v1/chat/completions": ChatExchange,
    "/v1/completions": TextExchange,
    "/v1/responses": ResponsesExchange,
    "/v1/messages": MessagesExchange,
    "/v1/messages/count_tokens": MessagesTokenCount,
    "/tokenize": TokenCount,
    "/detokenize": Detokenization,
}


def http_app(service: Service, gate: Callable[[], Gate], cors: CorsConfig) -> FastAPI:
    async def authenticate(request: Request) -> None:
        with OpenRequest(service, request.headers.get("x-request-id"), counts_success=False):
            _authenticate(request, gate())

    app = FastAPI(openapi_url=None)
    guarded = APIRouter(dependencies=[Depends(authenticate)])
    if cors.allow_origins:
        app.add_middleware(CORSMiddleware, allow_origins=cors.allow_origins, allow_methods=["*"], allow_headers=["*"])

    @app.exception_handler(SpecdecError)
    async def refuse(_: Request, error: SpecdecError) -> Response:
        return _refusal(ChatExchange, error)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        route = quote(f"{request.method} {request.scope['path']}")
        message = f"{error.detail}: {route} is not served. POST goes to {', '.join(_POSTED)}; GET to /v1/models"
        return JSONResponse(error_body(message), error.status_code, error.headers)

    @app.get("/health")
    async def health() -> Response:
        service.check_ready()
        return JSONResponse({"status": "ok"})

    @guarded.get("/metrics")
    async def metrics(request: Request) -> Response:
        gate().check_operator(_authenticate(request, gate()))
        return Response(await service.router.metrics(), media_type=CONTENT_TYPE_LATEST)

    @guarded.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": list(_models(service).values())})

    @guarded.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        found = service.find(name)
        return JSONResponse(_models(service)[name or found.config.name])

    @guarded.api_route("/v1/responses/{rest:path}", methods=["GET", "POST", "DELETE"])
    async def stored_response(rest: str) -> Response:
        raise InvalidRequestError(f"{quote(f'/v1/responses/{rest}')}: {STATELESS}")

    async def administer(kind: type[Order], request: Request) -> Order:
        """To anyone, a server without the key has no such route."""
        if not gate().has_admin:
            raise HTTPException(404)
        with OpenRequest(service, request.headers.get("x-request-id"), counts_success=False) as opened:
            gate().check_admin(request.headers)
            body = await opened.receive_json(request.stream(), int(request.headers.get("content-length", 0)))
            return kind.parse(await opened.parse(parse_object, body))

    @app.post("/update_weights_from_disk")
    async def update_weights(request: Request) -> Response:
        order = await administer(WeightsUpdate, request)
        fingerprint = await service.update_weights(order.model, order.model_path)
        return JSONResponse({"success": True, "message": "the weights are replaced", "system_fingerprint": fingerprint})

    @app.post("/v1/load_lora_adapter")
    async def load_adapter(request: Request) -> Response:
        order = await administer(AdapterLoad, request)
        fingerprint = await service.load_adapter(order.model, order.lora_name, order.lora_path)
        return JSONResponse({"success": True, "message": "the adapter is loaded", "system_fingerprint": fingerprint})

    @app.post("/v1/unload_lora_adapter")
    async def unload_adapter(request: Request) -> Response:
        order = await administer(AdapterUnload, request)
        await service.unload_adapter(order.model, order.lora_name)
        return JSONResponse({"success": True, "message": "the adapter is unloaded"})

    for path, kind in _POSTED.items():
        app.add_route(path, _Posted(kind, service, gate), methods=["POST"])  # type: ignore[arg-type]
    app.include_router(guarded)
    return app


@dataclass
class _Posted:
    """A plain ASGI application, so that it spans a request from its body to its last event."""

    kind: type[Translation]
    service: Service
    gate: Callable[[], Gate]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        stream = EventStream(send)
        is_generation = issubclass(self.kind, Exchange)
        try:
            with OpenRequest(self.service, request.headers.get("x-request-id"), counts_success=is_generation) as opened:
                opened.caller = _authenticate(request, self.gate())
                exchange = await self._read(opened, request)
                if not isinstance(exchange, Exchange):
                    return await (await self._use_tokenizer(opened, exchange))(scope, receive, send)
                if not exchange.is_streamed:
                    await opened.start(exchange.take_requests(), is_streamed=False)
                    return await _whole_response(exchange, await opened.whole())(scope, receive, send)
                await _stream(opened, exchange, stream)
            await stream.write("", is_last=True)
        except ClientDisconnect:
            pass
        except SpecdecError as error:
            if not stream.has_begun:
                return await _refusal(self.kind, error)(scope, receive, send)
            assert isinstance(exchange, Exchange)
            await stream.write(exchange.error_event(error), is_last=True)

    async def _read(self, opened: OpenRequest, request: Request) -> Translation:
        body = await opened.receive_json(request.stream(), int(request.headers.get("content-length", 0)))
        return await opened.parse(read_http, body, self.kind, self.service.limits.max_choices)

    async def _use_tokenizer(self, opened: OpenRequest, question: Translation) -> Response:
        if isinstance(question, Detokenization):
            model = self.service.find(question.request.model)
            answer = {"prompt": await asyncio.to_thread(model.detokenize, question.request.tokens)}
        else:
            assert isinstance(question, TokenCount)
            answer = await opened.count_tokens(question)
        return await asyncio.to_thread(JSONResponse, answer)


async def _stream(opened: OpenRequest, exchange: Exchange, stream: EventStream) -> None:
    def ping() -> str:
        return exchange.ping(opened.generation.model) if opened.is_submitted else ""

    pinging = asyncio.create_task(stream.keep_alive(ping))
    try:
        await opened.start(exchange.take_requests(), is_streamed=True)
        async for chunks in opened.chunks():
            for chunk in chunks:
                if events := await write_out(exchange.events, chunk, opened.generation.usage):
                    await stream.write(events)
    finally:
        pinging.cancel()


def _whole_response(exchange: Exchange, reply: Reply) -> Response:
    if is_large(reply):
        return StreamingResponse(exchange.whole(reply), media_type="application/json")  # which writes on a thread
    return Response("".join(exchange.whole(reply)), media_type="application/json")


def _authenticate(request: Request, gate: Gate) -> Caller:
    return gate.check(request.headers, request.client.host if request.client else "")


def _refusal(kind: type[Translation], error: SpecdecError) -> Response:
    status, body = kind.refusal(error)
    return JSONResponse(body, status, {"retry-after": "1"} if status == 429 else None)


def _models(service: Service) -> dict[str, dict[str, Any]]:
    return {m["id"]: {"object": "model", "created": 0, "owned_by": "specdec", **m} for m in service.list_models()}
