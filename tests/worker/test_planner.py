"""`auto` on a simulated machine, so that no result depends on a clock."""

import random

import pytest

from specdec.protocol.costs import CostModel
from specdec.protocol.steps import DrafterInfo
from specdec.worker.planner import Planner, RoundReport
from tests.requests import new_sequence

DRAFT_SECONDS = 0.005


def simulate(planner, sequences, acceptance, rounds, hop_seconds=0):
    """Which of the rounds used the drafter."""
    generator = random.Random(0)
    used = []
    for _ in range(rounds):
        plan = planner.plan(sequences, len(sequences))
        drafted = [request.sequence_id for request in plan.requests if request.uses_model] if plan else []
        hits = {sequence_id: generator.random() < acceptance for sequence_id in drafted}
        gains = [2 if hits.get(sequence.id) else 1 for sequence in sequences]
        for sequence, gain in zip(sequences, gains, strict=True):
            sequence.token_ids += [0] * gain
        seconds = 0.1
        if drafted:
            planner.observe_hop(hop_seconds)
            seconds += DRAFT_SECONDS + hop_seconds
        planner.observe(RoundReport(seconds, [], [], list(hits.values()), gains, [1] * len(drafted)))
        used.append(bool(drafted))
    return used


def machine(streams, free_rows):
    """A verifier whose first rows are free, and a drafter that costs a twentieth of it."""
    planner = Planner(CostModel([1, free_rows], [0.1, 0.1], 0, 0), max_rows=256, context_length=10**6)
    planner.drafter = DrafterInfo(CostModel([1, free_rows], [DRAFT_SECONDS] * 2, 0, 0), "here")
    return planner, [automatic(20, sequence_id=index) for index in range(streams)]


def automatic(length, room=10**5, sequence_id=0):
    return new_sequence([0] * length, sequence_id, length + room, speculation="auto")


@pytest.mark.parametrize("streams", [1, 4, 8, 32])
def test_a_useless_drafter_is_dropped_retried_and_taken_back(streams):
    planner, sequences = machine(streams, free_rows=128)
    assert 2 <= sum(simulate(planner, sequences, acceptance=0, rounds=400)[100:]) <= 60
    assert all(simulate(planner, sequences, acceptance=0.8, rounds=200)[100:])


def test_a_drafter_that_gains_too_little_to_catch_up_is_still_retried():
    planner, _ = machine(streams=1, free_rows=8)
    planner._acceptance.value = 0.1
    replies = [automatic(2000, room=100, sequence_id=index) for index in range(20)]
    assert any(any(simulate(planner, [reply], acceptance=0.8, rounds=90)) for reply in replies)


def test_one_slow_call_is_not_held_against_the_drafter():
    planner, sequences = machine(streams=1, free_rows=8)
    assert simulate(planner, sequences, acceptance=0.8, rounds=1, hop_seconds=4) == [True]
    assert all(simulate(planner, sequences, acceptance=0.8, rounds=50))


def test_a_drafter_whose_calls_stay_slow_is_dropped_and_comes_back_with_them():
    planner, sequences = machine(streams=1, free_rows=8)
    assert sum(simulate(planner, sequences, acceptance=0.8, rounds=200, hop_seconds=0.5)[20:]) <= 1
    assert all(simulate(planner, sequences, acceptance=0.8, rounds=1500)[-100:])


def test_the_drafter_reads_no_prompt_while_the_batch_is_about_to_grow():
    planner, _ = machine(streams=1, free_rows=8)
    sequence = automatic(200, room=800)
    assert [planner.plan([sequence], rows).requests[0].uses_model for rows in (100, 1)] == [False, True]


def test_nothing_is_drafted_when_no_row_is_cheap():
    planner, sequences = machine(streams=32, free_rows=8)
    assert not any(simulate(planner, sequences, acceptance=0.8, rounds=100))
    assert planner.plan(sequences, 32) is None


@pytest.mark.parametrize(("room", "uses_model"), [(4, False), (400, True)])
def test_the_drafter_does_not_read_a_long_prompt_for_a_short_reply(room, uses_model):
    planner, _ = machine(streams=1, free_rows=8)
    [request] = planner.plan([automatic(1500, room)], 1).requests
    assert (request.uses_model, request.uses_lookups) == (uses_model, True)


def test_the_drafter_catches_up_in_smaller_parts_while_another_client_streams():
    planner, sequences = machine(streams=1, free_rows=8)
    alone, shared = (planner.plan(sequences, 1, is_shared=is_shared).max_catch_up_rows for is_shared in (False, True))
    assert (alone, shared) == (2048, 400)  # a row takes it 1/1600 s


@pytest.mark.parametrize(("streams", "expected"), [(2, False), (64, True)])
def test_halves_overlap_only_when_a_half_is_verified_sooner(streams, expected):
    planner, sequences = machine(streams, free_rows=8)
    for _ in range(50):
        planner.observe_hop(0.05)
    assert planner.prefers_halves(sequences) == expected
