"""Runs a draft model: with a cache of its own, or on the verifier's."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from specdec.protocol.requests import Prompt
from specdec.runtime.runner import Chunks, ModelRunner
from specdec.runtime.sequences import Sequence


class DraftRunner(ModelRunner):
    block_size = 0  # of a drafter that guesses so many positions in one pass
    catch_up_share = 1.0  # what a token that it only reads costs, beside a row of a usual pass
    shares_cache = False
    reads_accepted_again = False  # whether it keeps none of a tree's keys

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.is_open = np.zeros(self.table.size, bool)
        self.num_skimmed = np.zeros(self.table.size, np.int64)
        self.num_skipped = np.zeros(self.table.size, np.int64)  # of each prompt's tokens, that it never reads
        self.first_free = np.zeros(
            self.table.size, np.int64
        )  # from this position on, its rows need nothing of the host
        # Each further one takes a GPU another sweep over the vocabulary.
        self._num_rivals = 4 if self.kernels.is_asynchronous else 16

    @property
    def skips_middles(self) -> bool:
        """On a CPU, reading all of a long prompt would take longer than its drafts could save."""
        return not self.kernels.is_asynchronous

    def open(self, sequence: Sequence) -> None:
        """`num_skimmed` has to be set for its row."""
        prompt, origins = self._view(sequence)
        hashes = sequence.page_hashes if prompt is sequence.prompt else []
        # Choices share only its full pages.
        view = replace(sequence, prompt=prompt, page_hashes=hashes, num_choices=1, memory=[])
        self.pages.open(view)
        self._write_cursor(view, origins)
        self.is_open[view.row] = True
        self.num_skipped[view.row] = len(sequence.prompt) - len(prompt)
        self.first_free[view.row] = len(prompt) if prompt.encoder_inputs or prompt.axes is not None else 0

    def release(self, sequence: Sequence) -> None:
        if self.is_open[sequence.row]:
            super().release(sequence)
            self._cursors.write(sequence.row, self._cursors.blank())  # so that nothing is kept of its last tree
            self.is_open[sequence.row] = False

    def read(self, rows: int, chunks: Chunks | None = None) -> None:
        """Caches the batch's tokens up to its last, and guesses nothing."""
        self.table.launch("offer_backlog", self.address)
        self.lay_out(rows)
        self.forward(rows, chunks)

    def guess(self, rows: int, logit_rows: int) -> None:
        """Runs the nodes that the trees have offered, and grows them by its guesses."""
        self.lay_out(rows, logit_rows)
        self._grow(self._logits(self.after_paths(self.forward(rows), logit_rows)))

    def capture(self) -> None:
        self.table.grant_nothing()
        for rows in self.pass_sizes():
            self.replay(self.guess, rows, rows)

    def _logits(self, hidden: Tensor) -> Tensor:
        """In the verifier's vocabulary, so that a drafter sees the same noise, biases and penalties."""
        return self.decoder.logits(hidden)

    def _grow(self, logits: Tensor, first_chances: Tensor | None = None) -> None:
        self.adjust(logits)
        best, scores = (each.contiguous() for each in self.best_tokens(logits, self._num_rivals))
        chances = 0 if first_chances is None else first_chances.data_ptr()
        arguments = best.data_ptr(), scores.data_ptr(), best.shape[1], chances
        self.table.launch("grow_trees", self.address, *arguments)

    def _view(self, sequence: Sequence) -> tuple[Prompt, np.ndarray | None]:
        """Its prompt, and where those tokens came from. A text model runs no visual token."""
        prompt = sequence.prompt
        middle = prompt.middle(self.num_skimmed[sequence.row])
        if middle and self.skips_middles:
            origins = np.delete(np.arange(len(prompt)), middle)
        elif not prompt.encoder_inputs:
            return prompt, None
        elif self.vision:
            origins = np.arange(len(prompt)) if sequence.visible is None else sequence.visible
            return replace(prompt, token_ids=tokens_at(prompt, origins), origins=origins), origins
        else:
            is_text = np.array(prompt.token_ids) < self._num_known_tokens
            for placed in prompt.encoder_inputs:
                is_text[placed.start : placed.stop] = False
            origins = np.flatnonzero(is_text)
        return Prompt(tokens_at(prompt, origins), prompt.cache_key), origins

    @property
    def _num_known_tokens(self) -> int:
        return self.decoder.architecture.vocab_size


class SelfDraftRunner(DraftRunner):
    """QSpec. It writes only past the verifier's committed tokens, and the verifier overwrites that.

    Of a video, it attends to the slots that pruning kept.
    """

    shares_cache = True
    skips_middles = False

    def __init__(self, decoder: Any, verifier: ModelRunner) -> None:
        super().__init__(decoder, verifier.pages, verifier.table, borrows_cache=True)
        self._verifier = verifier
        self.num_hidden = verifier.num_hidden

    def open(self, sequence: Sequence) -> None:
        num_hidden = 0 if sequence.visible is None else len(sequence.prompt) - len(sequence.visible)
        if sequence.visible is not None and num_hidden:
            self._verifier.hide(sequence, sequence.visible)
        self._write_cursor(sequence, None, num_hidden)
        self.is_open[sequence.row] = True

    def release(self, sequence: Sequence) -> None:
        self.is_open[sequence.row] = False

    def send_pages(self) -> None:
        self._verifier.send_pages()

    def grant(self, rows: np.ndarray, num_tokens: np.ndarray, **fields: object) -> None:
        if states := self.pages.states:
            fields["states"] = states.as_they_stand(rows)
        super().grant(rows, num_tokens, **fields)


def tokens_at(prompt: Prompt, positions: np.ndarray) -> list[int]:
    return np.array(prompt.token_ids, np.int32)[positions].tolist()
