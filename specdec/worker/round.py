"""A verifier's round: make room, plan, draft, verify, and read what came of it.

Everything between the passes happens on the device, in the table of sequences. The host only decides how many rows each
pass gets, from arrays. On a GPU it launches a round before it has read the one before, so it plans with lengths that
may be one round old, and reserves pages for the most that this round can have added.
"""

import time
from dataclasses import dataclass

import numpy as np

from specdec.kernels.waiting import Download
from specdec.protocol.drafts import NO_REQUESTS, DraftCosts, DraftPlan, RemoteDrafts
from specdec.protocol.steps import Step
from specdec.runtime import logprobs
from specdec.runtime.runner import Chunks, ModelRunner
from specdec.runtime.sequences import Sequence
from specdec.worker.conditional import favour
from specdec.worker.constraints import Constraints
from specdec.worker.drafting import Drafting
from specdec.worker.planner import Planner, RoundReport
from specdec.worker.prefill import Prefills
from specdec.worker.results import Results

_MAX_TOP_LOGPROBS = 20
# What the drafting leaves for the verifier's pass, by row.
_GRANT = np.dtype([("min_nodes", "i4"), ("max_nodes", "i4"), ("masks", "i8")])


@dataclass
class _Launched:
    """A round that has yet to be read. Its arrays are by place in the batch."""

    rows: np.ndarray
    admissions: np.ndarray
    has_draft: np.ndarray
    most_tokens: np.ndarray
    reports: Download
    logprobs: Download | None
    costs: DraftCosts | None  # if they have decided how many nodes it got
    plain_seconds: float | None  # that it would have taken without drafts, if it has no prefill


