"""Where a job's records go. Models take their lines in turn, so records may come out of order; outputs restore it."""

import json
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

from specdec.cli.batch.lines import Line, Record, key_of
from specdec.errors import InvalidRequestError
from specdec.jsonl import read_objects

_RECORD_START = b'{"line": '


def _encode(record: Record) -> bytes:
    return json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


class Output:
    """Standard output."""

    def __init__(self, lines: Sequence[Line]) -> None:
        self.has_failed: dict[str, bool] = {}  # by the key of each line that is done
        self._awaited = deque(line.number for line in lines)
        self._early: dict[int, Record] = {}

    def add(self, line: Line, record: Record) -> None:
        self.has_failed[line.key] = bool(record.get("error"))
        self._write(record)

    def finish(self) -> None:
        pass

    def _write(self, record: Record) -> None:
        self._early[record["line"]] = record
        while self._awaited and self._awaited[0] in self._early:
            due = self._early.pop(self._awaited.popleft())
            print(_encode(due).decode(), end="", flush=True)


class FileOutput(Output):
    """Each record is written at once, so an interruption loses none that is done."""

    def __init__(self, lines: Sequence[Line], path: Path, *, resumes: bool) -> None:
        super().__init__(lines)
        self._path = path
        self._places = {line.key: line.number for line in lines}
        self._written: list[int] = []  # the places of the file's records
        if resumes and path.exists():
            self._take_over()
        self._file: IO[bytes] | None = None
        self._mode = "ab" if resumes else "wb"
        path.open("ab").close()  # a bad path should not wait for the weights

    def finish(self) -> None:
        self._open().close()
        if self._written == sorted(self._written) or not self._path.is_file():
            return
        texts = [text for text in self._path.read_bytes().splitlines(keepends=True) if text.strip()]
        with TemporaryDirectory(dir=self._path.parent) as scratch:
            draft = Path(scratch) / self._path.name
            draft.write_bytes(b"".join(text for _, text in sorted(zip(self._written, texts, strict=True))))
            draft.replace(self._path.resolve())

    def _write(self, record: Record) -> None:
        file = self._open()
        file.write(_encode(record))
        file.flush()
        self._written.append(record["line"])

    def _open(self) -> IO[bytes]:
        """On first use, so that a model that fails to load leaves an earlier output alone."""
        self._file = self._file or self._path.open(self._mode)
        return self._file

    def _take_over(self) -> None:
        """Changes the file only once it is known to be this job's."""
        whole, line_break, unfinished = self._path.read_bytes().rpartition(b"\n")
        for number, record in read_objects(whole.split(b"\n")):
            key = key_of(record) if isinstance(record, dict) and "line" in record else None
            if not isinstance(record, dict) or key not in self._places or key in self.has_failed:
                raise InvalidRequestError(f"--resume: line {number} of {self._path} is no record of this input")
            self.has_failed[key] = bool(record.get("error"))
            self._written.append(self._places[key])
        if not _RECORD_START.startswith(unfinished.strip()[: len(_RECORD_START)]):
            raise InvalidRequestError(f"--resume: the last line of {self._path} is no record of this input")
        with self._path.open("r+b") as file:
            file.truncate(len(whole + line_break))
