"""Runs a draft head on the features made of the verifier's auxiliary hidden states.

A head has pages and a prefix cache of its own, like any drafter. Whatever they lack it makes anew from the features.
"""

import hashlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from specdec.architectures.specs import AttentionSpec
from specdec.models.decoder import Embeddings
from specdec.models.heads.decoders import ContextWriter, FeedbackDecoder, HeadDecoder
from specdec.protocol.requests import Prompt
from specdec.runtime.drafters import DraftRunner, tokens_at
from specdec.runtime.pages import PageAllocator
from specdec.runtime.runner import Chunks, ModelRunner, Rows
from specdec.runtime.sequences import Sequence


class HeadRunner(DraftRunner):
    decoder: HeadDecoder
    skips_middles = False
    reads_accepted_again = True
    _lead = 0  # by how many positions a row's token is ahead of its features

    def __init__(self, decoder: HeadDecoder, pages: PageAllocator, verifier: ModelRunner, **settings: Any) -> None:
        assert verifier.decoder.aux_states
        self._aux_states = verifier.decoder.aux_states
        first_feedback_row = verifier.decoder.cache.sizes.slots + 1
        super().__init__(
            decoder, pages, verifier.table, is_head=True, first_feedback_row=first_feedback_row, **settings
        )

    def _features(self, rows: int) -> Embeddings:
        return [(0, self._aux_states.read(self._columns["feature_rows"][:rows]))]

    def _view(self, sequence: Sequence) -> tuple[Prompt, np.ndarray | None]:
        """Without the video tokens that pruning has dropped."""
        prompt = sequence.prompt
        kept = np.arange(len(prompt)) if sequence.visible is None else sequence.visible
        kept = kept[kept >= self._lead]
        has_axes = any(each.rope and each.rope.axes for each in self.decoder.architecture.blocks(AttentionSpec))
        axes = prompt.axes[:, kept] if has_axes and prompt.axes is not None else None
        return Prompt(tokens_at(prompt, kept), self._cache_key(prompt, kept), axes=axes), kept

    def _cache_key(self, prompt: Prompt, kept: np.ndarray) -> bytes | None:
        """Features also depend on what the head never runs: the first token, and the media."""
        if prompt.cache_key is None:
            return None
        key = hashlib.sha256(prompt.cache_key + repr(prompt.token_ids[0]).encode())
        for placed in prompt.encoder_inputs:
            key.update(placed.content.digest)
        if prompt.encoder_inputs:
            key.update(kept[kept < prompt.encoder_inputs[-1].stop].tobytes())
        return key.digest()


class FeedbackRunner(HeadRunner):
    """EAGLE-3 and MTP. A committed token reads the verifier's features, and a tree's node its parent's output."""

    decoder: FeedbackDecoder
    _lead = 1

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments, feeds_back=True)

    def _inputs_beside_tokens(self, rows: int) -> Embeddings:
        return self._features(rows)

    def _logits(self, hidden: Tensor) -> Tensor:
        self._aux_states.write(self._columns["feedback_rows"][: len(hidden)], self.decoder.feedback(hidden))
        return self.decoder.logits(hidden)


class BlockRunner(HeadRunner):
    """DFlash and DSpark. One pass scores a whole block of positions, and each level of a tree draws from those scores.

    The cache holds every token but the last, which is the *anchor* of the block.
    """

    def __init__(self, writer: ContextWriter, decoder: HeadDecoder, *arguments: Any) -> None:
        spec = decoder.spec
        self.block_size = spec.block_size
        self._first_guess = 0 if spec.guesses_from_anchor else 1
        self.depth = spec.block_size - self._first_guess
        settings: dict[str, Any] = {
            "block_size": spec.block_size,
            "block_depth": self.depth,
            "mask_token": spec.mask_token_id,
        }
        super().__init__(decoder, *arguments, **settings)
        self._writer = writer
        writer.workspace = decoder.workspace
        weights = decoder.weights
        self.catch_up_share = sum(each.inputs * each.outputs for each in weights.context or ()) / weights.num_products
        # These last from the block's pass until its trees are grown.
        self._hidden = decoder.workspace.buffer("block", decoder.architecture.hidden_size)
        self._scores = self._hidden.new_empty(len(self._hidden), weights.head.outputs)

    def read(self, rows: int, chunks: Chunks | None = None) -> None:
        self.table.launch("offer_backlog", self.address)
        self.lay_out(rows, kind=Rows.CONTEXT)
        self._writer.forward(rows, self._features(rows))

    def score_blocks(self, rows: int) -> None:
        num_blocks = rows // self.block_size
        self.table.launch("offer_block", self.address)
        self.lay_out(rows, kind=Rows.BLOCK)
        hidden = self.forward(rows)[: num_blocks * self.block_size].unflatten(0, (num_blocks, -1))
        own = slice(num_blocks * self.depth)
        self._hidden[own] = hidden[:, self._first_guess :].flatten(0, 1)
        self._scores[own] = self.decoder.own_logits(self._hidden[own])

    def guess(self, rows: int, logit_rows: int) -> None:
        self.kernels.launch("assign_rows", 1, self.address, rows, logit_rows)
        logits = self.after_paths(self._scores, logit_rows)
        first_chances = self._correct(logits)
        self._grow(self.decoder.for_the_verifier(logits), first_chances)

    def capture(self) -> None:
        super().capture()
        for rows in self.pass_sizes():
            self.replay(self.read, rows)
            if rows >= self.block_size:
                self.replay(self.score_blocks, rows)

    def forget_programs(self) -> None:
        super().forget_programs()
        self._writer.forget_programs()

    def _correct(self, logits: Tensor) -> Tensor | None:
        """DSpark: adds to each row what its last token says. Returns the chances that its best token is right."""
        markov = self.decoder.weights.markov
        if not markov:
            return None
        looked_up = logits.new_empty(len(logits), markov.table.inputs)
        self.kernels.embed(self._columns["last_tokens"][: len(logits)], markov.table, looked_up)
        self.kernels.linear(looked_up, markov.projection, logits, accumulate=True)
        if markov.confidence is None:
            return None
        hidden = self._hidden.index_select(0, self._columns["hidden_rows"][: len(logits)])
        evidence = torch.cat([self.decoder.normalized(hidden), looked_up], 1)[:, : len(markov.confidence)]
        return ((evidence * markov.confidence).sum(1) + markov.confidence_bias).sigmoid()
