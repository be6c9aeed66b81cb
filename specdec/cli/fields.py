"""Turns a command's options into a request's fields."""

from pathlib import Path
from typing import Any

Fields = dict[str, Any]


def given(**options: Any) -> Fields:
    return {name: value for name, value in options.items() if value is not None}


def with_defaults(request: Fields, defaults: Fields) -> Fields:
    """The request wins, field by field and at any depth. As everywhere, a null is a field left out."""
    merged = dict(request)
    if request.get("max_completion_tokens") is not None:  # the newer name of `max_tokens`
        defaults = {name: value for name, value in defaults.items() if name != "max_tokens"}
    for name, default in defaults.items():
        value = request.get(name)
        if value is None:
            merged[name] = default
        elif isinstance(value, dict) and isinstance(default, dict):
            merged[name] = with_defaults(value, default)
    return merged


def system_messages(system: str | None) -> list[Fields]:
    return [{"role": "system", "content": system}] if system else []


def user_message(text: str, media: list[Fields]) -> Fields:
    return {"role": "user", "content": [*media, {"type": "text", "text": text}]}


def media_parts(videos: list[Path] | None, images: list[Path] | None = None) -> list[Fields]:
    video_parts = [{"type": "video", "video": path.read_bytes()} for path in videos or ()]
    image_parts = [{"type": "image", "image": path.read_bytes()} for path in images or ()]
    return video_parts + image_parts
