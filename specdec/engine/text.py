"""Turns a stream of tokens into a stream of text, at a cost linear in its length."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from specdec.models.tokenizer import ModelTokenizer

_MAX_PENDING_TOKENS = 64  # so many without a whole character are noise, which each step would decode anew


class Detokenizer:
    """Holds back the bytes of an unfinished character."""

    def __init__(self, tokenizer: ModelTokenizer, preceding_ids: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._restart()
        # Some tokenizers drop a leading space from the first token that they see.
        for token_id in preceding_ids:
            self.add(token_id)
        if self._pending:
            self._restart()

    def add(self, token_id: int) -> str:
        if token_id in self._tokenizer.control_token_ids:
            return ""
        self._pending.append(token_id)
        try:
            text = self._stream.step(self._tokenizer.backend, token_id)
        except Exception:  # all that tokenizers raises when a stray byte spoils text it has already given out
            self._shown = []
            return self.flush()
        if text is None:
            return self.flush() if len(self._pending) >= _MAX_PENDING_TOKENS else ""
        self._shown, self._pending = self._pending, []
        return text

    def flush(self) -> str:
        """What was held back, with U+FFFD for a broken character."""
        decode = self._tokenizer.backend.decode
        shown, whole = decode(self._shown), decode(self._shown + self._pending)
        text = whole[len(shown) :] if whole.startswith(shown) else decode(self._pending)
        self._restart()
        return text

    def _restart(self) -> None:
        self._stream = DecodeStream()
        self._shown: list[int] = []
        self._pending: list[int] = []


class StopStrings:
    """Holds back text that may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found = False

    def add(self, text: str) -> str:
        """The text that is now safe to send. Once a stop is found, that is all before it."""
        text, self._held = self._held + text, ""
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.found = True
            return text[: min(starts)]
        for start in range(len(text) if self._stops else 0):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                text, self._held = text[:start], text[start:]
                break
        return text

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text
