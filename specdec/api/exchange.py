"""What the HTTP protocols have in common. Each is a translation to the one request type, and from the one reply."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from specdec import errors
from specdec.api.reply import Reply, ToolCall, Usage, join
from specdec.api.request import Request
from specdec.api.token_fields import TokenFields

Json = dict[str, Any]

_ERRORS: dict[type[errors.SpecdecError], tuple[int, str]] = {
    errors.InvalidRequestError: (400, "invalid_request_error"),
    errors.ConfigError: (400, "invalid_request_error"),
    errors.AuthenticationError: (401, "authentication_error"),
    errors.PermissionDeniedError: (403, "permission_error"),
    errors.UnknownModelError: (404, "not_found_error"),
    errors.UploadTimeoutError: (408, "invalid_request_error"),
    errors.RequestTooLargeError: (413, "invalid_request_error"),
    errors.QueueFullError: (429, "rate_limit_error"),
    errors.UnavailableError: (503, "server_error"),
}
# A reply is right without them. They concern accounts, storage or hosted tools, or are hints and permissions.
_INERT_FIELDS = {
    *("access_programs", "billing_policy", "client_metadata", "diagnostics", "fallback_credit_token", "inference_geo"),
    *("metadata", "safety_identifier", "service_tier", "speed", "user", "user_profile_id", "workspace_id"),
    *("cache_control", "prompt_cache_options", "prompt_cache_retention", "storage_routing", "store"),
    *("background_options", "betas", "container", "max_tool_calls", "resumption", "server_timeout_minutes"),
    *("context_management", "fallbacks", "prediction", "truncation", "verbosity"),
}
STATELESS = "this server stores no responses; send the whole conversation each time"
_OBSOLETE = "it is obsolete; send tools and tool_choice instead"
_NO_AUDIO = "models here write only text"
_NO_HOSTED_TOOLS = "this server runs no tools; offer the model a function, and run that yourself"
# The reason for each, and the values that ask for nothing.
_REFUSED_FIELDS: dict[str, tuple[str, list[Any]]] = {
    "audio": (_NO_AUDIO, []),
    "background": (STATELESS, [False]),
    "best_of": ("ask for n choices with their logprobs, and pick one", [1]),
    "compaction": ("this server writes no summaries of its own; ask for one in a message", []),
    "conversation": (STATELESS, []),
    "function_call": (_OBSOLETE, [[], "none", "auto"]),
    "functions": (_OBSOLETE, [[], "none", "auto"]),
    "mcp_servers": (_NO_HOSTED_TOOLS, [[]]),
    "modalities": (_NO_AUDIO, [["text"]]),
    "moderation": ("this server has no moderation model", []),
    "previous_response_id": (STATELESS, []),
    "suffix": ("write the model's own tokens for filling in the middle into the prompt", [""]),
    "thread": (STATELESS, []),
    "web_search_options": (_NO_HOSTED_TOOLS, []),
}


def event(body: Json) -> str:
    return f"data: {json.dumps(body)}\n\n"


def named_event(body: Json) -> str:
    return f"event: {body['type']}\n{event(body)}"


def error_response(error: errors.SpecdecError) -> tuple[int, Json]:
    status, kind = _ERRORS.get(type(error), (500, "server_error"))
    return status, error_body(str(error), kind, error.code)


def error_body(message: str, kind: str = "invalid_request_error", code: str | None = None) -> Json:
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def meaningful_fields(body: Json) -> Json:
    fields = {key: value for key, value in body.items() if key not in _INERT_FIELDS and value is not None}
    for name, (reason, neutral_values) in _REFUSED_FIELDS.items():
        if name in fields and fields.pop(name) not in neutral_values:
            raise errors.InvalidRequestError(f"{name}: {reason}")
    return fields


def rename(fields: Json, names: dict[str, str]) -> None:
    for theirs, ours in names.items():
        if theirs in fields:
            fields[ours] = fields.pop(theirs)


def objects(value: Any, field: str) -> Iterator[tuple[str, Json]]:
    """Each object of a list, with its place for an error to name."""
    if not isinstance(value, list):
        raise errors.InvalidRequestError(f"{field}: expected a list")
    for index, item in enumerate(value):
        if not isinstance(item, dict):
            raise errors.InvalidRequestError(f"{field}.{index}: expected an object")
        yield f"{field}.{index}", item


class Translation(ABC):
    """One HTTP request's body, once read."""

    @abstractmethod
    def __init__(self, body: Json, max_choices: int) -> None: ...

    @staticmethod
    def refusal(error: errors.SpecdecError) -> tuple[int, Json]:
        return error_response(error)


