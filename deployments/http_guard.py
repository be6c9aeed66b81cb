"""Runs in Ray's proxy, around each HTTP request."""

from functools import partial

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deployments.admission_control import BUSY, AdmissionControl
from deployments.backpressure import INGRESS_LOST, TIMED_OUT, Write, with_backpressure
from specdec.api.anthropic import MessagesExchange
from specdec.api.exchange import Translation, error_response, event, named_event
from specdec.errors import QueueFullError, SpecdecError, UnavailableError, UploadTimeoutError


class HttpGuard:
    def __init__(self, admission: AdmissionControl) -> None:
        self._admission = admission

    async def serve(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """Returning in mid-reply closes the connection."""
        has_begun = is_in_event_stream = False

        async def watch(write: Write, message: Message) -> None:
            nonlocal has_begun, is_in_event_stream
            if message["type"] == "http.response.start":
                has_begun = True
                is_in_event_stream = any(value.startswith(b"text/event-stream") for _, value in message["headers"])
            elif not message.get("more_body"):
                is_in_event_stream = False
            await write({**message, "is_event": is_in_event_stream})

        def unread_bytes(message: Message) -> int:
            """Only a stream's count: nothing is decoded any more for a reply that is sent whole."""
            return len(message.get("body", b"")) if message.get("is_event") else 0

        async def produce(write: Write) -> None:
            error: SpecdecError = UnavailableError(INGRESS_LOST)
            try:
                await app(scope, receive, partial(watch, write))
            except TimeoutError:
                error = UploadTimeoutError(TIMED_OUT)  # for its status
            if not has_begun:
                await _refusal(scope, error)(scope, receive, write)
            elif is_in_event_stream:
                _, body = error_response(error)
                is_named = scope["path"].endswith(("/messages", "/responses"))
                text = named_event({"type": "error"} | body) if is_named else event(body)
                await write({"type": "http.response.body", "body": text.encode()})

        if scope["method"] == "POST" and not await self._admission.enter():
            await _refusal(scope, QueueFullError(BUSY))(scope, receive, send)
        else:
            await with_backpressure(produce, send, unread_bytes)


def _refusal(scope: Scope, error: SpecdecError) -> JSONResponse:
    status, body = (MessagesExchange if "/v1/messages" in scope["path"] else Translation).refusal(error)
    return JSONResponse(body, status, {"retry-after": "1"})
