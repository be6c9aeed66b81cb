"""Turns a stream of tokens into a stream of text, at a cost linear in its length."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from specdec.text.tokenizer import ModelTokenizer

_MAX_PENDING_TOKENS = 64  # so many without a whole character are noise, which each step would decode anew


class Detokenizer:
    """Holds back the bytes of an unfinished character."""

    _shown: list[int]  # the tokens of the latest text that was given out
    _pending: list[int]

    def __init__(
        self, tokenizer: ModelTokenizer, preceding_ids: Sequence[int] = (), *, skip_control_tokens: bool = True
    ) -> None:
        self._skip_control_tokens = skip_control_tokens
        self._tokenizer = tokenizer
        self._restart(preceding_ids)

    def add(self, token_id: int) -> str:
        if token_id in self._tokenizer.control_token_ids:
            return "" if self._skip_control_tokens else self._tokenizer.spell(token_id)
        self._pending.append(token_id)
        try:
            text = self._stream.step(self._tokenizer.backend, token_id)
        except Exception:  # all that tokenizers raises when a stray byte spoils text it has already given out
            self._shown = []
            return self.flush()
        if text is None:
            return self.flush() if len(self._pending) >= _MAX_PENDING_TOKENS else ""
        self._shown = self._pending
        self._pending = []
        return text

    def flush(self) -> str:
        """What was held back, with U+FFFD for a broken character."""
        decode = self._tokenizer.backend.decode
        shown = decode(self._shown)
        whole = decode(self._shown + self._pending)
        text = whole[len(shown) :] if whole.startswith(shown) else decode(self._pending)
        self._restart(self._pending[-1:])
        return text

    def _restart(self, preceding_ids: Sequence[int]) -> None:
        """Starts after some whole text, since a tokenizer may drop the space before the first word it sees."""
        backend = self._tokenizer.backend
        self._stream = DecodeStream(skip_special_tokens=True)
        self._shown = [] if "\ufffd" in backend.decode(preceding_ids) else list(preceding_ids)
        self._pending = []
        if self._shown:
            self._stream.step(backend, self._shown)


class StopStrings:
    """Holds back text that may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found: str | None = None

    def add(self, text: str) -> str:
        """The text that is now safe to send. Once a stop is found, that is all before it."""
        text = self.flush() + text
        present = [stop for stop in self._stops if stop in text]
        if present:
            self.found = min(present, key=text.index)
            return text[: text.index(self.found)]
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                self._held = text[start:]
                return text[:start]
        return text

    def flush(self) -> str:
        text = self._held
        self._held = ""
        return text
