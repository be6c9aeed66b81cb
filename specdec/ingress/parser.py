"""What ingress runs in its parsing sandboxes: bodies that are too large for an event loop, and schemas."""

from collections.abc import Callable
from typing import TypeVar

from specdec.api.exchange import Translation
from specdec.ingress.grammars import GrammarRequest, build_grammar, unusable
from specdec.jsonl import parse_object

T = TypeVar("T")


def read_http(body: bytes, kind: type[Translation], max_choices: int) -> Translation:
    return kind(parse_object(body), max_choices)


class Parser:
    def read(self, function: Callable[..., T], body: bytes, *arguments: object) -> T:
        """Runs a protocol's reader."""
        return function(body, *arguments)

    def build_grammar(self, request: GrammarRequest) -> str:
        try:
            return build_grammar(request)
        except RecursionError:
            raise unusable(request.field, "it is nested too deeply") from None
