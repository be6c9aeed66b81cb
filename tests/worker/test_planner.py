"""`auto` on a simulated machine, so that no result depends on a clock."""

from dataclasses import replace

import numpy as np
import pytest

from specdec.protocol.costs import CostModel, Timing
from specdec.protocol.pages import prompt_page_hashes
from specdec.protocol.steps import DrafterInfo, Step
from specdec.worker.planner import Planner, RoundReport
from tests.requests import admit, new_table

PASS_SECONDS = 0.1
DRAFT_SECONDS = 0.005


class Machine:
    """A verifier whose first rows are free, and a drafter that costs a twentieth of it."""

    def __init__(self, streams, free_rows, overlaps=False):
        self.table = new_table(context_length=10_000)
        self.planner = Planner(self.table, max_rows=256, overlaps=overlaps)
        self.planner.costs = CostModel([1, free_rows], [PASS_SECONDS] * 2, 0, 0)
        drafter_costs = CostModel([1, free_rows], [DRAFT_SECONDS] * 2, 0, 0)
        self.planner.drafter = DrafterInfo(drafter_costs, "here", skips_middles=True)
        self.overlaps = overlaps
        self.start(20, streams=streams)

    def start(self, length, room=9000, streams=1):
        self.table.admissions[:] = 0
        sequences = [
            admit(self.table, [0] * (length - 1), length + room, [0], speculation="auto") for _ in range(streams)
        ]
        self.rows = np.array([sequence.row for sequence in sequences])
        for row in self.rows:
            self.planner.observe_prefill(row, 0, None)
        return self

    def plan(self, prefill_rows=0, is_shared=False):
        return self.planner.plan(self.rows, prefill_rows, Step(spare_rows=256, is_shared=is_shared), None)

    def simulate(self, acceptance, rounds, hop_seconds=0, host_seconds=0):
        """Which of the rounds used the drafter. `host_seconds` is the host's for each of its passes."""
        generator = np.random.default_rng(0)
        used = []
        for _ in range(rounds):
            plan = self.plan()
            drafted = np.isin(self.rows, plan.requests["row"][plan.requests["uses_model"]] if plan else [])
            hits = drafted & (generator.random(len(drafted)) < acceptance)
            self.table.num_outputs[self.rows] += 1 + hits
            passes = int(drafted.any())
            if passes:
                self.planner.observe_hop(hop_seconds)
            launching = passes * (host_seconds + (0 if self.overlaps else DRAFT_SECONDS))
            seconds = PASS_SECONDS + passes * (DRAFT_SECONDS + hop_seconds + host_seconds)
            reports = self.table.reports.blank(len(hits), num_tokens=1 + hits, num_drafted=drafted)
            reports["is_model_right"] = np.where(drafted, hits, -1)
            timings = [Timing(1, 0, 0, DRAFT_SECONDS)] * passes
            report = RoundReport(seconds, PASS_SECONDS if plan else None, [], timings, reports)
            self.planner.observe(report, plan and plan.costs)
            self.planner.observe_host(0, launching, passes, report)
            used.append(bool(passes))
        return used


@pytest.mark.parametrize("streams", [1, 4, 8, 32])
def test_a_useless_drafter_is_dropped_retried_and_taken_back(streams):
    machine = Machine(streams, free_rows=128)
    assert 2 <= sum(machine.simulate(acceptance=0, rounds=400)[100:]) <= 60
    assert all(machine.simulate(acceptance=0.8, rounds=200)[100:])


def test_a_drafter_that_gains_too_little_to_catch_up_is_still_retried():
    machine = Machine(streams=1, free_rows=8)
    machine.planner._acceptance.value = machine.planner._skill.value = 0.1
    assert any(any(machine.start(2000, room=100).simulate(acceptance=0.8, rounds=90)) for _ in range(20))


def test_one_hard_reply_does_not_cost_the_next_its_drafter():
    machine = Machine(streams=1, free_rows=2)
    machine.simulate(acceptance=0.6, rounds=200)
    while machine.simulate(acceptance=0, rounds=1) == [True]:
        continue
    assert all(machine.start(40, room=100).simulate(acceptance=0.6, rounds=20)[5:])


def test_one_slow_call_is_not_held_against_the_drafter():
    machine = Machine(streams=1, free_rows=8)
    assert machine.simulate(acceptance=0.8, rounds=1, hop_seconds=4) == [True]
    assert all(machine.simulate(acceptance=0.8, rounds=50))


def test_a_drafter_whose_calls_stay_slow_is_dropped_and_comes_back_with_them():
    machine = Machine(streams=1, free_rows=8)
    assert sum(machine.simulate(acceptance=0.8, rounds=200, hop_seconds=0.5)[20:]) <= 1
    assert all(machine.simulate(acceptance=0.8, rounds=1500)[-100:])


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_drafter_that_the_host_is_too_slow_for_is_dropped(overlaps):
    machine = Machine(streams=1, free_rows=8, overlaps=overlaps)
    assert all(machine.simulate(acceptance=0.8, rounds=50, host_seconds=DRAFT_SECONDS))
    assert sum(machine.simulate(acceptance=0.8, rounds=200, host_seconds=PASS_SECONDS)[20:]) <= 1
    assert all(machine.simulate(acceptance=0.8, rounds=1500)[-100:])


