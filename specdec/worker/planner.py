"""Decides each round which sources draft and how much, from measured costs and running acceptance."""

import math
from collections import deque
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from specdec.protocol.costs import SHARED_STEP_SECONDS, CostModel, Timing
from specdec.protocol.drafts import REQUEST, DraftCosts, DraftPlan
from specdec.protocol.pages import PAGE_SIZE
from specdec.protocol.steps import DrafterInfo, Step
from specdec.runtime.table import SPECULATIONS, SequenceTable
from specdec.worker.backlogs import Backlogs

if TYPE_CHECKING:
    from specdec.runtime.vision import Vision

_OFF, _AUTO, _DRAFTER = SPECULATIONS["off"], SPECULATIONS["auto"], SPECULATIONS["drafter"]
_MAX_NODES = 16
_FORECAST_DEPTHS = np.arange(1, 7)
_CHILDREN = 4  # that a pass gives a node
_HOPEFUL_ACCEPTANCE = 0.8
_BEST_LOOKUP = 0.85  # about the chance of the surest retrieved token
_EXPECTED_TOKENS = 128  # still to come, plus as many as have come, unless `max_tokens` says fewer
_LOOKUP_YIELD = 1.3  # tokens a pass that a drafter has to beat
_CLOSE_READING_GAIN = 0.04  # rounds saved for each token, by a drafter that has not just skimmed the prompt
_SKIMMING_PASSES = 2.5  # of the verifier, in whose time the drafter reads what it can of a prompt
_SKIMMED_PAGES = 4, 32  # at least, and at most
_SKIMMING_SHARE = 0.6  # of its usual savings: it guesses less well, and a long prompt gives lookups more to copy
# After so many tokens of a reply, the drafter may put it so many behind plain decoding. One word risks next to nothing.
_ADVANCES = (1, 3, 5, 1_000_000), (0.2, 0.5, 2, 100_000)
_MAX_LOSS = 16  # tokens a sequence, that are held against the replies to come
_FORGIVEN_SHARE = 0.01  # of the tokens go to paying off what drafting has lost
_PROBE_SHARE = 0.01  # of the time may go to retrying a drafter that does not pay
_MARGIN = 1.1  # on every cost: of many estimates, those that look best are the likeliest to be too high
_NEARLY_FREE = 0.02  # tokens for each sequence
_RATE = 0.05
_SKILL_RATE = 0.005  # over several replies, or one hard ending would leave the drafter idle for the next few
_PROBE_RATE = 0.25  # probes are rare, so each has to count
_CATCH_UP_PASSES = 8  # in one round, while no other client waits for it
_REMEMBERED_TIMES = 8
_ROUNDS_A_LESSON = 4  # on a GPU, whose rounds are short and alike: the costs are learnt from so many at once


@dataclass(frozen=True)
class RoundReport:
    """What came of a round."""

    seconds: float  # since the round before it ended
    plain_seconds: float | None  # that it would have taken without drafts, if it drafted and had no prefill
    verifier_timings: list[Timing]
    drafter_timings: list[Timing]
    reports: np.ndarray  # of the sequences that gained tokens


@dataclass
class _Average:
    value: float
    count: int = 3  # samples so far; the first value stands for a few

    def add(self, mean: float, count: int = 1, rate: float = _RATE) -> None:
        self.count += count
        self.value += max(1 - (1 - rate) ** count, count / self.count) * (mean - self.value)


class _Least(deque[float]):
    """Of the latest times, so that a stall is forgotten with the first that goes well."""

    def __init__(self) -> None:
        super().__init__([0.0], _REMEMBERED_TIMES)

    @property
    def seconds(self) -> float:
        return min(self)


