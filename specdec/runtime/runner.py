"""A loaded model and its pages: runs sequences' tokens and draft trees, for a verifier or a drafter."""

import math
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from specdec.models.batch import Segment
from specdec.models.decoder import Decoder
from specdec.protocol.costs import Timing
from specdec.protocol.steps import SequenceState
from specdec.protocol.trees import DraftTree
from specdec.runtime import sampler
from specdec.runtime.pages import PageAllocator, PageTable
from specdec.runtime.transfers import Transfers

if TYPE_CHECKING:
    from specdec.runtime.vision import Vision

_RIVALS = 16  # best tokens that share a drafter's confidence


@dataclass
class Feed:
    """One sequence's share of a pass: its next `num_tokens` uncached tokens, then a tree's nodes.

    The nodes before `first_new_node` were run earlier, and their keys follow the committed ones.
    """

    sequence: SequenceState
    table: PageTable
    num_tokens: int
    tree: DraftTree = field(default_factory=DraftTree)
    first_new_node: int = 0
    favoured: Sequence[int | None] = ()  # after each path, by conditional verification
    barred: np.ndarray | None = None  # [paths, vocabulary], by a grammar
    scored_rows: Sequence[int] = ()
    first_row: int = 0  # in the pass, once it has run

    def __post_init__(self) -> None:
        start, stop = self.table.length, self.table.length + self.num_tokens
        self.start = start
        node_paths = [self.tree.path(node) for node in range(self.first_new_node, len(self.tree))]
        self.reaches_end = self.num_tokens > 0 and stop == len(self.sequence.token_ids)
        # Of the rows that need logits, which are the feed's last.
        self.paths: list[list[int]] = [[], *node_paths] if self.reaches_end else node_paths
        self.token_ids = self.sequence.token_ids[start:stop] + self.tree.token_ids[self.first_new_node :]
        self.positions = [*range(start, stop), *(stop - 1 + len(path) for path in node_paths)]
        self.num_keys = stop + len(self.tree)

    def segment(self) -> Segment:
        axes = None if self.sequence.axes is None else self.sequence.axes_at(np.array(self.positions))
        slots = self.table.attended_slots(self.num_keys)
        return Segment(slots, self.positions, self.tree.parents, axes, self.scored_rows)

    @property
    def has_media(self) -> bool:
        return bool(self.sequence.pieces and self.num_tokens) and self.start < self.sequence.num_prompt_tokens


class ModelRunner:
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
        self.pages = pages
        self._verifier_vocab_size = verifier_vocab_size
        self._timings: list[Timing] = []

    @property
    def hardware(self) -> str:
        device = self.kernels.device
        return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else socket.gethostname()

    def forward(self, feeds: Sequence[Feed]) -> Tensor:
        """Runs one pass, for which the pages must be reserved. The hidden states last until the next."""
        token_ids: list[int] = []
        embeddings: list[tuple[int, Tensor]] = []
        for feed in feeds:
            feed.first_row = len(token_ids)
            if self.vision and feed.has_media:
                runs = self.vision.embeddings(feed.sequence, feed.start, feed.start + feed.num_tokens)
                embeddings += [(feed.first_row + offset, values) for offset, values in runs]
            token_ids += feed.token_ids
            feed.table.length += feed.num_tokens
        uploaded, vocab_size = self.transfers.upload(token_ids), self.decoder.architecture.vocab_size
        if vocab_size < self._verifier_vocab_size:
            uploaded = uploaded.clamp(max=vocab_size - 1)
        return self.decoder.forward(uploaded, [feed.segment() for feed in feeds], embeddings)

    def logits(self, feeds: Sequence[Feed], hidden: Tensor) -> Tensor:
        """A row for each path of these feeds."""
        ends = [feed.first_row + len(feed.positions) for feed in feeds]
        wanted = [row for feed, end in zip(feeds, ends, strict=True) for row in range(end - len(feed.paths), end)]
        if len(wanted) < len(hidden):
            hidden = hidden.index_select(0, self.transfers.upload(wanted))
        return self.decoder.logits(hidden)

    def rank(self, feeds: Sequence[Feed], logits: Tensor, count: int = 1) -> tuple[Tensor, Tensor]:
        """Each row's best tokens and their scores under its sequence's settings. Overwrites `logits`."""
        if logits.shape[1] > self._verifier_vocab_size:
            logits[:, self._verifier_vocab_size :] = -math.inf
        draws = []
        for feed, rows in zip(feeds, logits.split([len(feed.paths) for feed in feeds]), strict=True):
            if feed.paths:
                sampler.adjust(rows, feed.sequence, feed.paths, self.kernels, self.transfers)
                if feed.barred is not None:
                    rows.masked_fill_(self.kernels.upload(feed.barred), -math.inf)
                sampler.favour(rows, feed.sequence, feed.favoured)
                draws += sampler.draws(feed.sequence, feed.paths)
        return self.kernels.rank(logits, draws, min(count, logits.shape[1]))

    def guess(self, feeds: Sequence[Feed], count: int) -> list[list[tuple[int, float]]]:
        """Runs one pass. For each path, up to `count` next tokens and the model's confidence in each.

        Where reading them would stall the device, there is one stand-in for each path.
        """
        started = time.perf_counter()
        hidden = self.forward(feeds)
        if not any(feed.paths for feed in feeds):
            return []
        logits = self.logits(feeds, hidden)
        if self.kernels.is_asynchronous:
            return [[(stand_in, 1.0)] for stand_in in self.transfers.hold(self.rank(feeds, logits)[0].flatten())]
        token_ids, scores = self.rank(feeds, logits, _RIVALS)
        # Two models differ by about as much in their logits at any temperature.
        temperatures = [[feed.sequence.sampling.temperature or 1.0] for feed in feeds for _ in feed.paths]
        confidences = (scores * torch.tensor(temperatures)).softmax(1).nan_to_num()
        rows = zip(token_ids[:, :count].tolist(), confidences[:, :count].tolist(), strict=True)
        guesses = [[guess for guess in zip(*row, strict=True) if guess[1] > 0] for row in rows]
        self.record_timing(feeds, started)
        return guesses

    def commit(self, paths: Sequence[tuple[SequenceState, Sequence[int]]]) -> None:
        """Keeps the keys of a path of tree nodes for each sequence, frees the rest, and shares its full pages."""
        moves = []
        for sequence, nodes in paths:
            table = self.pages.table(sequence)
            slots = table.slots[table.length :]
            moves += [(slots[node], slots[depth]) for depth, node in enumerate(nodes) if node != depth]
            table.length += len(nodes)
            self.pages.reserve(table, table.length)
            self.pages.publish(sequence)
        self.decoder.move_slots(moves)

    def record_timing(self, feeds: Sequence[Feed], started: float) -> None:
        if not any(feed.has_media for feed in feeds):
            rows, keys = np.array(
                [(len(feed.positions), len(feed.table.attended_slots(feed.num_keys))) for feed in feeds]
            ).T
            self._timings.append(
                Timing(int(rows.sum()), int(keys.sum()), int(rows @ keys), time.perf_counter() - started)
            )

    def take_timings(self) -> list[Timing]:
        timings, self._timings = self._timings, []
        return timings
