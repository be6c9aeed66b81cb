"""Runs a draft head on the features made of the verifier's auxiliary hidden states.

A head has pages and a prefix cache of its own, like any drafter. Whatever they lack it makes anew from the features.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from specdec.architectures.specs import AttentionSpec
from specdec.models.batch import Segment
from specdec.models.cache_layout import MAX_TREE_SIZE
from specdec.models.heads.decoders import ContextWriter, FeedbackDecoder, HeadDecoder
from specdec.protocol.requests import Prompt
from specdec.protocol.trees import ROOT, DraftTree
from specdec.runtime.batch import BatchEntry
from specdec.runtime.page_table import PageTable
from specdec.runtime.runner import Guesses, ModelRunner
from specdec.runtime.sequences import SequenceState

ROWS_PER_DRAFT = 1 + MAX_TREE_SIZE  # of the features, past the verifier's slots, for the states of a tree's nodes


class HeadRunner(ModelRunner):
    decoder: HeadDecoder
    _lead = 0  # by how many positions a row's token is ahead of its features

    def __init__(self, verifier: ModelRunner, *arguments: Any) -> None:
        super().__init__(*arguments)
        assert verifier.decoder.aux_states
        self._verifier = verifier
        self._aux_states = verifier.decoder.aux_states
        self._followed: dict[int, tuple[SequenceState, list[int]]] = {}  # with the prompt's positions that it runs

    @property
    def skips_middles(self) -> bool:
        return False

    def follow(self, sequence: SequenceState) -> Prompt:
        """The prompt as the head runs it: without the video tokens that pruning has dropped."""
        prompt = sequence.prompt
        kept = np.arange(len(prompt)) if sequence.visible is None else sequence.visible
        kept = kept[kept >= self._lead]
        self._followed[sequence.id] = sequence, kept.tolist()
        has_axes = any(each.rope and each.rope.axes for each in self.decoder.architecture.blocks(AttentionSpec))
        axes = prompt.axes[:, kept] if has_axes and prompt.axes is not None else None
        return Prompt(np.array(prompt.token_ids)[kept].tolist(), self._cache_key(prompt, kept), axes=axes)

    def release(self, sequence_id: int) -> None:
        super().release(sequence_id)
        self._followed.pop(sequence_id, None)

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

    def _feature_rows(self, entry: BatchEntry) -> list[int]:
        """Of its committed tokens."""
        sequence, kept = self._followed[entry.sequence.id]
        num_dropped = sequence.num_prompt_tokens - len(kept)
        indices = range(entry.start, entry.start + entry.num_tokens)
        positions = [(kept[index] if index < len(kept) else index + num_dropped) - self._lead for index in indices]
        return self._verifier.pages.table(sequence).slots[positions].tolist()


class FeedbackRunner(HeadRunner):
    """EAGLE-3 and MTP. A committed token reads the verifier's features, and a tree's node its parent's output."""

    decoder: FeedbackDecoder
    _lead = 1

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._turns = count()
        self._root_rows: dict[int, int] = {}  # by sequence. Its nodes' rows follow.

    def forward(self, batch: Sequence[BatchEntry]) -> Tensor:
        hidden = super().forward(batch)
        rows = []
        for entry in batch:
            if entry.paths and entry.num_tokens:
                self._root_rows[entry.sequence.id] = self._free_root_row()
            rows += [self._row_of(entry, node) for node in range(len(entry.tree) - len(entry.paths), len(entry.tree))]
        if rows:
            self._aux_states.write(rows, self.decoder.feedback(self._after_paths(batch, hidden)))
        return hidden

    def release(self, sequence_id: int) -> None:
        super().release(sequence_id)
        self._root_rows.pop(sequence_id, None)

    def _embeddings(self, batch: Sequence[BatchEntry]) -> list[tuple[int, Tensor]]:
        rows = []
        for entry in batch:
            rows += self._feature_rows(entry)
            rows += [self._row_of(entry, parent) for parent in entry.tree.parents[entry.first_new_node :]]
        return [(0, self._aux_states.read(rows))]

    def _row_of(self, entry: BatchEntry, node: int) -> int:
        return self._root_rows[entry.sequence.id] + node - ROOT

    def _free_root_row(self) -> int:
        """No round drafts for more sequences than there are places, so they can simply be taken in turn."""
        place = next(self._turns) % self._verifier.decoder.max_sequences
        return self._verifier.decoder.cache.sizes.slots + place * ROWS_PER_DRAFT