class Rounds:
    def __init__(
        self, runner: ModelRunner, drafting: Drafting, planner: Planner, prefills: Prefills, constraints: Constraints
    ) -> None:
        self.table = table = runner.table
        self.results = Results(table)
        self.is_decoding = np.zeros(table.size, bool)  # from when its prompt has been launched until it ends
        self._unread = np.zeros(table.size, np.int64)  # the most tokens that the device may have beyond the host's
        self._runner = runner
        self._drafting = drafting
        self._planner = planner
        self._prefills = prefills
        self._constraints = constraints
        self._launched: _Launched | None = None
        self._last_read = time.perf_counter()
        self._logprobs = runner.decoder.workspace.buffer("logprobs", logprobs.width(_MAX_TOP_LOGPROBS)).flatten()

    def run(self, step: Step, answered: np.ndarray | None) -> None:
        """`answered` holds the requests that a drafter's replica has met. It is None if the drafter is here."""
        started = time.perf_counter()
        decoding, chunks = self._make_room(step)
        plan = self._planner.plan(decoding, sum(chunks.values()), step, answered)
        grants = np.zeros(self.table.size, _GRANT)
        is_free = self._constraints.free_of(decoding, chunks, self._unread)
        drafting_seconds = self._draft(plan, grants, is_free, has_model=answered is None) if plan else 0

        # A grammar has to see its sequence's draft. Until it has answered, that sequence sits out.
        started += self._constraints.apply(decoding, chunks, is_free, grants, self._planner.pass_seconds)
        for row, error in self._constraints.take_errors():
            self.results.fail(row, error)
            self.is_decoding[row] = False
        may_choose = ~self.table.has_grammar | (grants["masks"] != 0)
        decoding, chunks = decoding[may_choose[decoding]], self._prefills.cut(chunks, may_choose)
        if not (chunks or len(decoding)):
            self.finish()
            return

        launched: _Launched | None = self._launch(decoding, chunks, plan, grants)
        host_seconds = None if chunks else time.perf_counter() - started - drafting_seconds
        if self._runner.kernels.is_asynchronous:
            launched, self._launched = self._launched, launched
        if launched:
            self._read(launched, host_seconds, drafting_seconds)

    def _make_room(self, step: Step) -> tuple[np.ndarray, Chunks]:
        """The rows that decode, and the prompts' chunks, as far as they have their pages."""
        pages = self._runner.pages
        chunks = {self.table.by_id[sequence_id].row: count for sequence_id, count in step.prefills.items()}
        for is_last_try in False, True:
            decoding = self._decoding(step)
            has_room = pages.reserve_all(decoding, self._longest(decoding))
            fitting = self._prefills.with_room(chunks)
            if has_room.all() and len(fitting) == len(chunks):
                break
            self.results.is_urgent = True  # only the router can preempt
            if not is_last_try:  # pages that were reserved ahead, or for drafts, have to give way
                self.finish()
                for row, sequence in self.table.by_row.items():
                    pages.shrink(row, sequence.length if self.is_decoding[row] else pages.lengths[row])
                    pages.publish(row)
        return decoding[has_room], fitting

    def _draft(self, plan: DraftPlan, grants: np.ndarray, is_free: np.ndarray, *, has_model: bool) -> float:
        """Leaves the drafts in the table. Returns the seconds that launching the draft model took."""
        requests = plan.requests
        rows, max_nodes = requests["row"], requests["max_nodes"]
        grants["min_nodes"][rows], grants["max_nodes"][rows] = requests["min_nodes"], max_nodes
        self._runner.pages.reserve_all(rows, self._longest(rows) + max_nodes)  # a draft makes do with what it gets
        is_due = is_free[rows] if has_model else is_free[rows] & ~requests["uses_model"]
        return self._drafting.draft(plan, requests.compress(is_due), self._unread)

    def _launch(self, decoding: np.ndarray, chunks: Chunks, plan: DraftPlan | None, grants: np.ndarray) -> _Launched:
        """Settles the shape of the verifier's pass, and starts it."""
        runner, table, kernels = self._runner, self.table, self._runner.kernels
        stopwatch = kernels.start_stopwatch()
        rows = np.array([*chunks, *decoding.tolist()]) if chunks else decoding
        num_tokens = np.ones(len(rows), np.int64)
        num_tokens[: len(chunks)] = list(chunks.values())
        stops = runner.pages.lengths[rows] + num_tokens
        chooses = stops >= table.lengths(rows)
        choosing, grants = rows[chooses], grants.take(rows)
        max_nodes = grants["max_nodes"]
        runner.grant(rows, num_tokens, min_nodes=grants["min_nodes"], max_nodes=max_nodes, masks=grants["masks"])
        table.launch("offer_drafts", runner.address)

        num_nodes = self._count_nodes(plan, grants) if plan else 0
        pass_rows = kernels.padded_rows(sum(chunks.values()) + len(decoding) + num_nodes)
        logit_rows = len(choosing) + num_nodes if chunks else pass_rows
        top_logprobs = int(table.top_logprobs[choosing].max(initial=-1))
        shape = pass_rows, logit_rows, top_logprobs, plan is not None
        places = (table.is_conditional[rows] & chooses).nonzero()[0].tolist()
        if chunks or places or top_logprobs >= 0:
            most = logit_rows - len(choosing)
            self._verify(*shape, chunks, [(at, table.by_row[rows[at]], min(max_nodes[at], most)) for at in places])
        else:
            runner.replay(self._verify, *shape)
        if logit_rows and self._prefills.are_plain(chunks):
            keys = int(stops.sum())
            runner.record_timing(stopwatch, pass_rows, keys, stops @ num_tokens + num_nodes * keys / len(rows))

        runner.finish_chunks(chunks)
        self._constraints.use_up(choosing)
        self.is_decoding[choosing] = True
        most_tokens = chooses + np.minimum(max_nodes, pass_rows - len(rows))
        self._unread[rows] += most_tokens
        self.results.statistics.batches.append((len(rows), pass_rows))
        width = logprobs.width(top_logprobs)
        return _Launched(
            rows,
            table.admissions[rows],
            max_nodes > 0,
            most_tokens,
            table.reports.download(0, len(rows)),
            kernels.download(self._logprobs[: logit_rows * width].view(-1, width)) if width > 0 else None,
            plan.costs if plan and (grants["min_nodes"] < max_nodes).any() else None,
            self._planner.pass_seconds if plan and not chunks else None,
        )

    def _count_nodes(self, plan: DraftPlan, grants: np.ndarray) -> int:
        """The rows that the drafts get. The device gives them to the likeliest nodes."""
        if self._runner.kernels.is_asynchronous:
            return self._planner.expected_nodes(plan.costs, grants["min_nodes"], grants["max_nodes"])
        shares = self.table.shares.read(0, len(grants))
        return int(np.count_nonzero(shares["worth"] >= plan.costs.best_budget(shares["probabilities"]).least_likely))

    def _verify(
        self,
        rows: int,
        logit_rows: int,
        top_logprobs: int,
        has_drafts: bool,
        chunks: Chunks | None = None,
        conditional: list[tuple[int, Sequence, int]] | None = None,
    ) -> None:
        """This is one graph. With prompts, logprobs or conditional verification, only the layers are."""
        runner, drafter = self._runner, self._drafting.runner
        runner.lay_out(rows, logit_rows)
        hidden = runner.forward(rows, chunks)
        self._prefills.compute(chunks or {}, hidden)
        chosen = hidden  # which nothing reads, unless there are logits
        if logit_rows:
            logits = runner.decoder.logits(runner.after_paths(hidden, logit_rows))
            unadjusted = logits.clone() if top_logprobs >= 0 else None
            runner.adjust(logits)
            for place, sequence, num_nodes in conditional or ():
                favour(runner, logits, place, sequence, num_nodes)
            chosen = runner.best_tokens(logits)[0].contiguous()
            del logits
            if unadjusted is not None:
                values = logprobs.compute(runner.kernels, unadjusted, chosen, top_logprobs).flatten()
                self._logprobs[: len(values)] = values
        self.table.launch("accept", runner.address, drafter.address if drafter else 0, chosen.data_ptr())
        if has_drafts:
            runner.move_slots()
            self._drafting.keep_keys()

    def _read(self, launched: _Launched, host_seconds: float | None = None, drafting_seconds: float = 0) -> None:
        table, runner = self.table, self._runner
        reports = table.reports.unpack(launched.reports)
        started = time.perf_counter()
        # A sequence that has been released meanwhile counts for nothing, and one that had ended has gained nothing.
        is_held = table.admissions[launched.rows] == launched.admissions
        self._unread[launched.rows] -= is_held * launched.most_tokens
        places = (is_held * reports["num_tokens"]).nonzero()[0]
        rows, has_draft = launched.rows[places], launched.has_draft[places]
        reports = reports if len(places) == len(reports) else reports.take(places)

        for row, num_cached_tokens in self._prefills.read(rows, self.results):
            self._planner.observe_prefill(row, num_cached_tokens, runner.vision)
        self.results.add(rows, reports, has_draft, launched.logprobs)
        self.is_decoding[rows[reports["finish"] > 0]] = False
        runner.pages.advance(rows, table.lengths(rows) - 1)
        self._drafting.observe(rows, reports)

        verifier_timings, drafter_timings = runner.take_timings(), self._drafting.take_timings()
        self.results.statistics.verifier_seconds += [timing.seconds for timing in verifier_timings]
        self.results.statistics.drafter_seconds += [timing.seconds for timing in drafter_timings]
        seconds, self._last_read = started - self._last_read, started
        if host_seconds is not None:
            host_seconds += time.perf_counter() - started
        report = RoundReport(seconds, launched.plain_seconds, verifier_timings, drafter_timings, reports)
        self._planner.observe(report, launched.costs)
        self._planner.observe_host(host_seconds, drafting_seconds, self._drafting.take_num_passes(), report)

    def capture(self) -> None:
        """Runs every shape of pass once, so that no request waits for a compiler or a capture."""
        runner, kernels = self._runner, self._runner.kernels
        self.table.grant_nothing()
        for rows in runner.pass_sizes():
            if rows > kernels.padded_rows(runner.max_rows):  # only the rest of an image makes it so long
                self._verify(rows, 0, -1, False)
                continue
            for has_drafts in False, True:
                runner.replay(self._verify, rows, rows, -1, has_drafts)
        self._verify(1, 1, 1, False)

    def finish(self) -> None:
        """Reads the round that is still running, if there is one."""
        launched, self._launched = self._launched, None
        if launched:
            self._read(launched)

    def plan_for_replicas(self, step: Step) -> DraftPlan | None:
        """The next round's requests to a drafter on another replica, which has to be told all the tokens so far."""
        plan = self._planner.plan(self._decoding(step), 0, step, None)
        if not (plan and plan.requests["uses_model"].any()):
            return None
        self.finish()
        requests = plan.requests[plan.requests["uses_model"] & self.is_decoding[plan.requests["row"]]]
        return DraftPlan(requests, plan.costs, plan.max_catch_up_rows, plan.depth) if len(requests) else None

    def take_remote_drafts(self, remote: RemoteDrafts) -> np.ndarray:
        """Returns the requests of those sequences that are still here."""
        self._drafting.remote_timings += remote.timings
        requests = remote.requests
        is_held = self.is_decoding[requests["row"]] & (self.table.ids[requests["row"]] == requests["id"])
        if not is_held.any():
            return NO_REQUESTS
        self.table.drafts.write(
            requests["row"][is_held], np.frombuffer(remote.drafts, self.table.drafts.dtype)[is_held]
        )
        return requests[is_held]

    def release(self, sequence: Sequence) -> None:
        self.is_decoding[sequence.row] = self._unread[sequence.row] = 0

    def wake(self) -> None:
        """After a time without sequences, which says nothing of how long a round takes."""
        self._launched = None
        self._last_read = time.perf_counter()

    def _decoding(self, step: Step) -> np.ndarray:
        is_due = self.is_decoding.copy()
        if step.resting:
            is_due[[self.table.by_id[sequence_id].row for sequence_id in step.resting]] = False
        return is_due.nonzero()[0]

    def _longest(self, rows: np.ndarray) -> np.ndarray:
        """That these sequences may be on the device."""
        return np.minimum(self.table.lengths(rows) + self._unread[rows], self.table.max_lengths[rows])
