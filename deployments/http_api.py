"""The OpenAI-compatible routes, the metrics and the health probe."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from specdec.api.access import Gate
from specdec.api.openai import ChatExchange, Exchange, TextExchange, error_body, error_response, event
from specdec.api.reply import Reply
from specdec.errors import SpecdecError, UnavailableError
from specdec.ingress.service import Service
from specdec.jsonl import parse_object


def http_app(service: Service, gate: Gate) -> FastAPI:
    async def authenticate(request: Request) -> None:
        with service.screening():
            gate.check(request.headers.get("authorization", ""), request.client.host if request.client else "")

    app = FastAPI(openapi_url=None)
    api = APIRouter(dependencies=[Depends(authenticate)])

    @app.exception_handler(SpecdecError)
    async def refuse(_: Request, error: SpecdecError) -> Response:
        status, body = error_response(error)
        return JSONResponse(body, status)

    @app.exception_handler(HTTPException)
    async def refuse_route(_: Request, error: HTTPException) -> Response:
        return JSONResponse(error_body(error.detail), error.status_code, error.headers)

    @app.get("/health")
    async def health() -> Response:
        if not service.is_ready:
            raise UnavailableError("no verifier is available")
        return JSONResponse({"status": "ok"})

    @api.get("/metrics")
    async def metrics() -> Response:
        return Response(service.metrics.exposition(), media_type=CONTENT_TYPE_LATEST)

    @api.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": list(_models(service).values())})

    @api.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return JSONResponse(_models(service)[service.find(name).name])

    @api.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await _answer(ChatExchange, request, service)

    @api.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await _answer(TextExchange, request, service)

    app.include_router(api)
    return app


def _models(service: Service) -> dict[str, dict[str, Any]]:
    return {m["id"]: {"object": "model", "created": 0, "owned_by": "specdec", **m} for m in service.list_models()}


async def _answer(kind: type[Exchange], request: Request, service: Service) -> Response:
    with service.screening():
        body = await _read_body(request, service)
        exchange = await asyncio.to_thread(lambda: kind(parse_object(body), service.limits.max_choices))
    body.clear()
    if not exchange.is_streamed:
        return JSONResponse(exchange.whole(await service.generate(*exchange.requests)))
    # The first chunk is awaited here, so that a refusal still gets its own status.
    chunks = service.stream(*exchange.requests)
    return StreamingResponse(_events(exchange, await anext(chunks), chunks), media_type="text/event-stream")


async def _read_body(request: Request, service: Service) -> bytearray:
    service.check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for piece in request.stream():
        body += piece
        service.check_size(len(body))
    return body


async def _events(exchange: Exchange, first: Reply, rest: AsyncGenerator[Reply, None]) -> AsyncIterator[str]:
    async with aclosing(rest):
        yield exchange.events(first)
        try:
            async for chunk in rest:
                yield exchange.events(chunk)
        except SpecdecError as error:
            yield event(error_response(error)[1])