def test_the_drafter_reads_no_prompt_while_the_batch_is_about_to_grow():
    machine = Machine(streams=1, free_rows=8).start(200, room=800)
    machine.table.num_outputs[machine.rows] = 5
    assert [machine.plan(prefill_rows).requests["uses_model"][0] for prefill_rows in (99, 0)] == [False, True]


def test_nothing_is_drafted_when_no_row_is_cheap():
    machine = Machine(streams=32, free_rows=8)
    assert not any(machine.simulate(acceptance=0.8, rounds=100))
    assert machine.plan() is None


@pytest.mark.parametrize(
    ("num_outputs", "room", "uses_model"), [(1, 2, False), (1, 400, False), (15, 2, False), (15, 400, True)]
)
def test_the_drafter_does_not_read_a_long_prompt_for_a_short_reply(num_outputs, room, uses_model):
    machine = Machine(streams=1, free_rows=8).start(1500, room + num_outputs - 1)
    machine.table.num_outputs[machine.rows] = num_outputs
    [request] = machine.plan().requests
    assert (request["uses_model"], request["uses_lookups"]) == (uses_model, True)


def first_request_of_the_drafter(machine, rounds):
    for _ in range(rounds):
        [request] = machine.plan().requests
        if request["uses_model"]:
            return request
        machine.table.num_outputs[machine.rows] += 1
    return None


def test_a_long_prompt_is_skimmed_until_the_reply_has_proved_long():
    machine = Machine(streams=1, free_rows=8).start(2000)
    assert first_request_of_the_drafter(machine, 15)["num_skimmed"]
    machine.simulate(acceptance=0.8, rounds=20)
    assert machine.plan().requests["num_skimmed"][0]
    machine.simulate(acceptance=0.8, rounds=150)
    assert machine.plan().requests[["uses_model", "num_skimmed"]].tolist() == [(True, 0)]


@pytest.mark.parametrize(("row_seconds", "num_skimmed"), [(0.0001, 512), (0.001, 240), (0.002, 112), (0.1, 64)])
def test_a_drafter_skims_what_it_can_read_in_a_few_of_the_verifiers_passes(row_seconds, num_skimmed):
    machine = Machine(streams=1, free_rows=8)
    machine.planner.drafter = replace(machine.planner.drafter, costs=CostModel([1], [row_seconds], 0, 0))
    assert machine.start(2000).planner.backlogs.num_skimmed[machine.rows].tolist() == [num_skimmed]


def test_the_drafter_counts_on_its_cache_only_for_what_it_has_read():
    machine = Machine(streams=1, free_rows=8)
    planner = machine.planner

    def ask_again(rounds):
        """The verifier has the prompt cached. Returns whether the drafter skims it at first, and at last."""
        sequence = machine.table.by_row[machine.start(2000).rows[0]]
        sequence.page_hashes = prompt_page_hashes(replace(sequence.prompt, cache_key=b"key"))
        planner.observe_prefill(sequence.row, 1984, None)
        [first] = machine.plan().requests
        machine.simulate(acceptance=0.8, rounds=rounds)
        [last] = machine.plan().requests
        planner.backlogs.release(sequence)
        return bool(first["num_skimmed"]), bool(last["num_skimmed"])

    assert [ask_again(30) for _ in range(3)] == [(True, True), (True, False), (False, False)]


def test_replies_that_end_at_once_lose_little_and_a_long_one_still_gets_the_drafter():
    machine = Machine(streams=1, free_rows=8)
    reading_seconds = 150 * DRAFT_SECONDS / 8
    lost_seconds = 0
    for _ in range(100):
        plan = machine.start(150).plan()
        timings = [Timing(150, 0, 0, reading_seconds)] * int(plan.requests["uses_model"][0])
        seconds = len(timings) * reading_seconds
        reports = machine.table.reports.blank(num_tokens=1, is_model_right=-1)
        machine.planner.observe(RoundReport(PASS_SECONDS + seconds, PASS_SECONDS, [], timings, reports), plan.costs)
        lost_seconds += seconds
    assert 0 < lost_seconds < 0.03 * 100 * PASS_SECONDS
    assert first_request_of_the_drafter(machine.start(150), 8) is not None


def test_a_reply_of_one_word_risks_nothing_even_after_one_that_gained():
    machine = Machine(streams=1, free_rows=8)
    assert all(machine.simulate(acceptance=0.8, rounds=50))
    assert first_request_of_the_drafter(machine.start(150), 3) is None
    assert first_request_of_the_drafter(machine, 2) is not None


def test_the_drafter_catches_up_in_smaller_parts_while_another_client_streams():
    machine = Machine(streams=1, free_rows=8)
    alone, shared = (machine.plan(is_shared=is_shared).max_catch_up_rows for is_shared in (False, True))
    assert (alone, shared) == (2048, 400)  # a row takes it 1/1600 s


@pytest.mark.parametrize(("streams", "expected"), [(2, False), (64, True)])
def test_halves_overlap_only_when_a_half_is_verified_sooner(streams, expected):
    machine = Machine(streams, free_rows=8)
    for _ in range(50):
        machine.planner.observe_hop(0.05)
    assert machine.planner.prefers_halves(machine.table.admissions > 0) == expected


def test_scarce_rows_are_shared_out_evenly():
    machine = Machine(streams=5, free_rows=128)
    plan = machine.planner.plan(machine.rows, 0, Step(spare_rows=13), None)
    assert plan.requests["max_nodes"].tolist() == [3, 3, 3, 2, 2]
