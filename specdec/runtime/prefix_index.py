"""Which pages of the KV cache hold which prefix."""

from specdec.runtime.sequences import SequenceState

_MIN_SCORED_ROWS = 32


def reusable_length(sequence: SequenceState) -> int:
    """How many tokens may come from the cache. The rest are run for their logits or their attention."""
    if sequence.num_output_tokens == 0 and sequence.wants_prompt_logprobs:
        return 0
    if sequence.num_output_tokens == 0 and sequence.scored_from is not None:
        return max(sequence.scored_from, len(sequence.token_ids) - _MIN_SCORED_ROWS)
    return len(sequence.token_ids) - 1


class PrefixIndex:
    """A page has a hash for all its tokens, and may have another for those that end a prompt."""

    def __init__(self) -> None:
        self._pages: dict[bytes, int] = {}
        self._hashes: dict[int, list[bytes]] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._hashes

    def find(self, page_hash: bytes) -> int | None:
        return self._pages.get(page_hash)

    def add(self, page_hash: bytes, page: int) -> None:
        """Of two sequences that computed the same page, the first one's is kept."""
        if page_hash not in self._pages:
            self._pages[page_hash] = page
            self._hashes.setdefault(page, []).append(page_hash)

    def remove(self, page: int) -> None:
        for page_hash in self._hashes.pop(page):
            del self._pages[page_hash]
