"""The records in a job's output file.

Beside the answer, a record has `job`: the number of the job's `lines`, and digests of its `request`, its `media` and
its `model`. Records of release 0.1 have none.
"""

import codecs
import json
from dataclasses import dataclass
from typing import Any

from specdec.cli.batch.lines import Record, key_of
from specdec.errors import InvalidRequestError
from specdec.jsonl import parse_object

_RECORD_START = b'{"line": '


def encode(record: Record) -> bytes:
    return json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


@dataclass(frozen=True)
class Stored:
    """A record that an earlier run wrote."""

    text: bytes
    place: int  # its own line's number in the output
    key: str
    number: int
    has_id: bool
    has_failed: bool
    model_name: Any
    job: dict[str, Any]

    def moved(self, number: int, num_lines: int) -> bytes:
        """Its text, for a job whose input may have gained or lost lines."""
        if (self.number, self.job.get("lines", num_lines)) == (number, num_lines):
            return self.text + b"\n"
        job = {"job": self.job | {"lines": num_lines}} if self.job else {}
        return encode(parse_object(self.text) | {"line": number} | job)


@dataclass(frozen=True)
class Contents:
    records: list[Stored]
    other_places: list[int]  # of the lines that are no records
    is_torn: bool  # it ends within a record


def read_records(contents: bytes) -> Contents:
    texts = contents.rstrip(b"\0").split(b"\n")  # a power cut can leave zeros
    records = {place: _read(text, place) for place, text in enumerate(texts, 1) if text.strip()}
    others = [place for place, record in records.items() if not record]
    is_torn = len(texts) in others and _RECORD_START.startswith(texts[-1][: len(_RECORD_START)])
    return Contents(list(filter(None, records.values())), others[:-1] if is_torn else others, is_torn)


def _read(text: bytes, place: int) -> Stored | None:
    try:
        record = parse_object(text)
    except InvalidRequestError:
        return None
    job = record.get("job", {})
    if not (isinstance(record.get("line"), int) and isinstance(job, dict) and isinstance(job.get("lines", 0), int)):
        return None
    match record:
        case {"model": name} | {"response": {"body": {"model": name}}}:
            pass
        case _:
            name = None
    has_id = "id" in record or "custom_id" in record
    text = text.removeprefix(codecs.BOM_UTF8).strip()
    return Stored(text, place, key_of(record), record["line"], has_id, bool(record.get("error")), name, job)
