"""Where a draft model keeps its keys and values: in a cache of its own, or in the verifier's."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from specdec.protocol.pages import pages_for
from specdec.protocol.requests import Prompt
from specdec.runtime.heads import HeadRunner
from specdec.runtime.page_table import PageTable
from specdec.runtime.runner import ModelRunner
from specdec.runtime.sequences import SequenceState


class DraftCache(Protocol):
    def view(self, sequence: SequenceState) -> SequenceState:
        """The tokens that the drafter runs for a sequence."""

    def lag(self, view: SequenceState) -> int:
        """How many of them have no keys yet, after a look in the prefix cache."""

    def has_room_for(self, view: SequenceState) -> bool: ...

    def table(self, view: SequenceState, num_tokens: int) -> PageTable | None:
        """A view's table with room for this many tokens, if there is that room."""

    def keep(self, view: SequenceState, nodes: Sequence[int]) -> None:
        """Learns that these of the last tree's nodes, by the order of their slots, were right."""

    def release(self, sequence_id: int) -> None: ...


class OwnCache:
    """The video tokens that pruning dropped are never run. A text model runs no visual token at all."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._pages = runner.pages
        self._views: dict[int, SequenceState] = {}

    def view(self, sequence: SequenceState) -> SequenceState:
        if sequence.id not in self._views:
            prompt = self._prompt(sequence)
            request = replace(sequence.request, prompt=prompt, num_choices=1)  # choices share only its full pages
            self._views[sequence.id] = SequenceState(sequence.id, request, prompt.token_ids.copy(), sequence.choice)
        view = self._views[sequence.id]
        view.token_ids += sequence.token_ids[sequence.num_prompt_tokens + view.num_output_tokens :]
        return view

    def lag(self, view: SequenceState) -> int:
        self._pages.claim_cached_pages(view)
        return len(view.token_ids) - self._pages.table(view).length

    def has_room_for(self, view: SequenceState) -> bool:
        table = self._pages.table(view)
        num_missing = pages_for(len(view.token_ids)) - len(table.pages)
        return num_missing <= self._pages.num_free_pages and self._pages.has_room_for_states(table)

    def table(self, view: SequenceState, num_tokens: int) -> PageTable | None:
        table = self._pages.table(view)
        return table if self._pages.reserve(table, num_tokens) else None

    def keep(self, view: SequenceState, nodes: Sequence[int]) -> None:
        self._runner.commit([(view, nodes)])

    def release(self, sequence_id: int) -> None:
        self._views.pop(sequence_id, None)
        self._runner.release(sequence_id)

    def _prompt(self, sequence: SequenceState) -> Prompt:
        prompt = sequence.prompt
        if prompt.middle and self._runner.skips_middles:
            ends = prompt.token_ids[: prompt.middle.start] + prompt.token_ids[prompt.middle.stop :]
            return Prompt(ends, prompt.cache_key)
        if not prompt.encoder_inputs:
            return prompt
        token_ids = np.array(prompt.token_ids)
        if self._runner.vision:
            origins = np.arange(len(prompt)) if sequence.visible is None else sequence.visible
            return replace(prompt, token_ids=token_ids[origins].tolist(), origins=origins)
        is_text = token_ids < self._runner.vocab_size
        for placed in prompt.encoder_inputs:
            is_text[placed.start : placed.stop] = False
        return Prompt(token_ids[is_text].tolist(), prompt.cache_key)


class HeadCache(OwnCache):
    _runner: HeadRunner

    def keep(self, view: SequenceState, nodes: Sequence[int]) -> None:
        """Keeps no node: accepted tokens run again, from the verifier's true states."""
        super().keep(view, [])

    def _prompt(self, sequence: SequenceState) -> Prompt:
        return self._runner.follow(sequence)


class BorrowedCache:
    """QSpec. The drafter writes only past the verifier's committed tokens, and the verifier overwrites that.

    Of a video, it attends to the slots that pruning kept.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self._pages = runner.pages

    def view(self, sequence: SequenceState) -> SequenceState:
        return sequence

    def lag(self, view: SequenceState) -> int:
        return 1  # only a sequence that is decoding gets a draft

    def has_room_for(self, view: SequenceState) -> bool:
        return True

    def table(self, view: SequenceState, num_tokens: int) -> PageTable | None:
        table = self._pages.table(view)
        if not self._pages.reserve(table, num_tokens):
            return None
        return replace(table, visible=view.visible, is_borrowed=True)

    def keep(self, view: SequenceState, nodes: Sequence[int]) -> None:
        pass

    def release(self, sequence_id: int) -> None:
        pass
