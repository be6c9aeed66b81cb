"""What ingress runs in its parsing sandboxes: bodies that are too large for an event loop, and schemas."""

import resource
from collections.abc import Callable
from typing import Any, TypeVar

import psutil
from llguidance import LLMatcher

from specdec.api.openai import Exchange
from specdec.errors import InvalidRequestError
from specdec.jsonl import parse_object

T = TypeVar("T")

# With free white space, a small model can pad a reply until `max_tokens`.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# One emoji makes Python keep a whole body at four bytes a character, and base64 is copied while it is decoded.
_MEMORY_PER_BYTE = 10
_MEMORY_BESIDES = 256 << 20


def read_http(body: bytes, kind: type[Exchange], max_choices: int) -> Exchange:
    return kind(parse_object(body), max_choices)


class Parser:
    def read(self, function: Callable[..., T], body: bytes, *arguments: object) -> T:
        """Runs a protocol's reader, in memory that is in proportion to the body."""
        limit = psutil.Process().memory_info().data + _MEMORY_PER_BYTE * len(body) + _MEMORY_BESIDES
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        try:
            return function(body, *arguments)
        except MemoryError:
            raise InvalidRequestError("the body takes too much memory for its size") from None

    def compile_schema(self, text: str) -> str:
        try:
            grammar = LLMatcher.grammar_from_json_schema(text, overrides=_LAYOUT)
            problem = LLMatcher.validate_grammar(grammar)
        except ValueError as error:
            problem = str(error)
        if problem:
            raise unusable_schema(problem.strip().partition("\n")[0][:300])
        return grammar


def unusable_schema(problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"response_format: the schema cannot be used: {problem}")
