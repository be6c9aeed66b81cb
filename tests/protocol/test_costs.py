"""Costs and draft budgets, on a simulated machine."""

import numpy as np
import pytest

from specdec.protocol.costs import CostModel, Timing
from specdec.protocol.drafts import DraftCosts


def test_the_best_budget_stops_where_a_row_costs_more_than_it_yields():
    draft_costs = DraftCosts(np.array([0, 0, 0, 0.3, 0.6, 0.9]))
    assert draft_costs.best_budget(np.array([0.1, 0.9, 0.35, 0.5, 0.2])) == (3, pytest.approx(1.45), 0.35)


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
                chosen.append(np.argmax(tokens / [costs.seconds(count) for count in counts]))
            index = chosen[-1] if is_decoding else -1
            costs.observe(Timing(counts[index], 0, 0, seconds[index] * generator.lognormal(0, 0.05)))
        assert tokens[chosen].sum() / seconds[chosen].sum() > 0.85 * max(tokens / seconds)


def test_costs_follow_what_is_observed():
    costs = CostModel([1, 4, 8], [0.1, 0.1, 0.1], 0, 0)
    for _ in range(100):
        costs.observe(Timing(rows=1, keys=0, pairs=0, seconds=0.2))
        costs.observe(Timing(rows=8, keys=0, pairs=0, seconds=0.4))
    assert [costs.seconds(rows) for rows in (1, 8, 16)] == pytest.approx([0.2, 0.4, 0.8], rel=0.02)


def test_the_glossarys_example():
    costs = CostModel([1, 4, 8], [0.1, 0.1, 0.2], 0, 0)
    draft_costs = DraftCosts(costs.added_seconds(1, 6, 0)).times(20)
    assert draft_costs.verifier_rows == pytest.approx([0, 0, 0, 0, 0.5, 1])
    assert draft_costs.best_budget(np.array([0.9, 0.7, 0.6, 0.55, 0.3])) == (4, pytest.approx(2.25), 0.55)
