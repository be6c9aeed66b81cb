"""Keeps what transformers makes of a model's small files, so that other processes need not import it.

An entry's name covers all that its value depends on, so none is ever stale. One that is damaged, or cannot be read or
written, only costs the time to compute it again.
"""

import atexit
import hashlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from specdec.errors import ConfigError
from specdec.protocol.fingerprint import software

T = TypeVar("T")

logger = logging.getLogger(__name__)

_CHECKSUM = "checksum"
# Building one takes longer than reading an entry.
_adapter_for: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)
_spare_folders: dict[str, Path] = {}  # by name, those that the cache did not take


def load_or_compute(kind: type[T], sources: Iterable[Path], compute: Callable[[], T]) -> T:
    """`compute` returns a dataclass of this `kind`, and reads no files but `sources`."""
    key = json_digest([software(), _files_digest(sources)])
    name = f"{kind.__name__}-{key}.json"
    adapter = _adapter_for(kind)
    fields = _read(name)
    if fields is None:
        fields = adapter.dump_python(compute(), mode="json")
        _write(name, fields)
    # A fresh value takes the same way, so that it has the same types as a stored one.
    return adapter.validate_python(fields)


def cached_folder(identity: Any, make: Callable[[], Mapping[str, str]]) -> Path:
    """A folder with the texts that `make` returns by their file names, for the sources that `identity` names."""
    name = f"files-{json_digest([software(), identity])}"
    if (spare := _spare_folders.get(name)) and _is_intact(spare):
        return spare
    with suppress(RuntimeError):  # a user without a home folder
        if _is_intact(_folder() / name):
            return _folder() / name
    texts = make()
    # Shared memory comes last, since the temporary folder is often on the cache's disk.
    for root in _folder, _temporary_folder, partial(_temporary_folder, "/dev/shm"):
        try:
            folder = root() / name
            _fill(folder, texts)
        except (OSError, RuntimeError) as error:
            logger.debug("%s is not cached: %s", name, error)
            cause = error
        else:
            if root is not _folder:
                _spare_folders[name] = folder
            return folder
    raise ConfigError(f"neither the cache nor a temporary folder can be written: {cause}")


def json_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _files_digest(paths: Iterable[Path]) -> str:
    """Of their names and contents, wherever they lie."""
    return json_digest([(path.name, file_sha256(path)) for path in sorted(paths)])


def _folder() -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(root) / "specdec"


@cache
def _temporary_folder(parent: str | None = None) -> Path:
    """It ends with this process."""
    folder = tempfile.mkdtemp(prefix="specdec-", dir=parent)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _checksum(folder: Path) -> bytes:
    return json_digest([folder.name, _files_digest(set(folder.iterdir()) - {folder / _CHECKSUM})]).encode()


def _is_intact(folder: Path) -> bool:
    try:
        return (folder / _CHECKSUM).read_bytes() == _checksum(folder)
    except OSError:
        return False


def _fill(folder: Path, texts: Mapping[str, str]) -> None:
    """File by file, each renamed into place, since another replica may be reading the folder or filling it too."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch) / folder.name
        draft.mkdir()
        for name, text in texts.items():
            (draft / name).write_bytes(text.encode())
        (draft / _CHECKSUM).write_bytes(_checksum(draft))
        folder.mkdir(exist_ok=True)
        for stray in set(os.listdir(folder)) - set(os.listdir(draft)):
            (folder / stray).unlink(missing_ok=True)
        for path in list(draft.iterdir()):
            path.replace(folder / path.name)


def _read(name: str) -> Any:
    """None if the entry is absent or damaged."""
    try:
        entry = json.loads((_folder() / name).read_bytes())
        is_intact = entry["checksum"] == json_digest([name, entry["fields"]])
    except (OSError, RuntimeError, ValueError, KeyError, TypeError):
        return None
    return entry["fields"] if is_intact else None


def _write(name: str, fields: Any) -> None:
    text = json.dumps({"checksum": json_digest([name, fields]), "fields": fields})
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
