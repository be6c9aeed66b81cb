"""Tells one set of weights from another, by every byte of their files."""

import re
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from specdec.checkpoints.disk_cache import cached_folder, file_sha256, json_digest
from specdec.checkpoints.files import stored_files
from specdec.errors import ConfigError

_HUB_BLOB = re.compile(r".*/models--[^/]+/blobs/([0-9a-f]{64})")
_SETTLING_SECONDS = 2  # within which a file system's clock may give a second write the time of the first


def contents_digest(paths: Iterable[Path]) -> str:
    """The same for the same bytes, wherever they lie."""
    with ThreadPoolExecutor() as threads:
        return json_digest(list(threads.map(_sha256, paths)))


@contextmanager
def unchanged(model: str | None) -> Iterator[None]:
    """For a block that loads these weights and takes their digest. A trainer might save over them in between."""

    def stamps() -> list[tuple[int, ...]]:
        statuses = [path.stat() for path in stored_files(model)] if model else []
        return [(status.st_ino, status.st_size, status.st_ctime_ns) for status in statuses]

    before = stamps()
    yield
    if stamps() != before:
        raise ConfigError(f"{model} was written to while it was being loaded")


def _sha256(path: Path) -> str:
    """A 72B model takes minutes to hash, so a file is read only once, and one from the hub not at all."""
    path = path.resolve()
    if blob := _HUB_BLOB.fullmatch(str(path)):
        return blob[1]
    status = path.stat()
    if time.time() - status.st_ctime < _SETTLING_SECONDS:
        return file_sha256(path)
    # A copy may keep the time of its source's last change, but no program can set `ctime`.
    identity = ["sha256", str(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return (cached_folder(identity, lambda: {"sha256": file_sha256(path)}) / "sha256").read_text()
