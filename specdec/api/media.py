"""A message's images and clips, in the forms that clients send. No path that a request names is ever opened."""

import base64
import re
from typing import Any, Literal, Self

from pydantic import Field, StrictBytes, StrictStr, model_validator

from specdec.config import ClipSettings

Source = StrictBytes | StrictStr  # a file, or its http(s) URL

# That clients put on a media part.
_INERT_OPTIONS = {"cache_control", "format", "id", "mime_type", "prompt_cache_breakpoint", "uuid"}
_DATA_URL = re.compile(r"data:[^,]{0,200}(,[^,]{0,100}){0,3};base64,", re.IGNORECASE)
_FRAMES_URL = "data:video/jpeg;"  # vLLM's, with commas between the frames
_MAX_FRAMES = 4096


class MediaPart(ClipSettings):
    """From `{type: video, video: SOURCE}`, or OpenAI's `{type: video_url, video_url: {url}}`; likewise an image.

    A clip may be a list of pictures. Its settings hold for it alone, in place of the request's `video`.
    """

    type: Literal["image", "video", "image_url", "video_url"]
    data: Source | list[Source] = Field(repr=False)
    detail: Literal["auto", "low", "high", "original"] = "auto"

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
        # What is left is a field or gets refused: ignoring it could silently change the reply.
        options = {key: value for key, value in options.items() if key not in _INERT_OPTIONS and value is not None}
        return options | {"type": kind, "data": _clip(source) if kind == "video" else _source(source, kind)}

    @model_validator(mode="after")
    def _frames_are_a_videos(self) -> Self:
        if self.type == "image" and (settings := self.given().keys() - {"max_pixels"}):
            raise ValueError(f"{min(settings)} is for a video")
        return self

    @property
    def sources(self) -> list[Source]:
        return self.data if isinstance(self.data, list) else [self.data]


def _clip(source: Any) -> Source | list[Source]:
    if isinstance(source, str) and source[: len(_FRAMES_URL)].lower() == _FRAMES_URL:
        header, *frames = source.split(",", _MAX_FRAMES + 1)
        source = [f"{header[:200]},{frame}" for frame in frames]
    if not isinstance(source, list):
        return _source(source, "video")
    if not 0 < len(source) <= _MAX_FRAMES:
        raise ValueError(f"a list of frames must have from 1 to {_MAX_FRAMES}")
    pictures = []
    for index, frame in enumerate(source):
        try:
            pictures.append(_source(frame, "image"))
        except ValueError as error:
            raise ValueError(f"frame {index}: {error}") from None
    return pictures


def _source(source: Any, kind: str) -> Source:
    if isinstance(source, bytes) or (isinstance(source, str) and re.match("https?://", source, re.IGNORECASE)):
        return source
    header = _DATA_URL.match(source) if isinstance(source, str) else None
    if not header:
        raise ValueError(
            f"send the file itself, as data:{kind}/...;base64,..., or an http(s) URL; nothing is fetched in other ways"
        )
    digits = "".join(source[header.end() :].split()).rstrip("=")
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), altchars=b"-_", validate=True)
    except ValueError as error:
        raise ValueError(f"the url's base64 is damaged: {error}") from None
