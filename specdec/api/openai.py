"""Requests, replies and errors in the form of OpenAI's chat completions."""

import json
import time
import uuid
from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from specdec import errors
from specdec.api.reply import Reply, TokenLogprob
from specdec.api.request import Message, Request
from specdec.validation import Schema

Json = dict[str, Any]

_ERRORS: dict[type[errors.SpecdecError], tuple[int, str]] = {
    errors.InvalidRequestError: (400, "invalid_request_error"),
    errors.AuthenticationError: (401, "authentication_error"),
    errors.UnknownModelError: (404, "not_found_error"),
    errors.RequestTooLargeError: (413, "invalid_request_error"),
    errors.QueueFullError: (429, "rate_limit_error"),
    errors.UnavailableError: (503, "server_error"),
}
_INERT_FIELDS = {
    "metadata",
    "parallel_tool_calls",
    "prediction",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
# Unsupported, but these values ask for nothing.
_NEUTRAL_VALUES: dict[str, list[Any]] = {
    "modalities": [["text"]],
    "response_format": [{"type": "text"}],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
}


class StreamOptions(Schema):
    include_usage: bool = False
    include_obfuscation: bool = False


class ChatRequest(Request):
    messages: Annotated[list[Message], Field(min_length=1)]
    n: Literal[1] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _from_openai(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        fields = {
            key: value
            for key, value in fields.items()
            if key not in _INERT_FIELDS and value not in _NEUTRAL_VALUES.get(key, ())
        }
        if (limit := fields.pop("max_completion_tokens", None)) is not None:
            fields["max_tokens"] = limit
        return fields


class ChatCompletion:
    """Writes the reply to one request."""

    def __init__(self, request: ChatRequest) -> None:
        self._request = request
        self._identity = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time())}
        self._role = {"role": "assistant"}

    def whole(self, reply: Reply) -> Json:
        choice = self._choice(reply, message={**self._role, "content": reply.text})
        return self._body("chat.completion", reply, [choice]) | _totals(reply)

    def events(self, chunk: Reply) -> Iterator[str]:
        """The server-sent events for a stream's next chunk."""
        choice, self._role = self._choice(chunk, delta={**self._role, "content": chunk.text}), {}
        body = self._body("chat.completion.chunk", chunk, [choice])
        if not chunk.finish_reason:
            yield event(body)
            return
        if self._request.stream_options.include_usage:
            yield event(body)
            yield event(body | {"choices": []} | _totals(chunk))
        else:
            yield event(body | {"specdec": _totals(chunk)["specdec"]})
        yield "data: [DONE]\n\n"

    def _body(self, kind: str, reply: Reply, choices: list[Json]) -> Json:
        origin = {"model": reply.model, "system_fingerprint": reply.system_fingerprint}
        return {**self._identity, "object": kind, **origin, "choices": choices}

    def _choice(self, reply: Reply, **content: Json) -> Json:
        entries = [
            _logprob(entry) | {"top_logprobs": list(map(_logprob, entry.top_logprobs))} for entry in reply.logprobs
        ]
        logprobs = {"content": entries} if self._request.logprobs else None
        choice = {"index": 0, **content, "logprobs": logprobs, "finish_reason": reply.finish_reason}
        return (
            choice | {"token_origins": list(map(asdict, reply.token_origins))}
            if self._request.token_origins
            else choice
        )


def event(body: Json) -> str:
    return f"data: {json.dumps(body)}\n\n"


def error_response(error: errors.SpecdecError) -> tuple[int, Json]:
    status, kind = _ERRORS.get(type(error), (500, "server_error"))
    return status, {"error": {"message": str(error), "type": kind, "param": None, "code": None}}


def _totals(reply: Reply) -> Json:
    assert reply.usage and reply.specdec
    return {"usage": asdict(reply.usage), "specdec": asdict(reply.specdec)}


def _logprob(entry: TokenLogprob) -> Json:
    is_whole = "\ufffd" not in entry.token
    return {"token": entry.token, "logprob": entry.logprob, "bytes": list(entry.token.encode()) if is_whole else None}
