"""Grows a round's trees: by lookups alone, or with a draft model that first has to read what it has not seen."""

import logging
import math
import time
from collections.abc import Iterator

import numpy as np

from specdec.protocol.costs import SHARED_STEP_SECONDS, Timing
from specdec.protocol.drafts import DraftCosts, DraftPlan
from specdec.protocol.pages import PAGE_SIZE, pages_for
from specdec.runtime.drafters import DraftRunner
from specdec.runtime.heads import BlockRunner, HeadRunner
from specdec.runtime.runner import Chunks
from specdec.runtime.sequences import Sequence
from specdec.runtime.table import SequenceTable

logger = logging.getLogger("specdec")

_MAX_WIDTH = 4  # nodes of each tree in a pass, where the host cannot see which would pay
# A model that has read the text copies from it well enough. One that has skimmed it leaves more to the lookups.
_LOOKUP_TRUST = np.array([0.1, 0.5])
_LEAST_WORTH = 1e-9
_LEAST_FIRST_GUESSES = 32  # before a head is judged: `auto` gives up on a useless one soon after
_LEAST_RIGHT = 0.15  # a head that suits its verifier is right in about half of its first guesses, or more


class Drafting:
    def __init__(self, table: SequenceTable, runner: DraftRunner | None) -> None:
        self.runner = runner
        self.remote_timings: list[Timing] = []
        self._table = table
        self._has_just_drafted = np.zeros(table.size, bool)  # with the model
        self._is_too_long = np.zeros(table.size, bool)
        self._num_passes = 0
        self._first_guesses = np.zeros(2, np.int64)  # wrong, and right
        self._has_warned = not isinstance(runner, HeadRunner)

    def draft(self, plan: DraftPlan, requests: np.ndarray, unread: np.ndarray) -> float:
        """Leaves each a draft in the table, and returns the seconds that launching the model took.

        `unread` holds the most tokens that each row may have beyond those that the host knows.
        """
        table, runner = self._table, self.runner
        started = time.perf_counter()
        uses_model = requests["uses_model"].copy()
        places = uses_model.nonzero()[0]
        if runner and len(places):
            uses_model[places] = is_ready = self._catch_up(
                runner, requests.take(places), unread, plan.max_catch_up_rows
            )
            places = places[is_ready]
            at_once = runner.max_rows // (runner.block_size or 1)
            for start in range(0, len(places), at_once):
                self._draft_with_model(runner, plan, requests.take(places[start : start + at_once]), unread)
        self._has_just_drafted.fill(False)
        self._has_just_drafted[requests["row"][places]] = True
        seconds = time.perf_counter() - started

        places = (requests["uses_lookups"] > uses_model).nonzero()[0]
        if len(places):
            others = requests.take(places)
            table.grant(others["row"], **_limits(others, plan), uses_lookups=True)
            table.launch("begin_trees", table.address, 0)
        return seconds

    def keep_keys(self) -> None:
        """Of the nodes that have turned out right."""
        if self.runner and not (self.runner.shares_cache or self.runner.reads_accepted_again):
            self.runner.move_slots()

    def observe(self, rows: np.ndarray, reports: np.ndarray) -> None:
        runner = self.runner
        if runner and not runner.shares_cache:
            is_open = runner.is_open[rows]
            runner.pages.advance(rows[is_open], reports["drafter_length"][is_open])
        if not self._has_warned:
            self._watch_head(reports["is_first_guess_right"])

    def take_timings(self) -> list[Timing]:
        timings, self.remote_timings = self.remote_timings, []
        return self.runner.take_timings() if self.runner else timings

    def take_num_passes(self) -> int:
        count, self._num_passes = self._num_passes, 0
        return count

    def release(self, sequence: Sequence) -> None:
        self._has_just_drafted[sequence.row] = self._is_too_long[sequence.row] = False
        if self.runner:
            self.runner.release(sequence)

    def _draft_with_model(self, runner: DraftRunner, plan: DraftPlan, requests: np.ndarray, unread: np.ndarray) -> None:
        table, kernels = self._table, runner.kernels
        rows = requests["row"]
        least_lags, most_lags = self._lags(runner, rows, unread)
        uses_lookups = requests["uses_lookups"] > table.is_chain[rows]
        num_read = most_lags if runner.block_size else least_lags
        trust = _LOOKUP_TRUST[np.sign(runner.num_skimmed[rows])]
        runner.grant(rows, num_read, **_limits(requests, plan), uses_lookups=uses_lookups, lookup_trust=trust)
        num_tokens = min(int(most_lags.sum()), runner.max_rows)
        keys = int((table.lengths(rows) - runner.num_skipped[rows] - runner.num_hidden[rows]).sum())
        if isinstance(runner, BlockRunner):
            if backlog := min(int((most_lags - 1).sum()), runner.max_rows):
                runner.replay(runner.read, kernels.padded_rows(backlog))
            stopwatch = kernels.start_stopwatch()
            runner.replay(runner.score_blocks, kernels.padded_rows(len(rows) * runner.block_size))
            runner.record_timing(stopwatch, len(rows) * runner.block_size, keys, keys * runner.block_size)
            num_tokens = len(rows)

        table.launch("begin_trees", table.address, runner.address)
        if kernels.is_asynchronous:
            shapes = self._planned_passes(runner, plan, rows, num_tokens)
        else:
            shapes = self._paying_passes(runner, plan.costs, len(rows))
        for pass_rows, logit_rows in shapes:
            stopwatch = kernels.start_stopwatch()
            runner.replay(runner.guess, pass_rows, logit_rows)
            self._num_passes += 1
            if not runner.block_size:
                runner.record_timing(stopwatch, pass_rows, keys, keys * pass_rows / len(rows))

    def _paying_passes(self, runner: DraftRunner, costs: DraftCosts, count: int) -> Iterator[tuple[int, int]]:
        """On a CPU, the host looks at the trees after each pass. It yields the next one's rows and rows of logits."""
        while True:
            shares = self._table.shares.read(0, count)
            worth, present = shares["worth"], shares["probabilities"]
            num_tokens, num_roots = int(shares["num_tokens"].sum()), int(shares["has_root"].sum())
            if runner.block_size:  # a further level costs no pass
                num_nodes = int(np.count_nonzero(worth >= min(1, max(costs.cheapest_row, _LEAST_WORTH))))
            else:
                # A looked-up node is worth a row for the scores of its children, even if it can hope for no more.
                hoped = costs.best_budget(np.concatenate([present, shares["hopes"]]))
                num_nodes = int(np.count_nonzero(worth >= min(1, max(hoped.least_likely, costs.drafter_row))))
                if num_nodes and not num_tokens:
                    num_due = int(np.count_nonzero(worth >= 1))
                    cost = num_nodes * costs.drafter_row + (0 if num_due else costs.drafter_pass)
                    num_nodes = num_due if hoped.gain - costs.best_budget(present).gain <= cost else num_nodes
            num_nodes = min(num_nodes, runner.max_rows - max(num_tokens, num_roots))
            if not num_roots + num_nodes:
                return
            yield num_tokens + num_nodes, num_roots + num_nodes

    def _planned_passes(
        self, runner: DraftRunner, plan: DraftPlan, rows: np.ndarray, num_tokens: int
    ) -> Iterator[tuple[int, int]]:
        """On a GPU, it settles the passes beforehand. The device gives their rows to the likeliest nodes."""
        costs, padded = plan.costs, runner.kernels.padded_rows
        width = int(min(_MAX_WIDTH, max(1, costs.drafter_pass / (len(rows) * costs.drafter_row or math.inf))))
        num_further = (width - 1) * int(np.count_nonzero(~self._table.is_chain[rows]))
        level_rows = padded(min(len(rows) + num_further, runner.max_rows))
        num_beside_root = 0 if runner.reads_accepted_again else num_further
        first_rows = padded(min(num_tokens + num_beside_root, runner.max_rows))
        yield first_rows, first_rows  # with fewer rows of logits, it would take a graph for each pair of sizes
        for _ in range(plan.depth - 1):
            yield level_rows, level_rows

    def _lags(self, runner: DraftRunner, rows: np.ndarray, unread: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The fewest tokens that the model has to read of each, and about the most."""
        if runner.shares_cache:
            ones = np.ones(len(rows), np.int64)
            return ones, ones
        known = self._table.lengths(rows) - runner.num_skipped[rows] - runner.pages.lengths[rows]
        unread = unread[rows]
        # After a draft of its own, it lacks at most the last accepted node and the verifier's token.
        after_draft = np.maximum(known, unread if runner.reads_accepted_again else 2)
        is_unsure = self._has_just_drafted[rows] & (unread > 0)
        return np.where(is_unsure, 1, known), np.where(is_unsure, after_draft, known + unread)

    def _catch_up(self, runner: DraftRunner, requests: np.ndarray, unread: np.ndarray, max_rows: int) -> np.ndarray:
        """Reads at most `max_rows`. Returns which have their pages, and little enough left for the first pass."""
        table, pages = self._table, runner.pages
        rows = requests["row"]
        for row in rows[(runner.num_skimmed[rows] > 0) & (requests["num_skimmed"] == 0)].tolist():
            self.release(table.by_row[row])  # to read it again, closely
        runner.num_skimmed[rows] = np.where(runner.is_open[rows], runner.num_skimmed[rows], requests["num_skimmed"])
        for row in rows[~(runner.is_open[rows] | self._is_too_long[rows])].tolist():
            runner.open(table.by_row[row])
        if runner.shares_cache:
            return runner.is_open[rows]

        usual_lag = max(1, min(PAGE_SIZE, runner.max_rows // len(rows)))
        lengths = table.lengths(rows) - runner.num_skipped[rows]
        longest = lengths + unread[rows]
        self._is_too_long[rows] = longest > runner.context_length

        def is_behind() -> np.ndarray:
            return pages.lengths[rows] < np.maximum(lengths - usual_lag, runner.first_free[rows])

        is_known = ~(self._has_just_drafted[rows] & (unread[rows] > 0) | self._is_too_long[rows])
        behind = rows[is_behind() & is_known].tolist()
        runner.claim_cached(behind)
        tower_deadline = time.perf_counter() + SHARED_STEP_SECONDS
        for row in behind:
            if pages_for(pages.tables[row].sequence.length - pages.capacities[row]) > pages.num_free_pages:
                runner.release(table.by_row[row])
        while behind and max_rows > 0:
            behind = rows[is_behind() & is_known & runner.is_open[rows]].tolist()
            chunks = self._next_chunks(runner, behind, min(max_rows, runner.max_rows), tower_deadline)
            if not chunks:
                break
            self._read(runner, chunks)
            max_rows -= sum(chunks.values())

        is_ready = runner.is_open[rows] & ~(is_behind() | self._is_too_long[rows])
        is_unfit = self._is_too_long[rows].copy()
        has_room = pages.reserve_all(rows[is_ready], longest[is_ready] + max(0, runner.block_size - 1))
        is_unfit[is_ready] = ~has_room
        for row in rows[is_unfit & runner.is_open[rows]].tolist():
            runner.release(table.by_row[row])
        is_ready &= ~is_unfit
        pages.reserve_all(rows[is_ready], (longest + requests["max_nodes"] - 1)[is_ready])
        return is_ready

    def _next_chunks(self, runner: DraftRunner, behind: list[int], num_rows: int, tower_deadline: float) -> Chunks:
        pages = runner.pages
        runner.claim_cached(behind)
        views = [pages.tables[row].sequence for row in behind]
        chunks: Chunks = {}
        for view in sorted(views, key=lambda view: view.length - pages.lengths[view.row]):
            start = int(pages.lengths[view.row])
            stop = min(start + num_rows, view.length - 1)
            # One choice reads the prompt, and the others find it in the prefix cache.
            others = (pages.tables[row].sequence.prompt.token_ids for row in chunks)
            if start < len(view.prompt) - PAGE_SIZE and view.prompt.token_ids in others:
                continue
            if runner.vision and start < stop:
                stop = runner.vision.encode_until(view, start, stop, tower_deadline)
            if start < stop and pages.reserve(view.row, stop):
                chunks[view.row] = stop - start
                num_rows -= stop - start
        return chunks

    def _read(self, runner: DraftRunner, chunks: Chunks) -> None:
        stopwatch = runner.kernels.start_stopwatch()
        rows, counts = np.array(list(chunks.items())).T
        runner.grant(rows, counts)
        pass_rows = runner.kernels.padded_rows(int(counts.sum()))
        runner.read(pass_rows, chunks)
        if not (runner.block_size or runner.has_media(chunks)):
            keys = runner.pages.lengths[rows] + counts
            runner.record_timing(stopwatch, pass_rows, int(keys.sum()), keys @ counts)
        runner.finish_chunks(chunks)

    def _watch_head(self, are_right: np.ndarray) -> None:
        """The replies stay exact even if a head is hardly ever right, so nothing else would show it."""
        self._first_guesses += np.bincount(are_right[are_right >= 0], minlength=2)
        num_right, total = self._first_guesses[1], self._first_guesses.sum()
        if total >= _LEAST_FIRST_GUESSES and num_right < _LEAST_RIGHT * total:
            assert isinstance(self.runner, HeadRunner)
            self._has_warned = True
            logger.warning(
                "the %s head was right in %d of its %d first guesses, so it was probably trained for another verifier; "
                "replies are still exact, but slower than they could be",
                *(self.runner.decoder.spec.kind, num_right, total),
            )


def _limits(requests: np.ndarray, plan: DraftPlan) -> dict[str, object]:
    """The fields of their grants."""
    return {name: requests[name] for name in ("min_nodes", "max_nodes")} | {"cheapest_row": plan.costs.cheapest_row}
