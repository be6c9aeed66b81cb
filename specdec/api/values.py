"""Texts and free-form JSON in a request, checked so that no later step can choke on them."""

import json
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

MAX_SCHEMA_CHARACTERS = 100_000
_MAX_JSON_TEXT = 20 * MAX_SCHEMA_CHARACTERS  # with its indentation
_MAX_DEPTH = 100  # templates recurse through it


def _encodable(text: str) -> str:
    text.encode()  # JSON can spell half a surrogate pair, which no tokenizer takes
    return text


def from_json_text(value: Any) -> Any:
    """gRPC sends free-form JSON as text."""
    if not isinstance(value, str):
        return value
    if len(value) > _MAX_JSON_TEXT:
        raise ValueError(f"it has {len(value)} characters, past the limit of {MAX_SCHEMA_CHARACTERS}")
    try:
        return json.loads(value)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def checked_json(value: Any) -> Any:
    """As plain JSON. Raises `ValueError` if it is none, or is nested too deeply."""
    level = [value]
    for _ in range(_MAX_DEPTH):
        containers = [item for item in level if isinstance(item, dict | list)]
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
        if not level:
            break
    else:
        raise ValueError(f"it is nested more than {_MAX_DEPTH} deep")
    try:
        return json.loads(_encodable(json.dumps(value, ensure_ascii=False, allow_nan=False)))
    except TypeError as error:
        raise ValueError(str(error)) from None


Text = Annotated[str, AfterValidator(_encodable)]
SchemaBody = Annotated[dict[str, Any], BeforeValidator(from_json_text)]  # its compiler checks it
JsonObject = Annotated[SchemaBody, AfterValidator(checked_json)]
