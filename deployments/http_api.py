"""The OpenAI-compatible routes, and the health probe."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from specdec.api.access import Gate
from specdec.api.openai import ChatCompletion, ChatRequest, error_response, event
from specdec.api.reply import Reply
from specdec.engine.service import Service
from specdec.errors import SpecdecError, UnavailableError
from specdec.jsonl import parse_object


def http_app(service: Service, gate: Gate) -> FastAPI:
    async def authenticate(request: Request) -> None:
        gate.check(request.headers.get("authorization", ""), request.client.host if request.client else "")

    app = FastAPI(openapi_url=None)
    api = APIRouter(prefix="/v1", dependencies=[Depends(authenticate)])

    @app.exception_handler(SpecdecError)
    async def refuse(_: Request, error: SpecdecError) -> Response:
        status, body = error_response(error)
        return JSONResponse(body, status)

    @app.get("/health")
    async def health() -> Response:
        if not service.is_ready:
            raise UnavailableError("no verifier is available")
        return JSONResponse({"status": "ok"})

    @api.get("/models")
    async def models() -> Response:
        entries = [{"object": "model", "created": 0, "owned_by": "specdec", **model} for model in service.list_models()]
        return JSONResponse({"object": "list", "data": entries})

    @api.post("/chat/completions")
    async def chat_completions(http_request: Request) -> Response:
        request = ChatRequest.parse(parse_object(await _read_body(http_request, service)))
        completion = ChatCompletion(request)
        if not request.stream:
            return JSONResponse(completion.whole(await service.generate(request)))
        # The first chunk is awaited here, so that a refusal still gets its own status.
        chunks = service.stream(request)
        return StreamingResponse(_events(completion, await anext(chunks), chunks), media_type="text/event-stream")

    app.include_router(api)
    return app


async def _read_body(request: Request, service: Service) -> bytearray:
    service.check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for piece in request.stream():
        body += piece
        service.check_size(len(body))
    return body


async def _events(completion: ChatCompletion, first: Reply, rest: AsyncGenerator[Reply, None]) -> AsyncIterator[str]:
    async with aclosing(rest):
        yield "".join(completion.events(first))
        try:
            async for chunk in rest:
                yield "".join(completion.events(chunk))
        except SpecdecError as error:
            yield event(error_response(error)[1])
