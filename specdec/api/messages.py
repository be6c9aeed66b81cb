"""Chat messages and their parts. Media arrive as bytes or data URLs: nothing that a request names is opened."""

import base64
import binascii
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, field_validator, model_validator

from specdec.validation import Schema

NO_TOOLS = "tool calls are not supported"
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

    @model_validator(mode="before")
    @classmethod
    def _from_either_form(cls, part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        kind, source = part["type"].removesuffix("_url"), part.get(part["type"])
        if not part["type"].endswith("_url"):
            return {"type": kind, "data": source}
        url = source.get("url") if isinstance(source, dict) else source
        if not (isinstance(url, str) and (header := _DATA_URL.match(url))):
            raise ValueError(f"the url must hold the file itself, as data:{kind}/...;base64,...; nothing is fetched")
        try:
            return {"type": kind, "data": base64.b64decode("".join(url[header.end() :].split()), validate=True)}
        except (binascii.Error, ValueError) as error:
            raise ValueError(f"the url's base64 is damaged: {error}") from None


class Message(Schema):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[Annotated[TextPart | MediaPart, Field(discriminator="type")]] = Field(max_length=4096)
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
        return "".join(part.text for part in self.content if isinstance(part, TextPart))

    def for_template(self, *, in_parts: bool = False) -> dict[str, Any]:
        """A video model's template takes the content in parts."""
        parts = [part.model_dump(exclude={"data"}) for part in self.content]
        has_media = any(isinstance(part, MediaPart) for part in self.content)
        content = self.text if not in_parts else parts if has_media else [{"type": "text", "text": self.text}]
        fields = {"role": "system" if self.role == "developer" else self.role, "content": content}
        return fields | {"name": self.name} if self.name else fields
