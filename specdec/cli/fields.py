"""Turns a command's options into a request's fields."""

from pathlib import Path
from typing import Any

Fields = dict[str, Any]


def given(**options: Any) -> Fields:
    return {name: value for name, value in options.items() if value is not None}


def system_messages(system: str | None) -> list[Fields]:
    return [{"role": "system", "content": system}] if system else []


def user_message(text: str, media: list[Fields]) -> Fields:
    return {"role": "user", "content": [*media, {"type": "text", "text": text}]}


def media_parts(videos: list[Path] | None, images: list[Path] | None = None) -> list[Fields]:
    video_parts = [{"type": "video", "video": path.read_bytes()} for path in videos or ()]
    image_parts = [{"type": "image", "image": path.read_bytes()} for path in images or ()]
    return video_parts + image_parts