class BlockRunner(HeadRunner):
    """DFlash and DSpark. The cache holds every token but the last, which is the *anchor* of the block."""

    def __init__(self, writer: ContextWriter, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._writer = writer
        spec = self.decoder.spec
        self.block_size = spec.block_size
        self._first_guess = 0 if spec.guesses_from_anchor else 1
        self.depth = self.block_size - self._first_guess

    @property
    def catch_up_share(self) -> float:
        weights = self.decoder.weights
        return sum(linear.inputs * linear.outputs for linear in weights.context or ()) / weights.num_products

    def catch_up(self, batch: Sequence[BatchEntry]) -> None:
        segments = []
        for entry in batch:
            entry.table.length += entry.num_tokens
            segment = entry.segment()
            own = slice(entry.start, None)  # nothing reads the attention's result, so it need see no earlier keys
            window_slots = None if segment.window_slots is None else segment.window_slots[own]
            segments.append(replace(segment, slots=segment.slots[own], window_slots=window_slots, owner=None))
        rows = [row for entry in batch for row in self._feature_rows(entry)]
        self._writer.forward(self.transfers.upload([0] * len(rows)), segments, [(0, self._aux_states.read(rows))])

    def run_blocks(self, views: Sequence[tuple[SequenceState, PageTable]]) -> tuple[Tensor, Tensor]:
        """The states and the head's own logits, with `depth` rows for each view. It commits nothing."""
        stopwatch = self.kernels.start_stopwatch()
        masks = DraftTree()
        for node in range(self.block_size - 1):
            masks.add(self.decoder.spec.mask_token_id, node - 1, "drafter")
        batch = [BatchEntry(view, table, 1, masks) for view, table in views]
        segments: list[Segment] = [replace(e.segment(), parents=(), images=[range(self.block_size)]) for e in batch]
        hidden = self.decoder.forward(self._upload([token for entry in batch for token in entry.token_ids]), segments)
        hidden = hidden.unflatten(0, (len(batch), -1))[:, self._first_guess :].flatten(0, 1).contiguous()
        logits = self.decoder.own_logits(hidden)
        stopwatch.stop()
        self.record_timing(batch, stopwatch)
        return hidden, logits

    def guesses_after(self, paths: Sequence[tuple[SequenceState, list[int]]], logits: Tensor) -> list[Guesses]:
        """From a row of the head's own logits for each view and path. It may overwrite them."""
        batch: list[BatchEntry] = []
        for view, path in paths:
            if not batch or batch[-1].sequence is not view:
                batch.append(BatchEntry(view, PageTable(), 0))
            batch[-1].paths.append(path)
        return self.best_tokens(batch, self.decoder.for_the_verifier(logits))

    def correct(self, logits: Tensor, hidden: Tensor, previous: list[int]) -> Tensor | None:
        """DSpark: adds to each row what its previous token says. Returns the chances that its best token is right."""
        markov = self.decoder.weights.markov
        assert markov
        looked_up = logits.new_empty(len(previous), markov.table.inputs)
        self.kernels.embed(self._upload(previous), markov.table, looked_up)
        self.kernels.linear(looked_up, markov.projection, logits, accumulate=True)
        if markov.confidence is None or self.kernels.is_asynchronous:  # a GPU's host could not read them in time
            return None
        evidence = torch.cat([self.decoder.normalized(hidden), looked_up], 1)[:, : len(markov.confidence)]
        return (evidence @ markov.confidence + markov.confidence_bias).sigmoid()
