"""A loaded model and its pages: runs sequences' tokens and draft trees, for a verifier or a drafter."""

import math
import socket
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from specdec.kernels.interface import Draw
from specdec.kernels.stopwatch import Stopwatch
from specdec.models.batch import Segment, StateUpdate
from specdec.models.decoder import Decoder
from specdec.models.kv_cache import Move
from specdec.protocol.costs import Timing
from specdec.runtime import sampler
from specdec.runtime.batch import BatchEntry
from specdec.runtime.pages import PageAllocator
from specdec.runtime.penalties import Penalties
from specdec.runtime.sequences import SequenceState
from specdec.runtime.states import end_of_media
from specdec.runtime.transfers import Transfers

if TYPE_CHECKING:
    from specdec.runtime.vision import Vision

_GUESSES = 4  # that a drafter offers after each path
_RIVALS = 16  # best tokens that share a drafter's confidence

Guesses = list[tuple[int, float]]  # a drafter's best next tokens, each with its confidence


class ModelRunner:
    block_size = 0  # of a drafter that guesses so many positions in one pass

    def __init__(
        self,
        decoder: Decoder,
        pages: PageAllocator,
        transfers: Transfers,
        verifier_vocab_size: int,
        vision: "Vision | None" = None,
    ) -> None:
        self.decoder = decoder
        self.vision = vision
        self.kernels = decoder.kernels
        self.transfers = transfers
        self.max_rows = decoder.max_rows
        self.context_length = decoder.context_length
        self.vocab_size = decoder.architecture.vocab_size
        self.pages = pages
        self._verifier_vocab_size = verifier_vocab_size
        self._penalties = Penalties(self.kernels, transfers, self.max_rows)
        self._timings: deque[tuple[Timing, Stopwatch]] = deque()

    @property
    def hardware(self) -> str:
        device = self.kernels.device
        return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else socket.gethostname()

    @property
    def catch_up_share(self) -> float:
        """What a row of `catch_up` costs, beside one of a usual pass."""
        return 1

    @property
    def skips_middles(self) -> bool:
        """As a drafter. On a CPU, reading all of a long prompt would take longer than its drafts could save."""
        return not self.kernels.is_asynchronous

    def chunk_end(self, sequence: SequenceState, start: int, stop: int) -> int:
        """Where a verifier's chunk of a prompt has to end, if not at `stop`."""
        prompt = sequence.prompt
        border = end_of_media(sequence) if self.pages.states else 0
        if border and start <= border < stop:
            return border + 1  # a pass leaves one snapshot at most
        if self.decoder.architecture.max_image_tokens:
            for index in prompt.inputs_within(stop - 1, stop):
                return prompt.encoder_inputs[index].stop
        return stop

    def forward(self, batch: Sequence[BatchEntry]) -> Tensor:
        """Runs one pass, for which the pages must be reserved. The hidden states last until the next."""
        token_ids: list[int] = []
        for entry in batch:
            entry.first_row = len(token_ids)
            token_ids += entry.token_ids
            entry.table.length += entry.num_tokens
        embeddings = self._embeddings(batch)
        media_token_id = self.decoder.architecture.media_token_id
        if media_token_id is not None:
            for row, values in embeddings:
                token_ids[row : row + len(values)] = [media_token_id] * len(values)
        with self._advancing_states(batch):
            return self.decoder.forward(self._upload(token_ids), [entry.segment() for entry in batch], embeddings)

    def _embeddings(self, batch: Sequence[BatchEntry]) -> list[tuple[int, Tensor]]:
        embeddings = []
        for entry in batch:
            if self.vision and entry.has_media:
                runs = self.vision.embeddings(entry.sequence, entry.start, entry.table.length)
                embeddings += [(entry.first_row + offset, values) for offset, values in runs]
        return embeddings

    def _upload(self, token_ids: list[int]) -> Tensor:
        """A drafter takes its last token for any that it lacks."""
        uploaded = self.transfers.upload(token_ids)
        return uploaded.clamp(max=self.vocab_size - 1) if self.vocab_size < self._verifier_vocab_size else uploaded

    @contextmanager
    def _advancing_states(self, batch: Sequence[BatchEntry]) -> Iterator[None]:
        states = self.pages.states
        if not states:
            yield
            return
        for entry in batch:
            entry.state = states.begin_pass(entry.sequence, entry.table, entry.table.length)
        try:
            yield
        finally:  # after a failure nothing is published, and releasing the sequences must free these too
            for entry in batch:
                states.end_pass(entry.table, entry.state)

    def logits(self, batch: Sequence[BatchEntry], hidden: Tensor) -> Tensor:
        """A row for each path of these entries."""
        return self.decoder.logits(self._after_paths(batch, hidden))

    def _after_paths(self, batch: Sequence[BatchEntry], hidden: Tensor) -> Tensor:
        wanted: list[int] = []
        for entry in batch:
            end = entry.first_row + len(entry.positions)
            wanted += range(end - len(entry.paths), end)
        if len(wanted) < len(hidden):
            hidden = hidden.index_select(0, self.transfers.upload(wanted))
        return hidden

    def sample(self, batch: Sequence[BatchEntry], logits: Tensor, count: int = 1) -> tuple[Tensor, Tensor]:
        """Each row's best tokens and their scores under its sequence's settings. Overwrites `logits`."""
        vocab_size = logits.shape[1]
        if vocab_size > self._verifier_vocab_size:
            logits[:, self._verifier_vocab_size :] = -math.inf
        draws: list[Draw] = []
        constrained = []
        for entry in batch:
            rows = slice(len(draws), len(draws) + len(entry.paths))
            if entry.paths and entry.sequence.sampling.logit_bias:
                sampler.add_bias(logits[rows], entry.sequence, self.kernels)
            if entry.paths and sampler.is_constrained(entry.sequence):
                constrained.append((entry, logits[rows]))
            draws += sampler.draws(entry.sequence, entry.paths)
        self._penalties.apply(batch, logits)
        for entry, own in constrained:
            sampler.bar_early_stops(own, entry.sequence, entry.paths, self.transfers)
            if entry.barred is not None:
                own.masked_fill_(self.kernels.upload(entry.barred), -math.inf)
            sampler.favour(own, entry.sequence, entry.favoured)
        return self.kernels.top_tokens(logits, draws, min(count, vocab_size))

    def catch_up(self, batch: Sequence[BatchEntry]) -> None:
        """Has a drafter cache tokens after which it is not to guess."""
        self.guess(batch)

    def guess(self, batch: Sequence[BatchEntry]) -> list[Guesses]:
        """Runs one pass, and guesses after each path."""
        stopwatch = self.kernels.start_stopwatch()
        hidden = self.forward(batch)
        guesses = self.best_tokens(batch, self.logits(batch, hidden)) if any(entry.paths for entry in batch) else []
        stopwatch.stop()
        self.record_timing(batch, stopwatch)
        return guesses

    def best_tokens(self, batch: Sequence[BatchEntry], logits: Tensor) -> list[Guesses]:
        """Where reading them would stall the device, they are placeholders, and the confidences say nothing."""
        if self.kernels.is_asynchronous:
            token_ids, _ = self.sample(batch, logits, _GUESSES)
            held = [(placeholder, 1.0) for placeholder in self.transfers.hold(token_ids.flatten())]
            count = token_ids.shape[1]
            return [held[start : start + count] for start in range(0, len(held), count)]
        token_ids, scores = self.sample(batch, logits, _RIVALS)
        temperatures = [entry.sequence.sampling.temperature for entry in batch for _ in entry.paths]
        rows = zip(token_ids.tolist(), scores.tolist(), temperatures, strict=True)
        return [_confidences(*row)[:_GUESSES] for row in rows]

    def claim_cached(self, sequences: Sequence[SequenceState]) -> list[Move]:
        """Gives these sequences what the prefix cache holds of them. Returns the slots that it had to copy."""
        # All claim their full pages before anyone takes a fresh one, which may evict them.
        for sequence in sequences:
            self.pages.claim_cached_pages(sequence)
        moves = [move for sequence in sequences for move in self.pages.claim_end_of_prompt(sequence)]
        self.decoder.move_slots(moves)
        return moves

    def commit(self, paths: Sequence[tuple[SequenceState, Sequence[int]]]) -> None:
        """Keeps the keys of a path of tree nodes for each sequence, frees the rest, and shares its full pages."""
        moves = []
        window_moves = []
        for sequence, nodes in paths:
            table = self.pages.table(sequence)
            for depth, node in enumerate(nodes):
                source, target = table.length + node, table.length + depth
                if source != target:
                    moves.append((table.slots[source], table.slots[target]))
                if source != target and self.pages.windows:
                    window_moves.append((table.window.slots[source], table.window.slots[target]))
        # If this fails, nothing has been published.
        self.decoder.move_slots(moves, window_moves)
        for sequence, nodes in paths:
            table = self.pages.table(sequence)
            table.length += len(nodes)
            self.pages.reserve(table, table.length)
            self.pages.publish(sequence)

    def release(self, sequence_id: int) -> None:
        self.pages.release(sequence_id)
        if self.vision:
            self.vision.release(sequence_id)

    def record_timing(self, batch: Sequence[BatchEntry], stopwatch: Stopwatch) -> None:
        if any(entry.has_media for entry in batch):
            return
        rows = sum(len(entry.positions) for entry in batch)
        keys = sum(entry.num_attended_keys for entry in batch)
        pairs = sum(len(entry.positions) * entry.num_attended_keys for entry in batch)
        self._timings.append((Timing(rows, keys, pairs, 0), stopwatch))

    def take_timings(self) -> list[Timing]:
        """Of the passes that the device has finished."""
        timings = []
        while self._timings and self._timings[0][1].has_ended():
            timing, stopwatch = self._timings.popleft()
            timings.append(timing._replace(seconds=stopwatch.seconds()))
        return timings

    def warm_up(self) -> None:
        """Runs one row, so that a machine that cannot run the model says so at start-up. The cache must be empty."""
        logits = self.logits_of_sample_rows(1)
        for count in 1, min(_GUESSES, logits.shape[1]):  # a GPU compiles a kernel for each
            token_ids, _ = self.kernels.top_tokens(logits, [Draw()], count)
            self.transfers.fetch(token_ids)

    def logits_of_sample_rows(self, rows: int) -> Tensor:
        """Overwrites the first slots of the cache."""
        segment = Segment(np.arange(rows, dtype=np.int32), range(rows), state=StateUpdate(target=1, store_length=1))
        # Equal tokens would all go to the same experts.
        token_ids = np.random.default_rng(0).integers(self.decoder.architecture.vocab_size, size=rows)
        hidden = self.decoder.forward(self.transfers.upload(token_ids.tolist()), [segment])
        return self.decoder.logits(hidden)


def _confidences(token_ids: list[int], scores: list[float], temperature: float) -> Guesses:
    """A softmax over the best scores, without the temperature: two models differ by about as much at any."""
    scale = temperature or 1.0
    weights = [math.exp((score - scores[0]) * scale) for score in scores]
    total = sum(weights)
    guesses = [(token_id, weight / total) for token_id, weight in zip(token_ids, weights, strict=True)]
    # A comparison with NaN is false, so a row with no finite score gives no guess.
    return [(token_id, confidence) for token_id, confidence in guesses if confidence > 0]
