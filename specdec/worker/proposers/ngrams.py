"""Finds where a text's ending has occurred before."""

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from specdec.protocol.requests import Prompt
from specdec.runtime.sequences import SequenceState

_SIZES = (8, 4, 2, 1)
_LONGEST_MATCH = 12  # longer ones are no more reliable
_OCCURRENCES = 6  # of each size, the latest: this keeps a lookup's cost constant


class Match(NamedTuple):
    length: int
    position: int  # of the token that came next


class _Occurrences:
    """By an n-gram's hash, the positions that follow it."""

    def __init__(self, start: int) -> None:
        self._positions: dict[int, list[int]] = {}
        self._num_indexed = start

    def catch_up(self, token_ids: list[int]) -> None:
        for position in range(self._num_indexed, len(token_ids)):
            for size in _SIZES:
                if size <= position:
                    ngram = tuple(token_ids[position - size : position])
                    self._positions.setdefault(hash(ngram), []).append(position)
        self._num_indexed = len(token_ids)

    def latest(self, ngram: tuple[int, ...]) -> list[int]:
        return self._positions.get(hash(ngram), [])[-_OCCURRENCES:]


class NgramIndexes:
    """Follows sequences as they grow, in time and memory linear in their length. Choices share their prompt's index."""

    def __init__(self) -> None:
        self._of_prompts = WeakKeyDictionary[Prompt, _Occurrences]()
        self._of_outputs: dict[int, _Occurrences] = {}

    def matches(self, sequence: SequenceState, path: Sequence[int], *, in_prompt_only: bool = False) -> list[Match]:
        """For the sequence followed by `path`: the longest matches first, and of equals the latest."""
        in_prompt = self._index_prompt(sequence.prompt)
        in_output = _Occurrences(0) if in_prompt_only else self._index_output(sequence)
        ending = (*sequence.token_ids[-_LONGEST_MATCH:], *path)[-_LONGEST_MATCH:]
        positions = set()
        for size in _SIZES:
            ngram = ending[-size:]
            positions.update((in_prompt.latest(ngram) + in_output.latest(ngram))[-_OCCURRENCES:])
        matches = [Match(_shared_length(ending, sequence.token_ids, position), position) for position in positions]
        return sorted((match for match in matches if match.length), reverse=True)

    def release(self, sequence_id: int) -> None:
        self._of_outputs.pop(sequence_id, None)

    def _index_prompt(self, prompt: Prompt) -> _Occurrences:
        index = self._of_prompts.get(prompt)
        if index is None:
            index = self._of_prompts[prompt] = _Occurrences(1)
            index.catch_up(prompt.token_ids)
        return index

    def _index_output(self, sequence: SequenceState) -> _Occurrences:
        index = self._of_outputs.get(sequence.id)
        if index is None:
            index = self._of_outputs[sequence.id] = _Occurrences(sequence.num_prompt_tokens)
        index.catch_up(sequence.token_ids)
        return index


def _shared_length(ending: tuple[int, ...], token_ids: list[int], position: int) -> int:
    limit = min(len(ending), position)
    length = 0
    while length < limit and ending[-1 - length] == token_ids[position - 1 - length]:
        length += 1
    return length
