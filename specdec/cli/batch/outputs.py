"""Where a job's records go. Models take their lines in turn, so records may come out of order; outputs restore it."""

import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TextIO

from specdec.cli.batch.lines import Line, Record
from specdec.cli.batch.locked_file import LockedFile
from specdec.cli.batch.records import Stored, encode, read_records
from specdec.errors import InvalidRequestError
from specdec.progress import logger

IsCurrent = Callable[[Line, Stored], bool]


class Output:
    def __init__(self) -> None:
        self.has_failed: dict[str, bool] = {}  # by the key of each line that is done

    def keep(self, is_current: IsCurrent) -> None:
        """Counts those of an earlier run's records as done that still answer their lines."""

    def add(self, line: Line, record: Record) -> None:
        self._write(record)
        self.has_failed[line.key] = bool(record.get("error"))

    def finish(self) -> None:
        pass

    def _write(self, record: Record) -> None:
        raise NotImplementedError


class StreamOutput(Output):
    """Standard output, a pipe or a device."""

    def __init__(self, lines: Sequence[Line], stream: TextIO) -> None:
        super().__init__()
        self._stream = stream
        self._awaited = deque(line.number for line in lines)
        self._early: dict[int, Record] = {}

    def _write(self, record: Record) -> None:
        self._early[record["line"]] = record
        while self._awaited and self._awaited[0] in self._early:
            due = self._early.pop(self._awaited.popleft())
            print(encode(due).decode(), end="", file=self._stream, flush=True)


class FileOutput(Output):
    """Each record is written at once, so an interruption loses none that is done."""

    def __init__(self, lines: Sequence[Line], file: LockedFile) -> None:
        super().__init__()
        self._file = file
        self._lines = {line.key: line for line in lines}
        self._earlier: list[Stored] = []
        self._kept: list[bytes] | None = []  # until the file is first changed
        self._written: list[int] = []  # the line numbers of the file's records

    def resume(self) -> None:
        contents = read_records(self._file.read())
        self._earlier = [each for each in contents.records if each.key in self._lines]
        strays = [each for each in contents.records if each.key not in self._lines]
        # A line that could not be read had no id, and may have gained one since.
        places = contents.other_places + [each.place for each in strays if each.has_id or not each.has_failed]
        if places:
            raise InvalidRequestError(f"--resume: line {min(places)} of {self._file.path} is no record of this input")

    def refuse_unfinished(self) -> None:
        contents = read_records(self._file.read())
        keys = {record.key for record in contents.records}
        num_lines = max((record.job.get("lines", 0) for record in contents.records), default=0)
        if not num_lines and keys <= self._lines.keys():  # they do not say, but they may be this input's
            num_lines = len(self._lines)
        if keys and (contents.is_torn or len(keys) < num_lines):
            raise InvalidRequestError(
                f"{self._file.path} holds {len(keys)} records of a job that did not finish; "
                "add --resume to go on with it, or --overwrite to replace it"
            )

    def keep(self, is_current: IsCurrent) -> None:
        assert self._kept is not None
        for record in self._earlier:
            line = self._lines[record.key]
            if line.key not in self.has_failed and is_current(line, record):
                self.has_failed[line.key] = record.has_failed
                self._kept.append(record.moved(line.number, len(self._lines)))
                self._written.append(line.number)
        if num_changed := len({record.key for record in self._earlier}) - len(self._kept):
            logger.info("%d of the answered lines have changed, and are answered again", num_changed)
        self._earlier = []

    def finish(self) -> None:
        self._begin()
        if self._written != sorted(self._written):
            texts = self._file.read().removesuffix(b"\n").split(b"\n")
            self._file.rewrite(b"".join(text + b"\n" for _, text in sorted(zip(self._written, texts, strict=True))))

    def _write(self, record: Record) -> None:
        self._begin()
        self._file.append(encode(record))
        self._written.append(record["line"])

    def _begin(self) -> None:
        """Not before the first record, so that a model that fails to load leaves an earlier output alone."""
        if self._kept is not None:
            self._file.rewrite(b"".join(self._kept))
            self._kept = None


@contextmanager
def open_output(lines: Sequence[Line], path: Path | None, *, resume: bool, overwrite: bool) -> Iterator[Output]:
    """Whatever is wrong with the file shows here, before any weights are loaded."""
    if not path:
        yield StreamOutput(lines, sys.stdout)
    elif path.exists() and not path.is_file():
        with path.open("w", encoding="utf-8") as stream:
            yield StreamOutput(lines, stream)
    else:
        with closing(LockedFile(path)) as file:
            output = FileOutput(lines, file)
            if resume:
                output.resume()
            elif not overwrite:
                output.refuse_unfinished()
            yield output
