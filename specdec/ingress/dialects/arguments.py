"""Gives each argument of a call a type that its schema allows, if what the model wrote can be read that way."""

from contextlib import suppress
from typing import Any

from specdec.api.values import checked_json
from specdec.ingress.dialects import shapes
from specdec.ingress.dialects.literals import DECODER, PYTHON_CONSTANTS, Number, read_literal
from specdec.ingress.dialects.syntax import Json


class BareText(str):
    """A value of a family that writes strings without quotes."""


def typed(arguments: Json, root: Json, *, is_constrained: bool) -> Json:
    return {key: _typed(value, key, root, is_constrained) for key, value in arguments.items()}


def _typed(value: Any, key: str, root: Json, is_constrained: bool) -> Any:
    schemas = shapes.schemas_of(key, root)
    if isinstance(value, BareText):
        # A grammar has a string written in quotes if it has a pattern, a format or a length.
        is_quoted = is_constrained and not any(shapes.takes_any_text(schema, root) for schema in schemas or [{}])
        readings = _readings_of_bare(str(value), is_quoted=is_quoted)
    elif isinstance(value, str):
        readings = [value, *_literal(value)]
    elif type(value) in (int, Number):
        readings = [value, value.text if isinstance(value, Number) else str(value)]
    else:
        return value
    for is_exact in True, False:
        for reading in readings:
            if any(shapes.allows(schema, root, reading, is_exact=is_exact) for schema in schemas):
                return reading
    return readings[0]


def _readings_of_bare(text: str, *, is_quoted: bool) -> list[Any]:
    """The likeliest first."""
    if text.strip() in PYTHON_CONSTANTS:
        return [PYTHON_CONSTANTS[text.strip()], text]
    with suppress(ValueError, RecursionError):
        value = checked_json(DECODER.decode(text))
        if is_quoted or not isinstance(value, str):
            return [value, text]
    return [text, *_literal(text)]


def _literal(text: str) -> list[Any]:
    """The value that the text spells, if any."""
    with suppress(ValueError, RecursionError):
        return [checked_json(read_literal(text))]
    return []
