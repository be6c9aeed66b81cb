"""Where a draft model keeps its keys and values: in a cache of its own, or in the verifier's."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from specdec.protocol.steps import SequenceState
from specdec.runtime.pages import PageTable
from specdec.runtime.runner import ModelRunner


class DraftCache(Protocol):
    def view(self, sequence: SequenceState) -> SequenceState:
        """The tokens that the drafter runs for a sequence."""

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
        if not sequence.pieces:
            return sequence
        if sequence.id not in self._views:
            self._views[sequence.id] = self._prune(sequence)
        view = self._views[sequence.id]
        view.token_ids += sequence.token_ids[sequence.num_prompt_tokens + view.num_output_tokens :]
        return view

    def table(self, view: SequenceState, num_tokens: int) -> PageTable | None:
        table = self._pages.table(view)
        return table if self._pages.reserve(table, num_tokens) else None

    def keep(self, view: SequenceState, nodes: Sequence[int]) -> None:
        self._runner.commit([(view, nodes)])

    def release(self, sequence_id: int) -> None:
        self._views.pop(sequence_id, None)
        self._pages.release(sequence_id)

    def _prune(self, sequence: SequenceState) -> SequenceState:
        prompt = np.array(sequence.token_ids[: sequence.num_prompt_tokens])
        origins = np.arange(len(prompt)) if sequence.visible is None else sequence.visible
        if self._runner.vision:
            view = replace(sequence.copy(), origins=origins)
        else:
            is_text = prompt < self._runner.decoder.architecture.vocab_size
            for start, piece in sequence.pieces:
                is_text[start : start + piece.num_tokens] = False
            view, origins = replace(sequence.copy(), pieces=[], axes=None), np.flatnonzero(is_text)
        view.token_ids, view.num_prompt_tokens, view.scored_from = prompt[origins].tolist(), len(origins), None
        return view


class BorrowedCache:
    """QSpec. The drafter writes only past the verifier's committed tokens, and the verifier overwrites that.

    Of a video, it attends to the slots that pruning kept.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self._pages = runner.pages

    def view(self, sequence: SequenceState) -> SequenceState:
        return sequence

    def table(self, view: SequenceState, num_tokens: int) -> PageTable | None:
        table = self._pages.table(view)
        return replace(table, visible=view.visible) if self._pages.reserve(table, num_tokens) else None

    def keep(self, view: SequenceState, nodes: Sequence[int]) -> None:
        pass

    def release(self, sequence_id: int) -> None:
        pass
