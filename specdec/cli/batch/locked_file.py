"""A file that one process at a time may change."""

import errno
import fcntl
import os
import shutil
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from specdec.errors import InvalidRequestError

# The folder is not ours to write in, the file has another owner, or it is mounted by itself, as into a container.
_CANNOT_SWAP = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY)


class LockedFile:
    """The lock is the system's, so it ends with the process, however that ends."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("a+b")
        # A job that has just swapped the file no longer locks the old one.
        if not _lock(self._file) or not os.path.samestat(path.stat(), os.fstat(self._file.fileno())):
            self.close()
            raise InvalidRequestError(f"another job is writing {path}")

    def read(self) -> bytes:
        self._file.seek(0)
        return self._file.read()

    def append(self, text: bytes) -> None:
        self._file.write(text)
        self._file.flush()

    def rewrite(self, text: bytes) -> None:
        """Keeps the file's mode, its owner and every link to it."""
        if not text or self.read().startswith(text):
            self._file.truncate(len(text))
        elif not self._swap(text):
            self._file.truncate(0)
            self.append(text)

    def close(self) -> None:
        self._file.close()

    def _swap(self, text: bytes) -> bool:
        """Puts a new file in its place in one step, so that a crash loses nothing. False where that is not possible."""
        status = os.fstat(self._file.fileno())
        if status.st_nlink != 1:
            return False
        target = self.path.resolve()
        draft = target.with_name(f".specdec-{uuid.uuid4().hex}")
        try:
            with ExitStack() as undo:
                draft.touch(0o600, exist_ok=False)
                undo.callback(draft.unlink)
                successor = undo.enter_context(draft.open("a+b"))
                _lock(successor)
                os.chown(draft, status.st_uid, status.st_gid)
                shutil.copystat(target, draft)
                successor.write(text)
                successor.flush()
                os.fsync(successor.fileno())
                draft.replace(target)
                undo.pop_all()
        except OSError as error:
            if error.errno not in _CANNOT_SWAP:
                raise
            return False
        self._file.close()
        self._file = successor
        return True


def _lock(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)  # some network file systems have no locks
    return True
