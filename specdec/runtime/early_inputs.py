"""The frames of clips that are still being decoded, which an idle verifier encodes before their prompts arrive."""

from collections import deque

from specdec.protocol.media import EarlyInput

_MAX_PIXEL_BYTES = 256 << 20


class EarlyInputs:
    """What does not fit is dropped, and encoded with its prompt."""

    def __init__(self, max_tokens: int) -> None:
        """Past `max_tokens`, the cache of embeddings would give up a clip's first frames for its last."""
        self.waiting: deque[EarlyInput] = deque()
        self._max_tokens = max_tokens
        self._num_tokens = 0  # since the last `clear`

    def add(self, early: EarlyInput) -> None:
        self._num_tokens += early.content.num_tokens
        pixel_bytes = sum(each.content.pixels.nbytes for each in self.waiting)
        if self._num_tokens <= self._max_tokens and pixel_bytes < _MAX_PIXEL_BYTES:
            self.waiting.append(early)

    def clear(self) -> None:
        self.waiting.clear()
        self._num_tokens = 0
