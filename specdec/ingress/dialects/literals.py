"""Reads JSON as models write it: also with Python's quotes and constants, bare keys, or a comma too many."""

import json
import re
from contextlib import suppress
from typing import Any, Self

PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}  # as some templates print them
_SPACE = re.compile(r"\s*")
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""", re.DOTALL)
_ESCAPE = re.compile(r'\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\.|"', re.DOTALL)
_BARE_KEY = re.compile(r'[^"{}\[\],:]+(?=:)')
_BARE_VALUE = re.compile(r"[^{}\[\],]+")
_NEXT_ENTRY = re.compile(r",\s*[\w.-]+:")
_END_OF_VALUE = re.compile(r"\s*[,}\]]")


class Number(float):
    """It keeps its spelling, since a schema may turn out to want the text `1.10`."""

    text: str

    @classmethod
    def read(cls, text: str) -> Self:
        number = cls(text)
        number.text = text
        return number


DECODER = json.JSONDecoder(strict=False, parse_float=Number.read)  # models write line breaks into strings


def read_literal(text: str, quote: str = "") -> Any:
    """Raises `ValueError` unless the text is one value. With a family's own `quote`, strings may lack their quotes."""
    value, end = read_literal_at(text, 0, quote)
    if text[end:].strip():
        raise ValueError("text follows the value")
    return value


def read_literal_at(text: str, start: int, quote: str = "") -> tuple[Any, int]:
    """Also returns where it ends."""
    scanner = _Scanner(text, start, quote)
    if not (quote and quote in text):
        with suppress(ValueError):
            return DECODER.raw_decode(text, scanner.skip_space())
    return scanner.value(), scanner.position


def _as_in_json(found: re.Match[str]) -> str:
    """An unknown escape keeps its backslash, as in Python."""
    escape = found[0]
    if len(escape) > 2:
        return escape.replace("\\x", "\\u00")
    if escape in ('"', "\\'"):
        return json.dumps(escape[-1])[1:-1]
    return escape if escape[1] in '"\\/bfnrt' else f"\\{escape}"


class _Scanner:
    def __init__(self, text: str, start: int, quote: str) -> None:
        self.position = start
        self._text = text
        self._quote = quote

    def skip_space(self) -> int:
        self._match(_SPACE)
        return self.position

    def value(self) -> Any:
        if self._take("{"):
            return dict(self._items("}"))
        if self._take("["):
            return self._items("]")
        string = self._string()
        return self._bare_value() if string is None else string

    def _items(self, closing: str) -> list[Any]:
        items = []
        while not self._take(closing):
            items.append((self._key(), self.value()) if closing == "}" else self.value())
            if not (self._take(",") or self._text.startswith(closing, self.position)):
                raise ValueError("a comma is missing")
        return items

    def _key(self) -> str:
        key = self._string()
        if key is None:
            key = self._match(_BARE_KEY).strip()
        if not self._take(":"):
            raise ValueError("a key has no value")
        return key

    def _string(self) -> str | None:
        self.skip_space()
        if self._quote and self._take(self._quote):
            end = self._text.find(self._quote, self.position)
            return self._through_quote(end) if end >= 0 else self._match(_BARE_VALUE)
        if not self._text.startswith(("'", '"'), self.position):
            return None
        return DECODER.decode(f'"{_ESCAPE.sub(_as_in_json, self._match(_QUOTED)[1:-1])}"')

    def _bare_value(self) -> Any:
        start = self.position
        word = self._match(_BARE_VALUE).strip()
        with suppress(ValueError):
            return PYTHON_CONSTANTS[word] if word in PYTHON_CONSTANTS else DECODER.decode(word)
        if not self._quote:
            raise ValueError("a string has no quotes")
        end = self._text.find(self._quote, start)
        is_closed = end >= 0 and _END_OF_VALUE.match(self._text, end + len(self._quote))
        if is_closed and not _NEXT_ENTRY.search(self._text, start, end):
            self.position = start
            return self._through_quote(end)
        if self._quote in word:
            raise ValueError("a quote is out of place")
        return word

    def _through_quote(self, end: int) -> str:
        string = self._text[self.position : end]
        self.position = end + len(self._quote)
        return string

    def _take(self, mark: str) -> bool:
        is_next = self._text.startswith(mark, self.skip_space())
        if is_next:
            self.position += len(mark)
        return is_next

    def _match(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._text, self.position)
        if not found:
            raise ValueError("a value is malformed")
        self.position = found.end()
        return found[0]
