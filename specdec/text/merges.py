"""SentencePiece's way of merging, for the vocabularies whose scores no list of merges can express."""

from collections.abc import Iterator, Mapping
from heapq import heappop, heappush
from itertools import groupby


class ScoredMerges:
    """Joins the two neighbours that make the token with the best score, the leftmost among equals, until none do."""

    def __init__(self, scores: Mapping[str, float], token_map: Mapping[str, int]) -> None:
        self._scores = scores
        self._ids = token_map
        self._byte_ids = {byte: token_map[name] for byte in range(256) if (name := f"<0x{byte:02X}>") in token_map}
        self._texts = {token_map[text]: text.encode() for text in scores}
        self._texts |= {token_id: bytes([byte]) for byte, token_id in self._byte_ids.items()}

    def redo(self, token_ids: list[int]) -> list[int]:
        """Merges the text between added tokens anew."""
        merged: list[int] = []
        for is_text, run in groupby(token_ids, self._texts.__contains__):
            if not is_text:
                merged += run
                continue
            for piece in self._pieces(b"".join(self._texts[token_id] for token_id in run).decode()):
                merged += [self._ids[piece]] if piece in self._ids else [self._byte_ids[b] for b in piece.encode()]
        return merged

    def _pieces(self, text: str) -> Iterator[str]:
        # By the place where a piece starts. One that has joined its left neighbour ends at 0.
        ends = list(range(1, len(text) + 1))
        previous = list(range(-1, len(text)))
        pairs: list[tuple[float, int, int]] = []

        def offer(start: int) -> None:
            if start >= 0 and ends[start] < len(text):
                end = ends[ends[start]]
                if (score := self._scores.get(text[start:end])) is not None:
                    heappush(pairs, (-score, start, end))

        for start in range(len(text)):
            offer(start)
        while pairs:
            _, start, end = heappop(pairs)
            middle = ends[start]
            if 0 < middle < len(text) and ends[middle] == end:
                ends[start], ends[middle], previous[end] = end, 0, start
                offer(previous[start])
                offer(start)
        return (text[start:end] for start, end in enumerate(ends) if end)