class Planner:
    """Costs are in tokens: a draft is worth its time if it yields more than that time yields on average."""

    costs: CostModel

    def __init__(self, table: SequenceTable, max_rows: int, *, overlaps: bool) -> None:
        """`overlaps` says whether the host works while the device does."""
        self.drafter: DrafterInfo | None = None
        self.pass_seconds = 0.0  # of the latest plan's round, without drafts
        self.backlogs = Backlogs(table)
        self._table = table
        self._max_rows = max_rows
        self._overlaps = overlaps
        self._acceptance = _Average(_HOPEFUL_ACCEPTANCE)  # how often the drafter adds a token to the lookups'
        self._skill = _Average(_HOPEFUL_ACCEPTANCE)  # the same, in the rounds that lookups alone have not carried
        self._hop, self._host_round, self._host_pass = _Least(), _Least(), _Least()
        self._yield = _Average(1)  # a drafting round's tokens, and its time, over a plain round's
        self._slowdown = _Average(1)
        self._drafting_seconds = _Average(0)
        self._rows_per_sequence = _Average(1)
        self._paying_nodes = _Average(_MAX_NODES / 4)  # for each sequence that drafts
        self._savings = 0.0  # the tokens by which drafting is ahead of plain decoding. A loss outlasts its reply.
        self._invested = np.zeros(table.size)  # by row, what the drafter's catching up has cost
        self._probe_credit_seconds = 0.0
        self._is_probing = False
        self._unlearnt: list[RoundReport] = []
        self._draft_costs: dict[tuple[int, int], tuple[float, DraftCosts, DraftCosts]] = {}  # since the last lesson

    def plan(
        self, decoding: np.ndarray, prefill_rows: int, step: Step, answered: np.ndarray | None
    ) -> DraftPlan | None:
        """`answered` holds the requests that a draft model has met already, if it cannot be asked for more."""
        table = self._table
        lengths = table.lengths(decoding)
        keys = int(lengths.sum())
        self.pass_seconds = self._with_host(self.costs.seconds(max(1, len(decoding)), keys, keys), self._host_round)
        rows = decoding[(table.speculations[decoding] != _OFF) & (table.max_lengths[decoding] - lengths > 1)]
        if not len(rows):
            return None
        shape = len(decoding), prefill_rows
        if shape not in self._draft_costs:
            plain_rate = _MARGIN * len(decoding) / self.pass_seconds
            plain_costs = self._costs_in_seconds(decoding, sum(shape), keys).times(plain_rate)
            speed_up = max(1, self._yield.value / self._slowdown.value)
            self._draft_costs[shape] = plain_rate, plain_costs, plain_costs.times(speed_up)
        plain_rate, plain_costs, costs = self._draft_costs[shape]

        self._savings = max(self._savings, -_MAX_LOSS * len(rows))
        requests = self._requests(rows)
        depth = 0
        if answered is None and self.drafter:
            depth = self._ask_drafter(requests, plain_costs, plain_rate, prefill_rows > 0)
        elif answered is not None and len(answered):
            _, ours, theirs = np.intersect1d(rows, answered["row"], assume_unique=True, return_indices=True)
            requests[ours] = answered[theirs]
        # A lookup costs next to nothing, so `auto` asks whenever one of its tokens could pay for a row.
        if plain_costs.cheapest_row >= _BEST_LOOKUP:
            requests = requests[requests["uses_model"] | (table.speculations[rows] != _AUTO)]
        spare_rows = min(step.spare_rows, self._max_rows - len(decoding) - prefill_rows)
        requests = _within(requests, spare_rows)
        if not len(requests):
            return None
        return DraftPlan(requests, costs, self._max_catch_up_rows(rows, step.is_shared), depth)

    def expected_nodes(self, costs: DraftCosts, min_nodes: np.ndarray, max_nodes: np.ndarray) -> int:
        """The rows for drafts that the host has not seen: as many as have paid lately, or as cost next to nothing."""
        least, most = int(min_nodes.sum()), int(max_nodes.sum())
        if least == most:
            return most
        count = int(np.count_nonzero(max_nodes))
        nearly_free = int(costs.verifier_rows.searchsorted(_NEARLY_FREE * count, "right")) - 1
        return min(max(round(count * self._paying_nodes.value), nearly_free, least), most)

    def prefers_halves(self, is_decoding: np.ndarray) -> bool:
        """Whether two half batches, each drafted while the other is verified, beat one whole batch in turn."""
        decoding = np.flatnonzero(is_decoding)
        rows = len(decoding) * self._rows_per_sequence.value
        keys = int(self._table.lengths(decoding).sum())
        whole = self.costs.seconds(rows, keys)
        half = self.costs.seconds(rows / 2, keys / 2)
        drafting = self._drafting_seconds.value + self._hop.seconds
        return len(decoding) > 1 and 2 * max(half, drafting) < whole + drafting

    def observe(self, report: RoundReport, costs: DraftCosts | None = None) -> None:
        """`costs` are those that the round was planned with."""
        reports, count = report.reports, len(report.reports)
        self._unlearnt.append(report)
        if len(self._unlearnt) >= (_ROUNDS_A_LESSON if self._overlaps else 1):
            self._learn_costs()
        if self.drafter:
            self._learn_acceptance(reports)
        if not count:
            return
        self._probe_credit_seconds += _PROBE_SHARE * self.pass_seconds
        if costs and self._overlaps:
            self._paying_nodes.add(costs.best_budget(reports["probabilities"]).num_nodes / count)

        # A round in which the drafter reads a prompt says nothing about the usual one.
        usual_rows = max(_MAX_NODES, self.drafter.block_size if self.drafter else 0)
        is_usual = all(timing.rows <= usual_rows * count for timing in report.drafter_timings)
        if report.plain_seconds and is_usual:
            self._yield.add(sum(reports["num_tokens"].tolist()) / count)
            self._slowdown.add(report.seconds / report.plain_seconds)
            self._drafting_seconds.add(sum(timing.seconds for timing in report.drafter_timings))
            self._rows_per_sequence.add(1 + sum(reports["num_drafted"].tolist()) / count)
        self._savings += _FORGIVEN_SHARE * count + (
            self._saved_by(report, self.drafter) if costs and self.drafter else 0
        )

    def observe_prefill(self, row: int, num_cached_tokens: int, vision: "Vision | None") -> None:
        self.backlogs.open(row, num_cached_tokens, self._num_to_skim(), vision)
        self._invested[row] = 0
        share = 1 / len(self._table.by_row)
        self._savings -= share * max(0, self._savings)  # what earlier replies have saved is not this one's to lose
        # That lookups have left the drafter nothing to add in one reply says little of the next.
        self._acceptance.value += share * (self._skill.value - self._acceptance.value)

    def observe_host(
        self, round_seconds: float | None, drafting_seconds: float, passes: int, report: RoundReport
    ) -> None:
        """Learns the host's own time: for a round without its drafter, and for each of that one's passes."""
        if round_seconds is None:
            return
        if not self._overlaps:  # the passes ran within those times
            round_seconds -= sum(timing.seconds for timing in report.verifier_timings)
            drafting_seconds -= sum(timing.seconds for timing in report.drafter_timings)
        self._host_round.append(max(0, round_seconds))
        if passes:
            self._host_pass.append(max(0, drafting_seconds) / passes)

    def observe_hop(self, seconds: float) -> None:
        """Learns what a call to the drafter's replica costs beyond its own work."""
        self._hop.append(seconds)

    def _learn_acceptance(self, reports: np.ndarray) -> None:
        outcomes = reports["is_model_right"].tolist()
        num_right = outcomes.count(1)
        rate, skill_rate = (_PROBE_RATE, _PROBE_RATE) if self._is_probing else (_RATE, _SKILL_RATE)
        if num_trees := len(outcomes) - outcomes.count(-1):
            self._acceptance.add(num_right / num_trees, num_trees, rate)
            self._is_probing = False
        if num_tests := num_right + reports["num_tokens"][reports["is_model_right"] == 0].tolist().count(1):
            self._skill.add(num_right / num_tests, num_tests, skill_rate)

    def _learn_costs(self) -> None:
        self.costs.observe(*(timing for report in self._unlearnt for timing in report.verifier_timings))
        if self.drafter:
            self.drafter.costs.observe(*(timing for report in self._unlearnt for timing in report.drafter_timings))
        self._unlearnt.clear()
        self._draft_costs.clear()

    def _saved_by(self, report: RoundReport, drafter: DrafterInfo) -> float:
        """In tokens. It goes by the usual costs, so that a stall is not held against the drafts."""
        reports, count = report.reports, len(report.reports)
        seconds = self.costs.seconds(count + sum(reports["num_drafted"].tolist())) - self.costs.seconds(count)
        seconds += sum(drafter.costs.seconds(*timing[:3]) for timing in report.drafter_timings)
        return sum(reports["num_tokens"].tolist()) - count - seconds * count / self.pass_seconds

    def _with_host(self, device_seconds: float, host: _Least) -> float:
        return max(device_seconds, host.seconds) if self._overlaps else device_seconds + host.seconds

    def _costs_in_seconds(self, decoding: np.ndarray, rows: int, keys: int) -> DraftCosts:
        most_rows = max(rows, min(self._max_rows, rows + _MAX_NODES * len(decoding)))
        verifier_rows = self.costs.added_seconds(rows, most_rows, keys / len(decoding))
        if not self.drafter:
            return DraftCosts(verifier_rows)
        keys -= int(self.backlogs.num_skipped(self.drafter, decoding).sum())
        costs = self.drafter.costs
        rows_each = self.drafter.block_size or 1
        pass_seconds = self._with_host(costs.seconds(rows_each, keys, rows_each * keys), self._host_pass)
        return DraftCosts(verifier_rows, pass_seconds, rows_each * costs.row_seconds())

    def _requests(self, rows: np.ndarray) -> np.ndarray:
        table = self._table
        fixed, speculations = table.draft_tokens[rows], table.speculations[rows]
        # The verifier adds a token of its own.
        fixed = np.where(table.is_chain[rows], np.minimum(fixed, self._tokens_left(rows) - 1), fixed)
        requests = np.zeros(len(rows), REQUEST)
        requests["id"], requests["row"] = table.ids[rows], rows
        requests["min_nodes"] = np.where(fixed, fixed, speculations != _AUTO)
        requests["max_nodes"] = np.where(fixed, fixed, _MAX_NODES)
        requests["uses_lookups"] = speculations != _DRAFTER
        return requests

    def _ask_drafter(self, requests: np.ndarray, costs: DraftCosts, plain_rate: float, has_prefill: bool) -> int:
        """Marks the requests that are to use it, and returns the passes that it is likely to need."""
        assert self.drafter
        table, rows = self._table, requests["row"]
        # Only with its first token does the host learn what pruning keeps of a prompt.
        speculations = np.where(table.num_outputs[rows], table.speculations[rows], _OFF)
        uses_model, automatic = speculations == _DRAFTER, (speculations == _AUTO).nonzero()[0]
        is_fixed = table.draft_tokens[rows] > 0
        gain, depth = 0.0, 1
        if len(automatic) or not table.is_chain[rows].all():
            gain, depth = self._forecast(costs, len(automatic) or len(rows), self._acceptance.value)
        if len(automatic):
            own_rows, gain = rows[automatic], gain - self._hop.seconds * plain_rate
            backlog_costs = self.backlogs.seconds(self.drafter, own_rows) * plain_rate
            uses_model[automatic], skims = self._choose_reading(own_rows, gain, backlog_costs, has_prefill)
            requests["num_skimmed"][automatic] = skims * self.backlogs.num_skimmed[own_rows]
            catch_up_costs = np.where(skims, backlog_costs[1], backlog_costs[0])
            self._invested[own_rows] += uses_model[automatic] * catch_up_costs
            nearest = catch_up_costs.argmin()
            if uses_model[automatic].any():
                self._probe_credit_seconds = 0
            elif self._is_worth_probing(len(automatic), catch_up_costs[nearest], costs, plain_rate):
                self._probe_credit_seconds = 0
                self._is_probing = uses_model[automatic[nearest]] = True
                requests[["min_nodes", "max_nodes", "uses_lookups"]][automatic[nearest]] = 1, 1, False
        requests["uses_model"] = uses_model
        self.backlogs.clear(rows[uses_model], requests["num_skimmed"][uses_model] > 0)

        min_nodes, max_nodes = requests["min_nodes"], requests["max_nodes"]
        tree_depths = np.maximum(np.minimum(depth, max_nodes), is_fixed * -(-min_nodes // _CHILDREN))
        return int(np.where(table.is_chain[rows], max_nodes, tree_depths)[uses_model].max(initial=0))

    def _choose_reading(
        self, rows: np.ndarray, gain: float, backlog_costs: np.ndarray, has_prefill: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Whether the drafter is to catch up with each, and whether by skimming. `gain` is a round's, for all.

        The tokens to come have to repay it. And since a reply may end at any time, it has to be affordable now.
        """
        num_outputs = self._table.num_outputs[rows]
        saved_rounds = 1 / _LOOKUP_YIELD - 1 / (_LOOKUP_YIELD + max(0, gain) / len(rows))  # for each token to come
        # While prompts are being read, the batch is about to grow, and today's gain says little of the reply's.
        expected_tokens = 1 if has_prefill else _EXPECTED_TOKENS + num_outputs
        expected_tokens = np.minimum(expected_tokens, self._tokens_left(rows))
        affordable = self._savings / len(rows) + self._invested[rows] + np.interp(num_outputs, *_ADVANCES)
        closely, skimming = backlog_costs
        pays_closely = closely < np.minimum(saved_rounds * expected_tokens, affordable)
        pays_skimming = skimming < np.minimum(_SKIMMING_SHARE * saved_rounds * expected_tokens, affordable)
        skims = closely - skimming > _CLOSE_READING_GAIN * expected_tokens
        has_returned = self.backlogs.has_returned[rows]  # and so is likely to again, when it will be cached
        skims = (skims & ~has_returned) | (~pays_closely & (has_returned | self.backlogs.is_skimmed[rows]))
        return np.where(skims, pays_skimming, pays_closely), skims

    def _num_to_skim(self) -> int:
        if not (self.drafter and self.drafter.skips_middles):
            return 0
        affordable = _SKIMMING_PASSES * self.costs.seconds(1) / self.drafter.costs.row_seconds()
        return PAGE_SIZE * int(np.clip(affordable / PAGE_SIZE, *_SKIMMED_PAGES))

    def _is_worth_probing(self, count: int, catch_up_cost: float, costs: DraftCosts, plain_rate: float) -> bool:
        """The text may have become easier, or the drafter or the host quicker, and only a try can tell."""
        passes_cost = costs.drafter_pass + costs.verifier_rows[:2].sum()
        seconds = self._hop.seconds + (catch_up_cost + passes_cost) / plain_rate
        if seconds > self._probe_credit_seconds:
            return False
        hoped = replace(costs, drafter_pass=max(0, costs.drafter_pass - self._host_pass.seconds * plain_rate))
        return self._forecast(hoped, count, _HOPEFUL_ACCEPTANCE)[0] > 0

    def _forecast(self, costs: DraftCosts, num_sequences: int, acceptance: float) -> tuple[float, int]:
        """The tokens that a round gains with chains of the best depth, and that depth."""
        assert self.drafter
        depths = _FORECAST_DEPTHS.repeat(num_sequences)[: len(costs.verifier_rows) - 1]
        if not len(depths):
            return -math.inf, 1
        pass_cost = costs.drafter_pass + (num_sequences - 1) * costs.drafter_row
        passes_costs = pass_cost * (1 if self.drafter.block_size else depths)
        gains = (acceptance**depths).cumsum() - costs.verifier_rows[1 : len(depths) + 1] - passes_costs
        return float(gains.max()), int(depths[gains.argmax()])

    def _max_catch_up_rows(self, rows: np.ndarray, is_shared: bool) -> int:
        most_rows = _CATCH_UP_PASSES * self._max_rows
        if not (is_shared and self.drafter):
            return most_rows
        longest = int((self._table.lengths(rows) - self.backlogs.num_skipped(self.drafter, rows)).max())
        affordable = int(SHARED_STEP_SECONDS / self.drafter.costs.row_seconds(longest) / self.drafter.catch_up_share)
        return min(most_rows, max(2 * _MAX_NODES, affordable))

    def _tokens_left(self, rows: np.ndarray) -> np.ndarray:
        return self._table.max_lengths[rows] - self._table.lengths(rows)


def _within(requests: np.ndarray, spare_rows: int) -> np.ndarray:
    """Gives each request a fair share of the rows, and what the modest ones leave to the others."""
    wanted = requests["max_nodes"]
    if wanted.sum() <= spare_rows:
        return requests
    totals = np.minimum(wanted[:, None], np.arange(wanted.max() + 1)).sum(0)  # with each limit for one request
    limit = max(0, int(totals.searchsorted(spare_rows, "right")) - 1)
    is_cut = wanted > limit
    requests["max_nodes"] = np.minimum(wanted, limit + (is_cut.cumsum() <= spare_rows - totals[limit]))
    requests["min_nodes"] = np.minimum(requests["min_nodes"], requests["max_nodes"])
    return requests[requests["max_nodes"] > 0]
