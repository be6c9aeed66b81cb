"""A loaded model and its pages: runs sequences' tokens and draft trees, for a verifier or a drafter."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from specdec.engine import sampler
from specdec.engine.costs import Timing
from specdec.engine.messages import PAGE_SIZE, SequenceState
from specdec.engine.pages import PageAllocator, PageTable
from specdec.engine.transfers import Transfers
from specdec.models.batch import Segment
from specdec.models.decoder import Decoder
from specdec.proposers.tree import DraftTree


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

    def __post_init__(self) -> None:
        start, stop = self.table.length, self.table.length + self.num_tokens
        node_paths = [self.tree.path(node) for node in range(self.first_new_node, len(self.tree))]
        self.reaches_end = self.num_tokens > 0 and stop == len(self.sequence.token_ids)
        # Of the rows that need logits, which are the feed's last.
        self.paths: list[list[int]] = [[], *node_paths] if self.reaches_end else node_paths
        self.token_ids = self.sequence.token_ids[start:stop] + self.tree.token_ids[self.first_new_node :]
        self.positions = [*range(start, stop), *(stop - 1 + len(path) for path in node_paths)]
        self.num_keys = stop + len(self.tree)


class ModelRunner:
    def __init__(self, decoder: Decoder, transfers: Transfers, verifier_vocab_size: int) -> None:
        self.decoder = decoder
        self.kernels = decoder.kernels
        self.transfers = transfers
        self.max_rows = decoder.max_rows
        self.context_length = decoder.context_length
        self.pages = PageAllocator(decoder.cache.spare_slot // PAGE_SIZE)
        self._verifier_vocab_size = verifier_vocab_size
        self._timings: list[Timing] = []

    def logits(self, feeds: Sequence[Feed]) -> Tensor:
        """Runs one pass, for which the pages must be reserved. The result has a row for each path."""
        token_ids: list[int] = []
        wanted: list[int] = []
        for feed in feeds:
            token_ids += feed.token_ids
            wanted += range(len(token_ids) - len(feed.paths), len(token_ids))
            feed.table.length += feed.num_tokens
        uploaded, vocab_size = self.transfers.upload(token_ids), self.decoder.architecture.vocab_size
        if vocab_size < self._verifier_vocab_size:
            uploaded = uploaded.clamp(max=vocab_size - 1)
        segments = [Segment(feed.table.slots[: feed.num_keys], feed.positions, feed.tree.parents) for feed in feeds]
        hidden = self.decoder.forward(uploaded, segments)
        if len(wanted) < len(hidden):
            hidden = hidden.index_select(0, self.transfers.upload(wanted))
        return self.decoder.logits(hidden) if wanted else hidden.new_empty(0, vocab_size)

    def rank(self, feeds: Sequence[Feed], logits: Tensor, count: int = 1) -> tuple[Tensor, Tensor]:
        """Each row's best tokens and their scores under its sequence's settings. Overwrites `logits`."""
        if logits.shape[1] > self._verifier_vocab_size:
            logits[:, self._verifier_vocab_size :] = -math.inf
        draws = []
        for feed, rows in zip(feeds, logits.split([len(feed.paths) for feed in feeds]), strict=True):
            if feed.paths:
                sampler.adjust(rows, feed.sequence, feed.paths, self.kernels, self.transfers)
                draws += sampler.draws(feed.sequence, feed.paths)
        return self.kernels.rank(logits, draws, min(count, logits.shape[1]))

    def guess(self, feeds: Sequence[Feed], count: int) -> list[list[tuple[int, float]]]:
        """Runs one pass. For each path, up to `count` next tokens and the model's confidence in each.

        Where reading them would stall the device, there is one stand-in for each path.
        """
        started = time.perf_counter()
        logits = self.logits(feeds)
        if not len(logits):
            return []
        if self.kernels.is_asynchronous:
            return [[(stand_in, 1.0)] for stand_in in self.transfers.hold(self.rank(feeds, logits)[0].flatten())]
        token_ids, scores = self.rank(feeds, logits, count)
        rows = zip(token_ids.tolist(), scores.softmax(1).nan_to_num().tolist(), strict=True)
        guesses = [[guess for guess in zip(*row, strict=True) if guess[1] > 0] for row in rows]
        self.record_timing(feeds, started)
        return guesses

    def keep_paths(self, paths: Sequence[tuple[PageTable, Sequence[int]]]) -> None:
        """Commits the keys of a path of tree nodes for each table, and frees the pages beyond them."""
        moves = []
        for table, nodes in paths:
            slots = table.slots[table.length :]
            moves += [(slots[node], slots[depth]) for depth, node in enumerate(nodes) if node != depth]
            table.length += len(nodes)
            table.reserve(table.length)
        self.decoder.cache.move(moves)

    def record_timing(self, feeds: Sequence[Feed], started: float) -> None:
        rows, keys = np.array([(len(feed.positions), feed.num_keys) for feed in feeds]).T
        self._timings.append(Timing(int(rows.sum()), int(keys.sum()), int(rows @ keys), time.perf_counter() - started))

    def take_timings(self) -> list[Timing]:
        timings, self._timings = self._timings, []
        return timings
