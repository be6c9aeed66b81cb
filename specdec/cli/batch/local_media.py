"""Reads the clips and images that a job names by their paths. Only local commands do so, and never a server."""

from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from specdec.cli.fields import Fields
from specdec.errors import InvalidRequestError
from specdec.validation import quote

_MEDIA_TYPES = ("image", "video", "image_url", "video_url")


class UnreadableError(InvalidRequestError):
    """A file is gone, or closed to us."""


def media_parts_of(fields: Fields) -> list[Fields]:
    return [part for content in _contents(fields) for part in content if _is_media(part)]


def files_of(fields: Fields) -> list[bytes]:
    """That `with_local_media` has read."""
    values = [value for part in media_parts_of(fields) for value in part.values()]
    sources = [each for value in values for each in (value if isinstance(value, list) else [value])]
    return [source for source in sources if isinstance(source, bytes)]


def with_local_media(fields: Fields, folder: Path, max_bytes: int) -> Fields:
    """A copy, so that the files' bytes go with it. Relative paths start from `folder`."""
    if not media_parts_of(fields):
        return fields
    messages = []
    for message in fields["messages"]:
        if isinstance(message, dict) and isinstance(message.get("content"), list):
            parts = [_read(part, folder, max_bytes) if _is_media(part) else part for part in message["content"]]
            message = message | {"content": parts}
        messages.append(message)
    return fields | {"messages": messages}


def _contents(fields: Fields) -> list[list[Any]]:
    messages = fields["messages"] if isinstance(fields.get("messages"), list) else []
    contents = [message.get("content") for message in messages if isinstance(message, dict)]
    return [content for content in contents if isinstance(content, list)]


def _is_media(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _MEDIA_TYPES


def _read(part: Fields, folder: Path, max_bytes: int) -> Fields:
    options = dict(part)
    form = options.pop("type")
    location = options.pop(form, None) or options.pop("path", None)
    if isinstance(location, dict):
        options |= location
        location = options.pop("url", None)
    kind = form.removesuffix("_url")
    sources = []
    for each in location if isinstance(location, list) else [location]:
        is_path = isinstance(each, str) and not each.lower().startswith(("data:", "http://", "https://"))
        sources.append(_read_file(each, kind, folder, max_bytes) if is_path else each)
        max_bytes -= len(sources[-1]) if is_path else 0
    return options | {"type": kind, kind: sources if isinstance(location, list) else sources[0]}


def _read_file(location: str, kind: str, folder: Path, max_bytes: int) -> bytes:
    try:
        name = url2pathname(urlsplit(location).path) if location.startswith("file:") else location
        path = folder / Path(name).expanduser()
        if not path.is_file():
            raise UnreadableError(f"{kind}: there is no file {quote(name)}, counting from {folder}")
        if path.stat().st_size > max_bytes:
            raise InvalidRequestError(f"{kind}: {quote(name)} is past max_request_bytes")
        return path.read_bytes()
    except (OSError, ValueError, RuntimeError) as error:
        raise UnreadableError(f"{kind}: {quote(location)} cannot be read: {type(error).__name__}") from None
