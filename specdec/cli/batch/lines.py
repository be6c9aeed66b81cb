"""One line of a job: the requests that it stands for, and its record in the output."""

import codecs
import hashlib
import json
import re
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from specdec.api.exchange import Exchange, error_response
from specdec.api.openai import ChatExchange, TextExchange
from specdec.api.reply import Reply, total
from specdec.api.request import Request, with_defaults
from specdec.api.responses import ResponsesExchange
from specdec.cli.batch.local_media import files_of, with_local_media
from specdec.cli.fields import Fields, given
from specdec.config import Limits
from specdec.errors import InvalidRequestError, SpecdecError
from specdec.jsonl import read_objects
from specdec.validation import quote

Record = dict[str, Any]

_ID_KEYS = ("id", "custom_id")
_ROUTES: dict[str, type[Exchange]] = {
    "/v1/chat/completions": ChatExchange,
    "/v1/completions": TextExchange,
    "/v1/responses": ResponsesExchange,
}
# Elsewhere, as in a schema, the order of keys can reach the prompt or the grammar.
_UNORDERED_FIELDS = ("messages", "input", "content", "video")


def key_of(record: Record) -> str:
    """What a resumed job knows a line by: its id, or else its number."""
    name = next(name for name in ("custom_id", "id", "line") if name in record)
    return json.dumps([name, record[name]])


@dataclass
class Line:
    number: int
    ids: Fields
    fields: Fields  # with the command's options
    route: Any = None  # of a line in OpenAI's batch format
    error: SpecdecError | None = None
    request_digest: str = ""
    media_digest: str | None = None  # of its local files, once they have been read
    adapter: str | None = None  # the one of its model's that it or the command names
    _exchange: Exchange | None = None
    _n: int = 1

    @property
    def key(self) -> str:
        return key_of(self.ids | {"line": self.number})

    def read_media(self, folder: Path, limits: Limits) -> Fields:
        """Its fields, with the bytes of its local files."""
        self.media_digest = None
        fields = with_local_media(self.fields, folder, limits.max_request_bytes)
        files = files_of(fields)
        if files:
            self.media_digest = _digest([hashlib.sha256(file).hexdigest() for file in files])
        return fields

    def requests(self, folder: Path, limits: Limits) -> list[Request]:
        """Empty if the line has an error."""
        if self.error:
            return []
        try:
            fields = self.read_media(folder, limits) | given(model=self.adapter)
            if not self.route:
                return [Request.parse(fields)]
            self._exchange = _ROUTES[self.route](fields | {"stream": False}, limits.max_choices)
        except SpecdecError as error:
            self.error = error
            return []
        requests = self._exchange.take_requests()
        self._n = requests[0].n
        return requests

    def record(self, results: Sequence[Reply | SpecdecError]) -> Record:
        error = self.error or next((result for result in results if isinstance(result, SpecdecError)), None)
        replies = [result for result in results if isinstance(result, Reply)]
        head = {"line": self.number, **self.ids}
        if not self.route:
            return head | ({"error": str(error)} if error else asdict(replies[0]))

        if error:
            status, body = error_response(error)
        else:
            assert self._exchange
            choices = [choice for reply in replies for choice in reply.choices or [reply]]
            whole = total([replace(choice, index=index) for index, choice in enumerate(choices)], self._n)
            status, body = 200, json.loads("".join(self._exchange.whole(whole)))
        request_id = uuid.uuid4().hex
        if "custom_id" in self.ids:
            head["id"] = f"batch_req_{request_id}"
        return head | {
            "response": {"status_code": status, "request_id": request_id, "body": body},
            "error": error and {"code": error.code or body["error"]["type"], "message": str(error)},
        }


def read_lines(text: bytes, defaults: Fields) -> Iterator[Line]:
    texts = re.split(rb"\r{0,2}\n|\r", text)
    if texts[0].removeprefix(codecs.BOM_UTF8).strip() in (b"[", b"{") and _is_json(text):
        raise InvalidRequestError(
            "the input is one JSON value over many lines; JSON Lines has a whole request on each, as `jq -c` writes"
        )
    first_numbers: dict[str, int] = {}
    for number, fields in read_objects(texts):
        line = _read_line(number, fields) if isinstance(fields, dict) else Line(number, {}, {}, error=fields)
        first = first_numbers.setdefault(line.key, number)
        if first != number:
            [repeated, *_] = line.ids.values()
            line = Line(number, {}, {}, error=InvalidRequestError(f"line {first} has the id {quote(repeated)} too"))
        line.fields = with_defaults(line.fields, defaults)
        try:
            line.request_digest = _digest(str(line.error) if line.error else [line.route, _in_order(line.fields)])
        except RecursionError:
            line.error = InvalidRequestError("the line nests too deeply")
        yield line


def _is_json(text: bytes) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _read_line(number: int, fields: Fields) -> Line:
    ids = {name: value for name in _ID_KEYS if (value := fields.pop(name, None)) is not None}
    if "body" not in fields:
        return Line(number, ids, fields)
    line = Line(number, ids, {}, fields.get("url") or "/v1/chat/completions")
    if not isinstance(line.route, str) or line.route not in _ROUTES or fields.get("method", "POST") != "POST":
        line.error = InvalidRequestError(f"url: expected a POST to one of {', '.join(_ROUTES)}")
    elif not isinstance(fields["body"], dict):
        line.error = InvalidRequestError("body: expected a JSON object")
    else:
        line.fields = fields["body"]
    return line


def _in_order(value: Any) -> Any:
    """The same for two ways of writing one request."""
    if isinstance(value, list):
        return [_in_order(item) for item in value]
    if not isinstance(value, dict):
        return value
    names = sorted(name for name in value if value[name] is not None and (name, value[name]) != ("video", {}))
    return {name: _in_order(value[name]) if name in _UNORDERED_FIELDS else value[name] for name in names}


def _digest(value: Any) -> str:
    """Stored in records, so it must stay the same in later releases."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
