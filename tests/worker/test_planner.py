"""`auto` on a simulated machine, so that no result depends on a clock."""

import random

import numpy as np
import pytest

from specdec.protocol.costs import CostModel, Timing
from specdec.protocol.steps import DrafterInfo, Outcome, Sampling, StepResult
from specdec.protocol.trees import Prices
from specdec.router.scheduler import Sequence
from specdec.worker.planner import Controller

DRAFT_SECONDS = 0.005


def simulate(controller, sequences, acceptance, rounds):
    """Which of the rounds used the drafter."""
    generator, used = random.Random(0), []
    for _ in range(rounds):
        requests, _ = controller.plan(sequences, len(sequences))
        drafted = {request.sequence_id for request in requests if request.uses_model}
        outcomes = {}
        for sequence in sequences:
            if sequence.id in drafted:
                sequence.num_drafter_tokens = len(sequence.token_ids)
            is_right = sequence.id in drafted and generator.random() < acceptance
            outcomes[sequence.id] = Outcome([0] * (1 + is_right), sources=["drafter"] * is_right)
            sequence.token_ids += outcomes[sequence.id].token_ids
        controller.observe(requests, StepResult(outcomes, 0), 0.1 + DRAFT_SECONDS * bool(drafted))
        used.append(bool(drafted))
    return used


def machine(streams, free_rows):
    """A verifier whose first rows are free, and a drafter that costs a twentieth of it."""
    verifier = CostModel([1, free_rows], [0.1, 0.1], 0, 0)
    drafter = CostModel([1, free_rows], [DRAFT_SECONDS] * 2, 0, 0)
    sequences = [Sequence(index, [0] * 20, 10, Sampling(), 10**6, "auto") for index in range(streams)]
    return Controller(verifier, DrafterInfo(drafter, "here"), max_rows=256), sequences


@pytest.mark.parametrize("streams", [1, 4, 8, 32])
def test_a_useless_drafter_is_dropped_retried_and_taken_back(streams):
    controller, sequences = machine(streams, free_rows=128)
    assert 2 <= sum(simulate(controller, sequences, acceptance=0, rounds=400)[100:]) <= 60
    assert all(simulate(controller, sequences, acceptance=0.8, rounds=200)[100:])


def test_a_drafter_that_gains_too_little_to_catch_up_is_still_retried():
    controller, _ = machine(streams=1, free_rows=8)
    controller._acceptance.value = 0.1
    replies = [Sequence(index, [0] * 2000, 1999, Sampling(), 2100, "auto") for index in range(20)]
    assert any(any(simulate(controller, [reply], acceptance=0.8, rounds=90)) for reply in replies)


def test_the_drafter_reads_no_prompt_while_the_batch_is_about_to_grow():
    controller, _ = machine(streams=1, free_rows=8)
    sequence = Sequence(0, [0] * 200, 199, Sampling(), 1000, "auto")
    assert [controller.plan([sequence], rows)[0][0].uses_model for rows in (1, 100)] == [True, False]


def test_nothing_is_drafted_when_no_row_is_cheap():
    controller, sequences = machine(streams=32, free_rows=8)
    assert not any(simulate(controller, sequences, acceptance=0.8, rounds=100))
    assert controller.plan(sequences, 32) == ([], None)


def test_the_drafter_does_not_read_a_long_prompt_for_a_short_reply():
    controller, _ = machine(streams=1, free_rows=8)
    short, long = (Sequence(0, [0] * 1500, 1499, Sampling(), 1500 + room, "auto") for room in (4, 400))
    assert [(wish.uses_model, wish.retrieves) for wish in controller.plan([short], 1)[0]] == [(False, True)]
    assert [(wish.uses_model, wish.retrieves) for wish in controller.plan([long], 1)[0]] == [(True, True)]


@pytest.mark.parametrize(("streams", "expected"), [(2, False), (64, True)])
def test_halves_overlap_only_when_a_half_is_verified_sooner(streams, expected):
    controller, sequences = machine(streams, free_rows=8)
    for _ in range(50):
        controller.observe_hop(0.05)
    assert controller.prefers_halves(sequences) == expected


def test_the_best_deal_stops_where_a_row_costs_more_than_it_yields():
    prices = Prices([0, 0, 0, 0.3, 0.6, 0.9], drafter_pass=0, drafter_row=0)
    assert prices.best_deal([0.1, 0.9, 0.35, 0.5, 0.2]) == (3, pytest.approx(1.45))


def test_a_row_count_that_was_mismeasured_is_not_shunned_for_ever():
    costs = CostModel([1, 4, 16], [0.1, 0.2, 0.3], 0, 0)
    for _ in range(500):
        costs.observe(Timing(rows=1, keys=0, pairs=0, seconds=0.1))
    assert costs.seconds(4) == pytest.approx(0.1, rel=0.01)


@pytest.mark.parametrize("free_rows", [4, 16])
def test_trees_find_their_size_after_a_start_up_beside_other_work(free_rows):
    knots, counts = np.array([1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48]), np.arange(1, 49)
    tokens, seconds = 1 + np.log(counts), np.maximum(1, counts / free_rows)
    for generator in map(np.random.default_rng, range(20)):
        reading, multiplying = generator.uniform(1, 2.5, 2)
        costs, chosen = CostModel(knots, np.maximum(reading, multiplying * knots / free_rows), 0, 0), []
        for turn in range(150):
            if is_decoding := turn % 40 >= 2:
                chosen.append(np.argmax(tokens / costs.seconds(counts)))
            index = chosen[-1] if is_decoding else -1
            costs.observe(Timing(counts[index], 0, 0, seconds[index] * generator.lognormal(0, 0.05)))
        assert tokens[chosen].sum() / seconds[chosen].sum() > 0.85 * max(tokens / seconds)


def test_costs_follow_what_is_observed():
    costs = CostModel([1, 4, 8], [0.1, 0.1, 0.1], 0, 0)
    for _ in range(100):
        costs.observe(Timing(rows=1, keys=0, pairs=0, seconds=0.2))
        costs.observe(Timing(rows=8, keys=0, pairs=0, seconds=0.4))
    assert [costs.seconds(rows) for rows in (1, 8, 16)] == pytest.approx([0.2, 0.4, 0.8], rel=0.02)
