"""Reads JSON Lines files."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from specdec.errors import InvalidRequestError


def read_objects(lines: Iterable[bytes]) -> Iterator[tuple[int, dict[str, Any] | InvalidRequestError]]:
    """Each line that is not blank, by its number: its object, or what is wrong with it."""
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield number, parse_object(line)
            except InvalidRequestError as error:
                yield number, error


def parse_object(text: bytes) -> dict[str, Any]:
    try:
        value = json.loads(text.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"not valid JSON in UTF-8: {error}") from None
    if not isinstance(value, dict):
        raise InvalidRequestError(f"expected a JSON object, not {type(value).__name__}")
    return value
