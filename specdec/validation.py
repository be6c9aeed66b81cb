"""The base of everything that users write: unknown keys are refused, and errors name the field."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from specdec.errors import InvalidRequestError, SpecdecError

_MAX_FIELDS = 200
_MAX_REPORTED = 5
_MAX_QUOTED = 80
_MAX_PROBLEM = 300
_PRIVATE_FIELDS = {
    "messages",
    "content",
    "text",
    "name",
    "prompt",
    "data",
    "schema",
    "arguments",
    "reasoning_content",
    "input",
}


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
    error_type: ClassVar[type[SpecdecError]] = InvalidRequestError

    @classmethod
    def parse(cls, fields: Any) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise cls.error_type("; ".join(map(_describe, error.errors()[:_MAX_REPORTED]))) from None

    @model_validator(mode="before")
    @classmethod
    def _null_means_unset(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > _MAX_FIELDS:  # each would get an error of its own
            raise ValueError(f"{len(fields)} fields are more than there can be")
        return {key: value for key, value in fields.items() if value is not None}


class Annotatable(Schema):
    """A part of a conversation. Clients and gateways add notes of their own to these, which are dropped."""

    model_config = ConfigDict(extra="ignore")


def quote(value: object) -> str:
    """A user's value, short and escaped, for a message or a log."""
    text = repr(value[: _MAX_QUOTED + 1] if isinstance(value, str) else value)
    return text if len(text) <= _MAX_QUOTED else f"{text[:_MAX_QUOTED]}..."


def _describe(error: Mapping[str, Any]) -> str:
    field = ".".join(quote(str(part)).strip("'") for part in error["loc"])
    if error["type"] == "extra_forbidden":
        problem = "unknown or unsupported field"
    elif error["type"] == "model_type":
        problem = f"expected a mapping of fields, not a {type(error['input']).__name__}"
    else:
        problem = error["msg"].removeprefix("Value error, ")[:_MAX_PROBLEM].encode(errors="replace").decode()
        # Errors reach logs, and prompts must not.
        if isinstance(error["input"], int | float | str) and not _PRIVATE_FIELDS.intersection(error["loc"][-1:]):
            problem += f" (got {quote(error['input'])})"
    return f"{field}: {problem}" if field else problem
