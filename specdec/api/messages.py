"""Chat messages and their parts. Media arrive as bytes or data URLs: nothing that a request names is opened."""

import base64
import re
from itertools import groupby
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from specdec.config import FrameCount, FrameRate
from specdec.validation import Schema

NO_TOOLS = "tool calls are not supported"
_INERT_OPTIONS = {"cache_control", "detail", "format", "mime_type", "uuid"}  # that clients put on a media part
_DATA_URL = re.compile(r"data:[^,]{0,200}(,[^,]{0,100}){0,3};base64,", re.IGNORECASE)


def _encodable(text: str) -> str:
    text.encode()  # JSON can spell half a surrogate pair, which no tokenizer takes
    return text


Text = Annotated[str, AfterValidator(_encodable)]


class TextPart(Schema):
    type: Literal["text"]
    text: Text


class MediaPart(Schema):
    """From `{type: video, video: bytes}`, or OpenAI's `{type: video_url, video_url: {url}}`; likewise an image."""

    type: Literal["image", "video", "image_url", "video_url"]
    data: bytes = Field(strict=True, repr=False)
    # For this clip alone, in place of the request's `video`.
    fps: FrameRate | None = None
    max_frames: FrameCount | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_either_form(cls, part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        options = dict(part)
        form = options.pop("type")
        source = options.pop(form, None)
        if form.endswith("_url") and isinstance(source, dict):
            options |= source
            source = options.pop("url", None)
        kind = form.removesuffix("_url")
        data = _from_data_url(source, kind) if form.endswith("_url") else source
        # What is left is a field or gets refused: ignoring it could silently change the reply.
        options = {key: value for key, value in options.items() if key not in _INERT_OPTIONS}
        return options | {"type": kind, "data": data}

    @model_validator(mode="after")
    def _frames_are_a_videos(self) -> Self:
        if self.type == "image" and (self.fps or self.max_frames):
            raise ValueError("fps and max_frames are for a video")
        return self


def _from_data_url(url: Any, kind: str) -> bytes:
    header = _DATA_URL.match(url) if isinstance(url, str) else None
    if not header:
        raise ValueError(f"the url must hold the file itself, as data:{kind}/...;base64,...; nothing is fetched")
    without_line_breaks = "".join(url[header.end() :].split())
    try:
        return base64.b64decode(without_line_breaks, validate=True)
    except ValueError as error:
        raise ValueError(f"the url's base64 is damaged: {error}") from None


Part = Annotated[TextPart | MediaPart, Field(discriminator="type")]


class Message(Schema):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[Part] = Field(max_length=4096, fail_fast=True)
    name: Text | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_openai(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if fields.get("role") in ("tool", "function") or fields.get("tool_calls") or fields.get("function_call"):
            raise ValueError(NO_TOOLS)
        # Clients send a reply back with all that it came with.
        return {key: value for key, value in fields.items() if key not in ("annotations", "tool_calls")}

    @field_validator("content", mode="before")
    @classmethod
    def _string_is_one_part(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.content if isinstance(part, TextPart))

    def for_template(self, *, in_parts: bool = False) -> dict[str, Any]:
        """A video model's template takes the content in parts."""
        fields: dict[str, Any] = {
            "role": "system" if self.role == "developer" else self.role,
            "content": self._parts() if in_parts else self.text,
        }
        if self.name:
            fields["name"] = self.name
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
