"""Chat messages and their parts."""

import re
from dataclasses import asdict
from itertools import groupby
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from specdec.api.media import MediaPart
from specdec.api.reply import ToolCall
from specdec.api.tools import EarlierCall
from specdec.api.values import Text
from specdec.validation import Annotatable

# Keys of a message that would change the reply elsewhere, so dropping them would mislead.
_UNSUPPORTED_KEYS = {
    "audio": "audio is not supported",
    "function_call": "send tool_calls instead",
    "images": "send them as image_url parts of the content",
    "partial": "send continue_final_message instead",
    "prefix": "send continue_final_message instead",
    "tools": "send them beside the messages",
}
# Claude Code changes this line with every request, so nothing after it would ever be found in the cache.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:(?:[ \t]*[\w-]+=[^;\s]*;?)*\s*", re.MULTILINE)


class TextPart(Annotatable):
    type: Literal["text"]
    text: Text


def _as_part(part: Any) -> Any:
    match part:
        case str(text) | {"type": "refusal", "refusal": text} | {"type": "input_text" | "output_text", "text": text}:
            return {"type": "text", "text": text}
        case {"type": "input_audio" | "file" as kind}:
            raise ValueError(f"{kind}: models here read only text, images and video")
    return part


def _without_billing_line(content: Any) -> Any:
    parts = [content] if isinstance(content, str) else content
    if not isinstance(parts, list):
        return content
    kept: list[Any] = []
    for part in map(_as_part, parts):
        match part:
            case {"type": "text", "text": str(text)} if _BILLING_LINE.search(text):
                kept += filter(None, [_BILLING_LINE.sub("", text)])
            case _:
                kept.append(part)
    return kept


Part = Annotated[TextPart | MediaPart, Field(discriminator="type")]


class Message(Annotatable):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[Part] = Field(max_length=4096, fail_fast=True)
    name: Text | None = None
    reasoning_content: Text = ""
    tool_calls: list[EarlierCall] = Field([], max_length=1024, fail_fast=True)
    tool_call_id: Text = ""

    @model_validator(mode="before")
    @classmethod
    def _as_clients_send_it(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        for key, advice in _UNSUPPORTED_KEYS.items():
            if fields.get(key):
                raise ValueError(f"{key}: {advice}")
        if fields.get("role") == "function":
            raise ValueError("the role function is obsolete; send a tool message instead")
        if fields.get("role") in ("system", "developer"):
            return fields | {"content": _without_billing_line(fields.get("content"))}
        if fields.get("role") != "assistant":
            return fields
        fields = dict(fields)
        if fields.get("content") is None:
            fields["content"] = fields.get("refusal") or ""
        if isinstance(fields.get("reasoning"), str) and not fields.get("reasoning_content"):
            fields["reasoning_content"] = fields["reasoning"]
        return fields

    @field_validator("content", mode="before")
    @classmethod
    def _text_in_any_form(cls, content: Any) -> Any:
        parts = [content] if isinstance(content, str) else content
        return list(map(_as_part, parts)) if isinstance(parts, list) else parts

    @field_validator("tool_calls", mode="before")
    @classmethod
    def _from_a_reply(cls, calls: Any) -> Any:
        if not isinstance(calls, list):
            return calls
        return [asdict(call) if isinstance(call, ToolCall) else call for call in calls]

    @model_validator(mode="after")
    def _calls_are_the_assistants(self) -> Self:
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only an assistant message has tool_calls")
        return self

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.content if isinstance(part, TextPart))

    @property
    def media(self) -> list[MediaPart]:
        return [part for part in self.content if isinstance(part, MediaPart)]

    def for_template(self, *, in_parts: bool = False) -> dict[str, Any]:
        """A video model's template takes the content in parts."""
        fields: dict[str, Any] = {
            "role": "system" if self.role == "developer" else self.role,
            "content": self._parts() if in_parts and (self.role != "tool" or self.media) else self.text,
        }
        for key in "name", "reasoning_content", "tool_call_id":
            if getattr(self, key):
                fields[key] = getattr(self, key)
        if self.tool_calls:
            fields["tool_calls"] = [call.model_dump() for call in self.tool_calls]
        return fields

    def _parts(self) -> list[dict[str, str]]:
        """Neighbouring texts become one, since a template would run them together."""
        parts = []
        for is_text, run in groupby(self.content, key=lambda part: isinstance(part, TextPart)):
            if is_text:
                parts.append({"type": "text", "text": "\n".join(p.text for p in run if isinstance(p, TextPart))})
            else:
                parts += [{"type": part.type} for part in run]
        return parts or [{"type": "text", "text": ""}]
