"""Writes a grammar in llguidance's Lark. Each method returns an expression, to be used in further ones."""

import json
from collections.abc import Iterable
from typing import Any

from specdec.ingress.dialects.markers import Markers

TEXT = "TEXT"
# Bounded: with free white space, a small model can pad a reply until `max_tokens`.
GAP = "GAP?"
_TERMINALS = ["TEXT: /(?s:.*)/", r"GAP: /[ \n]{1,2}/"]
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def json_grammar(schema: dict[str, Any]) -> dict[str, Any]:
    options = schema.get("x-guidance")
    if not isinstance(options, dict):
        options = {}
    return {"json_schema": schema | {"x-guidance": options | _JSON_LAYOUT}}


class Rules:
    def __init__(self, markers: Markers) -> None:
        self._markers = markers
        self._lines = list(_TERMINALS)
        self._grammars: list[dict[str, Any]] = []

    def tags(self, spelled: str) -> str:
        """A dialect's own text, in which a tag stands for its token."""
        token_ids = self._markers.token_ids
        parts = self._markers.split(spelled)
        return " ".join(f"<[{token_ids[part]}]>" if part in token_ids else self.literal(part) for part in parts)

    def literal(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False) if text else ""

    def text_through(self, spelled: str) -> str:
        """Any text, up to and with the first of these tags."""
        first, *others = self._markers.split(spelled)
        if first in self._markers.token_ids:
            return f"{TEXT} {self.tags(spelled)}"
        return self.named(f"{TEXT} {self.literal(first)}", "[lazy]") + " " + self.tags("".join(others))

    def json(self, schema: dict[str, Any]) -> str:
        return self.embed(json_grammar(schema))

    def embed(self, grammar: dict[str, Any]) -> str:
        name = f"part{len(self._grammars)}"
        self._grammars.append(grammar | {"name": name})
        return f"@{name}"

    def named(self, expression: str, options: str = "") -> str:
        """For an expression that is used more than once."""
        name = f"rule{len(self._lines)}"
        self._lines.append(f"{name}{options}: {expression}")
        return name

    def finish(self, start: str) -> str:
        lark = "\n".join([f"start: {start}", *self._lines])
        return json.dumps({"grammars": [{"lark_grammar": lark}, *self._grammars]})
