"""Keeps what transformers makes of a model's small files, so that other processes need not import it.

An entry's name covers all that its value depends on, so none is ever stale. One that cannot be read or written only
costs the time to compute it again.
"""

import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

T = TypeVar("T")

logger = logging.getLogger(__name__)

_LIBRARIES = ("transformers", "tokenizers", "torch")
# Building one takes longer than reading an entry.
_adapter_for: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


def load_or_compute(kind: type[T], sources: Iterable[Path], compute: Callable[[], T]) -> T:
    """`compute` returns a dataclass of this `kind`, and reads no files but `sources`."""
    key = json_digest([_code_digest(), _files_digest(sources)])
    name = f"{kind.__name__}-{key}.json"
    adapter = _adapter_for(kind)
    fields = _read(name)
    if fields is None:
        fields = adapter.dump_python(compute(), mode="json")
        _write(name, fields)
    # A fresh value takes the same way, so that it has the same types as a stored one.
    return adapter.validate_python(fields)


def cached_folder(identity: Any, write: Callable[[Path], None]) -> Path:
    """A folder that `write` has filled, for the sources that `identity` names."""
    name = f"files-{json_digest([_code_digest(), identity])}"
    try:
        _folder().mkdir(parents=True, exist_ok=True)
        is_usable = os.access(_folder(), os.W_OK) or (_folder() / name).is_dir()
    except (OSError, RuntimeError):
        is_usable = False
    root = _folder() if is_usable else Path(_temporary_folder().name)
    if not (root / name).is_dir():
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            draft = Path(scratch) / name
            draft.mkdir()
            write(draft)
            with suppress(OSError):  # another replica was first
                draft.rename(root / name)
    return root / name


def json_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _files_digest(paths: Iterable[Path]) -> str:
    """Of their names and contents, wherever they lie."""
    digests = []
    for path in sorted(paths):
        with path.open("rb") as file:
            digests.append((path.name, hashlib.file_digest(file, "sha256").hexdigest()))
    return json_digest(digests)


@cache
def _code_digest() -> str:
    versions = [version(library) for library in _LIBRARIES]
    own_code = _files_digest(Path(__file__).parent.rglob("*.py"))
    return json_digest([versions, own_code])


def _folder() -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(root) / "specdec"


@cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    """It ends with this process."""
    return tempfile.TemporaryDirectory(prefix="specdec-")


def _read(name: str) -> Any:
    """None if the entry is absent or damaged."""
    try:
        entry = json.loads((_folder() / name).read_bytes())
        is_intact = entry["checksum"] == json_digest(entry["fields"])
    except (OSError, RuntimeError, ValueError, KeyError, TypeError):
        return None
    return entry["fields"] if is_intact else None


def _write(name: str, fields: Any) -> None:
    text = json.dumps({"checksum": json_digest(fields), "fields": fields})
    try:
        folder = _folder()
        folder.mkdir(parents=True, exist_ok=True)
        # Renamed into place, since replicas that start together read and write the same entry.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            draft = Path(scratch) / name
            draft.write_text(text)
            draft.replace(folder / name)
    except (OSError, RuntimeError) as error:  # the latter for a user without a home folder
        logger.debug("%s is not cached: %s", name, error)
