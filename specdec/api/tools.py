"""The tools that a request offers, and the calls in its history."""

import json
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag, field_validator, model_validator

from specdec.api.values import JsonObject, Text, checked_json
from specdec.validation import Annotatable, Schema

# OpenAI's, and what MCP servers add to it. Anything more could end a call's name early.
ToolName = Annotated[str, Field(pattern=r"^[\w./:-]{1,128}$")]


class Function(Annotatable):
    name: ToolName
    description: Text | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class Tool(Annotatable):
    type: Literal["function"] = "function"
    function: Function
    is_listed: bool = Field(True, exclude=True)  # if not, a message describes it, and the turns before stay cached

    def for_template(self) -> dict[str, Any]:
        return {"type": self.type, "function": self.function.model_dump(exclude={"strict"}, exclude_unset=True)}


class _Name(Annotatable):
    name: ToolName


class NamedTool(Schema):
    type: Literal["function"] = "function"
    function: _Name


class _Allowed(Schema):
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedTool] = Field(max_length=1024, fail_fast=True)


class AllowedTools(Schema):
    """The prompt still shows every tool, so that it stays cached."""

    type: Literal["allowed_tools"]
    allowed_tools: _Allowed


def _form_of(choice: Any) -> str:
    kind = choice.get("type") if isinstance(choice, dict) else getattr(choice, "type", None)
    return "mode" if isinstance(choice, str) else "allowed" if kind == "allowed_tools" else "named"


ToolChoice = Annotated[
    Annotated[Literal["auto", "none", "required"], Tag("mode")]
    | Annotated[NamedTool, Tag("named")]
    | Annotated[AllowedTools, Tag("allowed")],
    Discriminator(_form_of),
]


class _CalledFunction(Annotatable):
    name: Text
    arguments: dict[str, Any] = Field({})

    @field_validator("arguments", mode="before")
    @classmethod
    def _from_text(cls, arguments: Any) -> Any:
        """Text that is no JSON object stays as the one argument, or a conversation could never get past it."""
        if not isinstance(arguments, str):
            return checked_json(arguments)
        with suppress(ValueError, RecursionError):
            value = checked_json(json.loads(arguments.strip() or "{}"))
            if isinstance(value, dict | None):
                return value or {}
        return {"arguments": arguments.encode(errors="replace").decode()}


class EarlierCall(Annotatable):
    id: Text = ""
    type: Literal["function"] = "function"
    function: _CalledFunction

    @model_validator(mode="before")
    @classmethod
    def _from_flat_form(cls, call: Any) -> Any:
        """As gRPC sends it, and as `Reply.tool_calls` has it."""
        is_flat = isinstance(call, dict) and "function" not in call and "name" in call
        return call | {"function": call} if is_flat else call