class Exchange(Translation):
    """A request that the model answers. It also writes the reply."""

    is_streamed: bool
    _requests: list[Request]

    def take_requests(self) -> list[Request]:
        """Once only, so that their media do not stay in memory while the reply is written."""
        requests = self._requests
        self._requests = []
        return requests

    @abstractmethod
    def whole(self, reply: Reply) -> Iterator[str]:
        """The JSON text, in chunks."""

    @abstractmethod
    def events(self, chunk: Reply, usage_so_far: Usage) -> str:
        """The server-sent events for a stream's next chunk."""

    def ping(self, model: str) -> str:
        """For a stream that has nothing else to say."""
        return ":\n\n"

    def error_event(self, error: errors.SpecdecError) -> str:
        return event(error_response(error)[1])


class Block(NamedTuple):
    kind: Literal["reasoning", "text", "call"]
    text: str  # of a call, its arguments
    call: ToolCall | None = None


def blocks_of(reply: Reply) -> list[Block]:
    texts = [Block("reasoning", reply.reasoning_content), Block("text", reply.text)]
    return [block for block in texts if block.text] + [Block("call", call.arguments, call) for call in reply.tool_calls]


class BlockExchange(Exchange):
    """For a protocol whose reply is one series of blocks, each of which a stream opens, fills and closes.

    Tokens belong to no block. In a stream their ids and logprobs go with the next delta, or else with the ending.
    """

    def __init__(self, request: Request, is_streamed: Any) -> None:
        if request.n > 1:
            raise errors.InvalidRequestError("n: this route gives one reply")
        if not isinstance(is_streamed, bool):
            raise errors.InvalidRequestError("stream: expected true or false")
        self.is_streamed = is_streamed
        self._requests = [request]
        self._has_begun = False
        self._closed: list[Block] = []
        self._open: list[Block] = []  # the deltas so far of one block
        self._tokens = TokenFields(request)
        self._untold: list[Reply] = []  # the chunks whose tokens no event has carried yet

    def whole(self, reply: Reply) -> Iterator[str]:
        yield json.dumps(self._body(reply, blocks_of(reply) or [Block("text", "")]) | self._tokens.all(reply))

    def events(self, chunk: Reply, usage_so_far: Usage) -> str:
        bodies = [] if self._has_begun else self._beginning(chunk, usage_so_far)
        self._has_begun = True
        blocks = blocks_of(chunk)
        if chunk.finish_reason and not (blocks or self._open):
            blocks = [Block("text", "")]
        for block in blocks:
            if self._open and (block.call or block.kind != self._open[0].kind):
                bodies += self._close()
            if not self._open:
                bodies += self._opening(len(self._closed), block)
            self._open.append(block)
            bodies.append(self._delta(len(self._closed), block))
        self._untold.append(chunk)
        if blocks:
            bodies[-1] |= self._tell_tokens()
        if chunk.finish_reason:
            bodies += self._close()
            ending, *rest = self._ending(chunk, self._closed)
            bodies += [ending | self._tell_tokens(), *rest]
        return "".join(map(self._event, bodies))

    def _tell_tokens(self) -> Json:
        untold, self._untold = self._untold, []
        return self._tokens.all(join(untold)) if untold else {}

    def _close(self) -> list[Json]:
        self._closed = self._so_far()
        self._open = []
        return self._closing(len(self._closed) - 1, self._closed[-1])

    def _so_far(self) -> list[Block]:
        text = "".join(delta.text for delta in self._open)
        return self._closed + [first._replace(text=text) for first in self._open[:1]]

    def _event(self, body: Json) -> str:
        return named_event(body)

    @abstractmethod
    def _body(self, reply: Reply, blocks: list[Block]) -> Json: ...

    @abstractmethod
    def _beginning(self, chunk: Reply, usage: Usage) -> list[Json]: ...

    @abstractmethod
    def _opening(self, index: int, block: Block) -> list[Json]: ...

    @abstractmethod
    def _delta(self, index: int, delta: Block) -> Json: ...

    @abstractmethod
    def _closing(self, index: int, block: Block) -> list[Json]: ...

    @abstractmethod
    def _ending(self, last_chunk: Reply, blocks: list[Block]) -> list[Json]: ...
