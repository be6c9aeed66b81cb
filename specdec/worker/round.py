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


@dataclass
class _Launched:
    """A round that has yet to be read. Its arrays are by place in the batch."""

    rows: np.ndarray
    admissions: np.ndarray
    max_nodes: np.ndarray
    most_tokens: np.ndarray
    reports: Download
    logprobs: Download | None
    costs: DraftCosts | None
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
        self._logprobs = runner.decoder.workspace.buffer("logprobs", 1 + 2 * _MAX_TOP_LOGPROBS).flatten()

    def run(self, step: Step, answered: np.ndarray | None) -> None:
        """`answered` holds the requests that a drafter's replica has met. It is None if the drafter is here."""
        started = time.perf_counter()
        runner, table = self._runner, self.table
        decoding, chunks = self._make_room(step)

        # Draft.
        plan = self._planner.plan(decoding, sum(chunks.values()), step, answered)
        min_nodes, max_nodes = np.zeros((2, table.size), np.int64)
        free = self._constraints.free_of(decoding, chunks, self._unread)
        drafting_seconds = 0.0
        if plan:
            requests = plan.requests
            rows = requests["row"]
            min_nodes[rows], max_nodes[rows] = requests["min_nodes"], requests["max_nodes"]
            runner.pages.reserve_all(rows, self._longest(rows) + max_nodes[rows])  # a draft makes do with what it gets
            is_due = free[rows] if answered is None else free[rows] & ~requests["uses_model"]
            drafting_seconds = self._drafting.draft(plan, requests[is_due], self._unread)

        # A grammar has to see its sequence's draft. Until it has answered, that sequence sits out.
        waiting_started = time.perf_counter()
        masks = self._constraints.apply(decoding, chunks, free, max_nodes, self._planner.pass_seconds)
        for row, error in self._constraints.take_errors():
            self.results.fail(row, error)
            self.is_decoding[row] = False
        started += time.perf_counter() - waiting_started
        may_choose = ~table.has_grammar | (masks != 0)
        decoding = decoding[may_choose[decoding]]
        chunks = self._prefills.cut(chunks, may_choose)
        if not (chunks or len(decoding)):
            return self.finish()

        # Verify.
        stopwatch = runner.kernels.start_stopwatch()
        rows = np.concatenate([np.array(list(chunks), np.int64), decoding])
        num_tokens = np.concatenate([np.array(list(chunks.values()), np.int64), np.ones_like(decoding)])
        min_nodes, max_nodes = min_nodes[rows], max_nodes[rows]
        chooses = self.is_decoding[rows] | (runner.pages.lengths[rows] + num_tokens == table.lengths(rows))
        runner.grant(rows, num_tokens, min_nodes=min_nodes, max_nodes=max_nodes, masks=masks[rows])
        table.launch("offer_drafts", runner.address)
        num_nodes = self._count_nodes(plan, min_nodes, max_nodes)
        pass_rows = runner.kernels.padded_rows(int(num_tokens.sum()) + num_nodes)
        logit_rows = int(chooses.sum()) + num_nodes if chunks else pass_rows
        top_logprobs = int(table.top_logprobs[rows[chooses]].max(initial=-1))
        shape = pass_rows, logit_rows, top_logprobs, bool(max_nodes.any())
        conditional = np.flatnonzero(table.is_conditional[rows] & chooses).tolist()
        if chunks or conditional:
            self._verify(
                *shape, chunks, [(at, table.by_row[rows[at]], min(max_nodes[at], num_nodes)) for at in conditional]
            )
        else:
            runner.replay(self._verify, *shape)
        if logit_rows and self._prefills.are_plain(chunks):
            keys = runner.pages.lengths[rows] + num_tokens
            runner.record_timing(stopwatch, pass_rows, int(keys.sum()), keys @ num_tokens + num_nodes * keys.mean())
        runner.finish_chunks(chunks)
        self._constraints.use_up(rows[chooses])

        # Read: this round on a CPU, and on a GPU the one before.
        self.is_decoding[rows[chooses]] = True
        most_tokens = chooses + np.minimum(max_nodes, pass_rows - len(rows))
        self._unread[rows] += most_tokens
        width = 1 + 2 * top_logprobs
        launched = _Launched(
            rows,
            table.admissions[rows],
            max_nodes,
            most_tokens,
            table.reports.download(0, len(rows)),
            runner.kernels.download(self._logprobs[: logit_rows * width].view(-1, width)) if width > 0 else None,
            plan.costs if plan else None,
            self._planner.pass_seconds if plan and not chunks else None,
        )
        self.results.statistics.batches.append((len(rows), pass_rows))
        host_seconds = None if chunks else time.perf_counter() - started - drafting_seconds
        if runner.kernels.is_asynchronous:
            previous, self._launched = self._launched, launched
            return self._read(previous, host_seconds, drafting_seconds) if previous else None
        return self._read(launched, host_seconds, drafting_seconds)

    def _verify(
        self,
        rows: int,
        logit_rows: int,
        top_logprobs: int,
        has_drafts: bool,
        chunks: Chunks | None = None,
        conditional: list[tuple[int, Sequence, int]] | None = None,
    ) -> None:
        """Without prompts and conditional verification, this is one graph on a GPU."""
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
        self._unread[launched.rows[is_held]] -= launched.most_tokens[is_held]
        has_gained = is_held & (reports["num_tokens"] > 0)
        rows, reports, max_nodes = launched.rows[has_gained], reports[has_gained], launched.max_nodes[has_gained]

        for row, num_cached_tokens in self._prefills.read(rows, self.results):
            self._planner.observe_prefill(row, num_cached_tokens, runner.vision)
        model_hits = self.results.add(rows, reports, max_nodes > 0, launched.logprobs)
        self.is_decoding[rows[reports["finish"] > 0]] = False
        runner.pages.advance(rows, table.lengths(rows) - 1)
        self._drafting.observe(rows, reports)

        verifier_timings, drafter_timings = runner.take_timings(), self._drafting.take_timings()
        self.results.statistics.verifier_seconds += [timing.seconds for timing in verifier_timings]
        self.results.statistics.drafter_seconds += [timing.seconds for timing in drafter_timings]
        seconds, self._last_read = started - self._last_read, started
        if host_seconds is not None:
            host_seconds += time.perf_counter() - started
        report = RoundReport(seconds, launched.plain_seconds, verifier_timings, drafter_timings, model_hits, reports)
        self._planner.observe(report, launched.costs if max_nodes.any() else None)
        self._planner.observe_host(host_seconds, drafting_seconds, self._drafting.take_num_passes(), report)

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
        is_due[[self.table.by_id[sequence_id].row for sequence_id in step.resting]] = False
        return np.flatnonzero(is_due)

    def _longest(self, rows: np.ndarray) -> np.ndarray:
        """That these sequences may be on the device."""
        return np.minimum(self.table.lengths(rows) + self._unread[rows], self.table.max_lengths[rows])

    def _make_room(self, step: Step) -> tuple[np.ndarray, Chunks]:
        """The sequences that decode, and the prompts' chunks, as far as they have their pages."""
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

    def _count_nodes(self, plan: DraftPlan | None, min_nodes: np.ndarray, max_nodes: np.ndarray) -> int:
        """The rows that the drafts get. The device gives them to the likeliest nodes."""
        if not plan:
            return 0
        if self._runner.kernels.is_asynchronous:
            return self._planner.expected_nodes(plan.costs, min_nodes, max_nodes)
        shares = self.table.shares.read(0, len(max_nodes))
        return int(np.count_nonzero(shares["worth"] >= plan.costs.best_budget(shares["probabilities"]).least_likely))
