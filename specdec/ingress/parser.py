"""What ingress runs in its parsing sandboxes: bodies that are too large for an event loop, and schemas."""

import resource
from collections.abc import Callable
from typing import TypeVar

import psutil

from specdec.api.exchange import Translation
from specdec.errors import InvalidRequestError
from specdec.ingress.grammars import GrammarRequest, build_grammar, unusable
from specdec.jsonl import parse_object

T = TypeVar("T")

# One emoji makes Python keep a whole body at four bytes a character, and base64 is copied while it is decoded.
_MEMORY_PER_BYTE = 10
_MEMORY_BESIDES = 256 << 20


def read_http(body: bytes, kind: type[Translation], max_choices: int) -> Translation:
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

    def build_grammar(self, request: GrammarRequest) -> str:
        try:
            return build_grammar(request)
        except RecursionError:
            raise unusable(request.field, "it is nested too deeply") from None
