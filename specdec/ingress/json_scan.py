"""Measures a JSON body as it arrives, so that a hopeless one is refused before anyone parses it."""

from specdec.errors import InvalidRequestError

# Parsed, two bytes of `[]` take sixty. No request needs more than these.
_MAX_CONTAINERS = 200_000
_MAX_KEYS = 500_000
_MAX_VALUES = 1 << 22
_DATA_URL = b"data:"


class JsonScanner:
    """It only counts, and leaves it to the parser to say whether the body is JSON."""

    def __init__(self, max_text_bytes: int) -> None:
        self._max_text_bytes = max_text_bytes
        self._num_containers = 0
        self._num_keys = 0
        self._num_values = 0
        self._ends_in_escape = False
        self._is_in_string = False
        self._string_start = b""
        self._string_length = 0

    def add(self, block: bytes) -> None:
        if self._ends_in_escape:
            block = b"\\" + block
        block = block.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._ends_in_escape = block.endswith(b"\\")

        # The quotes that are left divide it into strings and structure, in turn.
        runs = block.split(b'"')
        structure = b"".join(runs[1::2] if self._is_in_string else runs[::2])
        self._count(structure)
        if self._is_in_string:
            self._extend_string(runs[0])
        if len(runs) % 2 == 0:
            self._is_in_string = not self._is_in_string
        if len(runs) > 1 and self._is_in_string:
            self._string_start = b""
            self._string_length = 0
            self._extend_string(runs[-1])

    def _count(self, structure: bytes) -> None:
        self._num_containers += structure.count(b"[") + structure.count(b"{")
        self._num_keys += structure.count(b":")
        self._num_values += structure.count(b",")
        for count, limit, kind in (
            (self._num_containers, _MAX_CONTAINERS, "arrays and objects"),
            (self._num_keys, _MAX_KEYS, "keys"),
            (self._num_values, _MAX_VALUES, "values"),
        ):
            if count > limit:
                raise InvalidRequestError(f"the body has more than {limit} JSON {kind}")

    def _extend_string(self, text: bytes) -> None:
        self._string_start += text[: len(_DATA_URL) - len(self._string_start)]
        self._string_length += len(text)
        if self._string_length > self._max_text_bytes and self._string_start.lower() != _DATA_URL:
            raise InvalidRequestError(
                f"the body has a text of more than {self._max_text_bytes} bytes, past the context of every model"
            )
